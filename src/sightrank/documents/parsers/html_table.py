"""Builds the cell grid of an HTML table while its page is traversed."""

from collections.abc import Mapping

from sightrank.documents.parsers import Location
from sightrank.documents.parsers.rows import Row, format_table, has_empty_cells, parse_span

_MAX_COLSPAN = 1000  # both limits are those of the HTML standard
_MAX_ROWSPAN = 65534
_MAX_DATA_CELL_LENGTH = 1000  # characters; a longer cell that has a heading is a region of a page layout
_MAX_NESTING_DEPTH = 8  # a table that contains tables nested deeper is a page layout


class HtmlTable:
    """The text of one table element, by row and column.

    Args:
        attributes: The element's attributes.
        first_part_index: The number of parts that the page yielded before the table.
        location: The location at the start of the table.
    """

    def __init__(self, attributes: Mapping[str, str | None], first_part_index: int, location: Location) -> None:
        self.first_part_index = first_part_index
        self.location = location
        self._is_presentation = attributes.get("role") in ("presentation", "none")
        self._has_header_cells = False
        self._has_page_region = False
        self._has_heading = False
        self._nesting_depth = 0
        self._rows: list[Row] = []
        self._caption_fragments: list[str] = []
        self._cell_fragments: list[str] | None = None
        self._cell_has_heading = False
        self._cell_column = 0
        self._next_column = 0
        self._last_spanned_rows: dict[int, int] = {}  # by column, the last row index that a rowspan covers

    def start_row_group(self) -> None:
        """Start a thead, tbody or tfoot, which ends every rowspan."""
        self._last_spanned_rows.clear()

    def start_row(self) -> None:
        self._rows.append({})
        self._next_column = 0

    def start_cell(self, tag: str, attributes: Mapping[str, str | None]) -> None:
        if not self._rows:
            self.start_row()

        row_index = len(self._rows) - 1
        while self._last_spanned_rows.get(self._next_column, -1) >= row_index:
            self._next_column += 1
        self._cell_column = self._next_column
        self._next_column += parse_span(attributes.get("colspan"), _MAX_COLSPAN)

        rowspan = attributes.get("rowspan")
        row_count = _MAX_ROWSPAN if rowspan == "0" else parse_span(rowspan, _MAX_ROWSPAN)
        if row_count > 1:
            for column in range(self._cell_column, self._next_column):
                self._last_spanned_rows[column] = row_index + row_count - 1

        self._has_header_cells |= tag == "th"
        self._cell_fragments = []
        self._cell_has_heading = False

    def add_text(self, text: str) -> None:
        fragments = self._caption_fragments if self._cell_fragments is None else self._cell_fragments
        fragments.append(text)

    def end_block(self, *, is_heading: bool) -> None:
        self._cell_has_heading |= is_heading
        self._has_heading |= is_heading
        self.add_text(" ")

    def end_cell(self) -> None:
        text = "".join(self._cell_fragments or ()).strip()
        self._cell_fragments = None
        if text:
            self._rows[-1][self._cell_column] = text
        if len(text) > _MAX_DATA_CELL_LENGTH and self._cell_has_heading:
            self._has_page_region = True

    def add_nested_table(self, table: HtmlTable) -> None:
        """Add the text of a table that stays inside the current cell."""
        self._nesting_depth = max(self._nesting_depth, table._nesting_depth + 1)
        if self._nesting_depth > _MAX_NESTING_DEPTH:
            return  # copying the text at every level would take quadratic time
        self.add_text(" ")
        self.add_text(" ".join(table.format_lines()))
        self.end_block(is_heading=table._has_heading)

    @property
    def needs_alignment(self) -> bool:
        """Whether it has data with empty cells. A table that lays out a page keeps its paragraphs and headings."""
        if self._is_presentation or self._nesting_depth > _MAX_NESTING_DEPTH:
            return False
        if self._has_page_region and not self._has_header_cells:
            return False
        return has_empty_cells(self._rows)

    def format_lines(self) -> list[str]:
        lines = format_table(self._rows)
        caption_words = "".join(self._caption_fragments).split()
        if caption_words:
            lines.insert(0, " ".join(caption_words))
        return lines
