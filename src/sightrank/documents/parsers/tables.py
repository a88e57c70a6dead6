"""Parses spreadsheets with calamine, and CSV files."""

import csv
import datetime
import io
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice

import python_calamine

from sightrank.documents.parsers import PASSWORD_REQUIRED_MESSAGE, Location, Part, PartType, ooxml, opendocument
from sightrank.documents.parsers.encoding import decode_text
from sightrank.documents.parsers.package import is_archive, open_archive
from sightrank.documents.parsers.rows import Row, TableLayout
from sightrank.errors import InputError

_DELIMITERS = "\t;|,"  # the first wins a tie; the comma is last, because it is also a decimal separator
_DELIMITER_DIRECTIVE = re.compile(r'"?sep=(.)"?[\r\n]+')  # a first line that Excel doesn't display as a row
_DELIMITER_SAMPLE_ROWS = 100
_DOS_END_OF_FILE = "\x1a"


def parse_workbook(data: bytes) -> Iterator[Part]:
    """Yield the rows of each worksheet, and then the sheets' images, charts and comments."""
    archive = open_archive(data) if is_archive(data) else None
    try:
        workbook = python_calamine.CalamineWorkbook.from_filelike(io.BytesIO(data))
    except python_calamine.PasswordError:
        raise InputError(PASSWORD_REQUIRED_MESSAGE) from None

    for sheet_metadata in workbook.sheets_metadata:
        if sheet_metadata.typ != python_calamine.SheetTypeEnum.WorkSheet:
            continue
        sheet = workbook.get_sheet_by_name(sheet_metadata.name)
        if sheet.start:  # None for an empty sheet
            yield from _parse_rows(sheet.iter_rows, {"sheet": sheet_metadata.name})

    if archive:
        yield from _parse_sheet_objects(archive)


def parse_csv(data: bytes) -> Iterator[Part]:
    """Yield the rows of delimited text, whose encoding and delimiter are detected."""
    text, warnings = decode_text(data)
    csv.field_size_limit(len(text) + 1)  # a global setting, which affects only the sandbox process

    text = text.rstrip(_DOS_END_OF_FILE)
    directive = _DELIMITER_DIRECTIVE.match(text)
    if directive:
        text = text[directive.end() :]
        delimiter = directive[1]
    else:
        delimiter = max(_DELIMITERS, key=partial(_score_delimiter, text))

    yield from _parse_rows(partial(_iterate_csv_rows, text, delimiter), {})
    yield from warnings


def _parse_sheet_objects(archive: zipfile.ZipFile) -> Iterator[Part]:
    if "content.xml" in archive.NameToInfo:
        yield from opendocument.parse_sheet_objects(archive)
    elif ooxml.find_main_member(archive).endswith(".xml"):  # not the binary workbook of an .xlsb file
        for entry, sheet_path in ooxml.iterate_main_entries(archive, "sheet"):
            if sheet_path:
                yield from ooxml.parse_related_members(archive, sheet_path, {"sheet": entry.get("name")})


def _iterate_csv_rows(text: str, delimiter: str) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)


def _score_delimiter(text: str, delimiter: str) -> int:
    """Count the sampled rows that `delimiter` splits into the most frequent number of cells, other than 1."""
    sampled_rows = islice(_iterate_csv_rows(text, delimiter), _DELIMITER_SAMPLE_ROWS)
    row_counts_by_width = Counter(len(row) for row in sampled_rows if len(row) > 1)
    return max(row_counts_by_width.values(), default=0)


def _parse_rows(iterate_rows: Callable[[], Iterable[Sequence[object]]], location: Location) -> Iterator[Part]:
    """Yield the rows as text. They are iterated twice, because a large sheet doesn't fit in memory as objects."""
    layout = TableLayout(map(_find_used_columns, iterate_rows()))
    for row_number, values in enumerate(iterate_rows(), start=1):
        for line in layout.format_row(_format_cells(values)):
            yield Part(PartType.TEXT, line, location | {"row": row_number})


def _find_used_columns(values: Sequence[object]) -> list[int]:
    return [column for column, value in enumerate(values) if not isinstance(value, str) or value.strip()]


def _format_cells(values: Sequence[object]) -> Row:
    row = {}
    for column, value in enumerate(values):
        if value == "":  # skips a function call for most cells of a sparse sheet
            continue
        text = _format_cell(value)
        if text:
            row[column] = text
    return row


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.15g}"  # the precision that spreadsheets display
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return " ".join(str(value).split())
