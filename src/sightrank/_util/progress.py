"""Reports the progress of long operations to the listener of the calling context."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

type ProgressListener = Callable[[str, int, int], None]

_current_listener: ContextVar[ProgressListener | None] = ContextVar("sightrank_listener", default=None)


@contextmanager
def on_progress(listener: ProgressListener) -> Iterator[None]:
    """Report the progress of the calls inside a `with` block.

    Args:
        listener: A function that is called between steps as `listener(task, done, total)`, with the task's label, the
            number of completed steps and the total number of steps. An exception that it raises stops the operation
            and propagates to the caller.

    Returns:
        A context manager. It restores the previous listener on exit.
    """
    token = _current_listener.set(listener)
    try:
        yield
    finally:
        _current_listener.reset(token)


def report_progress(task: str, completed_count: int, total_count: int) -> None:
    """Call the current listener, if there is one."""
    listener = _current_listener.get()
    if listener:
        listener(task, completed_count, total_count)


def track_progress[T](task: str, items: Sequence[T]) -> Iterator[T]:
    """Yield `items`, and report progress before each item and after the last."""
    for completed_count, item in enumerate(items):
        report_progress(task, completed_count, len(items))
        yield item
    report_progress(task, len(items), len(items))
