"""CSV dialects, and limits on spreadsheets."""

import openpyxl
import pytest
from parser_samples import read_units

from sightrank import InputError, read_file

PRICE_ROWS = [["Name", "Preis"], ["Wärmepumpe, groß", "12 €"], ["Prüfung", "3"]]

parametrize_dialects = pytest.mark.parametrize(
    ("delimiter", "encoding", "directive"),
    [(",", "utf-8", ""), (";", "cp1252", ""), ("\t", "utf-16", ""), (";", "utf-8-sig", "sep=;\r\n")],
    ids=["comma-utf-8", "semicolon-cp1252", "tab-utf-16", "directive-utf-8-sig"],
)


def write_price_csv(path, delimiter, encoding, directive):
    """Write PRICE_ROWS and a final empty row, as a spreadsheet application does."""
    text = directive
    for row in [*PRICE_ROWS, ["", ""]]:
        cells = [f'"{cell}"' if delimiter in cell else cell for cell in row]
        text += delimiter.join(cells) + "\r\n"
    path.write_bytes(text.encode(encoding))
    return path


@parametrize_dialects
def test_csv_dialect_is_detected(tmp_path, delimiter, encoding, directive):
    path = write_price_csv(tmp_path / "a.csv", delimiter, encoding, directive)

    assert read_units(path) == [("Name | Preis Wärmepumpe, groß | 12 € Prüfung | 3", {"row": 1})]


@parametrize_dialects
def test_csv_warns_only_about_non_unicode_encoding(tmp_path, delimiter, encoding, directive):
    path = write_price_csv(tmp_path / "a.csv", delimiter, encoding, directive)
    notes = []

    read_file(path, notes)

    assert bool(notes) == (encoding == "cp1252")


def test_sheet_with_maximal_cell_range_raises_input_error(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = "first"
    workbook.active["XFD1048576"] = "last"
    workbook.save(tmp_path / "a.xlsx")

    with pytest.raises(InputError, match=r"a\.xlsx (takes more than|is not a readable spreadsheet)"):
        read_file(tmp_path / "a.xlsx")
