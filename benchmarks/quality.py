"""Measures one effort's quality on each set: its order, the cost of top_k, the threshold and fusion.

python benchmarks/quality.py DEV --out DIR [--effort NAME] [--sets NAME...] [--peers | --search | --forms TRAIN]

DEV has the sets pages/, slides/, photos/, captions/, passages/ and languages/. DIR receives journals and the cache.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import lists
import numpy as np
from first_stages import METRIC_CUTOFFS, PAIR_TYPES, build_fusion_cases, format_losses
from harness import DEPTH, DISK_BUDGET_GB, TOP_K, create_parser
from lists import ListEvaluator, open_split_dataset

from sightrank import Reranker
from sightrank.documents.inputs import Content
from sightrank.evaluation import metrics
from sightrank.evaluation.dataset import Dataset, InputLoader, Orders, Qrels, get_candidate_ids
from sightrank.ranking.cascade import CascadeRanker
from sightrank.ranking.preprocessing import Preprocessor
from sightrank.result import RELEVANCE_THRESHOLD
from sightrank.scoring.calibration import Calibration
from sightrank.scoring.effort import Effort
from sightrank.scoring.fitting import LabelledList
from sightrank.scoring.fusion import fuse

EVALUATION_OPTIONS = ({"fusion": False}, {"fusion": False, "top_k": TOP_K}, {"top_k": TOP_K})
# For any other set, an unanswered list is an answered one without its relevant candidates.
UNANSWERED_DATASET_BUILDERS = {
    "pages": lists.build_other_document_dataset,
    "passages": lists.build_unrelated_query_dataset,
}


def get_metric_name(dataset_name: str) -> str:
    cutoff = METRIC_CUTOFFS[dataset_name]
    return "hit@1" if cutoff == 1 else f"nDCG@{cutoff}"


def compute_metric_values(dataset_name: str, orders: Orders, qrels: Qrels) -> np.ndarray:
    """Return the set's metric for each query, in the order of `orders`."""
    return metrics.compute_per_query_metrics(orders, qrels, DEPTH)[get_metric_name(dataset_name)]


def group_query_ids(dataset_name: str, query_ids: Sequence[str]) -> dict[str, list[str]]:
    """Return the whole set as one group, and for the languages set also each pair of languages."""
    groups = {dataset_name: list(query_ids)}
    if dataset_name == "languages":
        groups |= lists.group_by_language_pair(query_ids)
    return groups


def format_quality(dataset_name: str, dataset: Dataset, orders: Orders) -> str:
    """Format the mean metric of each group of queries."""
    values_by_query = dict(zip(orders, compute_metric_values(dataset_name, orders, dataset.qrels), strict=True))
    summaries = []
    for group_name, query_ids in group_query_ids(dataset_name, list(orders)).items():
        mean_value = np.mean([values_by_query[query_id] for query_id in query_ids])
        summaries.append(f"{group_name} {mean_value:.3f}")
    return ", ".join(summaries)


def format_threshold_rates(
    calibration: Calibration, answered_lists: Iterable[LabelledList], unanswered_lists: Iterable[LabelledList]
) -> str:
    """Format the share of relevant first candidates that pass the threshold, and of unanswered lists that don't."""
    passes = []
    for labelled_list in answered_lists:
        ranking = fuse(calibration, labelled_list.features)
        top_index = ranking.order[0]
        if labelled_list.labels[top_index]:
            passes.append(ranking.relevance[top_index] >= RELEVANCE_THRESHOLD)

    rejections = []
    for labelled_list in unanswered_lists:
        ranking = fuse(calibration, labelled_list.features)
        rejections.append(max(ranking.relevance) < RELEVANCE_THRESHOLD)
    return f"{np.mean(passes):.2f}/{np.mean(rejections):.2f}"


def report_orders(evaluator: ListEvaluator, dataset_name: str, dataset: Dataset, journal_name: str) -> None:
    """Print the quality of the first stage, and of reranking under each of `EVALUATION_OPTIONS`."""
    first_stage_orders = {query_id: get_candidate_ids(dataset.run[query_id]) for query_id in dataset.judged_query_ids}
    print("  first stage:", format_quality(dataset_name, dataset, first_stage_orders))
    for options in EVALUATION_OPTIONS:
        orders = evaluator.evaluate_dataset(journal_name, dataset, **options).orders
        print(f"  {options}:", format_quality(dataset_name, dataset, orders), flush=True)


