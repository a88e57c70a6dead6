"""Tables in web pages."""

import pytest
from parser_samples import LEDGER, LEDGER_LINES, MERGED_LINES, format_html_table, read_paragraphs

from sightrank import read_file

HEADER_ROW = "<tr><td>Name<td>Debit<td>Credit"


@pytest.fixture
def layout_page_path(tmp_path):
    """A page whose article, which has a data table, is one cell of a layout table."""
    article = f"<h1>Owls</h1><p>{'Owls hunt. ' * 100}</p><h1>Ledger</h1>{format_html_table(LEDGER)}"
    path = tmp_path / "page.html"
    path.write_text(format_html_table([["Menu", ""], ["", article]]))
    return path


@pytest.mark.parametrize(
    ("rows_html", "expected_lines"),
    [
        ("<tr><td rowspan=2>Acme<td>1<td>2<tr><td>3<td>4<tr><td colspan=2>Total<td>6", MERGED_LINES[1:]),
        (
            "<tr><td>a<td rowspan=0>b<td>c<tr><td>d<td>e<tbody><tr><td>f<td>g<td>h",
            ["a | b | c", "d | | e", "f | g | h"],
        ),
        ("<tr><td><p>Acme</p><p>Ltd</p><td><p>&nbsp;</p><td><div><h3>500</h3></div>", ["Acme Ltd | | 500"]),
        ("<tr><td>Acme<br><br>Ltd<td colspan=x><td hidden>9<td>a | b", ["Acme Ltd | | a ¦ b"]),
        ("<tr><td><table><tr><td>a<td>b</table><td><td>500", ["a ¦ b | | 500"]),
        (f"<tr><td>Acme<td>{format_html_table(LEDGER)}<td>9", ["Acme | | 9", *LEDGER_LINES]),
    ],
    ids=["spans", "row-group", "blocks", "breaks", "nested", "nested-with-empty-cells"],
)
def test_cell_markup_shifts_no_value(tmp_path, rows_html, expected_lines):
    path = tmp_path / "page.html"
    path.write_text(f"<p>Before</p><table><caption>Ledger</caption>{HEADER_ROW}{rows_html}</table>After")

    assert read_paragraphs(path) == ["Before", "Ledger", LEDGER_LINES[0], *expected_lines, "After"]


def test_layout_table_keeps_its_sections(layout_page_path):
    candidates = read_file(layout_page_path)

    assert [candidate.metadata.get("section") for candidate in candidates] == [None, "Owls", "Ledger"]


def test_data_table_inside_layout_table_keeps_its_columns(layout_page_path):
    assert read_paragraphs(layout_page_path)[-4:] == LEDGER_LINES
