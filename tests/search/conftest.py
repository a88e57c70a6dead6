import pytest
from samples import build_noise_image, build_page_text, write_pdf

from sightrank import pdf_pages


@pytest.fixture(scope="session")
def scanned_page(tmp_path_factory):
    """The image of a page about "glacierx", a word that only OCR can put into the cache directory."""
    pdf_path = write_pdf(tmp_path_factory.mktemp("scan") / "printed.pdf", [build_page_text("glacierx")])
    return pdf_pages(pdf_path)[0].content.load(1000)


@pytest.fixture(scope="session")
def mixed_docs(tmp_path_factory):
    """A directory with a PDF, a scan, a photo, a long text, a corrupt file and a hidden one. Tests don't modify it."""
    temporary_directory = tmp_path_factory.mktemp("mixed")
    directory = temporary_directory / "my files"
    (directory / "déjà").mkdir(parents=True)
    write_pdf(directory / "déjà" / "Report.PDF", [build_page_text(topic) for topic in ("moon", "harbour", "volcano")])

    printed_pdf = write_pdf(temporary_directory / "printed.pdf", [build_page_text("glacier")])
    pdf_pages(printed_pdf)[0].content.load(1000).save(directory / "scan.pdf")

    build_noise_image(0).save(directory / "sunflower.jpg")
    (directory / "notes.md").write_text("filler line\n" * 400 + "the lighthouse keeps its own time\n")
    (directory / "broken.pdf").write_bytes(b"nothing")
    (directory / ".hidden.txt").write_text("volcano")
    return directory
