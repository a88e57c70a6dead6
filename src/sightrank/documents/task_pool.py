"""Runs tasks in worker threads, which pause and stop with the scheduler of the thread that waits for them."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from typing import Self

from sightrank._util.scheduling import OperationCancelledError, use_scheduler, yield_to_scheduler

_YIELD_INTERVAL_SECONDS = 0.05


class TaskPool:
    """A thread pool for one operation. Leaving its `with` block cancels the tasks, and waits until they have stopped.

    Only the waiting thread calls its scheduler, which therefore need not be thread-safe. While that call blocks, the
    tasks block at their own yield points.
    """

    def __init__(self, thread_count: int) -> None:
        self._executor = ThreadPoolExecutor(thread_count, thread_name_prefix="sightrank-task")
        self._pause_lock = threading.Lock()
        self._is_cancelled = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception_info: object) -> None:
        self._is_cancelled = True
        self._executor.shutdown(cancel_futures=True)

    def submit_task[T](self, function: Callable[[], T]) -> Future[T]:
        """Start `function` with a copy of the calling thread's context variables."""

        def run_task() -> T:
            with use_scheduler(self._handle_yield_point):
                return function()

        return self._executor.submit(copy_context().run, run_task)

    def wait_for_result[T](self, future: Future[T]) -> T:
        """Return the result of `future`, or raise its exception. The scheduler is called at least once."""
        while True:
            with self._pause_lock:
                yield_to_scheduler()
            if wait([future], _YIELD_INTERVAL_SECONDS).done:
                return future.result()

    def _handle_yield_point(self) -> None:
        with self._pause_lock:
            if self._is_cancelled:
                raise OperationCancelledError
