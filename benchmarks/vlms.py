"""Compares VLMs as candidates for the default, without adapters, each under weights that were fitted to it.

python benchmarks/vlms.py TRAIN MODEL... --out DIR

Each interval is for the gain over the first MODEL.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from calibrate import ORDER_FEATURES, VLM_FEATURES, build_extraction_calibration
from first_stages import PAIR_TYPES
from harness import DISK_BUDGET_GB, create_parser
from lists import ListEvaluator, open_split_dataset
from quality import compute_metric_values

from sightrank import Reranker
from sightrank._util.digests import hash_values
from sightrank.config import NO_ADAPTER
from sightrank.evaluation.dataset import Dataset, get_candidate_ids
from sightrank.evaluation.metrics import compute_paired_interval
from sightrank.ranking.cascade import CascadeRanker
from sightrank.scoring.fitting import LabelledList, fit_linear_models
from sightrank.scoring.weights import compute_logit

PHOTO_FOLD_COUNT = 10
L2_WEIGHT = 3


def extract_features(
    model_name: str, dataset_name: str, dataset: Dataset, output_directory: Path
) -> dict[str, LabelledList]:
    """Compute every feature of every candidate under one VLM."""
    reranker = Reranker(
        model_name, effort="high", adapter=NO_ADAPTER, cache_dir=output_directory / "cache", disk_gb=DISK_BUDGET_GB
    )
    ranker = reranker.components.ranker
    assert isinstance(ranker, CascadeRanker)
    calibration = build_extraction_calibration(ranker.calibration, ORDER_FEATURES)
    evaluator = ListEvaluator(ranker, output_directory).replace_calibration(calibration)
    return evaluator.build_labelled_lists(dataset_name, dataset)


def assign_fold(dataset_name: str, dataset: Dataset, query_id: str) -> str | int:
    """Return a query's fold, which depends only on its answer's file. Each PDF is a fold."""
    answer_id = min(dataset.qrels[query_id])
    file_digest = dataset.corpus[answer_id]().images[0].document_digest
    if dataset_name == "pages":
        return file_digest
    return int(hash_values(file_digest), 16) % PHOTO_FOLD_COUNT


def cross_validate(
    dataset_name: str, dataset: Dataset, lists_by_query: Mapping[str, LabelledList], feature_names: Sequence[str]
) -> np.ndarray:
    """Return each query's metric, sorted by query id, under weights that were fitted without its fold."""
    pair_type = PAIR_TYPES[dataset_name]
    prior_weights = {pair_type: dict.fromkeys(feature_names, 0.0)}
    folds = {query_id: assign_fold(dataset_name, dataset, query_id) for query_id in lists_by_query}

    models_by_fold = {}
    for held_out_fold in set(folds.values()):
        training_lists = [lists_by_query[query_id] for query_id, fold in folds.items() if fold != held_out_fold]
        models_by_fold[held_out_fold] = fit_linear_models(training_lists, prior_weights, L2_WEIGHT)[pair_type]

    orders = {}
    for query_id in sorted(lists_by_query):
        model = models_by_fold[folds[query_id]]
        logits = np.array([compute_logit(model, features) or 0 for features in lists_by_query[query_id].features])
        candidate_ids = get_candidate_ids(dataset.run[query_id])
        orders[query_id] = [candidate_ids[index] for index in np.argsort(-logits, kind="stable")]
    return compute_metric_values(dataset_name, orders, dataset.qrels)


def compare_models(
    model_names: Sequence[str], split_directory: Path, dataset_name: str, output_directory: Path
) -> None:
    """Print each model's quality on one set, with all features and with only the VLM's."""
    dataset = open_split_dataset(split_directory, dataset_name)
    baseline_values = None
    for model_name in model_names:
        lists_by_query = extract_features(model_name, dataset_name, dataset, output_directory)
        values = cross_validate(dataset_name, dataset, lists_by_query, ORDER_FEATURES[PAIR_TYPES[dataset_name]])
        vlm_only_values = cross_validate(dataset_name, dataset, lists_by_query, VLM_FEATURES)
        if baseline_values is None:
            baseline_values = values

        min_gain, max_gain = compute_paired_interval(values - baseline_values)
        print(
            f"{dataset_name}, {model_name}: {values.mean():.3f} ({min_gain:+.3f} to {max_gain:+.3f});",
            f"the VLM alone {vlm_only_values.mean():.3f}",
            flush=True,
        )


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("split_directory", type=Path, metavar="TRAIN")
    parser.add_argument("model_names", nargs="+", metavar="MODEL")
    parser.add_argument("--out", dest="output_directory", type=Path, required=True, metavar="DIR")
    arguments = parser.parse_args()

    for dataset_name in ("pages", "photos"):
        compare_models(arguments.model_names, arguments.split_directory, dataset_name, arguments.output_directory)


if __name__ == "__main__":
    main()
