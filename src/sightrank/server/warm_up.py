"""Does the work of a server's first request before it listens."""

import io

from PIL import Image, ImageDraw, ImageFont

from sightrank.documents.files import open_pdf_page
from sightrank.documents.source import Source
from sightrank.reranker import Reranker
from sightrank.storage.levels import keep_in_memory

_QUERY = "When does the garden open?"
_PASSAGE = "The garden opens at nine in the morning.\nIt closes at six, and at four in winter."
_PAGE_SIZE_PIXELS = (640, 360)
_TEXT_POSITION_PIXELS = (40, 40)
_FONT_SIZE_PIXELS = 24


def warm_up_reranker(reranker: Reranker) -> None:
    """Load and run every local model that the reranker's effort may need. A model server is not contacted.

    Raises:
        ModelError: A model can't be downloaded, loaded or run.
    """
    reranker.fetch()
    if not reranker.is_local:
        return

    # `fetch` leaves the PDF parser's process, OCR and the ranking's own imports to their first use.
    page = open_pdf_page(Source(_build_scanned_pdf(), "the warm-up page"), 1)
    with keep_in_memory():  # a result in the disk cache would make the next start skip this work
        reranker.rank(_QUERY, [page, _PASSAGE], top_k=1)


def _build_scanned_pdf() -> bytes:
    """Build a PDF with one page, whose text is in an image."""
    image = Image.new("RGB", _PAGE_SIZE_PIXELS, "white")
    font = ImageFont.load_default(_FONT_SIZE_PIXELS)
    ImageDraw.Draw(image).multiline_text(_TEXT_POSITION_PIXELS, _PASSAGE, fill="black", font=font)
    buffer = io.BytesIO()
    image.save(buffer, "PDF")
    return buffer.getvalue()
