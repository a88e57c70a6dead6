"""Selects the real lists that speed.py times, in a form that any release can load."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from harness import DEPTH
from lists import open_split_dataset, read_corpus_rows

from sightrank._util.digests import hash_values
from sightrank.documents.pdf import PdfPage
from sightrank.evaluation.dataset import Dataset, get_candidate_ids
from sightrank.text.language import is_garbled

DATASETS_BY_WORKLOAD = {
    "pages": "pages",
    "scans": "pages",
    "slides": "slides",
    "photos": "photos",
    "passages": "passages",
}
_OTHER_QUERY_COUNT = 2
_MIN_TEXT_LAYER_WORDS = 5

# "query", "other_queries" that the list answers too, and "candidates": rows of corpus.jsonl, with absolute paths.
type Trial = dict[str, Any]


def select_trials(split_directory: Path, workload: str, trial_count: int) -> list[Trial]:
    """Select trials by the hash of their query ids. No two are from one PDF, while there are enough PDFs."""
    dataset_name = DATASETS_BY_WORKLOAD[workload]
    dataset = open_split_dataset(split_directory, dataset_name)
    dataset_directory = (split_directory / dataset_name).resolve()
    rows_by_id = read_corpus_rows(dataset_directory)

    trials_by_group = defaultdict(list)
    for query_id in sorted(dataset.judged_query_ids, key=hash_values):
        candidate_ids = get_candidate_ids(dataset.run[query_id][:DEPTH])
        other_queries = _find_other_queries(dataset, query_id, candidate_ids)
        if len(candidate_ids) < DEPTH or not other_queries:
            continue
        if dataset_name == "pages":
            pages = [dataset.corpus[candidate_id]().images[0] for candidate_id in candidate_ids]
            if _classify_pages(pages) != workload:
                continue

        rows = [_resolve_paths(rows_by_id[candidate_id], dataset_directory) for candidate_id in candidate_ids]
        trial = {"query": dataset.queries[query_id]().text, "other_queries": other_queries, "candidates": rows}
        trials_by_group[rows[0].get("pdf", query_id)].append(trial)

    trials = []
    for round_trials in zip_longest(*trials_by_group.values()):
        trials += [trial for trial in round_trials if trial is not None]
    return trials[:trial_count]


def _classify_pages(pages: Sequence[PdfPage]) -> str:
    """Return the workload of a list: "pages" if most have a usable text layer, and otherwise "scans"."""
    text_page_count = sum(
        len(page.text.split()) >= _MIN_TEXT_LAYER_WORDS and not is_garbled(page.text_layer.text) for page in pages
    )
    return "pages" if text_page_count > len(pages) / 2 else "scans"


def _find_other_queries(dataset: Dataset, query_id: str, candidate_ids: Sequence[str]) -> list[str]:
    """Return the texts of the first other queries that have an answer among `candidate_ids`."""
    other_query_ids = []
    for other_query_id in dataset.judged_query_ids:
        grades = dataset.qrels[other_query_id]
        if other_query_id != query_id and any(grades.get(candidate_id, 0) > 0 for candidate_id in candidate_ids):
            other_query_ids.append(other_query_id)
    return [dataset.queries[other_query_id]().text for other_query_id in other_query_ids[:_OTHER_QUERY_COUNT]]


def _resolve_paths(row: dict[str, Any], dataset_directory: Path) -> dict[str, Any]:
    return row | {key: str(dataset_directory / row[key]) for key in ("pdf", "image") if key in row}
