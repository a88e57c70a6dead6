"""Fits the weights of search's first stage, and prints them for src/sightrank/search/selection.py.

python benchmarks/search_weights.py TRAIN --cache-dir DIR [--terms-only]

Each question of TRAIN/filings searches that whole directory, and each one of TRAIN/pages searches its answer's PDF.
It also measures how much a search loses if only its best lexical matches have embeddings, which sets ON_DEMAND_COUNT.
With --terms-only it fits only the weights of an index without embeddings, and runs no model.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from harness import DEPTH, DISK_BUDGET_GB, TOP_K, create_parser
from lists import open_split_dataset, read_corpus_rows

from sightrank import Reranker
from sightrank.components import Components
from sightrank.documents.access import FileFilter
from sightrank.documents.inputs import Content
from sightrank.documents.scanning import scan_paths
from sightrank.ranking.prefilter import Prefilter
from sightrank.scoring.calibration import ANY_PAIR_TYPE
from sightrank.scoring.features import FeatureVector
from sightrank.scoring.fitting import LabelledList, fit_linear_models
from sightrank.scoring.weights import LinearModel, compute_logit
from sightrank.search.coverage import find_pending_units
from sightrank.search.index_manager import IndexManager
from sightrank.search.indexer import Listing
from sightrank.search.scope import FileScope, RetrievedCandidate
from sightrank.search.selection import PRIOR_WEIGHTS, RETRIEVAL_WEIGHTS, TERM_WEIGHTS
from sightrank.search.workload import Workload
from sightrank.storage.schema import UNIT_BITS

PREFILTER_FEATURE = "prefilter_logit"
L2_WEIGHT = 0.3
RECALL_CUTOFFS = (16, 64, 128)
ON_DEMAND_COUNTS = (16, 24, 32, 48, 64)


@dataclass(frozen=True)
class Question:
    """A question, the files that it searches, and the file name and page number of each answer."""

    dataset_name: str
    text: str
    listing: Listing
    answers: set[tuple[str, int]]


@dataclass(frozen=True)
class LabelledUnits:
    """Every unit that a question searches, with the retriever's features, by unit id."""

    question: Question
    scope: FileScope
    features: dict[int, FeatureVector]
    labels: dict[int, bool]

    @property
    def answer_count(self) -> int:
        return sum(self.labels.values())

    def to_labelled_list(self) -> LabelledList:
        return LabelledList(list(self.features.values()), list(self.labels.values()), ())

    def compute_recall(self, candidates: Sequence[RetrievedCandidate]) -> float:
        """Return the fraction of the answers that are among `candidates` or their duplicates."""
        unit_ids = [item.unit_id for candidate in candidates for item in (candidate, *candidate.duplicates)]
        return sum(self.labels[unit_id] for unit_id in unit_ids) / self.answer_count


def load_filing_questions(split_directory: Path, index_manager: IndexManager, workload: Workload) -> Iterator[Question]:
    dataset = open_split_dataset(split_directory, "filings")
    file_filter = FileFilter(include="*.pdf", use_gitignore=False)
    listing = index_manager.update(scan_paths(split_directory / "filings", file_filter), workload=workload)
    for query_id in dataset.judged_query_ids:
        answers = set()
        for page_id in dataset.qrels[query_id]:
            file_name, page_number = page_id.split("#page=")
            answers.add((file_name, int(page_number)))
        yield Question("filings", dataset.queries[query_id](), listing, answers)


def load_page_questions(split_directory: Path, index_manager: IndexManager, workload: Workload) -> Iterator[Question]:
    dataset = open_split_dataset(split_directory, "pages")
    rows_by_id = read_corpus_rows(split_directory / "pages")
    for query_id in dataset.judged_query_ids:
        answer_rows = [rows_by_id[page_id] for page_id in dataset.qrels[query_id]]
        answers = {(Path(row["pdf"]).name, row["page"]) for row in answer_rows}
        listing = index_manager.update(scan_paths(split_directory / "pages" / answer_rows[0]["pdf"]), workload=workload)
        yield Question("pages", dataset.queries[query_id]().text, listing, answers)


def label_units(question: Question, components: Components, *, uses_embeddings: bool) -> LabelledUnits:
    """Run the retriever on `question`, and label its units."""
    query = Content(question.text)
    scope = FileScope(question.listing.index, question.listing.files, query, components.store)
    file_names = {file.document_id: Path(file.file.path).name for file in question.listing.files}
    retriever = components.search_service.selector.retriever
    scores = retriever.score_units(scope, query, question.text, uses_embeddings=uses_embeddings)

    units = LabelledUnits(question, scope, {}, {})
    rows = np.nan_to_num(np.column_stack(list(scores.columns.values()))).tolist()
    for unit_id, row in zip(scores.unit_ids.tolist(), rows, strict=True):
        document_id, unit_number = divmod(unit_id, 2**UNIT_BITS)
        units.features[unit_id] = FeatureVector(ANY_PAIR_TYPE, dict(zip(scores.columns, row, strict=True)))
        units.labels[unit_id] = (file_names[document_id], unit_number) in question.answers
    return units


