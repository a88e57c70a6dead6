"""Joining paragraphs into passages."""

import pytest
from parser_samples import read_passages, split_cells, write_table


@pytest.mark.parametrize(
    "header", [["Name", "Debit", "Credit"], ["", "Debit", "Credit"]], ids=["full-header", "empty-corner"]
)
def test_passages_repeat_header_instead_of_title(tmp_path, header):
    data_rows = [["Acme", "1", "2"], ["Acme", "", "500"]] * 200
    path = write_table(tmp_path / "long.csv", [["Ledger", "", "2026"], header, *data_rows])

    later_passages = read_passages(path)[1:]

    assert later_passages
    for passage in later_passages:
        first_line, *lines = passage.split("\n\n")
        assert split_cells(first_line) == header
        assert set(lines) == {"Acme | 1 | 2", "Acme | | 500"}
