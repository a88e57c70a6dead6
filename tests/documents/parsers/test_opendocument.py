"""Tables in OpenDocument files."""

import pytest
from parser_samples import build_zip, read_paragraphs


def format_cell(text, repeat_count=1):
    return f'<table-cell number-columns-repeated="{repeat_count}"><p>{text}</p></table-cell>'


@pytest.mark.parametrize(
    ("suffix", "body_template"),
    [
        ("odt", "<text>{}</text>"),
        ("odp", '<presentation><page><frame>{}<image href="p"/></frame></page></presentation>'),
    ],
    ids=["odt", "odp"],
)
def test_repeated_or_covered_cells_shift_no_value(tmp_path, suffix, body_template):
    table = (
        f"<table><table-header-rows><table-row>{''.join(map(format_cell, 'ABCD'))}</table-row></table-header-rows>"
        f"<table-row>{format_cell('', 3)}{format_cell('1')}{format_cell('', 16000)}</table-row>"
        f"<table-row>{format_cell('2', 2)}<covered-table-cell/>{format_cell('3')}</table-row></table>"
    )
    path = tmp_path / f"table.{suffix}"
    path.write_bytes(build_zip({"content.xml": f"<document><body>{body_template.format(table)}</body></document>"}))

    assert read_paragraphs(path) == ["A | B | C | D", "| | | 1", "2 | 2 | | 3"]
