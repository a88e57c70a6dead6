"""The state of a reranker after `close`."""

import pytest
from samples import build_noise_image

from sightrank import ModelError


def test_close_empties_memory_cache(make_reranker, tmp_path):
    with make_reranker(cache_dir=tmp_path) as reranker:
        reranker.prepare([build_noise_image(0)])
        store = reranker.components.store

    assert store.memory_cache.used_bytes == 0


def test_stored_handles_outlive_closed_reranker(make_reranker, tmp_path):
    with make_reranker(cache_dir=tmp_path) as reranker:
        handles = reranker.prepare([build_noise_image(0)])

    result = make_reranker(cache_dir=tmp_path).rank("red", handles)

    assert len(result) == 1


def test_rank_rejects_closed_reranker(make_reranker, tmp_path):
    reranker = make_reranker(cache_dir=tmp_path)
    reranker.close()
    reranker.close()  # closing is idempotent

    with pytest.raises(ModelError, match="closed"):
        reranker.rank("red", ["a"], on_error="keep_first_stage")
