"""Tables in Word documents."""

import docx
from parser_samples import LEDGER, LEDGER_LINES, MERGED_LINES, MERGED_TABLE, fill_table, read_paragraphs


def test_legacy_word_table_keeps_its_columns(tmp_path, convert_with_libreoffice):
    document = docx.Document()
    for rows in (LEDGER, MERGED_TABLE):
        fill_table(document.add_table(len(rows), 3), rows)
        document.add_paragraph()
    document.save(tmp_path / "tables.docx")

    path = convert_with_libreoffice(tmp_path / "tables.docx", "doc")

    assert read_paragraphs(path) == LEDGER_LINES + MERGED_LINES


def test_nested_word_table_keeps_its_columns(tmp_path):
    document = docx.Document()
    outer_cell = document.add_table(1, 1).cell(0, 0)
    fill_table(outer_cell.add_table(4, 3), LEDGER)
    document.save(tmp_path / "nested.docx")

    assert read_paragraphs(tmp_path / "nested.docx") == LEDGER_LINES


def test_table_in_word_header_keeps_its_columns(tmp_path):
    document = docx.Document()
    fill_table(document.sections[0].header.add_table(4, 3, 10**6), MERGED_TABLE)
    document.save(tmp_path / "header.docx")

    assert read_paragraphs(tmp_path / "header.docx") == MERGED_LINES
