"""SmolVLM's tiling, compared with the stock processor."""

import numpy as np
import pytest
from samples import build_noise_image

from sightrank.documents.inputs import parse_content
from sightrank.vlm.processors import load_processor
from sightrank.vlm.smolvlm.tiling import ImageTiler, stack_tiles

TINY_MODEL_TILER = ImageTiler(tile_size=64, tokens_per_tile=4, max_side=128)
TEXT = "a<image>b"


@pytest.fixture(scope="module")
def image():
    return build_noise_image(0, (128, 64))


@pytest.fixture(scope="module")
def tiles(image):
    return TINY_MODEL_TILER.split_image(parse_content(image, "test").images[0])


@pytest.fixture(scope="module")
def processor(tiny_model_directory):
    return load_processor(tiny_model_directory)


@pytest.fixture(scope="module")
def expected_inputs(processor, image):
    return processor(text=TEXT, images=[image], return_tensors="np")


def test_token_ids_match_stock_processor(processor, tiles, expected_inputs):
    expanded_text = TINY_MODEL_TILER.expand_image_tokens(TEXT, [tiles])

    assert processor.tokenizer.encode(expanded_text) == expected_inputs["input_ids"][0].tolist()


def test_pixels_match_stock_processor(tiles, expected_inputs):
    normalized_pixels = stack_tiles([tiles]).transpose(0, 3, 1, 2) / 127.5 - 1

    np.testing.assert_allclose(normalized_pixels, expected_inputs["pixel_values"][0], atol=0.02)


@pytest.mark.parametrize(
    ("image_size", "expected_shape"),
    [
        pytest.param((640, 480), (1, 1), id="small-photo"),
        pytest.param((1920, 1080), (1, 2), id="slide"),
        pytest.param((1240, 1754), (2, 2), id="page"),
    ],
)
def test_grid_follows_aspect_ratio_without_upscaling(image_size, expected_shape):
    tiler = ImageTiler(tile_size=512, tokens_per_tile=64, max_side=1024)

    assert tiler.compute_grid_shape(image_size) == expected_shape
