"""The OCR model's compilation, determinism and logging."""

import logging
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFont, ImageOps
from scans import build_text_image, draw_text

from sightrank.documents import ocr, ocr_model
from sightrank.documents.line_detection import detect_lines
from sightrank.documents.text_extraction import load_ocr_model
from sightrank.errors import ModelError

pytestmark = pytest.mark.usefixtures("disable_inference_cache")


@pytest.fixture
def unloaded_model():
    ocr.release_model()
    yield
    ocr.release_model()


def test_ocr_runs_on_arm_without_a_writable_cache(monkeypatch, tmp_path, caplog, unloaded_model):
    blocking_file = tmp_path / "file"
    blocking_file.touch()
    monkeypatch.setenv("SIGHTRANK_CACHE", str(blocking_file / "cache"))
    monkeypatch.setattr("platform.machine", lambda: "aarch64")

    with caplog.at_level(logging.INFO, logger=ocr_model.__name__):
        result = ocr.recognize_lines(build_text_image())

    compiled_graph = ocr._engine().get_model()._recognizer.compiled_graph
    assert "boiler" in result.text
    assert "dtype=float32" in caplog.text
    assert "32" in str(compiled_graph.get_property("INFERENCE_PRECISION_HINT"))


def test_second_load_compiles_nothing_and_logs_no_recognized_text(caplog, unloaded_model):
    load_ocr_model()
    ocr.release_model()
    caplog.clear()

    with caplog.at_level(logging.DEBUG, logger="sightrank.documents"):
        ocr.recognize_lines(build_text_image("boiler warranty"))

    load_record, recognition_record = caplog.records
    assert load_record.levelno == logging.INFO
    assert recognition_record.levelno == logging.DEBUG
    assert "boiler" not in caplog.text


def test_missing_bundled_model_is_a_model_error(monkeypatch, unloaded_model):
    monkeypatch.setattr(ocr_model, "find_spec", lambda _name: None)

    with pytest.raises(ModelError, match="rapidocr"):
        load_ocr_model()


def test_result_depends_on_neither_thread_count_nor_earlier_images(monkeypatch, unloaded_model):
    monkeypatch.setattr(ocr, "get_thread_count", lambda: 1)
    expected_result = ocr.recognize_lines(build_text_image())

    monkeypatch.setattr(ocr, "get_thread_count", lambda: 8)
    ocr.recognize_lines(build_text_image("Invoice 4711"))

    assert ocr.recognize_lines(build_text_image()) == expected_result
    assert ocr._engine().get_model().thread_count == 8


def test_light_text_in_a_corner_of_a_dark_page_keeps_its_position():
    image = Image.new("RGB", (1600, 1200), "white")
    draw_text(image, "Total $1,250", (1400, 1150))

    (line,) = ocr.recognize_lines(ImageOps.invert(image)).lines

    assert line.text == "Total $1,250"
    assert line.box == pytest.approx((1400 / 1600, 1152 / 1200, 1545 / 1600, 1180 / 1200), abs=0.012)


def test_small_greek_text_is_unreadable(monkeypatch):
    font_path = Path("/usr/share/fonts/truetype/dejavu/DejaVuSans.ttf")
    if not font_path.exists():
        pytest.skip("DejaVu Sans is not installed.")
    monkeypatch.setattr(ocr.tesseract, "recognize_lines", lambda _image: None)
    text = "Ο μηχανικός αντικατέστησε το δοχείο του λέβητα.\nΗ εγγύηση διαρκεί επτά χρόνια από σήμερα."

    assert ocr.recognize_lines(build_text_image(text, ImageFont.truetype(font_path, 14))).is_unreadable


def test_detector_does_not_run_when_all_content_is_excluded():
    pixels = np.asarray(build_text_image())

    assert detect_lines(None, pixels, np.ones(pixels.shape[:2], bool)) == []


def test_any_crop_is_resized_to_one_of_few_shapes():
    crop_shapes = np.random.default_rng(0).integers(4, (80, 1600), (500, 2))

    shapes = {ocr_model._resize_line(np.zeros((*shape, 3), np.uint8), 32).shape for shape in crop_shapes}

    assert len(shapes) <= 25
    assert all(width % 8 == 0 and width <= 4096 for _, width, _ in shapes)
