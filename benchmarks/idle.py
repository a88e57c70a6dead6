"""Measures the CPU time of an idle server on many small files, and how soon it indexes a new one.

python benchmarks/idle.py --out DIR

The encoders are off, since they only lengthen the first indexing.
"""

import time
from pathlib import Path

import httpx
from harness import HTTP_TIMEOUT_SECONDS, create_parser, read_metric, start_server

FILE_COUNT = 50_000
FILES_PER_DIRECTORY = 100
WARM_UP_SECONDS = 10  # the server warms up after indexing
IDLE_SECONDS = 180
POLL_INTERVAL_SECONDS = 0.5
CPU_METRIC = "process_cpu_seconds_total"


def write_files(directory: Path) -> None:
    """Write the files that `directory` lacks, so that a second run reuses the index."""
    for file_index in range(FILE_COUNT):
        path = directory / str(file_index // FILES_PER_DIRECTORY) / f"{file_index}.txt"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"Note {file_index}.")


def wait_for_file_count(client: httpx.Client, file_count: int) -> None:
    while client.get("/v1/status").json()["files"] != file_count:
        time.sleep(POLL_INTERVAL_SECONDS)


def report_idle_cpu(client: httpx.Client) -> None:
    initial_cpu_seconds = read_metric(client, CPU_METRIC)
    time.sleep(IDLE_SECONDS)
    cpu_seconds = read_metric(client, CPU_METRIC) - initial_cpu_seconds
    print(f"idle: {cpu_seconds / IDLE_SECONDS:.1%} of a core")


def report_indexing_delay(client: httpx.Client, new_file: Path) -> None:
    start_time = time.monotonic()
    new_file.write_text("A new file.")
    wait_for_file_count(client, FILE_COUNT + 1)
    print(f"a new file is searchable after {time.monotonic() - start_time:.1f} s")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--out", dest="output_directory", type=Path, required=True, metavar="DIR")
    output_directory = parser.parse_args().output_directory

    document_directory = output_directory / "docs"
    new_file = document_directory / "new.txt"
    new_file.unlink(missing_ok=True)
    write_files(document_directory)

    with (
        start_server(document_directory, "--encoders", "none", "--cache-dir", output_directory / "cache") as url,
        httpx.Client(base_url=url, timeout=HTTP_TIMEOUT_SECONDS) as client,
    ):
        wait_for_file_count(client, FILE_COUNT)
        time.sleep(WARM_UP_SECONDS)
        report_idle_cpu(client)
        report_indexing_delay(client, new_file)


if __name__ == "__main__":
    main()
