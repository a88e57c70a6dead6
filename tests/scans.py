"""Builds images of text and scanned PDFs, and opens them as the ranker does."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

from sightrank import pdf_pages
from sightrank.documents import ocr
from sightrank.documents.inputs import parse_content
from sightrank.documents.lazy_image import LazyImage
from sightrank.documents.pdf import PdfPage

WARRANTY_TEXT = (
    "The engineer replaced the vessel of the boiler.\nIts warranty lasts seven years,\nand the keeper holds this page."
)


def draw_text(image, text, position, font=None):
    font = font or ImageFont.load_default(26)
    ImageDraw.Draw(image).multiline_text(position, text, "black", font, spacing=14)


def build_text_image(text=WARRANTY_TEXT, font=None):
    image = Image.new("RGB", (850, 600), "white")
    draw_text(image, text, (60, 60), font)
    return image


def build_photo(seed):
    """Build a smooth random texture, which has neither text nor flat colors."""
    colors = np.random.default_rng(seed).integers(0, 256, (60, 80, 3), np.uint8)
    return Image.fromarray(colors).resize((800, 600), Image.Resampling.BICUBIC)


def write_scanned_pdf(path, image, footer=""):
    """Write a PDF whose page is `image`, with only `footer` in its text layer."""
    canvas = Canvas(str(path), pagesize=image.size)
    canvas.drawImage(ImageReader(image), 0, 0)
    canvas.drawString(40, 20, footer)
    canvas.save()
    return path


def open_image(value) -> LazyImage:
    return parse_content(value, "test").images[0]


def open_first_page(pdf_path) -> PdfPage:
    return pdf_pages(pdf_path)[0].content


def load_pixels(value):
    return np.asarray(open_image(value).load(), dtype=int)


def forbid_ocr(monkeypatch):
    monkeypatch.setattr(ocr, "recognize_lines", lambda *_: pytest.fail("OCR ran, although its result was not needed."))
