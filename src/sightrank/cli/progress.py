"""Displays progress on standard error: bars in a terminal, and otherwise a line at intervals."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from sightrank._util.progress import on_progress
from sightrank.cli.output import format_hits, print_warning
from sightrank.result import RerankResult

_PRINT_INTERVAL_SECONDS = 10
_MIN_ESTIMATE_SECONDS = 5  # of work on a task, before its remaining time is estimated
_RESUME_SECONDS = 1  # progress reported this early may be an earlier run's, so it doesn't count toward the rate
_MAX_SECONDS_DISPLAYED = 90  # a longer time is displayed in minutes
_FIRST_ORDER_TITLE = "First results. The final order follows."

type FirstOrderListener = Callable[[RerankResult, int | None], None]  # a result, and the maximum number of hits


@contextmanager
def show_progress() -> Iterator[None]:
    """Display the progress of the work inside the block."""
    if not sys.stderr.isatty():
        with on_progress(_ProgressPrinter().update_task):
            yield
        return

    from sightrank.cli.live_display import show_live_display  # a pipe doesn't need Rich

    with show_live_display(uses_stdout=False):
        yield


@contextmanager
def show_ranking_progress(as_json: bool, query: str | None = None) -> Iterator[FirstOrderListener | None]:
    """Display progress, and in a terminal also a first order, which is erased when the block ends.

    Args:
        as_json: Whether the result will be printed as JSON, which has no first order.
        query: With one, each hit's snippet follows its row.

    Yields:
        A function that displays a result as the first order, or None if only the final one is printed.
    """
    if as_json or not sys.stdout.isatty():
        with show_progress():
            yield None
        return

    from sightrank.cli.live_display import show_live_display

    with ExitStack() as stack:
        set_lines = stack.enter_context(show_live_display(uses_stdout=True))
        if not sys.stderr.isatty():  # its progress lines replace the bars
            stack.enter_context(show_progress())

        def show_first_order(result: RerankResult, max_count: int | None) -> None:
            if result.hits:
                set_lines([_FIRST_ORDER_TITLE, *format_hits(result, result.hits[:max_count], query)])

        yield show_first_order


@dataclass
class _Task:
    start_time: float
    resumed_count: int = 0  # steps that an earlier run completed
    status: str = ""


class _ProgressPrinter:
    """Prints one line with all the running tasks, at most once in each interval."""

    def __init__(self) -> None:
        self._tasks: dict[str, _Task] = {}
        self._last_print_time = time.monotonic()

    def update_task(self, name: str, completed: int, total: int) -> None:
        now = time.monotonic()
        task = self._tasks.setdefault(name, _Task(now))
        elapsed_seconds = now - task.start_time
        if elapsed_seconds < _RESUME_SECONDS:
            task.resumed_count = completed

        task.status = f"{name} {completed}/{total}"
        new_count = completed - task.resumed_count
        if new_count > 0 and elapsed_seconds > _MIN_ESTIMATE_SECONDS:
            task.status += f" ({_format_remaining_time(elapsed_seconds * (total - completed) / new_count)})"
        if completed == total:
            del self._tasks[name]

        if self._tasks and now - self._last_print_time > _PRINT_INTERVAL_SECONDS:
            self._last_print_time = now
            print_warning(", ".join(running_task.status for running_task in self._tasks.values()))


def _format_remaining_time(seconds: float) -> str:
    if seconds > _MAX_SECONDS_DISPLAYED:
        return f"about {seconds / 60:.0f} min left"
    return f"about {seconds:.0f} s left"
