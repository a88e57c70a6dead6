"""Times search in a running process: its first results, each interface, and its behaviour under load.

python benchmarks/directory.py DIRECTORY --cache-dir DIR

DIRECTORY has PDFs and a questions.csv. DIR may hold its index from answers.py. All traffic stays on loopback.
"""

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import httpx
from anyio.from_thread import start_blocking_portal
from harness import (
    HTTP_TIMEOUT_SECONDS,
    SIGHTRANK_COMMAND,
    TOP_K,
    create_parser,
    measure_seconds,
    read_resident_gb,
    run_process,
    start_server,
    subsample_evenly,
)
from mcp import Client, StdioServerParameters

from sightrank import Reranker
from sightrank.evaluation.sources import open_dataset

TIMED_QUESTION_COUNT = 10
QUICK_QUESTION_COUNT = 20
QUICK_HIT_COUNT = 12
MAX_WARM_QUERY_SECONDS = 1
CLIENT_COUNT = 16
LOAD_SECONDS = 120
FILE_CHANGE_INTERVAL_SECONDS = 3
CHANGING_TEXT_FILE_COUNT = 3
MEMORY_SAMPLE_COUNT = 8


def build_flags(cache_directory: Path) -> list[object]:
    return ["--cache-dir", cache_directory, "--include", "*.pdf", "--include", "*.txt"]


def post_search(client: httpx.Client, question: str, **fields: object) -> int:
    """Send one search, and return the response's status code."""
    return client.post("/v1/search", json={"query": question, **fields}).status_code


def is_server_warm(client: httpx.Client) -> bool:
    """Return whether the server has indexed every file and loaded its encoders."""
    if client.get("/v1/status").json()["waiting"]:
        return False
    return measure_seconds(post_search, client, "warm up", quick=True) <= MAX_WARM_QUERY_SECONDS


def report_quick_search(client: httpx.Client, questions: Sequence[str]) -> None:
    durations = [
        measure_seconds(post_search, client, question, quick=True, top_n=QUICK_HIT_COUNT) for question in questions
    ]
    print(f"the first results: {median(durations):.3f} s, at worst {max(durations):.3f}")


def report_search(title: str, search: Callable[[str], object], questions: Sequence[str]) -> None:
    """Time a full search for each of the first questions. The last question only warms up."""
    search(questions[-1])
    durations = [measure_seconds(search, question) for question in questions[:TIMED_QUESTION_COUNT]]
    print(f"{title}: {median(durations):.2f} s, at worst {max(durations):.2f}", flush=True)


def report_python_search(directory: Path, cache_directory: Path, questions: Sequence[str]) -> None:
    with Reranker(cache_dir=cache_directory) as reranker:
        report_search("Python", partial(reranker.search, paths=directory, include="*.pdf", top_k=TOP_K), questions)


def report_mcp_search(directory: Path, cache_directory: Path, questions: Sequence[str]) -> None:
    executable, *arguments = map(str, [*SIGHTRANK_COMMAND, "mcp", directory, *build_flags(cache_directory)])
    parameters = StdioServerParameters(command=executable, args=arguments, env=dict(os.environ))
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(Client(parameters)) as client:

        def call_search_tool(question: str) -> None:
            reply = portal.call(client.call_tool, "search", {"query": question, "top_k": TOP_K})
            assert not reply.is_error, reply.content

        report_search("MCP", call_search_tool, questions)


def change_files(directory: Path, step: int, text: str, pdf_path: Path) -> None:
    """Overwrite one text file in `directory`, and alternately add and remove a copy of `pdf_path`."""
    (directory / f"{step % CHANGING_TEXT_FILE_COUNT}.txt").write_text(f"{text} {step}")
    if step % 2:
        (directory / "a.pdf").unlink()
    else:
        shutil.copy(pdf_path, directory / "a.pdf")


def report_load(client: httpx.Client, questions: Sequence[str], changing_directory: Path, pdf_path: Path) -> None:
    """Repeat each question from its own thread for `LOAD_SECONDS`, while the files in `changing_directory` change."""
    deadline = time.perf_counter() + LOAD_SECONDS

    def repeat_question(question: str) -> list[int]:
        status_codes = []
        while time.perf_counter() < deadline:
            status_codes.append(post_search(client, question, quick=True))
            status_codes.append(post_search(client, question))
        return status_codes

    memory_samples = []
    with ThreadPoolExecutor(len(questions)) as pool:
        futures = [pool.submit(repeat_question, question) for question in questions]
        while not all(future.done() for future in futures):
            step = len(memory_samples)
            change_files(changing_directory, step, questions[step % len(questions)], pdf_path)
            memory_samples.append(round(read_resident_gb(client), 2))
            time.sleep(FILE_CHANGE_INTERVAL_SECONDS)

    status_codes = []
    for future in futures:
        status_codes += future.result()
    print(
        f"{len(status_codes)} responses, statuses {sorted(set(status_codes))};",
        f"resident GB: {subsample_evenly(memory_samples, MEMORY_SAMPLE_COUNT)}",
    )


def report_server(directory: Path, cache_directory: Path, questions: Sequence[str]) -> None:
    smallest_pdf = min(directory.glob("*.pdf"), key=lambda path: path.stat().st_size)
    with (
        tempfile.TemporaryDirectory() as changing_directory,
        start_server(directory, changing_directory, *build_flags(cache_directory)) as url,
        httpx.Client(base_url=url, timeout=HTTP_TIMEOUT_SECONDS) as client,
    ):
        while not is_server_warm(client):
            time.sleep(1)
        report_quick_search(client, questions[:QUICK_QUESTION_COUNT])
        report_search("HTTP", partial(post_search, client, top_n=TOP_K), questions)
        report_load(client, questions[:CLIENT_COUNT], Path(changing_directory), smallest_pdf)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("directory", type=Path, metavar="DIRECTORY")
    parser.add_argument("--cache-dir", dest="cache_directory", type=Path, required=True, metavar="DIR")
    arguments = parser.parse_args()

    dataset = open_dataset(str(arguments.directory))
    questions = [dataset.queries[query_id]() for query_id in dataset.judged_query_ids]
    run_process([*SIGHTRANK_COMMAND, "index", arguments.directory, *build_flags(arguments.cache_directory)])
    report_python_search(arguments.directory, arguments.cache_directory, questions)
    report_mcp_search(arguments.directory, arguments.cache_directory, questions)
    report_server(arguments.directory, arguments.cache_directory, questions)


if __name__ == "__main__":
    main()
