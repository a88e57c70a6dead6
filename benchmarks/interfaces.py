"""Times one ranking through each interface, on a small and a large cold list.

python benchmarks/interfaces.py DEV

The command is timed as a whole process. The other interfaces warm up first. All traffic stays on loopback.
MCP only searches, so directory.py times it.
"""

import base64
import json
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import httpx
from harness import (
    HTTP_TIMEOUT_SECONDS,
    SIGHTRANK_COMMAND,
    TOP_K,
    create_parser,
    measure_seconds,
    run_process,
    start_server,
)

from sightrank import Reranker
from sightrank.cli.requests import parse_rank_arguments

QUERY = "How did operating income change, and why?"
WARM_UP_LIST_LENGTH = 3
SMALL_LIST_LENGTH = 5
LARGE_LIST_LENGTHS = {"pages": 100, "photos": 50, "texts": 200}

type JsonCandidates = list[dict[str, Any]]  # as in `sightrank rank --requests`


@dataclass(frozen=True)
class CandidateList:
    modality: str
    candidates: JsonCandidates
    is_warm_up: bool = False


def build_lists(split_directory: Path) -> list[CandidateList]:
    """Build a warm-up list, a small list and a large list of each modality. They share no candidate."""
    small_list_end = WARM_UP_LIST_LENGTH + SMALL_LIST_LENGTH
    page_numbers = range(1, small_list_end + LARGE_LIST_LENGTHS["pages"] + 1)
    largest_pdf = max((split_directory / "filings").glob("*.pdf"), key=lambda path: path.stat().st_size)
    passage_lines = (split_directory / "passages/corpus.jsonl").read_text().splitlines()
    candidates_by_modality: dict[str, JsonCandidates] = {
        "pages": [{"pdf": str(largest_pdf), "page": page_number} for page_number in page_numbers],
        "photos": [{"image": str(path)} for path in sorted((split_directory / "photos/images").iterdir())],
        "texts": [{"text": json.loads(line)["text"]} for line in passage_lines],
    }

    candidate_lists = []
    for modality, candidates in candidates_by_modality.items():
        large_list_end = small_list_end + LARGE_LIST_LENGTHS[modality]
        candidate_lists += [
            CandidateList(modality, candidates[:WARM_UP_LIST_LENGTH], is_warm_up=True),
            CandidateList(modality, candidates[WARM_UP_LIST_LENGTH:small_list_end]),
            CandidateList(modality, candidates[small_list_end:large_list_end]),
        ]
    return candidate_lists


def rank_in_python(reranker: Reranker, candidates: JsonCandidates) -> None:
    rank_arguments = parse_rank_arguments({"query": QUERY, "candidates": candidates}, Path(), "the request")
    reranker.rank(**rank_arguments, top_k=TOP_K)


def rank_with_command(candidates: JsonCandidates) -> None:
    with tempfile.TemporaryDirectory() as directory:
        requests_path = Path(directory, "requests.jsonl")
        requests_path.write_text(json.dumps({"query": QUERY, "candidates": candidates}))
        run_process([*SIGHTRANK_COMMAND, "rank", "--requests", requests_path, "--top", TOP_K])


def post_json(url: str, **body: object) -> Any:
    response = httpx.post(url, json=body, timeout=HTTP_TIMEOUT_SECONDS, trust_env=False)
    return response.raise_for_status().json()


def encode_file(path: str) -> str:
    return base64.b64encode(Path(path).read_bytes()).decode()


def rank_over_http(server_url: str, candidates: JsonCandidates) -> None:
    """Upload and rank the candidates. A PDF is uploaded once, for deferred handles to its pages."""
    if "pdf" in candidates[0]:
        pdf = {"pdf": encode_file(candidates[0]["pdf"]), "pages": [candidate["page"] for candidate in candidates]}
        pages = post_json(f"{server_url}/v1/prepare", documents=[pdf], defer=True)["handles"]
        documents = [{"handle": page["handle"]} for page in pages]
    elif "image" in candidates[0]:
        documents = [{"image": encode_file(candidate["image"])} for candidate in candidates]
    else:
        documents = candidates
    post_json(f"{server_url}/v2/rerank", query=QUERY, documents=documents, top_n=TOP_K)


def report_interface(
    title: str, rank_candidates: Callable[[JsonCandidates], None], candidate_lists: Sequence[CandidateList]
) -> None:
    timings = []
    for candidate_list in candidate_lists:
        seconds = measure_seconds(rank_candidates, candidate_list.candidates)
        if not candidate_list.is_warm_up:
            timings.append(f"{len(candidate_list.candidates)} {candidate_list.modality} {seconds:.2f} s")
    print(f"{title}:", ", ".join(timings), flush=True)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("split_directory", type=Path, metavar="DEV")
    candidate_lists = build_lists(parser.parse_args().split_directory.resolve())

    with Reranker() as reranker:
        report_interface("Python", partial(rank_in_python, reranker), candidate_lists)
    with start_server() as url:
        report_interface("HTTP", partial(rank_over_http, url), candidate_lists)
    with start_server() as url, Reranker(server=url) as reranker:
        report_interface("Python, with server=", partial(rank_in_python, reranker), candidate_lists)

    timed_lists = [candidate_list for candidate_list in candidate_lists if not candidate_list.is_warm_up]
    report_interface("The command", rank_with_command, timed_lists)


if __name__ == "__main__":
    main()
