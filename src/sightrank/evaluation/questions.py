"""Reads a set from a CSV with the columns question, file and page."""

import csv
import io
import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from sightrank._util.digests import hash_values
from sightrank.diagnostics import Diagnostic, DiagnosticCode, describe_skipped_file
from sightrank.documents import formats
from sightrank.documents.files import build_unit_candidate
from sightrank.documents.jsonl import parse_integer
from sightrank.documents.scanning import scan_dataset
from sightrank.documents.source import Source, read_text
from sightrank.documents.units import Unit, describe_partial_read, parse_file
from sightrank.errors import InputError
from sightrank.evaluation.dataset import Dataset, InputLoader, Qrels, build_constant_loader

type _IdsByPage = dict[int | None, list[str]]  # a file's candidate ids. None holds those that are on no page.

_SEPARATORS = ",;\t|"
_DOS_END_OF_FILE = "\x1a"
_REQUIRED_COLUMNS = frozenset({"question", "file"})
_COLUMN_ALIASES = {
    **dict.fromkeys(("query", "questions"), "question"),
    **dict.fromkeys(("file name", "filename"), "file"),
    **dict.fromkeys(("pages", "page number", "page no", "slide"), "page"),
}


@dataclass(frozen=True)
class _QuestionRow:
    location: str  # the path and line number, for error messages
    question: str
    file_name: str
    page: str | None  # None if the header has no page column


@dataclass
class _Corpus:
    """The candidates in a directory. File names are relative to it."""

    directory: Path
    loaders: dict[str, InputLoader] = field(default_factory=dict)  # by candidate id
    files: dict[str, _IdsByPage | InputError] = field(default_factory=dict)  # the error, for an unreadable file
    diagnostics: list[Diagnostic] = field(default_factory=list)

    def add_file(self, path: Path) -> None:
        file_name = path.relative_to(self.directory).as_posix()
        try:
            self.files[file_name] = self._add_units(path, file_name)
        except InputError as error:
            self.files[file_name] = error
            self.diagnostics.append(describe_skipped_file(error))

    def resolve_file_name(self, row: _QuestionRow) -> str:
        """Return the file that `row` names: exactly, or else by the last components of its path, in any case."""
        if row.file_name in self.files:
            return row.file_name
        suffix = _normalize_path(row.file_name)
        matches = [file_name for file_name in self.files if _normalize_path(file_name).endswith(suffix)]
        if len(matches) != 1:
            raise InputError(
                f"{row.location}: {row.file_name!r} matches {len(matches)} documents in {self.directory}, not one."
            )
        return matches[0]

    def _add_units(self, path: Path, file_name: str) -> _IdsByPage:
        file_format = formats.get_format_or_text(path)
        document = parse_file(Source(path), file_format)
        self.diagnostics += describe_partial_read(path, document.omissions)

        ids_by_page: _IdsByPage = {}
        for unit_number, unit in enumerate(document.units, 1):
            if file_format is formats.IMAGE:
                unit = Unit(unit.content, {"page": unit_number})
            candidate_id = build_unit_candidate(file_name, unit, unit_number, len(document.units)).identifier
            self.loaders[candidate_id] = build_constant_loader(unit.content)
            ids_by_page.setdefault(_get_page_number(unit), []).append(candidate_id)
        return ids_by_page


def read_questions(path: Path) -> Dataset:
    """Read a CSV of questions. The corpus is what `search` would read in the file's directory and below."""
    corpus = _read_corpus(path)
    query_ids: dict[str, str] = {}  # by question
    qrels: Qrels = {}
    has_whole_file_answers = False
    for row in _read_rows(path):
        file_name = corpus.resolve_file_name(row)
        ids_by_page = corpus.files[file_name]
        if isinstance(ids_by_page, InputError):
            raise InputError(f"{row.location}: {ids_by_page}")
        answer_ids = _select_answers(ids_by_page, row, file_name)
        if row.page is None and len(ids_by_page.keys() - {None}) > 1:
            has_whole_file_answers = True

        question = " ".join(row.question.split())
        query_id = query_ids.setdefault(question, f"q{len(query_ids) + 1}")
        qrels.setdefault(query_id, {}).update(dict.fromkeys(answer_ids, 1))

    diagnostics = list(corpus.diagnostics)
    if has_whole_file_answers:
        message = f'{path.name} has no "page" column, so every page of a question\'s file counts as relevant.'
        diagnostics.append(Diagnostic(DiagnosticCode.DATASET, message))
    return Dataset(
        name=path.stem,
        revision=hash_values(query_ids, qrels, list(corpus.loaders)),
        queries={query_id: build_constant_loader(question) for question, query_id in query_ids.items()},
        corpus=corpus.loaders,
        qrels=qrels,
        diagnostics=diagnostics,
        questions_path=path,
    )


