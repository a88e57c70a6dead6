"""Reads and writes TREC runs and qrels."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from sightrank.documents.jsonl import read_lines
from sightrank.errors import InputError
from sightrank.evaluation.dataset import Dataset, Orders, Qrels, Run

_HEADER = re.compile(r"\W*(q|query|topic)[-_ ]?(id)?\W", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r",(?!\d{3}$)")  # before three digits, a comma could be a thousands separator
# Characters that would split a field or aren't UTF-8; and at its ends, those that mark a comment, quote or separator.
_UNSAFE_CHARACTER = re.compile(r'[\s\x00\ud800-\udfff]|^[#"\ufeff\x1a]|[",;]\Z')
_MAX_QUOTED_CHARACTERS = 80


@dataclass(frozen=True)
class _Layout:
    """The columns of a TREC file. Each row starts with a query id."""

    column_counts: tuple[int, ...]
    candidate_column: int
    value_column: int
    description: str


_QRELS_LAYOUT = _Layout((3, 4), candidate_column=-2, value_column=-1, description="query 0 candidate grade")
_RUN_LAYOUT = _Layout((6,), candidate_column=2, value_column=4, description="query Q0 candidate rank score tag")


@dataclass(slots=True)
class _Row:
    location: str  # the path and line number, for error messages
    query_id: str
    candidate_id: str
    value: float  # a grade or a score


def read_qrels(path: Path) -> Qrels:
    """Read TREC's four columns, or BEIR's three."""
    qrels: Qrels = {}
    for row in _read_rows(path, _QRELS_LAYOUT):
        if not row.value.is_integer():
            raise InputError(f"{row.location}: the grade must be a whole number.")
        grades = qrels.setdefault(row.query_id, {})
        if grades.get(row.candidate_id, row.value) != row.value:
            raise InputError(f"{row.location}: {row.candidate_id} has another grade for {row.query_id} already.")
        grades[row.candidate_id] = int(row.value)
    return qrels


def read_run(path: Path) -> Run:
    """Read a run in trec_eval's order: by score and then by id, both descending. The rank column is ignored."""
    scores_by_query: dict[str, dict[str, float]] = {}
    for row in _read_rows(path, _RUN_LAYOUT):
        scores = scores_by_query.setdefault(row.query_id, {})
        if row.candidate_id in scores:
            raise InputError(f"{row.location}: {row.candidate_id} is listed twice for {row.query_id}.")
        scores[row.candidate_id] = row.value

    run = {}
    for query_id, scores in scores_by_query.items():
        run[query_id] = sorted(scores.items(), key=lambda item: (item[1], item[0]), reverse=True)
    return run


def format_run(orders: Orders, dataset: Dataset, tag: str) -> str:
    """Format `orders` as a run. The scores are integers, so that a reader's rounding can't change the order."""
    query_fields = _escape_ids(dataset.queries)
    # Beyond the depth, a first stage may name candidates that the corpus lacks.
    missing_ids = set[str]().union(*orders.values()) - dataset.corpus.keys()
    candidate_fields = _escape_ids(missing_ids) | _escape_ids(dataset.corpus)

    run_lines = []
    for query_id, order in orders.items():
        for rank, candidate_id in enumerate(order, 1):
            score = len(order) - rank + 1
            run_lines.append(f"{query_fields[query_id]} Q0 {candidate_fields[candidate_id]} {rank} {score} {tag}\n")
    return "".join(run_lines)


def unescape_run_ids(run: Run, dataset: Dataset) -> Run:
    """Replace the ids that `format_run` escaped with those of `dataset`."""
    query_ids = {field: query_id for query_id, field in _escape_ids(dataset.queries).items()}
    candidate_ids = {field: candidate_id for candidate_id, field in _escape_ids(dataset.corpus).items()}
    unescaped_run = {}
    for query_field, scored_list in run.items():
        query_id = query_ids.get(query_field, query_field)
        unescaped_run[query_id] = [(candidate_ids.get(field, field), score) for field, score in scored_list]
    return unescaped_run


def _escape_ids(ids: Iterable[str]) -> dict[str, str]:
    """Map each id to a distinct field of a line. A safe id stays unchanged, so that other tools can match it."""
    fields = {item_id: _UNSAFE_CHARACTER.sub(_quote_match, item_id) for item_id in ids}
    used_fields = {field for item_id, field in fields.items() if field == item_id}
    for item_id in sorted(fields.keys() - used_fields):
        while fields[item_id] in used_fields:
            fields[item_id] = fields[item_id].replace("%", "%25")
        used_fields.add(fields[item_id])
    return fields


def _quote_match(match: re.Match[str]) -> str:
    return quote(match[0], errors="surrogatepass")


def _read_rows(path: Path, layout: _Layout) -> Iterator[_Row]:
    located_lines = [(location, line) for location, line in read_lines(path) if _has_data(line)]
    header_length = _count_header_lines((line for _, line in located_lines), layout)
    for location, line in located_lines[header_length:]:
        fields = _split_fields(line, layout)
        value = _parse_value(fields, layout)
        if not math.isfinite(value):
            raise InputError(
                f'{location}: expected "{layout.description}", with a decimal point in numbers, '
                f"not {line[:_MAX_QUOTED_CHARACTERS]!r}."
            )
        yield _Row(location, fields[0], fields[layout.candidate_column], value)


def _has_data(line: str) -> bool:
    return bool(line.strip(",;")) and not line.startswith("#")


def _count_header_lines(text_lines: Iterable[str], layout: _Layout) -> int:
    """Count the lines up to and including a header, such as a title. Return 0 if a data row comes first."""
    for line_number, line in enumerate(text_lines, 1):
        if not math.isnan(_parse_value(_split_fields(line, layout), layout)):
            break
        if _HEADER.match(line):
            return line_number
    return 0


def _split_fields(line: str, layout: _Layout) -> list[str]:
    """Split at whitespace, or else at the separator that a spreadsheet wrote."""
    fields = line.split()
    if len(fields) in layout.column_counts and not fields[0].endswith((",", ";")):
        return [field.strip('"') for field in fields]
    separator = next((character for character in "\t;" if character in line), ",")
    return [field.strip(' "') for field in line.rstrip(separator).split(separator)]


def _parse_value(fields: list[str], layout: _Layout) -> float:
    """Return the row's grade or score, or NaN if the row doesn't match `layout`."""
    if len(fields) not in layout.column_counts:
        return math.nan
    try:
        return float(_DECIMAL_COMMA.sub(".", fields[layout.value_column]))
    except ValueError:
        return math.nan
