"""Concurrent requests share batches, as they do on CUDA."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from samples import build_page_text


def test_shared_batches_preserve_scores(make_reranker, monkeypatch):
    reranker = make_reranker(encoders="none")
    handles = reranker.prepare([build_page_text("moon"), build_page_text("sea")])
    queries = [f"query {number}" for number in range(6)]

    def compute_scores(query):
        return reranker.rank(query, handles).scores

    serial_scores = [compute_scores(query) for query in queries]

    backend = reranker.components.ranker.backend
    original_decode = backend.engine.run_decoder
    batch_sizes = []

    def decode_slowly(step, *arguments):
        batch_sizes.append(len(step.token_ids))
        time.sleep(0.1)  # so that the other requests queue up for the next batch
        return original_decode(step, *arguments)

    monkeypatch.setattr(backend._batcher, "_shares_batches", True)
    monkeypatch.setattr(backend.engine, "run_decoder", decode_slowly)

    with ThreadPoolExecutor(len(queries)) as pool:
        concurrent_scores = list(pool.map(compute_scores, queries))

    assert max(batch_sizes) > 3
    for scores, expected_scores in zip(concurrent_scores, serial_scores, strict=True):
        assert scores == pytest.approx(expected_scores, rel=1e-3)
