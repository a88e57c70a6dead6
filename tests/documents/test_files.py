"""`pdf_pages` and `read_file` build candidates from files."""

import pytest
from samples import write_pdf

from sightrank import InputError, LimitError, pdf_pages, read_file
from sightrank._util import limits
from sightrank.text.normalization import normalize_text


def test_pdf_pages_returns_requested_pages_with_metadata(tmp_path):
    path = write_pdf(tmp_path / "résumé 1.pdf", ["one", "two", "three"])

    pages = pdf_pages(path, [3, 1])

    assert [page.content.text for page in pages] == ["three", "one"]
    assert [page.metadata for page in pages] == [{"file": str(path), "page": 3}, {"file": str(path), "page": 1}]


def test_pdf_pages_have_distinct_identifiers_without_pdf_extension(tmp_path):
    path = write_pdf(tmp_path / "upload", ["one", "two"])

    pages = pdf_pages(path)

    assert [page.identifier for page in pages] == [f"{path}#page=1", f"{path}#page=2"]


def test_pdf_pages_rejects_page_zero(tmp_path):
    path = write_pdf(tmp_path / "report.pdf", ["one", "two", "three"])

    with pytest.raises(InputError, match="no page 0"):
        pdf_pages(path, [0])


def test_pdf_pages_rejects_encrypted_file(tmp_path):
    path = write_pdf(tmp_path / "locked.pdf", ["secret"], encrypt="word")

    with pytest.raises(InputError, match=r"locked\.pdf needs a password"):
        pdf_pages(path)


def test_pdf_pages_rejects_corrupt_file(tmp_path):
    path = tmp_path / "corrupt.pdf"
    path.write_bytes(b"%PDF-1.4 and nothing more")

    with pytest.raises(InputError, match=r"corrupt\.pdf is not a readable PDF"):
        pdf_pages(path)


def test_pdf_pages_rejects_file_over_page_limit(tmp_path):
    path = write_pdf(tmp_path / "long.pdf", [""] * 5001)

    with pytest.raises(LimitError, match="5,001 pages"):
        pdf_pages(path)


def test_read_file_rejects_file_over_size_limit(tmp_path):
    path = tmp_path / "huge.png"
    with path.open("wb") as file:
        file.truncate(limits.MAX_FILE_BYTES + 1)

    with pytest.raises(LimitError, match="bytes"):
        read_file(path)


def test_read_file_rejects_text_over_length_limit(tmp_path):
    path = tmp_path / "long.txt"
    path.write_bytes(b"a " * 2_000_001)

    with pytest.raises(LimitError, match="as text"):
        read_file(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_read_file_decodes_unicode_text(tmp_path, encoding):
    path = tmp_path / "menu.txt"
    path.write_bytes("café\r\nau lait\r\n".encode(encoding))

    candidates = read_file(path)

    assert normalize_text(candidates[0].content.text) == "café\nau lait"


def test_read_file_decodes_windows_code_page_with_note(tmp_path):
    path = tmp_path / "menu.txt"
    path.write_bytes("one\ncafé".encode("cp1252"))
    notes = []

    candidates = read_file(path, notes)

    assert candidates[0].content.text == "one\ncafé"
    assert "a guess" in notes[0]
