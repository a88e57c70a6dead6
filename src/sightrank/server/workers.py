"""Runs the handlers' blocking calls outside the event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from fastapi import Request

_LIGHT_THREAD_COUNT = 4


class WorkerPools:
    """Two thread pools, so that a page image or a status never waits behind requests that run the models."""

    def __init__(self, max_queue_size: int) -> None:
        self._model_pool = ThreadPoolExecutor(max_queue_size)
        self._light_pool = ThreadPoolExecutor(_LIGHT_THREAD_COUNT)

    async def run_model_task[T](self, request: Request, task: Callable[[threading.Event], T]) -> T:
        """Run `task`, passing it an event that is set when the client of `request` disconnects."""
        cancel_event = threading.Event()
        # The body has been read, so the only message that can still arrive is a disconnect.
        disconnect_future = asyncio.ensure_future(request.receive())
        disconnect_future.add_done_callback(lambda _: cancel_event.set())
        try:
            return await asyncio.get_running_loop().run_in_executor(self._model_pool, task, cancel_event)
        finally:
            disconnect_future.cancel()

    async def run_light_task[T](self, task: Callable[[], T]) -> T:
        """Run a short `task` that doesn't go through the scheduler."""
        return await asyncio.get_running_loop().run_in_executor(self._light_pool, task)
