"""Schedules long operations cooperatively: at each yield point, their scheduler may pause or cancel them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

_current_scheduler: ContextVar[Callable[[], None] | None] = ContextVar("sightrank_scheduler", default=None)


class OperationCancelledError(Exception):
    """The cancellation of an operation whose result is no longer needed."""


@contextmanager
def use_scheduler(scheduler: Callable[[], None]) -> Iterator[None]:
    """Call `scheduler` at each yield point in the block. It blocks to pause the operation, and raises to cancel it."""
    token = _current_scheduler.set(scheduler)
    try:
        yield
    finally:
        _current_scheduler.reset(token)


def yield_to_scheduler() -> None:
    """Let the current scheduler run. Call it before each expensive step, and never while holding a lock."""
    scheduler = _current_scheduler.get()
    if scheduler:
        scheduler()


def cancel_on_event(cancel_event: threading.Event) -> AbstractContextManager[None]:
    """Raise `OperationCancelledError` at the block's first yield point after `cancel_event` is set."""

    def raise_if_cancelled() -> None:
        if cancel_event.is_set():
            raise OperationCancelledError

    return use_scheduler(raise_if_cancelled)


async def run_in_thread[T](function: Callable[[], T]) -> T:
    """Run `function` in a worker thread. Cancelling the awaiting task stops it at its next yield point."""
    import asyncio

    cancel_event = threading.Event()

    def run_until_cancelled() -> T:
        with cancel_on_event(cancel_event):
            return function()

    try:
        return await asyncio.to_thread(run_until_cancelled)
    finally:
        cancel_event.set()