def _read_corpus(questions_path: Path) -> _Corpus:
    scan = scan_dataset(questions_path.parent)
    corpus = _Corpus(questions_path.parent, diagnostics=list(scan.diagnostics))
    for file in scan.files:
        if os.path.realpath(file.path) != os.path.realpath(questions_path):
            corpus.add_file(Path(file.path))
    return corpus


def _get_page_number(unit: Unit) -> int | None:
    page = unit.location.get("page")
    if page is None or "attachment" in unit.location:
        return None
    return int(page)


def _select_answers(ids_by_page: _IdsByPage, row: _QuestionRow, file_name: str) -> list[str]:
    """Return the ids of the units that `row` marks as relevant: without a page column, all of the file's."""
    if not ids_by_page:
        raise InputError(f"{row.location}: {file_name} has no text or image to rank.")
    if row.page is None:
        return [candidate_id for candidate_ids in ids_by_page.values() for candidate_id in candidate_ids]

    last_page = max(filter(None, ids_by_page), default=0)
    page = None
    if row.page:
        page = parse_integer(row.page, "page", row.location)
    elif last_page == 1:
        page = 1

    if page not in ids_by_page or (page is None and last_page):
        valid_pages = f"pages 1 to {last_page}" if last_page else "no pages, so leave the cell empty"
        raise InputError(f"{row.location}: {file_name} has {valid_pages}, and the row says {row.page!r}.")
    return ids_by_page[page]


def _read_rows(path: Path) -> Iterator[_QuestionRow]:
    """Yield the rows after the header, which is the first row that has the required columns under any separator."""
    text = read_text(path).rstrip(_DOS_END_OF_FILE)
    for separator in _SEPARATORS:
        records = _parse_csv(text, separator, path)
        header = _find_header(records)
        if header is None:
            continue
        for location, cells in records:
            row = _parse_row(cells, header, location, separator)
            if row is not None:
                yield row
        return
    raise InputError(f"{path} has no header row with the columns question and file, and optionally page.")


def _parse_csv(text: str, separator: str, path: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield each record's location and cells."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            yield f"{path}, line {reader.line_num}", cells
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num} is not CSV: {error}.") from error


def _find_header(records: Iterator[tuple[str, list[str]]]) -> list[str] | None:
    """Consume `records` up to and including the header, and return its column names."""
    for _, cells in records:
        header = _normalize_header(cells)
        if _REQUIRED_COLUMNS.issubset(header):
            return header
    return None


def _parse_row(cells: list[str], header: list[str], location: str, separator: str) -> _QuestionRow | None:
    """Parse one record. Return None if it is empty or repeats the header."""
    padded_cells = [cell.strip() for cell in cells] + [""] * len(header)
    if any(padded_cells[len(header) :]):
        raise InputError(f'{location} has more cells than the header. Put text with "{separator}" in quotes.')
    if not any(padded_cells) or _normalize_header(padded_cells[: len(header)]) == header:
        return None

    question = padded_cells[header.index("question")]
    if not question:
        raise InputError(f"{location} has no question.")
    file_name = padded_cells[header.index("file")]
    if not file_name:
        raise InputError(f"{location} has no file.")
    page = padded_cells[header.index("page")] if "page" in header else None
    return _QuestionRow(location, question, file_name, page)


def _normalize_header(cells: list[str]) -> list[str]:
    column_names = []
    for cell in cells:
        words = cell.replace("_", " ").split()
        column_name = " ".join(words).rstrip(".:").casefold()
        column_names.append(_COLUMN_ALIASES.get(column_name, column_name))
    return column_names


def _normalize_path(file_name: str) -> str:
    """Normalize separators, Unicode form and case. The leading slash makes a suffix match whole components only."""
    posix_name = file_name.replace("\\", "/").removeprefix("./")
    return "/" + unicodedata.normalize("NFC", posix_name).casefold()
