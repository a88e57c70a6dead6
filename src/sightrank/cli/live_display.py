"""The temporary part of a terminal's output: progress bars, and a first order that the final one replaces."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console, Group
from rich.live import Live
from rich.progress import Progress, TaskID
from rich.text import Text

from sightrank._util.progress import on_progress

_RATE_WINDOW_SECONDS = 600
_RESERVED_ROW_COUNT = 5  # for the bars and the cursor; a row that scrolls off the screen can't be erased


@contextmanager
def show_live_display(*, uses_stdout: bool) -> Iterator[Callable[[Sequence[str]], None]]:
    """Display the progress of the work inside the block, and erase the display afterwards.

    Args:
        uses_stdout: Whether the terminal is standard output's. Otherwise it is standard error's.

    Yields:
        A function that sets the lines above the bars. They may contain ANSI styles.
    """
    display = _LiveDisplay(Console(stderr=not uses_stdout))
    with display.live, on_progress(display.update_bar):
        yield display.set_lines


class _LiveDisplay:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._lines: list[Text] = []
        self._bars = Progress(console=console, speed_estimate_period=_RATE_WINDOW_SECONDS)
        self._task_ids: dict[str, TaskID] = {}
        self.live = Live(
            console=console,
            get_renderable=self._render_content,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
            redirect_stderr=sys.stderr.isatty(),
        )

    def set_lines(self, lines: Sequence[str]) -> None:
        self._lines = [Text.from_ansi(line, no_wrap=True, overflow="ellipsis") for line in lines]
        self.live.refresh()

    def update_bar(self, name: str, completed: int, total: int) -> None:
        if name not in self._task_ids:
            self._task_ids[name] = self._bars.add_task(name)
        self._bars.update(self._task_ids[name], completed=completed, total=total)
        if completed == total:
            self._bars.remove_task(self._task_ids.pop(name))

    def _render_content(self) -> Group:
        max_line_count = max(self._console.height - _RESERVED_ROW_COUNT, 0)
        return Group(*self._lines[:max_line_count], self._bars)
