"""Parses Office Open XML slides, and the notes, comments, charts, diagrams and images that relationships point to.

Third-party converters drop the slide number, or the sheet that an image is on. OOXML calls each file in a package a
part. Here it is a member, to distinguish it from a `Part` of the parser's output.
"""

import posixpath
import zipfile
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

from lxml import etree

from sightrank.documents.parsers import Location, Part, PartType
from sightrank.documents.parsers.package import get_attribute, get_tag, open_archive, parse_xml
from sightrank.documents.parsers.rows import Row, format_table, has_empty_cells

_TEXT_RELATIONSHIP_TYPES = ("notesSlide", "comments", "threadedComment", "chart", "chartEx", "diagramData", "drawing")
_EMBEDDED_FILE_TYPES = ("package", "oleObject")
_TEXT_TAGS = ("t", "v", "text")
_SEPARATORS_BY_TAG = {"p": "\n", "text": "\n", "br": "\n", "v": " ", "tab": " "}
_CONTENT_CONTROL_TAGS = ("sdt", "sdtContent", "customXml")


class _Relationship(NamedTuple):
    type_name: str  # the last segment of the type's URI
    target_path: str


def parse_presentation(data: bytes) -> Iterator[Part]:
    """Yield the text and the related content of each slide, with the slide's number as its page."""
    archive = open_archive(data)
    for slide_number, (_, slide_path) in enumerate(iterate_main_entries(archive, "sldId"), start=1):
        if slide_path is None:
            yield Part(PartType.WARNING, f"slide {slide_number} is missing", {})
        else:
            yield from _read_text_parts(archive, slide_path, {"page": slide_number})
            yield from parse_related_members(archive, slide_path, {"page": slide_number})


def find_main_member(archive: zipfile.ZipFile) -> str:
    """Return the path of the package's document, presentation or workbook."""
    for relationship in _read_relationships(archive, "").values():
        if relationship.type_name == "officeDocument":
            return relationship.target_path
    raise ValueError("it is a ZIP archive with no Office document inside")


def iterate_main_entries(archive: zipfile.ZipFile, tag: str) -> Iterator[tuple[Any, str | None]]:
    """Yield the main member's slide or sheet elements in order, each with its member's path, or None if missing."""
    main_path = find_main_member(archive)
    relationships = _read_relationships(archive, main_path)
    for entry in parse_xml(archive.read(main_path)).iterfind(f"*/{{*}}{tag}"):
        relationship_ids = (value for name, value in entry.items() if name.endswith("}id"))
        relationship = relationships.get(next(relationship_ids, ""))
        yield entry, relationship.target_path if relationship else None


def parse_related_members(
    archive: zipfile.ZipFile,
    member_path: str,
    location: Location,
    *,
    text_types: Collection[str] = _TEXT_RELATIONSHIP_TYPES,
    include_images: bool = True,
) -> Iterator[Part]:
    """Yield the text, images and embedded files that are reachable from `member_path`, in breadth-first order.

    Only the relationships whose type is in `text_types` are read as text and followed further.
    """
    visited_paths = {member_path}
    pending_paths = deque([member_path])
    while pending_paths:
        parent_path = pending_paths.popleft()
        is_chart = "/charts/" in parent_path  # a chart's embedded workbook duplicates its data
        for type_name, path in _read_relationships(archive, parent_path).values():
            if path in visited_paths:
                continue
            visited_paths.add(path)

            if type_name in text_types:
                yield from _read_text_parts(archive, path, location)
                pending_paths.append(path)
            elif type_name == "image" and include_images:
                yield Part(PartType.IMAGE, archive.read(path), location)
            elif type_name in _EMBEDDED_FILE_TYPES and not is_chart:
                yield Part(PartType.FILE, archive.read(path), location | {"attachment": posixpath.basename(path)})


def _read_relationships(archive: zipfile.ZipFile, member_path: str) -> dict[str, _Relationship]:
    """Return the member's relationships by ID, except those whose target is external or missing."""
    directory, file_name = posixpath.split(member_path)
    relationships_path = posixpath.join(directory, "_rels", f"{file_name}.rels")
    if relationships_path not in archive.NameToInfo:
        return {}

    relationships = {}
    for element in parse_xml(archive.read(relationships_path)).iterfind("{*}Relationship"):
        absolute_path = posixpath.join("/", directory, unquote(element.get("Target", "")))
        target_path = posixpath.normpath(absolute_path).lstrip("/")
        if element.get("TargetMode") != "External" and target_path in archive.NameToInfo:
            type_name = element.get("Type", "").rpartition("/")[2]
            relationships[element.get("Id")] = _Relationship(type_name, target_path)
    return relationships


def _read_text_parts(archive: zipfile.ZipFile, member_path: str, location: Location) -> list[Part]:
    root = parse_xml(archive.read(member_path))
    # A Fallback duplicates its Choice, and a chart's numbers and formulas are meaningless without its rendering.
    etree.strip_elements(root, "{*}Fallback", "{*}numCache", "{*}f")
    return [Part(PartType.TEXT, paragraph, location) for paragraph in _read_paragraphs(root)]


def _read_paragraphs(root: Any) -> list[str]:
    """Return a paragraph for each row of a table with empty cells, and one for all the text between such tables."""
    paragraphs: list[str] = []
    fragments: list[str] = []
    walker = etree.iterwalk(root, events=("start",))
    for _, element in walker:
        tag = get_tag(element)
        if tag == "tbl":
            rows = _read_table(element)
            if has_empty_cells(rows):
                paragraphs.append("".join(fragments))
                paragraphs += format_table(rows)
                fragments.clear()
                walker.skip_subtree()
        elif tag in _TEXT_TAGS and get_attribute(element.getparent(), "type") != "slidenum":
            fragments.append(element.text or "")
        fragments.append(_SEPARATORS_BY_TAG.get(tag, ""))

    paragraphs.append("".join(fragments))
    return paragraphs


def _read_table(table: Any) -> list[Row]:
    """Return the rows. A slide has an element for each covered cell, while Word uses gridSpan and gridBefore."""
    rows = []
    for row_element in _iterate_children(table, "tr"):
        row: Row = {}
        column = _read_span(row_element, "{*}trPr/{*}gridBefore", default=0)
        for cell in _iterate_children(row_element, "tc"):
            text = " ".join(_read_paragraphs(cell)).strip()
            if text:
                row[column] = text
            column += _read_span(cell, "{*}tcPr/{*}gridSpan", default=1)
        rows.append(row)
    return rows


def _iterate_children(element: Any, tag: str) -> Iterator[Any]:
    """Yield the children with `tag`, including those that a content control wraps."""
    for child in element:
        if get_tag(child) == tag:
            yield child
        elif get_tag(child) in _CONTENT_CONTROL_TAGS:
            yield from _iterate_children(child, tag)


def _read_span(element: Any, path: str, default: int) -> int:
    span_element = element.find(path)
    value = "" if span_element is None else get_attribute(span_element, "val")
    return int(value) if value.isdecimal() else default
