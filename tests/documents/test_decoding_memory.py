"""Decoded images take a bounded amount of memory."""

import threading
import time

import pytest
from PIL import Image
from samples import build_noise_image, encode_image

from sightrank._util import limits
from sightrank._util.forks import PerProcess
from sightrank.documents import images


@pytest.mark.parametrize("readout", ["pointwise", "yes-no"])
def test_pixel_limit_bounds_concurrent_decoding(make_reranker, monkeypatch, readout):
    monkeypatch.setattr(limits, "MAX_IMAGE_PIXELS", 2 * 200 * 200)
    monkeypatch.setattr(images, "_pixel_budget", PerProcess(images._PixelBudget))
    monkeypatch.setattr(images, "_MAX_CACHED_PIXELS", 0)  # otherwise the threads would find every image decoded already
    active_threads = set()
    thread_counts = []
    convert_image = images._convert_to_upright_rgb

    def track_conversion(image):
        active_threads.add(threading.get_ident())
        time.sleep(0.05)
        thread_counts.append(len(active_threads))
        active_threads.remove(threading.get_ident())
        return convert_image(image)

    monkeypatch.setattr(images, "_convert_to_upright_rgb", track_conversion)
    candidates = [encode_image(build_noise_image(seed, (200, 200))) for seed in range(8)]

    with make_reranker(readout=readout, threads=2) as reranker:
        result = reranker.rank("red", candidates)

    assert len(result) == 8
    assert max(thread_counts) == 2


def test_oversized_pil_image_is_stored_downscaled(monkeypatch):
    monkeypatch.setattr(images, "_MAX_RETAINED_PIXELS", 100 * 50)

    image = images.DecodedImage(Image.new("RGBA", (400, 200)), "test")

    assert image.size == (400, 200)
    assert image.load().size == (100, 50)
