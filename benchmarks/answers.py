"""Times whole `sightrank search` and `sightrank index` processes on a real directory, and measures their answers.

python benchmarks/answers.py DIRECTORY --out DIR [--baseline SRC] [--steps NAME...]

DIRECTORY has PDFs and a questions.csv. DIR receives the caches. SRC is the src directory of an earlier release.
"""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from harness import (
    DEPTH,
    SIGHTRANK_COMMAND,
    TOP_K,
    ProcessResult,
    create_parser,
    format_index_size,
    measure_seconds,
    run_process,
)

from sightrank.encoders.models import split_text_chunks
from sightrank.encoders.selection import DEFAULT_ENCODERS
from sightrank.evaluation import metrics
from sightrank.evaluation.dataset import Dataset
from sightrank.evaluation.sources import open_dataset
from sightrank.storage.index import Index
from sightrank.storage.store import Store
from sightrank.storage.tiers import Tier

STEP_NAMES = ("first", "index", "later", "peer")
BASELINE_QUESTION_STEP = 9  # the baseline answers every ninth question
PEER_CHUNK_STEP = 5  # the peer embeds every fifth chunk, and its time is scaled up


@dataclass(frozen=True)
class Searcher:
    """A runner of one release's commands on one cache. Without `source_directory`, it is the installed release."""

    directory: Path
    dataset: Dataset
    cache_directory: Path
    source_directory: Path | None = None

    def run_command(self, *arguments: object) -> ProcessResult:
        flags = ["--cache-dir", self.cache_directory, "--include", "*.pdf"]
        return run_process([*SIGHTRANK_COMMAND, *arguments, self.directory, *flags], self.source_directory)

    def run_search(self, query_id: str, *flags: str) -> ProcessResult:
        return self.run_command("search", "--top", TOP_K, "--json", *flags, self.dataset.queries[query_id]())

    def clear_cache(self) -> None:
        shutil.rmtree(self.cache_directory, ignore_errors=True)

    def clear_vlm_cache(self) -> None:
        """Remove the VLM's work, which an earlier question may have cached for some of the same pages."""
        for tier in (Tier.PREFIXES, Tier.FEATURES):
            for tier_directory in self.cache_directory.glob(f"store-*/{tier}"):
                shutil.rmtree(tier_directory)


def report_searches(title: str, dataset: Dataset, results_by_query: dict[str, ProcessResult]) -> None:
    """Print the searches' median time, their peak memory and their nDCG@5."""
    orders = {}
    for query_id, result in results_by_query.items():
        orders[query_id] = [select_judged_id(hit, dataset.qrels[query_id]) for hit in json.loads(result.output)["hits"]]
    ndcg = metrics.compute_per_query_metrics(orders, dataset.qrels, DEPTH)["nDCG@5"].mean()

    durations = [result.seconds for result in results_by_query.values()]
    peak_memory_gb = max(result.peak_memory_gb for result in results_by_query.values())
    print(
        f"{title}: {median(durations):.1f} s ({min(durations):.1f} to {max(durations):.1f}),",
        f"{peak_memory_gb:.2f} GB, nDCG@5 {ndcg:.3f} on {len(orders)} questions",
        flush=True,
    )


def select_judged_id(hit: dict, grades: dict[str, int]) -> str:
    """Return the set's id of a hit. Of several identical pages, search returns one, which stands for them all."""
    page_ids = [Path(page_id).name for page_id in (hit["id"], *hit["metadata"].get("copies", ()))]
    return max(page_ids, key=lambda page_id: grades.get(page_id, 0))


def report_answers(title: str, searcher: Searcher, query_ids: Sequence[str], *flags: str, is_first: bool) -> None:
    """Ask each question on an empty cache if `is_first`, and otherwise on the finished index."""
    results_by_query = {}
    for query_id in query_ids:
        if is_first:
            searcher.clear_cache()
        else:
            searcher.clear_vlm_cache()
        results_by_query[query_id] = searcher.run_search(query_id, *flags)
    report_searches(title, searcher.dataset, results_by_query)


def report_indexing(searcher: Searcher) -> None:
    searcher.clear_cache()
    result = searcher.run_command("index", "--no-prepare")
    index_size = format_index_size(Store(searcher.cache_directory).database)
    print(f"the finished index: {result.seconds:.0f} s, {result.peak_memory_gb:.2f} GB, {index_size}", flush=True)


def read_indexed_chunks(searcher: Searcher) -> list[str]:
    """Return the text of the indexed pages, split into the chunks that sightrank embeds."""
    index = Index(Store(searcher.cache_directory).database)
    file_rows = index.find_files([str(searcher.directory.resolve())]).values()
    chunks = []
    for document_id in [file_row.document_id for file_row in file_rows if file_row.document_id]:
        for unit_features in index.read_unit_features(document_id):
            text = index.read_unit(unit_features.unit_id).fields["transcript"]["text"]
            if text:
                chunks += split_text_chunks(text)
    return chunks


def report_peer_embedding(searcher: Searcher) -> None:
    """Time sentence-transformers on the same chunks, which it doesn't have to extract."""
    # On demand, because a child's peak memory starts from its parent's.
    from peers import PEER_DTYPE
    from sentence_transformers import SentenceTransformer

    chunks = read_indexed_chunks(searcher)
    sample = chunks[::PEER_CHUNK_STEP]
    model = SentenceTransformer(DEFAULT_ENCODERS["text"], model_kwargs={"dtype": PEER_DTYPE})
    sample_seconds = measure_seconds(model.encode, sample)
    print(
        f"sentence-transformers, {model.dtype}: {sample_seconds:.0f} s for {len(sample)} of {len(chunks)} chunks,",
        f"so {sample_seconds * len(chunks) / len(sample):.0f} s for all",
    )


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("directory", type=Path, metavar="DIRECTORY")
    parser.add_argument("--out", dest="output_directory", type=Path, required=True, metavar="DIR")
    parser.add_argument("--baseline", type=Path, metavar="SRC")
    parser.add_argument("--steps", nargs="*", choices=STEP_NAMES, default=STEP_NAMES, metavar="NAME")
    arguments = parser.parse_args()

    dataset = open_dataset(str(arguments.directory))
    query_ids = dataset.judged_query_ids
    searcher = Searcher(arguments.directory, dataset, arguments.output_directory / "index")
    if "first" in arguments.steps:
        empty_searcher = Searcher(arguments.directory, dataset, arguments.output_directory / "empty")
        report_answers("the first answer", empty_searcher, query_ids, "--no-wait", is_first=True)
    if "index" in arguments.steps:
        report_indexing(searcher)
    if "later" in arguments.steps:
        report_answers("a later question", searcher, query_ids, is_first=False)
        report_answers("a later question at low effort", searcher, query_ids, "--effort", "low", is_first=False)
    if arguments.baseline:
        baseline = Searcher(arguments.directory, dataset, arguments.output_directory / "baseline", arguments.baseline)
        report_answers("the baseline's first answer", baseline, query_ids[:1], is_first=True)
        report_answers("the baseline's later question", baseline, query_ids[::BASELINE_QUESTION_STEP], is_first=False)
    if "peer" in arguments.steps:
        report_peer_embedding(searcher)


if __name__ == "__main__":
    main()
