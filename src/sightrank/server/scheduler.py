"""Shares the models between requests in round-robin order, so that a large request doesn't starve the others."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from sightrank._util.scheduling import OperationCancelledError, use_scheduler

_TIME_SLICE_SECONDS = 1.0
_CANCEL_POLL_SECONDS = 0.5


class RoundRobinScheduler:
    """Runs the first `concurrency` requests of a queue. One whose time slice has ended moves to the queue's end."""

    def __init__(self, concurrency: int) -> None:
        self._concurrency = concurrency
        self._queue: deque[object] = deque()
        self._queue_changed = threading.Condition()

    @contextmanager
    def schedule_request(self, cancel_event: threading.Event) -> Iterator[None]:
        """Pause the block at its yield points while other requests run.

        The request enters the queue at its first yield point, so reading its inputs blocks no other request.

        Raises:
            OperationCancelledError: `cancel_event` is set at a yield point.
        """
        ticket = object()
        time_slice_end = 0.0

        def handle_yield_point() -> None:
            nonlocal time_slice_end
            if cancel_event.is_set() or time.monotonic() > time_slice_end:
                self._wait_for_time_slice(ticket, cancel_event)
                time_slice_end = time.monotonic() + _TIME_SLICE_SECONDS

        try:
            with use_scheduler(handle_yield_point):
                yield
        finally:
            with self._queue_changed:
                self._discard_ticket(ticket)
                self._queue_changed.notify_all()

    def _wait_for_time_slice(self, ticket: object, cancel_event: threading.Event) -> None:
        """Move `ticket` to the end of the queue, and block until it is among the first `concurrency`."""
        with self._queue_changed:
            self._discard_ticket(ticket)
            self._queue.append(ticket)
            self._queue_changed.notify_all()
            while self._queue.index(ticket) >= self._concurrency and not cancel_event.is_set():
                self._queue_changed.wait(_CANCEL_POLL_SECONDS)
        if cancel_event.is_set():
            raise OperationCancelledError

    def _discard_ticket(self, ticket: object) -> None:
        if ticket in self._queue:
            self._queue.remove(ticket)