def label_shortlist(units: LabelledUnits, components: Components) -> LabelledList:
    """Return the candidates that the retriever selects, which also have `PREFILTER_FEATURE`."""
    calibration = Prefilter.from_defaults(components.encoders).calibration
    shortlist = components.search_service.selector.select(units.scope, Content(units.question.text), DEPTH)
    features = []
    labels = []
    for candidate in shortlist.candidates:
        if candidate.content.is_blank:
            continue
        assert candidate.features is not None  # only a truncated text has none, and these are PDF pages
        prefilter_logit = calibration.compute_prefilter_logit(candidate.features) or 0
        features.append(units.features[candidate.unit_id].merge_values({PREFILTER_FEATURE: prefilter_logit}))
        labels.append(units.labels[candidate.unit_id])
    return LabelledList(features, labels, ())


def compute_recalls(model: LinearModel, labelled_list: LabelledList, answer_count: int) -> list[float]:
    """Return the recall at each of `RECALL_CUTOFFS`."""
    logits = np.array([compute_logit(model, features) for features in labelled_list.features], float)
    ranked_labels = np.array(labelled_list.labels)[np.argsort(-logits)]
    return [ranked_labels[:cutoff].sum() / answer_count for cutoff in RECALL_CUTOFFS]


def report_weights(
    constant_name: str,
    feature_names: Iterable[str],
    labelled_lists: Sequence[LabelledList],
    examples: Sequence[LabelledUnits],
) -> None:
    """Fit weights on `labelled_lists`, one for each of `examples`, and print them with each set's recall."""
    prior_weights = {ANY_PAIR_TYPE: dict.fromkeys(feature_names, 0.0)}
    model = fit_linear_models(labelled_lists, prior_weights, L2_WEIGHT)[ANY_PAIR_TYPE]
    scale = model.get(PREFILTER_FEATURE, 1)  # search adds the prior to the prefilter's logit, which has a weight of 1
    weights = {name: round(weight / scale, 2) for name, weight in model.items() if name != PREFILTER_FEATURE}
    print(constant_name, "=", weights)

    recalls_by_dataset: dict[str, list[list[float]]] = {}
    for labelled_list, example in zip(labelled_lists, examples, strict=True):
        recalls = compute_recalls(model, labelled_list, example.answer_count)
        recalls_by_dataset.setdefault(example.question.dataset_name, []).append(recalls)
    for dataset_name, recall_rows in recalls_by_dataset.items():
        print(f"  {dataset_name}: recall at {RECALL_CUTOFFS}", np.mean(recall_rows, axis=0).round(3))


def report_on_demand_recalls(
    examples: Sequence[LabelledUnits], components: Components, *, uses_embeddings: bool
) -> None:
    """Print the recall of each count of lexical matches, and that of the prefilter if only those have embeddings."""
    selector = components.search_service.selector
    recall_rows: dict[int | None, list[list[float]]] = {}
    for units in examples:
        query = Content(units.question.text)
        textless_ids = find_pending_units(units.question.listing).textless_ids
        matches = selector.select_by_terms(units.scope, query, DEPTH, textless_ids).candidates
        for count in (*ON_DEMAND_COUNTS, None):
            recalls = [units.compute_recall(matches[:count])]
            if uses_embeddings:
                embedded_ids = [item.unit_id for match in matches[:count] for item in (match, *match.duplicates)]
                excluded_ids = None if count is None else np.setdiff1d(list(units.labels), embedded_ids)
                shortlist = selector.prefilter(selector.retrieve(units.scope, query, DEPTH, excluded_ids=excluded_ids))
                recalls += [units.compute_recall(shortlist.candidates[:cutoff]) for cutoff in (DEPTH, TOP_K)]
            recall_rows.setdefault(count, []).append(recalls)

    print(f"On demand, on filings: recall of the lexical matches, and after the prefilter at {DEPTH} and {TOP_K}")
    for count, rows in recall_rows.items():
        print(f"  {count or 'all'}:", np.mean(rows, axis=0).round(3))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("split_directory", type=Path, metavar="TRAIN")
    parser.add_argument("--cache-dir", dest="cache_directory", type=Path, required=True, metavar="DIR")
    parser.add_argument("--terms-only", dest="uses_embeddings", action="store_false")
    arguments = parser.parse_args()
    uses_embeddings = arguments.uses_embeddings

    components = Reranker(effort="low", cache_dir=arguments.cache_directory, disk_gb=DISK_BUDGET_GB).components
    workload = Workload.ALL if uses_embeddings else Workload.NONE
    examples = []
    for load_questions in (load_filing_questions, load_page_questions):
        for question in load_questions(arguments.split_directory, components.index_manager, workload):
            examples.append(label_units(question, components, uses_embeddings=uses_embeddings))

    unit_lists = [example.to_labelled_list() for example in examples]
    report_weights("TERM_WEIGHTS", TERM_WEIGHTS, unit_lists, examples)
    if uses_embeddings:
        report_weights("RETRIEVAL_WEIGHTS", RETRIEVAL_WEIGHTS, unit_lists, examples)
        shortlists = [label_shortlist(example, components) for example in examples]
        report_weights("PRIOR_WEIGHTS", [PREFILTER_FEATURE, *PRIOR_WEIGHTS], shortlists, examples)
    filing_examples = [example for example in examples if example.question.dataset_name == "filings"]
    report_on_demand_recalls(filing_examples, components, uses_embeddings=uses_embeddings)


if __name__ == "__main__":
    main()