def remove_refinements(calibration: Calibration) -> Calibration:
    """Return `calibration` without the VLM's refinements, which take time and don't affect relevance."""
    weights_by_pair_type = {
        pair_type: replace(weights, refinement={}) for pair_type, weights in calibration.weights_by_pair_type.items()
    }
    return replace(calibration, weights_by_pair_type=weights_by_pair_type)


def report_threshold(evaluator: ListEvaluator, dataset_name: str, dataset: Dataset) -> None:
    answered_lists = evaluator.build_labelled_lists(dataset_name, dataset, fusion=False)
    if dataset_name in UNANSWERED_DATASET_BUILDERS:
        unanswered_dataset = UNANSWERED_DATASET_BUILDERS[dataset_name](dataset)
        unanswered_evaluator = evaluator.replace_calibration(remove_refinements(evaluator.ranker.effective_calibration))
        unanswered_lists = unanswered_evaluator.build_labelled_lists(f"{dataset_name}-unanswered", unanswered_dataset)
    else:
        unanswered_lists = {query_id: lists.remove_answers(answered_lists[query_id]) for query_id in answered_lists}

    for group_name, query_ids in group_query_ids(dataset_name, list(answered_lists)).items():
        rates = format_threshold_rates(
            evaluator.ranker.effective_calibration,
            [answered_lists[query_id] for query_id in query_ids],
            [unanswered_lists[query_id] for query_id in query_ids],
        )
        print(f"  {group_name} keeps/empties: {rates}")


def report_dataset(evaluator: ListEvaluator, split_directory: Path, dataset_name: str) -> None:
    """Print one set's figures for reranking, the threshold and fusion."""
    dataset = open_split_dataset(split_directory, dataset_name)
    print(f"{dataset_name} on its default run, {get_metric_name(dataset_name)}")
    report_orders(evaluator, dataset_name, dataset, journal_name=dataset_name)
    if dataset_name == "photos":
        siglip_dataset = open_split_dataset(split_directory, dataset_name, "siglip2.run")
        print(f"{dataset_name} on SigLIP2, {get_metric_name(dataset_name)}")
        report_orders(evaluator, dataset_name, siglip_dataset, journal_name="siglip2")

    if dataset_name not in PAIR_TYPES:  # the set only checks the order
        return
    report_threshold(evaluator, dataset_name, dataset)

    fusion_weights = evaluator.ranker.calibration.weights_by_pair_type[PAIR_TYPES[dataset_name]].fusion
    losses = format_losses(build_fusion_cases(evaluator, split_directory, dataset_name), fusion_weights)
    print("  fusion's loss against the better of the two alone:", losses, flush=True)


def report_query_forms(evaluator: ListEvaluator, split_directory: Path, train_directory: Path) -> None:
    """Print the threshold's rates on forms of query that no set has. The photo queries describe the train photos."""
    datasets = {}
    for dataset_name in ("pages", "passages"):
        dataset = open_split_dataset(split_directory, dataset_name)
        datasets[f"{dataset_name}-keywords"] = lists.build_keyword_dataset(dataset)
    datasets["paraphrases"] = lists.build_short_text_dataset("paraphrase")
    photos = open_split_dataset(train_directory, "photos")
    for query_form in lists.PHOTO_QUERY_FORMS:
        datasets[f"photos-{query_form}"] = lists.build_photo_query_dataset(photos, query_form)

    for journal_name, dataset in datasets.items():
        answered_lists = evaluator.build_labelled_lists(journal_name, dataset).values()
        unanswered_lists = map(lists.remove_answers, answered_lists)
        rates = format_threshold_rates(evaluator.ranker.effective_calibration, answered_lists, unanswered_lists)
        print(f"{journal_name}, {len(answered_lists)} queries, keeps/empties: {rates}", flush=True)


