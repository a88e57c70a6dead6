"""PDF content that is on no page."""

import pypdfium2
import pytest
from parser_samples import find_text_location, read_units
from samples import write_pdf, write_raw_pdf


@pytest.fixture
def xfa_form_path(tmp_path):
    xfa_xml = '<xdp xmlns:x="urn:x"><x:datasets><x:data><form><name>walrus</name></form></x:data></x:datasets></xdp>'
    catalog_entries = "/AcroForm << /XFA 5 0 R >> /NeedsRendering true"
    return write_raw_pdf(tmp_path / "form.pdf", "", objects=[("", xfa_xml)], catalog_entries=catalog_entries)


def test_portfolio_files_are_parsed(tmp_path):
    attachment_data = write_pdf(tmp_path / "inner.pdf", ["orchard"]).read_bytes()
    document = pypdfium2.PdfDocument(write_pdf(tmp_path / "cover.pdf", ["cover"]))
    document.new_attachment("inner.pdf").set_data(attachment_data)
    document.save(tmp_path / "portfolio.pdf")

    units = read_units(tmp_path / "portfolio.pdf")

    assert units == [("cover", {"page": 1}), ("orchard", {"page": 1, "attachment": "inner.pdf"})]


def test_xfa_form_data_is_extracted(xfa_form_path):
    units = read_units(xfa_form_path)

    assert find_text_location(units, "walrus") == {"section": "form data"}


def test_xfa_form_is_reported_as_partial_read(xfa_form_path):
    notes = []

    read_units(xfa_form_path, notes)

    assert "XFA" in notes[0]
