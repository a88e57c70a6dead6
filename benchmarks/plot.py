"""Draws docs/quality-and-time.svg from the first table in docs/performance.md.

python benchmarks/plot.py

It needs `pip install --group peers`.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import create_parser

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
TIME_MARGIN_FACTOR = 2
QUALITY_MARGIN = 0.05
SIGHTRANK_PREFIX = "sightrank, "
# In points. Only sightrank is labelled above its markers, so that neighbouring labels don't overlap.
LABEL_OFFSET_ABOVE = (0, 7)
LABEL_OFFSET_BELOW = (0, -13)


@dataclass(frozen=True)
class Point:
    label: str
    seconds: float
    quality: float
    is_sightrank: bool


def read_table(path: Path, first_heading: str) -> list[list[str]]:
    """Return the cells of a Markdown table's rows, starting with the headings."""
    match = re.search(rf"^\| {first_heading} .*?\n\n", path.read_text(), re.DOTALL | re.MULTILINE)
    assert match is not None, f"{path} has no table whose first heading is {first_heading!r}."
    heading_line, _, *row_lines = match[0].strip().splitlines()
    rows = []
    for line in (heading_line, *row_lines):
        rows.append([cell.strip() for cell in line[1:-1].split("|")])
    return rows


def read_points() -> dict[str, list[Point]]:
    """Return, by workload, a point for each system's quality and its time on a cold list."""
    _, *rows = read_table(DOCS_DIRECTORY / "performance.md", "Candidates")
    points_by_workload = defaultdict(list)
    workload = ""
    for workload_cell, system, quality, cold_seconds, _ in rows:
        workload = workload_cell or workload  # an empty cell continues the one above
        if quality:
            label = system.removeprefix(SIGHTRANK_PREFIX)
            point = Point(label, float(cold_seconds), float(quality), is_sightrank=label != system)
            points_by_workload[workload].append(point)
    return points_by_workload


def draw_panel(axes: Any, title: str, points: Sequence[Point], time_limits: tuple[float, float]) -> None:
    for point in points:
        axes.plot(point.seconds, point.quality, "o", color="tab:blue" if point.is_sightrank else "tab:grey")
        offset = LABEL_OFFSET_ABOVE if point.is_sightrank else LABEL_OFFSET_BELOW
        axes.annotate(point.label, (point.seconds, point.quality), offset, textcoords="offset points", ha="center")

    qualities = [point.quality for point in points]
    axes.set(xscale="log", xlim=time_limits)
    axes.set(ylim=(min(qualities) - QUALITY_MARGIN, max(qualities) + QUALITY_MARGIN))
    axes.set(title=title, xlabel="Seconds for 16 candidates")


def main() -> None:
    create_parser(__doc__).parse_args()
    import matplotlib.pyplot as plt  # on demand, so that --help works without the peers group

    points_by_workload = read_points()
    durations = []
    for points in points_by_workload.values():
        durations += [point.seconds for point in points]
    time_limits = (min(durations) / TIME_MARGIN_FACTOR, max(durations) * TIME_MARGIN_FACTOR)

    # With a fixed salt and no date, the same table gives the same file.
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "0", "font.size": 9})
    figure, panels = plt.subplots(1, len(points_by_workload), figsize=(10, 3), layout="tight")
    for axes, (workload, points) in zip(panels, points_by_workload.items(), strict=True):
        draw_panel(axes, workload, points, time_limits)
    figure.savefig(DOCS_DIRECTORY / "quality-and-time.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
