"""Splits and joins a file's paragraphs into passages that fit in a model's context."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from sightrank.documents.parsers import Location, Part

type _LocatedText = tuple[str, Location]

MAX_PASSAGE_LENGTH = 2000  # characters
_MAX_HEADER_LENGTH = 400  # characters
_MAX_HEADER_CANDIDATES = 10  # rows at the top of a table
_PARAGRAPH_SEPARATOR = "\n\n"
# A fragment of up to MAX_PASSAGE_LENGTH characters. The first alternative that matches decides where it ends.
_FRAGMENT = re.compile(
    r"""
      \S.{0,1999}\Z         # at the end of the paragraph
    | \S.{999,1999}(?=\n)   # at a line break in its second half
    | \S.{999,1999}(?=\s)   # at whitespace in its second half
    | \S.{0,1999}           # inside a word
    """,
    re.DOTALL | re.VERBOSE,
)
_CELL_BOUNDARY = re.compile(r"(?<!\S)\|(?!\S)")


def build_passages(paragraphs: Iterable[Part]) -> Iterator[_LocatedText]:
    """Yield each passage with the location of its first paragraph.

    Adjacent paragraphs are joined, but never across a slide, sheet or section.
    """
    for _, group in groupby(paragraphs, _get_group_key):
        fragments: list[_LocatedText] = []
        for paragraph in group:
            fragments += _split_paragraph(str(paragraph.value), paragraph.location)
        if fragments:
            yield from _join_fragments(fragments)


def _get_group_key(paragraph: Part) -> Location:
    """Return the location without its row number, so that the rows of one sheet form one group."""
    return paragraph.location | {"row": "row" in paragraph.location}


def _split_paragraph(text: str, location: Location) -> Iterator[_LocatedText]:
    """Yield fragments that each fit in a passage. If `location` has a "line", each fragment gets its line number."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    line_number = 1
    previous_offset = 0
    for match in _FRAGMENT.finditer(text):
        fragment = match[0].rstrip()
        if "line" in location:
            line_number += text.count("\n", previous_offset, match.start())
            previous_offset = match.start()
            yield fragment, location | {"line": line_number}
        else:
            yield fragment, location


def _join_fragments(fragments: Sequence[_LocatedText]) -> Iterator[_LocatedText]:
    """Join consecutive fragments up to MAX_PASSAGE_LENGTH. A fragment with a line number starts a passage."""
    passage = ""
    _, passage_location = fragments[0]
    header_index = _find_header_index(fragments) if "row" in passage_location else None

    for index, (fragment, location) in enumerate(fragments):
        joined_length = len(passage) + len(_PARAGRAPH_SEPARATOR) + len(fragment)
        if passage and (joined_length > MAX_PASSAGE_LENGTH or "line" in location):
            yield passage, passage_location
            passage = ""
            passage_location = location
            if header_index is not None and index > header_index:
                passage, _ = fragments[header_index]  # rows are ambiguous without their column names
        passage = f"{passage}{_PARAGRAPH_SEPARATOR}{fragment}" if passage else fragment

    if passage:
        yield passage, passage_location


def _find_header_index(rows: Sequence[_LocatedText]) -> int | None:
    """Return the index of the first top row with the most labels, which skips a title, or None if it is too long."""
    lines = [line for line, _ in rows[:_MAX_HEADER_CANDIDATES]]
    header = max(lines, key=_count_labels)
    if len(header) > _MAX_HEADER_LENGTH:
        return None
    return lines.index(header)


def _count_labels(line: str) -> int:
    """Count a row's non-empty cells. The empty corner cell above a column of row labels counts too."""
    cells = [cell.strip() for cell in _CELL_BOUNDARY.split(line)]
    label_count = sum(map(bool, cells))
    has_empty_corner = not cells[0] and label_count > 1
    return label_count + has_empty_corner
