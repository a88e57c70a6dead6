"""Times one system on the trials that speed.py has selected, and prints each timing as a line of JSON.

python benchmarks/speed_worker.py TRIALS SYSTEM

sightrank is used through its documented API only, so that an earlier release can be timed too.
"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from harness import TOP_K, create_parser, measure_seconds

from sightrank import MultimodalInput, Reranker, pdf_pages

# By system, the arguments of `Reranker`. The other systems are keys in peers.py.
RERANKER_OPTIONS = {
    "low": {"effort": "low"},
    "medium": {"effort": "medium"},
    "high": {"effort": "high"},
    "baseline": {},
}
CACHED_SYSTEMS = ("medium",)
WARM_UP_LIST_LENGTH = 2
WARM_UP_INSTRUCTION = "Find the answer."  # under an instruction, medium effort runs the VLM too


class Timing(NamedTuple):
    workload: str
    case: str
    seconds: float


def load_candidates(rows: Sequence[dict[str, Any]]) -> list[MultimodalInput]:
    """Return new objects for the candidates, so that nothing is read or decoded yet."""
    candidates = []
    for row in rows:
        images = []
        if "image" in row:
            images.append(Path(row["image"]))
        if "pdf" in row:
            (page,) = pdf_pages(row["pdf"], [row["page"]])
            images.append(page.content)
        candidates.append(MultimodalInput(row.get("text", ""), images))
    return candidates


def time_reranker(system_name: str, workload: str, trials: Sequence[dict[str, Any]]) -> Iterator[Timing]:
    """Time each list on a new reranker, whose models are loaded and whose caches hold none of the list."""
    *timed_trials, warm_up_trial = trials
    for trial in timed_trials:
        warm_up_rows = [row for row in warm_up_trial["candidates"] if row not in trial["candidates"]]
        with Reranker(**RERANKER_OPTIONS[system_name]) as reranker:
            reranker.fetch()  # it loads the whole tokenizers, which a long-running process has, and so has a peer
            warm_up_candidates = load_candidates(warm_up_rows[:WARM_UP_LIST_LENGTH])
            reranker.rank(warm_up_trial["query"], warm_up_candidates, instruction=WARM_UP_INSTRUCTION)

            candidates = load_candidates(trial["candidates"])
            yield Timing(workload, "cold", measure_seconds(reranker.rank, trial["query"], candidates, top_k=TOP_K))
            if system_name in CACHED_SYSTEMS:
                for query in trial["other_queries"]:
                    yield Timing(workload, "later", measure_seconds(reranker.rank, query, candidates, top_k=TOP_K))


def time_peer(peer_name: str, trials_by_workload: dict[str, list[dict[str, Any]]]) -> Iterator[Timing]:
    from peers import SMALL_PEERS, VLM_PEERS, attach_text_layers  # on demand, because it loads torch

    peer = (VLM_PEERS | SMALL_PEERS)[peer_name]()
    for workload, trials in trials_by_workload.items():
        if workload not in peer.workloads:
            continue
        *timed_trials, warm_up_trial = trials
        contents = attach_text_layers(load_candidates(warm_up_trial["candidates"][:1]))
        peer.score_candidates(warm_up_trial["query"], peer.load_candidates(contents))

        for trial in timed_trials[: peer.max_trial_count]:
            candidates = peer.load_candidates(attach_text_layers(load_candidates(trial["candidates"])))
            yield Timing(workload, "cold", measure_seconds(peer.score_candidates, trial["query"], candidates))


def time_system(system_name: str, trials_by_workload: dict[str, list[dict[str, Any]]]) -> Iterator[Timing]:
    if system_name not in RERANKER_OPTIONS:
        yield from time_peer(system_name, trials_by_workload)
        return
    for workload, trials in trials_by_workload.items():
        yield from time_reranker(system_name, workload, trials)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("trials_path", type=Path, metavar="TRIALS")
    parser.add_argument("system_name", metavar="SYSTEM")
    arguments = parser.parse_args()

    for timing in time_system(arguments.system_name, json.loads(arguments.trials_path.read_text())):
        print(json.dumps(timing), flush=True)


if __name__ == "__main__":
    main()
