"""Times the client of a model server, and `sightrank serve` beside the library and under load.

python benchmarks/load.py PDF

PDF needs 16 pages. All traffic stays on loopback.
"""

import base64
import json
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import httpx
from harness import (
    DEPTH,
    HTTP_TIMEOUT_SECONDS,
    create_parser,
    measure_seconds,
    read_resident_gb,
    start_server,
    subsample_evenly,
)

from sightrank import Reranker, pdf_pages

CLIENT_COUNT = 16
# One for each client.
QUERIES = [
    f"What does the report say about {topic} in the year {2000 + index}?"
    for index, topic in enumerate(islice(cycle(["sales", "staff"]), CLIENT_COUNT))
]
LOAD_SECONDS = 120
MEMORY_SAMPLE_COUNT = 6

CONCURRENCY_LEVELS = (1, 4, 16)
MODEL_DELAY_SECONDS = 4
REQUESTS_PER_THREAD = 2

type RerankFunction = Callable[[str], object]  # from a query to the response's results


class MockModelHandler(BaseHTTPRequestHandler):
    """A handler that gives every request one response, which is valid as a model list and as a chat completion."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: MockModelServer

    def do_GET(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(self.server.delay_seconds)

        top_logprobs = [{"token": label, "logprob": -3.0} for label in "ABCDEFGHIJKLMNOP"]
        choice = {"logprobs": {"content": [{"top_logprobs": top_logprobs}]}}
        body = json.dumps({"data": [{"id": "m"}], "choices": [choice]}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, format: str, *args: object) -> None:
        """Suppress the access log."""


class MockModelServer(ThreadingHTTPServer):
    """An OpenAI-style server on loopback, whose responses take `delay_seconds`."""

    request_queue_size = 64

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), MockModelHandler)
        self.delay_seconds = 0.0


def report_client_overhead(server: MockModelServer, pdf_path: Path, concurrency: int) -> None:
    """Print the throughput of `rank_many`, and the time that it adds to the server's delay."""
    server.delay_seconds = 0
    reranker = Reranker(server=f"http://127.0.0.1:{server.server_port}", readout="choice", concurrency=concurrency)
    handles = reranker.prepare(pdf_pages(pdf_path)[:DEPTH])
    reranker.rank("What does the report say first?", handles)  # also checks that the server truncates no prompt

    server.delay_seconds = MODEL_DELAY_SECONDS
    requests = [(query, handles) for query in islice(cycle(QUERIES), REQUESTS_PER_THREAD * concurrency)]
    seconds = measure_seconds(list, reranker.rank_many(requests))
    overhead = seconds / (REQUESTS_PER_THREAD * MODEL_DELAY_SECONDS) - 1
    print(f"concurrency {concurrency}: {len(requests) / seconds:.2f} requests/s, overhead {overhead:.1%}")


def report_model_client(pdf_path: Path) -> None:
    with MockModelServer() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for concurrency in CONCURRENCY_LEVELS:
            report_client_overhead(server, pdf_path, concurrency)
        server.shutdown()


def upload_pages(client: httpx.Client, pdf_path: Path) -> list[dict[str, str]]:
    """Upload the PDF, and return its first pages as the documents of a rerank request."""
    document = {"pdf": base64.b64encode(pdf_path.read_bytes()).decode()}
    pages = client.post("/v1/prepare", json={"documents": [document], "defer": True}).json()["handles"]
    return [{"handle": page["handle"]} for page in pages[:DEPTH]]


def post_rerank(client: httpx.Client, documents: list[dict[str, str]], query: str) -> object:
    response = client.post("/v2/rerank", json={"query": query, "documents": documents})
    return response.raise_for_status().json()["results"]


def report_http_overhead(rank_in_library: RerankFunction, rank_over_http: RerankFunction) -> None:
    """Time both in alternation, so that a drift in the machine's speed affects them equally."""
    library_durations = []
    http_durations = []
    for query in QUERIES:
        library_durations.append(measure_seconds(rank_in_library, query))
        http_durations.append(measure_seconds(rank_over_http, query))

    library_seconds = median(library_durations)
    http_seconds = median(http_durations)
    print(f"library {library_seconds:.3f} s, HTTP {http_seconds:.3f} s: {http_seconds / library_seconds - 1:+.1%}")


def report_load(client: httpx.Client, rank_over_http: RerankFunction, expected_results: Mapping[str, object]) -> None:
    """Compare one client with `CLIENT_COUNT` that each repeat one query for `LOAD_SECONDS`."""
    serial_throughput = len(QUERIES) / measure_seconds(list, map(rank_over_http, QUERIES))
    start_time = time.perf_counter()

    def repeat_query(query: str) -> list[bool]:
        matches = []
        while time.perf_counter() < start_time + LOAD_SECONDS:
            matches.append(rank_over_http(query) == expected_results[query])
        return matches

    health_durations = []
    memory_samples = []
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        futures = [pool.submit(repeat_query, query) for query in QUERIES]
        while not all(future.done() for future in futures):
            health_durations.append(measure_seconds(client.get, "/health"))
            memory_samples.append(round(read_resident_gb(client), 2))
            time.sleep(1)

    matches = []
    for future in futures:
        matches += future.result()
    concurrent_throughput = len(matches) / (time.perf_counter() - start_time)
    print(f"one client {serial_throughput:.2f} requests/s; {CLIENT_COUNT} clients {concurrent_throughput:.2f}")
    print(f"{sum(matches)} of {len(matches)} responses identical to the serial ones")
    print(f"slowest /health {max(health_durations):.3f} s")
    print("resident GB over the run:", subsample_evenly(memory_samples, MEMORY_SAMPLE_COUNT))


def report_server(client: httpx.Client, pdf_path: Path) -> None:
    rank_over_http = partial(post_rerank, client, upload_pages(client, pdf_path))
    reranker = Reranker()
    rank_in_library = partial(reranker.rank, candidates=reranker.prepare(pdf_pages(pdf_path)[:DEPTH]))

    expected_results = {query: rank_over_http(query) for query in QUERIES}
    rank_in_library("warm up")
    report_http_overhead(rank_in_library, rank_over_http)
    report_load(client, rank_over_http, expected_results)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("pdf_path", type=Path, metavar="PDF")
    pdf_path = parser.parse_args().pdf_path

    report_model_client(pdf_path)
    with start_server() as url, httpx.Client(base_url=url, timeout=HTTP_TIMEOUT_SECONDS) as client:
        report_server(client, pdf_path)


if __name__ == "__main__":
    main()
