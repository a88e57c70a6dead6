"""Parses OpenDocument texts and presentations, and the objects that are anchored on a spreadsheet's sheets."""

import posixpath
import zipfile
from collections.abc import Iterator
from typing import Any

from sightrank.documents.parsers import Location, Part, PartType
from sightrank.documents.parsers.package import get_attribute, get_tag, open_archive, parse_xml
from sightrank.documents.parsers.rows import Row, TableLayout, has_empty_cells, parse_span

_IGNORED_TAGS = {
    "tracked-changes",
    "page-number",
    "creator",
    "date",
    "creator-initials",
    "note-citation",
    "desc",
    "title",
}
_FIELD_TAGS = ("date", "title")  # visible fields in the text namespace, and metadata in any other
_ANCHORED_TAGS = {"annotation", "note", "frame", "custom-shape"}  # inside a paragraph, but not part of its sentence
_WHITESPACE_BY_TAG = {"s": " ", "tab": " ", "line-break": "\n"}
_ROW_GROUP_TAGS = {"table-header-rows", "table-rows", "table-row-group"}
_MAX_COLUMNS = 16384


def parse_text_document(data: bytes) -> Iterator[Part]:
    """Yield the parts of the body, and then those of the headers and footers."""
    archive = open_archive(data)
    yield from _parse_element(archive, _read_body(archive), {})
    if "styles.xml" in archive.NameToInfo:
        for master_page in parse_xml(archive.read("styles.xml")).iter("{*}master-page"):
            yield from _parse_element(archive, master_page, {"section": "headers and footers"})


def parse_presentation(data: bytes) -> Iterator[Part]:
    """Yield the parts of each slide, with the slide's number as their page."""
    archive = open_archive(data)
    slides = _read_body(archive).iterfind("*/{*}page")
    for slide_number, slide in enumerate(slides, start=1):
        yield from _parse_element(archive, slide, {"page": slide_number})


def parse_sheet_objects(archive: zipfile.ZipFile) -> Iterator[Part]:
    """Yield the images, charts and comments of a spreadsheet."""
    content = archive.read("content.xml")
    if b":frame " not in content and b":annotation" not in content:  # building a large sheet's tree is expensive
        return

    for sheet in parse_xml(content).iterfind("{*}body/*/{*}table"):
        for element in sheet.iter("{*}frame", "{*}annotation"):
            yield from _parse_element(archive, element, {"sheet": get_attribute(sheet, "name")})


def _read_body(archive: zipfile.ZipFile) -> Any:
    return parse_xml(archive.read("content.xml")).find("{*}body")


def _parse_element(archive: zipfile.ZipFile, element: Any, location: Location) -> Iterator[Part]:
    """Yield the parts of `element`. A heading mutates `location`, so that it applies to all later parts."""
    tag = get_tag(element)
    children: list[Any] = []
    if tag in ("p", "h"):
        paragraph = _read_inline_text(element, anchored_elements=children).strip()
        if tag == "h" and paragraph and "page" not in location:
            location["section"] = paragraph
        yield Part(PartType.TEXT, paragraph, dict(location))
    elif tag == "table":
        yield from _parse_table(archive, element, location)
    elif tag == "frame":
        children = _select_frame_content(element)
    elif tag == "image" and _get_linked_path(element) in archive.NameToInfo:
        yield Part(PartType.IMAGE, archive.read(_get_linked_path(element)), dict(location))
    elif tag == "object" and f"{_get_linked_path(element)}/content.xml" in archive.NameToInfo:
        yield Part(PartType.TEXT, _read_object_text(archive, _get_linked_path(element)), dict(location))
    elif tag == "object-ole":
        yield Part(PartType.WARNING, "it embeds an object of another program", {})
    elif tag not in _IGNORED_TAGS:
        children = list(element)

    for child in children:
        yield from _parse_element(archive, child, location)


def _parse_table(archive: zipfile.ZipFile, table: Any, location: Location) -> Iterator[Part]:
    rows, anchored_elements_by_row = _read_table(table)
    layout = TableLayout(rows)
    for row, anchored_elements in zip(rows, anchored_elements_by_row, strict=True):
        for line in layout.format_row(row):
            yield Part(PartType.TEXT, line, dict(location))
        for element in anchored_elements:
            yield from _parse_element(archive, element, location)


def _select_frame_content(frame: Any) -> list[Any]:
    """Return the children to parse. A frame can store several representations of the same content."""
    for path in ("{*}table", "{*}object"):  # a table or a chart is saved with a preview image
        content = frame.find(path)
        if content is not None:
            return [content]

    images = frame.findall("{*}image")
    if images:
        return [images[-1]]  # a vector image is followed by its bitmap
    return list(frame)


def _get_linked_path(element: Any) -> str:
    return posixpath.normpath(get_attribute(element, "href"))


def _read_object_text(archive: zipfile.ZipFile, object_directory: str) -> str:
    """Return the text of an embedded OpenDocument object, such as a chart."""
    paragraphs = parse_xml(archive.read(f"{object_directory}/content.xml")).iter("{*}p")
    return " ".join(_read_inline_text(paragraph, anchored_elements=[]) for paragraph in paragraphs)


def _read_inline_text(element: Any, anchored_elements: list[Any]) -> str:
    """Return the text of `element`, and append the descendants that are parsed separately to `anchored_elements`."""
    fragments = [element.text or ""]
    for child in element:
        tag = get_tag(child)
        if tag in _ANCHORED_TAGS or (tag == "table" and _needs_alignment(child)):
            anchored_elements.append(child)
        elif tag not in _IGNORED_TAGS or (tag in _FIELD_TAGS and ":text:" in child.tag):
            fragments.append(_WHITESPACE_BY_TAG.get(tag, ""))
            fragments.append(_read_inline_text(child, anchored_elements))
            if tag == "p":
                fragments.append(" ")
        fragments.append(child.tail or "")
    return "".join(fragments)


def _needs_alignment(table: Any) -> bool:
    rows, _ = _read_table(table)
    return has_empty_cells(rows)


def _read_table(table: Any) -> tuple[list[Row], list[list[Any]]]:
    """Return the rows and, for each row, the elements anchored in it. Each covered cell has an element."""
    rows = []
    anchored_elements_by_row = []
    for row_element in _iterate_rows(table):
        row: Row = {}
        anchored_elements: list[Any] = []
        column = 0
        for cell in row_element:
            repeat_count = parse_span(get_attribute(cell, "number-columns-repeated"), _MAX_COLUMNS)
            cell_text = _read_inline_text(cell, anchored_elements).strip()
            if cell_text:
                row |= dict.fromkeys(range(column, column + repeat_count), cell_text)
            column += repeat_count
        rows.append(row)
        anchored_elements_by_row.append(anchored_elements)
    return rows, anchored_elements_by_row


def _iterate_rows(element: Any) -> Iterator[Any]:
    for child in element:
        if get_tag(child) == "table-row":
            yield child
        elif get_tag(child) in _ROW_GROUP_TAGS:
            yield from _iterate_rows(child)
