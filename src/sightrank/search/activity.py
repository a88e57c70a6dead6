"""Coordinates a server's searches with the thread that indexes in the background."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_POLL_SECONDS = 0.1
_MAX_PAUSE_SECONDS = 10.0  # before each batch, so that constant searching doesn't stop the indexing


class SearchActivity:
    """Counts the running searches, for which indexing pauses, and the updates, for which a search may wait."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._search_count = 0
        # Updates are numbered from 1.
        self._started_number = 0
        self._finished_number = 0
        self._requested_number = 0

    @property
    def is_update_requested(self) -> bool:
        """Whether a search waits for an update that hasn't started."""
        return self._requested_number > self._started_number

    @contextmanager
    def register_search(self) -> Iterator[None]:
        with self._condition:
            self._search_count += 1
        try:
            yield
        finally:
            with self._condition:
                self._search_count -= 1
                self._condition.notify_all()

    def wait_for_searches(self, stop_event: threading.Event) -> None:
        """Block while a search is running, until `stop_event` is set or for at most `_MAX_PAUSE_SECONDS`."""
        deadline = time.monotonic() + _MAX_PAUSE_SECONDS
        with self._condition:
            while self._search_count and not stop_event.is_set() and time.monotonic() < deadline:
                self._condition.wait(_POLL_SECONDS)

    def start_update(self) -> None:
        with self._condition:
            self._started_number += 1

    def finish_update(self) -> None:
        """Record that the last update that started has run every stage, or has failed."""
        with self._condition:
            self._finished_number = self._started_number
            self._condition.notify_all()

    def wait_for_index(self, should_wait: Callable[[], bool]) -> None:
        """Request an update, and block until it has finished or `should_wait` returns False."""
        with self._condition:
            update_number = self._started_number + 1
            self._requested_number = update_number
        while should_wait():
            with self._condition:
                if self._condition.wait_for(lambda: self._finished_number >= update_number, _POLL_SECONDS):
                    return
