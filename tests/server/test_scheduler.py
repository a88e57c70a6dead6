"""Concurrent requests: time slices, the queue's bound, cancellation and shutdown."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
from serving import post_rerank, read_scores, run_server

from sightrank._util.scheduling import yield_to_scheduler
from sightrank.server import scheduler

SLOW_QUERY = "slow"
MAX_STEP_COUNT = 3000
STEP_SECONDS = 0.01


class SlowReadout:
    """Wraps a readout's `run`, so that a request for SLOW_QUERY passes yield points until `release_event` is set."""

    def __init__(self, original_run):
        self.start_event = threading.Event()
        self.release_event = threading.Event()
        self.end_event = threading.Event()
        self._original_run = original_run

    def compute_features(self, backend, request):
        if request.query.text == SLOW_QUERY:
            self.start_event.set()
            try:
                self._wait_for_release()
            finally:
                self.end_event.set()
        return self._original_run(backend, request)

    def _wait_for_release(self):
        for _ in range(MAX_STEP_COUNT):
            yield_to_scheduler()
            if self.release_event.wait(STEP_SECONDS):
                return


@pytest.fixture
def slow_readout(reranker, monkeypatch):
    readout = reranker.components.ranker.readout
    slow_readout = SlowReadout(readout.compute_features)
    monkeypatch.setattr(readout, "compute_features", slow_readout.compute_features)
    monkeypatch.setattr(scheduler, "_TIME_SLICE_SECONDS", 0.02)
    return slow_readout


@contextmanager
def run_slow_request(client, slow_readout):
    """Yield the future of a request that runs until the block ends, and must then succeed."""
    with ThreadPoolExecutor(1) as pool:
        response_future = pool.submit(post_rerank, client, ["a"], SLOW_QUERY)
        try:
            assert slow_readout.start_event.wait(20)
            yield response_future
        finally:
            slow_readout.release_event.set()
    assert response_future.result().status_code == 200


def test_slow_request_does_not_starve_another(reranker, slow_readout):
    with run_server(reranker, max_queue_size=2) as client, run_slow_request(client, slow_readout):
        response = post_rerank(client, ["a"])
        assert not slow_readout.end_event.is_set()

    assert response.status_code == 200
    assert "Retry-After" not in response.headers


def test_full_queue_gives_429_with_retry_after(reranker, slow_readout):
    with run_server(reranker, max_queue_size=1) as client, run_slow_request(client, slow_readout):
        response = post_rerank(client, ["a"])

    assert response.status_code == 429
    assert "Retry-After" in response.headers


def test_health_responds_while_queue_is_full(reranker, slow_readout):
    with run_server(reranker, max_queue_size=1) as client, run_slow_request(client, slow_readout):
        assert client.get("/health").status_code == 200
        assert not slow_readout.end_event.is_set()


def test_shutdown_finishes_running_request(reranker, slow_readout):
    with run_server(reranker) as client, run_slow_request(client, slow_readout) as response_future:
        client.server.should_exit = True
        time.sleep(0.3)  # uvicorn polls should_exit every 0.1 s

    assert response_future.result().status_code == 200


def test_disconnect_cancels_request(client, slow_readout):
    with pytest.raises(httpx.ReadTimeout):
        client.post("/rerank", json={"query": SLOW_QUERY, "documents": ["a"]}, timeout=0.5)
    assert slow_readout.end_event.wait(10)


def test_concurrent_requests_get_serial_scores(client):
    def fetch_scores(query):
        return read_scores(post_rerank(client, ["a red bicycle", "the sea", "notes.pdf", ""], query))

    queries = [f"query {number}" for number in range(8)]
    serial_scores = [fetch_scores(query) for query in queries]

    with ThreadPoolExecutor(len(queries)) as pool:
        concurrent_scores = list(pool.map(fetch_scores, queries))

    assert concurrent_scores == serial_scores
