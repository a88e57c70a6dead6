"""The parts that the benchmark scripts share: argument parsing, timers, child processes and server metrics."""

import argparse
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

# Not imported at run time, where they would add to the peak memory of every script.
if TYPE_CHECKING:
    import httpx

    from sightrank.storage.database import Database

SIGHTRANK_COMMAND = (sys.executable, "-m", "sightrank")
DEPTH = 16
TOP_K = 5
HTTP_TIMEOUT_SECONDS = 300
DISK_BUDGET_GB = 50  # large enough that no cache entry of a labelled set is evicted
BYTES_PER_GB = 1e9
_BYTES_PER_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


@dataclass(frozen=True)
class ProcessResult:
    """The standard output, wall time and peak resident memory of a child process."""

    output: str
    seconds: float
    peak_memory_gb: float


def create_parser(description: str | None) -> argparse.ArgumentParser:
    """Create a parser whose help keeps the line breaks of `description`."""
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)


def measure_seconds(function: Callable[..., object], *arguments: object, **options: object) -> float:
    """Return the wall time of one call of `function`."""
    start_time = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start_time


def convert_maxrss_to_gb(maxrss: int) -> float:
    """Convert `ru_maxrss`, whose unit depends on the platform."""
    return maxrss * _BYTES_PER_MAXRSS_UNIT / BYTES_PER_GB


def run_process(command: Sequence[object], source_directory: Path | None = None) -> ProcessResult:
    """Run and measure `command`, with sightrank imported from `source_directory` if given. Exit if it fails."""
    environment = dict(os.environ)
    if source_directory is not None:
        environment["PYTHONPATH"] = str(source_directory.resolve())
    start_time = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, env=environment) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{command} failed with exit code {process.returncode}.")
    return ProcessResult(output, time.perf_counter() - start_time, convert_maxrss_to_gb(usage.ru_maxrss))


@contextmanager
def start_server(*arguments: object) -> Iterator[str]:
    """Run `sightrank serve` with `arguments` on a free loopback port, and yield its URL."""
    command = [*SIGHTRANK_COMMAND, "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr is not None
        try:
            startup_line = next(line for line in server.stderr if "Serving on" in line)
            yield startup_line.split()[-1]
        finally:
            server.terminate()


def read_metric(client: httpx.Client, metric_name: str) -> float:
    """Return the value of one of the server's Prometheus metrics."""
    match = re.search(rf"^{metric_name} (\S+)", client.get("/metrics").text, re.MULTILINE)
    assert match is not None, f"/metrics has no {metric_name}."
    return float(match[1])


def read_resident_gb(client: httpx.Client) -> float:
    """Return the server's resident memory."""
    return read_metric(client, "process_resident_memory_bytes") / BYTES_PER_GB


def subsample_evenly(values: list[float], min_count: int) -> list[float]:
    """Return evenly spaced elements of `values`: at least `min_count`, if there are so many."""
    step = max(1, len(values) // min_count)
    return values[::step]


def format_index_size(database: Database) -> str:
    """Format the index's mean size on disk for each unit."""
    usage = database.measure_usage().units
    return f"{usage['bytes'] / usage['entries'] / 1000:.1f} KB a page"
