"""Prints tables, JSON and notes."""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace

from sightrank.diagnostics import truncate_notes
from sightrank.documents.files import format_file_location
from sightrank.result import Hit, RerankResult, escape_controls
from sightrank.text.snippets import split_at_matches

_MAX_PRINTED_NOTES = 10
_SNIPPET_INDENT = " " * 6
_BOLD_TEMPLATE = "\x1b[1m{}\x1b[0m"
_MARKDOWN_BOLD_TEMPLATE = "**{}**"


def print_line(text: object) -> None:
    """Print text that may contain file names or documents' content, with its control characters escaped."""
    print(escape_controls(text))


def print_warning(message: str) -> None:
    """Print `message` to standard error, with its control characters escaped."""
    print(escape_controls(message), file=sys.stderr)


def print_notes(notes: Sequence[str], max_count: int | None = None) -> None:
    """Print each note as a warning, or the first `max_count` and the number of the others."""
    for note in notes if max_count is None else truncate_notes(notes, max_count):
        print_warning(note)


def print_first_notes(notes: Sequence[str]) -> None:
    """Print the first few notes of a job that may have thousands."""
    print_notes(notes, _MAX_PRINTED_NOTES)


def print_json(value: object) -> None:
    """Print `value` as one line of JSON."""
    print(json.dumps(value), flush=True)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Print `rows` in aligned columns."""
    print("\n".join(_format_table(rows)))


def print_result(result: RerankResult, hits: list[Hit], as_json: bool, query: str | None = None) -> None:
    """Print `hits` and the result's notes. With a `query`, each hit's snippet follows its row in the table."""
    if as_json:
        print_json(result.to_dict(top=0) | {"hits": [asdict(hit) for hit in hits]})
    else:
        print("\n".join(format_hits(result, hits, query)))
    print_notes(result.notes)


def format_hits(result: RerankResult, hits: list[Hit], query: str | None) -> list[str]:
    """Return the lines of a table of `hits`. With a `query`, each hit's snippet follows its row."""
    # The page and the file replace the last column, which is the id.
    header, *rows = replace(result, hits=hits).format_rows()
    table = [(*header[:-1], "page", "file")]
    for row, hit in zip(rows, hits, strict=True):
        metadata = hit.metadata or {}
        table.append((*row[:-1], str(metadata["page"] or "-"), escape_controls(format_file_location(metadata))))

    header_line, *row_lines = _format_table(table)
    lines = [header_line]
    for row_line, hit in zip(row_lines, hits, strict=True):
        lines.append(row_line)
        if query is not None and hit.snippet:
            lines.append(_SNIPPET_INDENT + _highlight_matches(query, hit.snippet))
    return lines


def _format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Align the columns. A cell is never wrapped or truncated, so that a path can be copied."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]


def _highlight_matches(query: str, snippet: str) -> str:
    has_color = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    template = _BOLD_TEMPLATE if has_color else _MARKDOWN_BOLD_TEMPLATE
    segments = []
    for segment, is_match in split_at_matches(query, snippet):
        escaped_segment = escape_controls(segment)
        segments.append(template.format(escaped_segment) if is_match else escaped_segment)
    return "".join(segments)
