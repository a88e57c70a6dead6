"""`asearch` and `arank` run outside the event loop, and stop when they are cancelled."""

import asyncio
import threading

import pytest
from samples import build_noise_image

from sightrank import on_progress

IMAGE_COUNT = 200


def test_asearch_equals_search(reranker, mixed_docs):
    result = asyncio.run(reranker.asearch("volcano", mixed_docs, top_k=1))

    assert result[0] == reranker.search("volcano", mixed_docs, top_k=1)[0]


def test_cancelled_arank_stops_before_scoring(make_reranker):
    reranker = make_reranker()
    images = [build_noise_image(seed) for seed in range(IMAGE_COUNT)]
    progress_reports = []
    started_event = threading.Event()

    def record_progress(task, completed_count, total_count):
        progress_reports.append((task, completed_count))
        started_event.set()

    async def cancel_after_start():
        with on_progress(record_progress):
            ranking_task = asyncio.create_task(reranker.arank("red", images))
        while not started_event.is_set():
            await asyncio.sleep(0.01)
        ranking_task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await ranking_task

    asyncio.run(cancel_after_start())  # returns after the worker thread has exited

    assert "Scoring" not in {task for task, _ in progress_reports}
    assert ("Encoding images", IMAGE_COUNT) not in progress_reports
