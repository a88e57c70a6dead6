"""The resized forms of an image."""

import pytest
from samples import build_noise_image
from scans import open_image

from sightrank.documents.lazy_image import PaperProtocolImage


@pytest.mark.parametrize(
    ("size", "expected_size"),
    [((3000, 2000), (1662, 1108)), ((96, 64), (96, 64))],
    ids=["over-budget", "within-budget"],
)
def test_paper_image_keeps_aspect_ratio_within_pixel_budget(size, expected_size):
    image = PaperProtocolImage(open_image(build_noise_image(0, size)))

    assert image.load().size == expected_size
