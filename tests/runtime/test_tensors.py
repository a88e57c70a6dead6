"""The process-wide device lock."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from samples import build_noise_image

from sightrank.runtime import tensors


@pytest.fixture
def measure_peak_concurrency(make_reranker, monkeypatch):
    """A function that ranks on two rerankers from four threads, and returns the peak thread count in their engines."""
    rerankers = [make_reranker(encoders="none"), make_reranker(encoders="none")]
    active_threads = set()
    thread_counts = []

    def track_threads(method):
        def call_method(*arguments):
            active_threads.add(threading.get_ident())
            time.sleep(0.002)
            thread_counts.append(len(active_threads))
            result = method(*arguments)
            active_threads.discard(threading.get_ident())
            return result

        return call_method

    for reranker in rerankers:
        engine = reranker.components.ranker.backend.engine
        for method in (engine.run_vision_encoder, engine.run_decoder, engine.run_lm_head, engine.to_host):
            monkeypatch.setattr(engine, method.__name__, track_threads(method))

    def rank_candidates(index):
        rerankers[index % 2].rank("red", [build_noise_image(index), "text"])

    def measure_concurrency():
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(rank_candidates, range(8)))
        return max(thread_counts)

    return measure_concurrency


def test_single_threaded_device_serializes_all_rerankers(measure_peak_concurrency, monkeypatch):
    monkeypatch.setattr(tensors, "_SINGLE_THREADED_DEVICE", "cpu")

    assert measure_peak_concurrency() == 1


def test_cpu_runs_rerankers_concurrently(measure_peak_concurrency):
    assert measure_peak_concurrency() > 1
