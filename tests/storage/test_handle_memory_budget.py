"""Handles under a memory budget that is smaller than their images."""

import pytest
from samples import build_noise_image

from sightrank import LimitError


@pytest.fixture(scope="module")
def large_images():
    """12 MB of pixels, whose features take 0.1 MB."""
    return [build_noise_image(seed, (400, 300)) for seed in range(25)]


def test_handles_work_when_pixels_exceed_budget(make_reranker, reranker, large_images):
    small_reranker = make_reranker(memory_gb=0.0005)

    handles = small_reranker.prepare(large_images)

    for query in ("red", "blue"):  # the first query must not evict what the second needs
        expected_scores = reranker.rank(query, large_images).scores
        assert small_reranker.rank(query, handles).scores == pytest.approx(expected_scores, abs=1e-4)


@pytest.mark.parametrize(("memory_gb", "defer"), [(0.00005, False), (0.002, True)], ids=["features", "pixels"])
def test_prepare_rejects_candidates_over_budget(make_reranker, large_images, memory_gb, defer):
    small_reranker = make_reranker(memory_gb=memory_gb)

    with pytest.raises(LimitError, match=r"doesn't fit.*memory_gb"):
        small_reranker.prepare(large_images, defer=defer)
