"""PDF pages are rendered as a viewer displays them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pypdfium2
import pytest
from reportlab.pdfgen.canvas import Canvas
from samples import write_pdf
from scans import load_pixels, open_first_page

from sightrank import pdf_pages
from sightrank.documents.lazy_image import PAPER_PIXEL_BUDGET


def write_form(path, field_value):
    canvas = Canvas(str(path))
    canvas.acroForm.textfield(name="answer", value=field_value, x=50, y=700, width=400, fontSize=24, borderWidth=0)
    canvas.showPage()
    canvas.save()
    return path


def count_dark_pixels(pdf_path):
    pixels = load_pixels(open_first_page(pdf_path))
    return (pixels.max(axis=2) < 100).sum()


def render_page(candidate):
    return candidate.content.load(200).tobytes()


@pytest.fixture
def poster_page(tmp_path):
    return open_first_page(write_pdf(tmp_path / "poster.pdf", ["big"], size=(14400, 10000)))


@pytest.fixture
def rotated_page(tmp_path):
    document = pypdfium2.PdfDocument(write_pdf(tmp_path / "portrait.pdf", ["rotated"]))
    document[0].set_rotation(90)
    document.save(tmp_path / "rotated.pdf")
    return open_first_page(tmp_path / "rotated.pdf")


@pytest.fixture
def cropped_page(tmp_path):
    document = pypdfium2.PdfDocument(write_pdf(tmp_path / "uncropped.pdf", ["visible" + "\n" * 15 + "hidden"]))
    document[0].set_cropbox(0, 592, 400, 792)
    document.save(tmp_path / "cropped.pdf")
    return open_first_page(tmp_path / "cropped.pdf")


def test_filled_form_field_is_rendered(tmp_path):
    filled_form = write_form(tmp_path / "filled.pdf", "FORTY TWO")
    empty_form = write_form(tmp_path / "empty.pdf", "")

    assert count_dark_pixels(filled_form) > count_dark_pixels(empty_form) + 1000


def test_large_page_is_rendered_at_pixel_budget(poster_page):
    pixel_count = np.prod(poster_page.load().size)

    assert pixel_count == pytest.approx(PAPER_PIXEL_BUDGET, rel=0.01)


def test_page_is_rendered_at_requested_side(poster_page):
    assert max(poster_page.load(1024).size) == 1024


def test_rotated_page_has_rotated_size(rotated_page):
    width, height = rotated_page.size
    pixels = rotated_page.load()

    assert width > height
    assert pixels.width > pixels.height


def test_rotated_page_keeps_text(rotated_page):
    assert rotated_page.text == "rotated"


def test_cropped_page_renders_only_crop_box(cropped_page):
    assert cropped_page.load(400).size == (400, 200)


def test_cropped_page_omits_text_outside_crop_box(cropped_page):
    assert cropped_page.text == "visible"


def test_concurrent_rendering_matches_serial_rendering(tmp_path):
    pages = []
    for index in range(6):
        pages += pdf_pages(write_pdf(tmp_path / f"{index}.pdf", [f"{index} a", f"{index} b"]))
    serial_renderings = [render_page(page) for page in pages]

    with ThreadPoolExecutor(8) as pool:
        concurrent_renderings = list(pool.map(render_page, pages * 4))

    assert concurrent_renderings == serial_renderings * 4
