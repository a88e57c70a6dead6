"""Parses HTML with Lexbor."""

import base64
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from selectolax.lexbor import LexborHTMLParser

from sightrank.documents.parsers import Location, Part, PartType
from sightrank.documents.parsers.encoding import decode_text
from sightrank.documents.parsers.html_table import HtmlTable
from sightrank.documents.parsers.rows import join_cells

_IGNORED_TAGS = {"script", "style", "template", "noscript", "iframe", "-comment"}
_HEADING_TAGS = {"h1", "h2", "h3", "h4", "h5", "h6"}
_BLOCK_TAGS = _HEADING_TAGS | set(
    """address article aside blockquote body caption dd details div dl dt fieldset figcaption figure footer form header
    hr li main nav ol option p pre section summary table title tr ul""".split()  # noqa: SIM905
)
_PREFIXES_BY_TAG = {"br": "\n", "button": " ", "label": " ", "text": " "}
_CELL_TAGS = {"td", "th"}
_ROW_GROUP_TAGS = {"thead", "tbody", "tfoot"}
_CELL_START = "\0"  # a marker among the fragments of a paragraph
_HIDDEN_STYLE = re.compile(r"display\s*:\s*none", re.IGNORECASE)
_WHITESPACE = re.compile(r"\s+")


def parse_web_page(data: bytes) -> Iterator[Part]:
    """Decode an HTML file and yield its parts."""
    text, warnings = decode_text(data)
    yield from parse_html(text)
    yield from warnings


def parse_html(html: str) -> list[Part]:
    """Return the visible paragraphs and the inline images, with the latest heading as their section."""
    tree = LexborHTMLParser(html)
    if tree.css_first('meta[name="generator"][content="sightrank"]'):
        return []  # sightrank's reports repeat their queries and results, so they would match those queries

    reader = _PageReader()
    # Nodes to visit, and the tags of elements to close. A page may nest too deeply for recursion.
    stack: list[Any] = [tree.root]
    while stack:
        node = stack.pop()
        if isinstance(node, str):
            reader.end_element(node)
        elif node.tag == "-text":
            reader.add_text(_WHITESPACE.sub(" ", node.text_content or ""))
        elif node.tag not in _IGNORED_TAGS:
            attributes = node.attributes
            if _is_hidden(attributes):
                continue
            reader.start_element(node.tag, attributes)
            stack.append(node.tag)
            children = list(node.iter(include_text=True))
            stack += reversed(children)
    return reader.parts


class _PageReader:
    """The state of one traversal of a page. The paragraphs of a table with empty cells are replaced by its rows."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self._location: Location = {}
        self._fragments: list[str] = []  # of the current paragraph
        self._open_tables: list[HtmlTable] = []
        self._aligned_part_ids: set[int] = set()  # the id() of each part that is a row of a table with empty cells

    def add_text(self, text: str) -> None:
        self._fragments.append(text)
        if self._open_tables:
            self._open_tables[-1].add_text(text)

    def start_element(self, tag: str, attributes: dict[str, str | None]) -> None:
        if tag in _BLOCK_TAGS:
            self._end_paragraph(is_heading=False)
        if tag in _CELL_TAGS:
            self._fragments.append(_CELL_START)
        elif tag in _PREFIXES_BY_TAG:
            self.add_text(_PREFIXES_BY_TAG[tag])
        elif tag == "img":
            self._add_image(attributes)

        if tag == "table":
            self._open_tables.append(HtmlTable(attributes, len(self.parts), self._location))
        elif self._open_tables:
            table = self._open_tables[-1]
            if tag in _CELL_TAGS:
                table.start_cell(tag, attributes)
            elif tag == "tr":
                table.start_row()
            elif tag in _ROW_GROUP_TAGS:
                table.start_row_group()
            elif tag in _BLOCK_TAGS:
                table.add_text(" ")

    def end_element(self, tag: str) -> None:
        if tag in _BLOCK_TAGS:
            self._end_paragraph(is_heading=tag in _HEADING_TAGS)
        if not self._open_tables:
            return
        if tag == "table":
            self._end_table()
        elif tag in _CELL_TAGS:
            self._open_tables[-1].end_cell()
        elif tag in _BLOCK_TAGS:
            self._open_tables[-1].end_block(is_heading=tag in _HEADING_TAGS)

    def _add_image(self, attributes: dict[str, str | None]) -> None:
        self.add_text(f" {attributes.get('alt') or ''} ")
        media_type, _, base64_data = (attributes.get("src") or "").partition(";base64,")
        if media_type.startswith("data:image/"):
            with suppress(ValueError):
                self.parts.append(Part(PartType.IMAGE, base64.b64decode(base64_data), self._location))

    def _end_paragraph(self, *, is_heading: bool) -> None:
        cells = "".join(self._fragments).split(_CELL_START)
        self._fragments.clear()
        text = join_cells(filter(str.strip, cells)).strip()
        if not text:
            return
        if is_heading:
            self._location = {"section": " ".join(text.split())}
        self.parts.append(Part(PartType.TEXT, text, self._location))

    def _end_table(self) -> None:
        table = self._open_tables.pop()
        if not table.needs_alignment:
            if self._open_tables:
                self._open_tables[-1].add_nested_table(table)
            return

        # Images, and the rows of nested tables with empty cells, follow the rows of this table.
        retained_parts = [
            part
            for part in self.parts[table.first_part_index :]
            if part.part_type is not PartType.TEXT or id(part) in self._aligned_part_ids
        ]
        row_parts = [Part(PartType.TEXT, line, table.location) for line in table.format_lines()]
        self._aligned_part_ids.update(map(id, row_parts))
        self.parts[table.first_part_index :] = row_parts + retained_parts


def _is_hidden(attributes: dict[str, str | None]) -> bool:
    return "hidden" in attributes or bool(_HIDDEN_STYLE.search(attributes.get("style") or ""))
