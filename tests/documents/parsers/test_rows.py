"""A table's values stay in their columns, in every format."""

from collections import defaultdict

import pytest
from parser_samples import (
    LEDGER,
    LEDGER_LINES,
    MERGED_LINES,
    MERGED_TABLE,
    read_paragraphs,
    read_passages,
    split_cells,
    write_table,
)

from sightrank.documents.passages import MAX_PASSAGE_LENGTH

FULL_TABLE = [["Name", "Debit", "Credit"], ["Acme", "1|2", "500"]]


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "docx", "pptx", "html", "eml"])
def test_empty_cells_keep_their_columns(tmp_path, suffix):
    path = write_table(tmp_path / f"ledger.{suffix}", LEDGER)

    assert read_paragraphs(path) == LEDGER_LINES


@pytest.mark.parametrize("suffix", ["xlsx", "docx", "pptx"])
def test_merged_cells_shift_no_value(tmp_path, suffix):
    path = write_table(tmp_path / f"merged.{suffix}", MERGED_TABLE)

    assert read_paragraphs(path) == MERGED_LINES


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "docx", "html"])
def test_table_without_empty_cells_is_not_escaped(tmp_path, suffix):
    path = write_table(tmp_path / f"full.{suffix}", FULL_TABLE)

    assert read_passages(path) == ["Name | Debit | Credit\n\nAcme | 1|2 | 500"]


def test_slide_table_without_empty_cells_has_one_line_per_cell(tmp_path):
    path = write_table(tmp_path / "full.pptx", FULL_TABLE)

    assert read_passages(path) == ["Name\nDebit\nCredit\nAcme\n1|2\n500"]


def test_unused_columns_are_omitted(tmp_path):
    empty_cells = [""] * 3000
    rows = [["", "", name, debit, *empty_cells, credit] for name, debit, credit in LEDGER]
    path = write_table(tmp_path / "offset.xlsx", rows)

    assert read_paragraphs(path) == LEDGER_LINES


def test_long_runs_of_empty_cells_are_abbreviated(tmp_path):
    header = [f"c{column}" for column in range(3000)]
    empty_cells = [""] * 2998
    path = write_table(tmp_path / "wide.csv", [header, ["a", "b"], ["a", *empty_cells, "z"]])

    assert read_paragraphs(path)[-2:] == ["a | b", "a | [2998 columns] | z"]


@pytest.mark.parametrize("suffix", ["csv", "pptx"])
def test_row_longer_than_passage_keeps_its_columns(tmp_path, suffix):
    word_count = MAX_PASSAGE_LENGTH
    rows = [["Name", "Debit", "Memo", "Credit"], ["Acme", "", "word " * word_count, "500"]]
    path = write_table(tmp_path / f"long.{suffix}", rows)

    columns_by_word = defaultdict(list)
    for line in read_paragraphs(path):
        for column, cell in enumerate(split_cells(line)):
            for word in cell.split():
                columns_by_word[word].append(column)

    assert columns_by_word["word"] == [2] * word_count
    assert columns_by_word["500"] == [3]
