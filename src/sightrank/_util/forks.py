"""Holds state that a forked child must not share with its parent."""

import os
from collections.abc import Callable


class PerProcess[T]:
    """A value that `factory` creates on first use in each process.

    A fork copies a lock in its acquired state without the thread that would release it, and shares pipes and sockets.
    """

    def __init__(self, factory: Callable[[], T]) -> None:
        self._factory = factory
        # The parent's value stays referenced, so that the child never finalizes it.
        self._values_by_pid: dict[int, T] = {}

    def __call__(self) -> T:
        pid = os.getpid()
        if pid not in self._values_by_pid:
            # setdefault gives racing threads the same value.
            self._values_by_pid.setdefault(pid, self._factory())
        return self._values_by_pid[pid]
