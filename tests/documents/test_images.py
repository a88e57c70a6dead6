"""Images are decoded as a viewer displays them."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw
from samples import build_noise_image, encode_image
from scans import build_photo, load_pixels, open_image

from sightrank import InputError, LimitError, RerankCandidate, read_file
from sightrank._util import limits
from sightrank.documents.inputs import parse_content

GRAY_RAMP = np.tile(np.arange(0, 256, 4, dtype=np.uint8), (32, 1))
ROTATE_CLOCKWISE_ORIENTATION = 6


def build_rectangle_image(mode, background, foreground):
    image = Image.new(mode, (80, 40), background)
    ImageDraw.Draw(image).rectangle((10, 10, 39, 29), fill=foreground)
    return image


def encode_transparent_palette_image():
    image = build_rectangle_image("P", 0, 1)
    image.putpalette([0] * 6)
    return encode_image(image, transparency=0)


def write_tiff(path, page_count):
    """Write a TIFF in which each page's index is the seed of its noise."""
    first_page, *other_pages = [build_noise_image(seed) for seed in range(page_count)]
    first_page.save(path, save_all=True, append_images=other_pages)
    return path


def convert_to_input(data, input_type, directory):
    if input_type == "pil":
        return Image.open(io.BytesIO(data))
    if input_type == "path":
        path = directory / "photo"
        path.write_bytes(data)
        return path
    return data


def compute_mean_error(value, expected_image):
    return np.abs(load_pixels(value) - load_pixels(expected_image)).mean()


@pytest.mark.parametrize("input_type", ["bytes", "pil"])
@pytest.mark.parametrize(
    "data",
    [
        pytest.param(encode_image(build_rectangle_image("RGBA", 0, (0, 0, 0, 255))), id="rgba"),
        pytest.param(encode_image(build_rectangle_image("LA", 0, (0, 255))), id="gray-alpha"),
        pytest.param(encode_transparent_palette_image(), id="palette"),
    ],
)
def test_transparent_background_becomes_white(tmp_path, data, input_type):
    value = convert_to_input(data, input_type, tmp_path)

    assert compute_mean_error(value, build_rectangle_image("RGB", "white", "black")) == 0


@pytest.mark.parametrize("input_type", ["path", "bytes", "pil"])
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF"])
def test_exif_orientation_is_applied(tmp_path, image_format, input_type):
    upright_image = build_noise_image(0)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = ROTATE_CLOCKWISE_ORIENTATION
    data = encode_image(upright_image.rotate(90, expand=True), image_format, exif=exif.tobytes())
    value = convert_to_input(data, input_type, tmp_path)

    assert open_image(value).size == upright_image.size
    assert compute_mean_error(value, upright_image) < 8


@pytest.mark.parametrize(
    ("data", "expected_image"),
    [
        (encode_image(Image.fromarray(GRAY_RAMP.astype(np.uint16) * 257)), Image.fromarray(GRAY_RAMP)),
        (encode_image(Image.fromarray(GRAY_RAMP.astype(np.uint16) * 257), "TIFF"), Image.fromarray(GRAY_RAMP)),
        (encode_image(Image.fromarray(GRAY_RAMP.astype(np.float32) / 255), "TIFF"), Image.fromarray(GRAY_RAMP)),
        (encode_image(build_noise_image(0).convert("CMYK"), "JPEG", quality=98), build_noise_image(0)),
        (encode_image(build_noise_image(0), "WEBP", lossless=True), build_noise_image(0)),
        (encode_image(build_noise_image(0), "HEIF", quality=-1, chroma=444), build_noise_image(0)),
        (
            encode_image(build_rectangle_image("1", 1, 0), "TIFF", compression="group4"),
            build_rectangle_image("RGB", "white", "black"),
        ),
    ],
    ids=["png16", "tiff16", "float", "cmyk", "webp", "heic", "fax"],
)
def test_pixel_format_is_converted_to_rgb(data, expected_image):
    assert compute_mean_error(data, expected_image) < 2


def test_read_file_splits_tiff_into_pages(tmp_path):
    pages = read_file(write_tiff(tmp_path / "scan.tif", page_count=3))

    assert [page.metadata["page"] for page in pages] == [1, 2, 3]
    assert compute_mean_error(pages[2].content, build_noise_image(2)) == 0


def test_tiff_path_is_one_candidate_with_all_pages(tmp_path):
    content = parse_content(write_tiff(tmp_path / "scan.tif", page_count=3), "test")

    assert len(content.images) == 3


def test_tiff_pages_load_in_any_order_without_rereading_file(tmp_path):
    path = write_tiff(tmp_path / "scan.tif", page_count=6)
    pages = read_file(path)

    loaded_pages = {4: pages[4].content.load()}
    path.unlink()
    for page_index in (2, 5, 1):
        loaded_pages[page_index] = pages[page_index].content.load()

    for page_index, pixels in loaded_pages.items():
        assert pixels.tobytes() == build_noise_image(page_index).tobytes()


def test_tiff_over_page_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PAGES_PER_FILE", 2)
    path = write_tiff(tmp_path / "scan.tif", page_count=3)

    with pytest.raises(LimitError, match="more than 2 pages"):
        read_file(path)


@pytest.mark.parametrize("readout", ["pointwise", "choice"])
def test_extreme_image_sizes_are_ranked(make_reranker, readout):
    images = [build_noise_image(0, (4096, 18)), build_noise_image(1, (1, 1)), build_noise_image(2, (1, 3000))]

    result = make_reranker(readout=readout).rank("red", images)

    assert all(0 < score < 1 for score in result.scores)


def test_digest_depends_on_image_shape():
    data = bytes(range(250)) * 18

    tall_image = open_image(Image.frombytes("L", (30, 150), data))
    wide_image = open_image(Image.frombytes("L", (150, 30), data))

    assert tall_image.digest != wide_image.digest


@pytest.mark.parametrize(
    "data",
    [b"", b"not an image", encode_image(build_noise_image(0, (400, 400)), "JPEG")[:1500]],
    ids=["empty", "text", "truncated"],
)
def test_corrupt_image_error_names_candidate(reranker, data):
    with pytest.raises(InputError, match=r"candidate broken .*corrupt"):
        reranker.rank("red", [build_noise_image(0), RerankCandidate("broken", data)])


@pytest.mark.parametrize("missing_byte_count", [1, 2])
@pytest.mark.parametrize("is_progressive", [False, True], ids=["baseline", "progressive"])
def test_jpeg_without_end_marker_is_decoded(is_progressive, missing_byte_count):
    data = encode_image(build_photo(0), "JPEG", progressive=is_progressive)

    pixels = open_image(data[:-missing_byte_count]).load()

    assert pixels.tobytes() == open_image(data).load().tobytes()


@pytest.mark.parametrize("is_progressive", [False, True], ids=["baseline", "progressive"])
def test_jpeg_with_truncated_data_is_rejected(is_progressive):
    data = encode_image(build_photo(0), "JPEG", progressive=is_progressive)

    with pytest.raises(InputError, match="corrupt"):
        open_image(data[:-3000]).load()


def test_modified_file_has_new_digest(tmp_path):
    path = tmp_path / "photo.png"
    build_noise_image(0).save(path)
    original_image = open_image(path)

    build_noise_image(1).save(path)

    assert open_image(path).digest != original_image.digest


def test_load_rejects_file_modified_after_opening(tmp_path):
    path = tmp_path / "photo.png"
    build_noise_image(0).save(path)
    original_image = open_image(path)

    build_noise_image(1).save(path)

    with pytest.raises(InputError, match="changed after it was opened"):
        original_image.load()
