"""Formats table rows as text in which each value keeps its column. Every parser uses it for its tables."""

import textwrap
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache

type Row = dict[int, str]  # the non-empty cells by column index, in column order

CELL_SEPARATOR = " | "
MAX_LINE_LENGTH = 2000  # characters; such a line fits in one passage
_MAX_TRAILING_CELLS = 16  # more empty cells than this at the end of a row are omitted
_MAX_GAP_CELLS = 200  # a longer run of empty cells is written as its count
_MAX_CELL_LENGTH = 1500  # with the longest gap before it and the trailing cells, it fits in MAX_LINE_LENGTH
_MAX_CACHED_TEMPLATES = 256
_TRAILING_CELL = " |"
_MAX_CONTENT_LENGTH = MAX_LINE_LENGTH - len(_TRAILING_CELL) * _MAX_TRAILING_CELLS


class TableLayout:
    """The columns that a table uses. A column that is empty in every row is omitted.

    Args:
        rows: For each row, the column indices of its non-empty cells.
    """

    def __init__(self, rows: Iterable[Collection[int]]) -> None:
        used_columns: set[int] = set()
        cell_counts: set[int] = set()
        for columns in rows:
            if columns:
                used_columns.update(columns)
                cell_counts.add(len(columns))
        self._positions = {column: position for position, column in enumerate(sorted(used_columns))}
        self.has_empty_cells = any(count < len(used_columns) for count in cell_counts)
        self._get_templates = lru_cache(_MAX_CACHED_TEMPLATES)(self._build_templates)

    def format_row(self, row: Row) -> list[str]:
        """Return the row's lines: none for an empty row, and several for a long row of a table with empty cells."""
        if not row:
            return []
        if not self.has_empty_cells:
            return [join_cells(row.values())]

        # Most rows are short and need no escaping, and a large sheet repeats a few patterns of empty cells.
        templates = self._get_templates(tuple(row))
        row_text = "".join(row.values())
        fits_single_line = len(templates) == 1 and len(templates[0]) + len(row_text) <= MAX_LINE_LENGTH
        if fits_single_line and "|" not in row_text and row_text.isprintable():
            return [templates[0].format(*row.values())]
        return self._align_row(row)

    def _build_templates(self, columns: tuple[int, ...]) -> list[str]:
        return self._align_row(dict.fromkeys(columns, "{}"))

    def _align_row(self, row: Row) -> list[str]:
        lines = []
        line = ""
        last_position = -1
        for position, text in self._iterate_cells(row):
            continuation = _format_gap(position - last_position - 1) + text
            is_full = len(line) + len(CELL_SEPARATOR) + len(continuation) > _MAX_CONTENT_LENGTH
            if not line:
                line = continuation
            elif is_full or position == last_position:
                lines.append(line + self._format_trailing_cells(last_position))
                line = _format_gap(position) + text
            else:
                line += CELL_SEPARATOR + continuation
            last_position = position
        lines.append(line + self._format_trailing_cells(last_position))
        return lines

    def _iterate_cells(self, row: Row) -> Iterator[tuple[int, str]]:
        """Yield each cell's position and text, without line breaks or separators. A long cell comes in fragments."""
        for column, value in row.items():
            text = " ".join(value.split()).replace("|", "¦")
            if len(text) <= _MAX_CELL_LENGTH:
                yield self._positions[column], text
            else:
                for fragment in textwrap.wrap(text, _MAX_CELL_LENGTH, break_on_hyphens=False):
                    yield self._positions[column], fragment

    def _format_trailing_cells(self, last_position: int) -> str:
        """Return the empty cells after `last_position`. A title, whose only value is in column 0, gets none."""
        cell_count = len(self._positions) - last_position - 1
        if last_position == 0 or cell_count > _MAX_TRAILING_CELLS:
            return ""
        return _TRAILING_CELL * cell_count


def _format_gap(cell_count: int) -> str:
    if cell_count > _MAX_GAP_CELLS:
        return f"[{cell_count} columns]{CELL_SEPARATOR}"
    return "| " * cell_count


def join_cells(cells: Iterable[str]) -> str:
    return CELL_SEPARATOR.join(cells)


def format_table(rows: Sequence[Row]) -> list[str]:
    layout = TableLayout(rows)
    lines = []
    for row in rows:
        lines += layout.format_row(row)
    return lines


def has_empty_cells(rows: Sequence[Row]) -> bool:
    return TableLayout(rows).has_empty_cells


def parse_span(value: str | None, maximum: int) -> int:
    """Parse an attribute that counts rows or columns. A missing or invalid value is 1."""
    try:
        span = int(value or "")
    except ValueError:
        return 1
    return min(max(span, 1), maximum)