def report_search(reranker: Reranker, split_directory: Path, dataset_name: str) -> None:
    """Search the answer's PDF for each question of pages/, or the whole image directory for each caption of photos/."""
    dataset = open_split_dataset(split_directory, dataset_name)
    dataset_directory = split_directory / dataset_name
    rows_by_id = lists.read_corpus_rows(dataset_directory)
    ids_by_location = {}
    for candidate_id, row in rows_by_id.items():
        file_name = Path(row.get("pdf") or row["image"]).name
        ids_by_location[file_name, row.get("page")] = candidate_id

    orders = {}
    for query_id in dataset.judged_query_ids:
        answer_row = rows_by_id[next(iter(dataset.qrels[query_id]))]
        search_path = dataset_directory / answer_row.get("pdf", "images")
        result = reranker.search(dataset.queries[query_id]().text, search_path, top_k=TOP_K)
        orders[query_id] = [ids_by_location[Path(hit.metadata["file"]).name, hit.metadata["page"]] for hit in result]
    print(f"search, {get_metric_name(dataset_name)}:", format_quality(dataset_name, dataset, orders), flush=True)


def load_with_image_text(preprocessor: Preprocessor, loader: InputLoader) -> Content:
    return preprocessor.add_image_text(preprocessor.load_content(loader(), "an input"))


def report_peers(preprocessor: Preprocessor, split_directory: Path) -> None:
    """Print the quality of each small model alone, on the same text and images that sightrank gets."""
    from peers import SMALL_PEERS  # on demand, because it loads torch

    for peer_name, peer_class in SMALL_PEERS.items():
        peer = peer_class()
        for dataset_name in peer.workloads:
            dataset = open_split_dataset(split_directory, dataset_name)
            orders = {}
            for query_id in dataset.judged_query_ids:
                candidate_ids = get_candidate_ids(dataset.run[query_id])
                head_loaders = [dataset.corpus[candidate_id] for candidate_id in candidate_ids[:DEPTH]]
                query = load_with_image_text(preprocessor, dataset.queries[query_id])
                contents = [load_with_image_text(preprocessor, loader) for loader in head_loaders]

                peer_query = query.text or query.images[0].load()
                scores = peer.score_candidates(peer_query, peer.load_candidates(contents))
                head_order = np.argsort(scores, kind="stable")[::-1]
                orders[query_id] = [candidate_ids[index] for index in head_order] + candidate_ids[DEPTH:]

            quality = format_quality(dataset_name, dataset, orders)
            print(f"{peer_name}, {get_metric_name(dataset_name)}: {quality}", flush=True)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("split_directory", type=Path, metavar="DEV")
    parser.add_argument("--out", dest="output_directory", type=Path, required=True, metavar="DIR")
    parser.add_argument("--effort", choices=list(Effort), default=Effort.MEDIUM, metavar="NAME")
    parser.add_argument("--sets", nargs="+", choices=METRIC_CUTOFFS, default=METRIC_CUTOFFS, metavar="NAME")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--peers", action="store_true", help="measure the small peers instead")
    modes.add_argument("--search", action="store_true", help="measure search instead")
    modes.add_argument("--forms", type=Path, metavar="TRAIN", help="measure the threshold on other forms of query")
    arguments = parser.parse_args()

    cache_directory = arguments.output_directory / "cache"
    reranker = Reranker(effort=arguments.effort, cache_dir=cache_directory, disk_gb=DISK_BUDGET_GB)
    ranker = reranker.components.ranker
    assert isinstance(ranker, CascadeRanker)
    evaluator = ListEvaluator(ranker, arguments.output_directory)

    if arguments.search:
        for dataset_name in ("pages", "photos"):
            report_search(reranker, arguments.split_directory, dataset_name)
    elif arguments.forms:
        report_query_forms(evaluator, arguments.split_directory, arguments.forms)
    elif arguments.peers:
        report_peers(ranker.preprocessor, arguments.split_directory)
    else:
        for dataset_name in arguments.sets:
            report_dataset(evaluator, arguments.split_directory, dataset_name)


if __name__ == "__main__":
    main()
