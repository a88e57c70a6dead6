"""Builds candidates from files."""

import os
import warnings
from collections.abc import Iterable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

from sightrank._util import limits
from sightrank._util.disk import StrPath
from sightrank.diagnostics import render_notes
from sightrank.documents import formats
from sightrank.documents.inputs import MultimodalInput, RerankCandidate
from sightrank.documents.pdf import PdfPage, count_pages
from sightrank.documents.source import FileVersion, Source
from sightrank.documents.units import ParsedFile, Unit, describe_partial_read, parse_file, parse_parts
from sightrank.errors import InputError

_MAX_BYTES_PER_CHARACTER = 4
_LOCATION_KEYS = ("attachment", "sheet", "row", "section", "line")


def pdf_pages(path: StrPath, pages: Iterable[int] | None = None) -> list[RerankCandidate]:
    """Open the pages of a PDF as candidates. A page is rendered only when a model needs its pixels.

    Args:
        path: The path of the PDF. A leading `~` is expanded.
        pages: The page numbers, counted from 1. The default is all pages.

    Returns:
        A candidate for each page, in the order of `pages`. Its identifier is `PATH#page=NUMBER`, and its metadata has
        `file` and `page`. `content.text` is the text layer, and `content.load()` renders the page.

    Raises:
        InputError: If the file is unreadable, corrupt or password-protected, or lacks one of `pages`.
        LimitError: If the file exceeds a limit in docs/inputs.md.
    """
    path = os.path.expanduser(path)
    source = Source(Path(path))
    if pages is None:
        pages = range(1, count_pages(source) + 1)

    candidates = []
    for page_number in pages:
        page = open_pdf_page(source, page_number)
        unit = Unit(page, {"page": page.page_number})
        # A page is identified by its page number, so its position among the file's units is unused.
        candidates.append(build_unit_candidate(path, unit, unit_number=0, unit_count=0))
    return candidates


def read_file(path: StrPath, notes: list[str] | None = None) -> list[RerankCandidate]:
    """Read the pages, images and passages of a file as candidates. A plain text file is one candidate.

    Args:
        path: The path of the file. A leading `~` is expanded. The extension determines the format, and a file with an
            unknown extension is read as text.
        notes: A list that receives a note if the file was read only in part. Without it, the note is a warning.

    Returns:
        The candidates. The metadata of each has `file`, `page` (None where the format has no pages), and whichever of
        `attachment`, `sheet`, `row`, `section` and `line` apply.

    Raises:
        InputError: If the file is unreadable, corrupt or password-protected.
        LimitError: If the file exceeds a limit in docs/inputs.md.
    """
    path = os.path.expanduser(path)
    source = Source(Path(path))
    file_format = formats.get_format_or_text(path)
    if file_format is formats.TEXT:
        document = _load_plain_text(path, source)
    else:
        document = parse_file(source, file_format)

    for note in render_notes(describe_partial_read(path, document.omissions)):
        if notes is None:
            warnings.warn(note, stacklevel=2)
        else:
            notes.append(note)

    return [
        build_unit_candidate(path, unit, unit_number, len(document.units), source.file)
        for unit_number, unit in enumerate(document.units, start=1)
    ]


def _load_plain_text(path: str, source: Source) -> ParsedFile:
    """Load a text file as a single unit, without splitting it into passages."""
    if os.path.isfile(path):
        max_bytes = _MAX_BYTES_PER_CHARACTER * limits.MAX_TEXT_CHARACTERS
        limits.check_limit(f"{path}, as text,", os.path.getsize(path), max_bytes, "bytes")

    text_part, *warning_parts = parse_parts(source, formats.TEXT)
    unit = Unit(str(text_part.value), {})
    return ParsedFile([unit], [str(part.value) for part in warning_parts])


def open_pdf_page(source: Source, page_number: object) -> PdfPage:
    """Open a page of the PDF in `source`, after validating the user's `page_number`."""
    page_count = count_pages(source)
    if (
        isinstance(page_number, bool)
        or not isinstance(page_number, Integral)
        or not 1 <= int(page_number) <= page_count
    ):
        raise InputError(f"{source.name} has no page {page_number!r}. Pass an integer from 1 to {page_count}.")
    return PdfPage(source, int(page_number))


def build_unit_candidate(
    path: StrPath, unit: Unit, unit_number: int, unit_count: int, file_version: FileVersion | None = None
) -> RerankCandidate:
    """Build the candidate for one unit of a file.

    Args:
        path: The file's path, as the identifier and the metadata show it.
        unit: The page, image or passage.
        unit_number: Its position among the file's units, counted from 1.
        unit_count: The number of units in the file.
        file_version: The version that was read, if the file is on disk.
    """
    file_name = os.fspath(path)
    content, location = unit
    identifier = _build_identifier(file_name, unit, unit_number, unit_count)
    metadata = {"file": file_name, "page": None, **location}
    if isinstance(content, str):
        return RerankCandidate(identifier, MultimodalInput(content, _file=file_version), metadata)
    return RerankCandidate(identifier, content, metadata)


def _build_identifier(file_name: str, unit: Unit, unit_number: int, unit_count: int) -> str:
    content, location = unit
    # A slide's units have a page number too, but several of them may share it.
    is_paged_file = isinstance(content, PdfPage) or formats.find_format(file_name) is formats.IMAGE
    if is_paged_file and location.keys() == {"page"}:
        return f"{file_name}#page={location['page']}"
    if unit_count == 1:
        return file_name

    fragment_key = "passage" if isinstance(content, str) else "picture"
    return f"{file_name}#{fragment_key}={unit_number}"


def format_file_location(metadata: Mapping[str, Any]) -> str:
    """Format a candidate's file and its location in that file, except for the page number."""
    file_name = str(metadata["file"])
    keys = [key for key in _LOCATION_KEYS if key in metadata]
    if not keys:
        return file_name
    if keys == ["line"]:
        return f"{file_name}:{metadata['line']}"

    location = ", ".join(f"{key} {metadata[key]}" for key in keys)
    return f"{file_name} ({location})"
