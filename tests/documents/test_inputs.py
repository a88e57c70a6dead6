"""Queries and candidates are validated before they are ranked."""

import struct
import zlib
from pathlib import Path

import pytest
from samples import build_noise_image, encode_image
from scans import open_image

from sightrank import InputError, LimitError, MultimodalInput
from sightrank._util import limits
from sightrank.documents.inputs import parse_content


def build_png_with_declared_size(width, height):
    """Overwrite the size in a small PNG's IHDR chunk, and update that chunk's CRC."""
    data = bytearray(encode_image(build_noise_image(0)))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize(
    ("value", "expected_unit"),
    [
        pytest.param(build_png_with_declared_size(9000, 9000), "pixels", id="pixels"),
        pytest.param(build_png_with_declared_size(60000, 60000), "pixels", id="decompression-bomb"),
        pytest.param("x" * (limits.MAX_TEXT_CHARACTERS + 1), "characters", id="text"),
        pytest.param(MultimodalInput(images=[build_noise_image(0)] * 17), "images", id="images"),
    ],
)
def test_input_over_limit_is_rejected(value, expected_unit):
    with pytest.raises(LimitError, match=expected_unit):
        parse_content(value, "test")


def test_pdf_path_error_suggests_pdf_pages(tmp_path):
    path = tmp_path / "report.pdf"
    path.write_bytes(b"%PDF-1.4 and nothing more")

    with pytest.raises(InputError, match="pdf_pages"):
        parse_content(path, "test")


@pytest.mark.parametrize(
    "value", [Path("~/photo.png"), MultimodalInput("red", [Path("~/photo.png")])], ids=["path", "multimodal"]
)
def test_leading_tilde_in_image_path_is_expanded(tmp_path, monkeypatch, value):
    monkeypatch.setenv("HOME", str(tmp_path))
    build_noise_image(0).save(tmp_path / "photo.png")

    image = open_image(value)

    assert image.file.path == str(tmp_path / "photo.png")


def test_leading_tilde_that_names_no_user_is_literal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build_noise_image(0).save(tmp_path / "~draft.png")

    image = open_image(Path("~draft.png"))

    assert image.file.path == str(tmp_path / "~draft.png")
