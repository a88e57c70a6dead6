"""Measures whether the choice readout, tuned on text, transfers to images, on shuffled lists with one answer.

python benchmarks/transfer.py TRAIN DEV [ADAPTER...]

Each split has the sets photos/ and captions/. The distractors are random, and the same for every adapter. DEV has one
caption for each photo, so a text query there is identical to its answer. The lists whose answer is another caption
use the photos of TRAIN that `sightrank tune TRAIN/photos` holds out.
"""

import random
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from harness import create_parser
from lists import open_split_dataset

from sightrank import Reranker
from sightrank.config import NO_ADAPTER
from sightrank.documents.inputs import parse_content, wrap_candidates
from sightrank.evaluation.dataset import Dataset
from sightrank.ranking.base import Ranker
from sightrank.ranking.batch import RankingRequest
from sightrank.ranking.cascade import CascadeRanker
from sightrank.readouts.paper import ChoiceReadout
from sightrank.tuning.training_data import build_training_data

SHORT_LIST_LENGTH = 4
LONG_LIST_LENGTH = 16


def measure_hit_rate(ranker: Ranker, dataset: Dataset, list_length: int) -> float:
    """Return hit@1 on lists that have each query's answer at a random index, among random distractors."""
    hits = []
    for query_id in dataset.judged_query_ids:
        rng = random.Random(query_id)
        (answer_id,) = dataset.qrels[query_id]
        distractor_ids = [candidate_id for candidate_id in dataset.corpus if candidate_id != answer_id]
        candidate_ids = rng.sample(distractor_ids, list_length - 1)
        candidate_ids.insert(rng.randrange(list_length), answer_id)

        candidates = wrap_candidates([dataset.corpus[candidate_id]() for candidate_id in candidate_ids])
        result = ranker.rank(RankingRequest(dataset.queries[query_id](), candidates))
        hits.append(candidate_ids[result[0].index] == answer_id)
    return sum(hits) / len(hits)


def build_caption_dataset(split_directory: Path) -> Dataset:
    """Return the photos set, with each photo replaced by its caption."""
    photos = open_split_dataset(split_directory, "photos")
    captions = open_split_dataset(split_directory, "captions")
    return replace(photos, corpus=captions.corpus)


def build_paraphrase_dataset(train_directory: Path, ranker: Ranker) -> Dataset:
    """Return the caption set, with only the queries that describe a held-out photo and differ from their answer."""
    training_data = build_training_data([str(train_directory / "photos")], ranker, seed=0, text_only=False)
    held_out_digests = {example.answers[0].digest for example in training_data.validation}
    held_out_ids = set()
    for photo_id, load_photo in open_split_dataset(train_directory, "photos").corpus.items():
        if parse_content(load_photo(), photo_id).digest in held_out_digests:
            held_out_ids.add(photo_id)

    captions = build_caption_dataset(train_directory)
    qrels = {}
    for query_id, grades in captions.qrels.items():
        for photo_id in grades:
            if photo_id in held_out_ids and captions.queries[query_id]().text != captions.corpus[photo_id]().text:
                qrels[query_id] = {photo_id: 1}
    return replace(captions, qrels=qrels)


def open_rankers(adapters: Iterable[str]) -> Iterator[tuple[str, Ranker]]:
    """Yield a name and a ranker for each adapter. Without an adapter, yield both orders of the prompt."""
    for adapter in adapters:
        ranker = Reranker(readout="choice", adapter=adapter).components.ranker
        assert isinstance(ranker, CascadeRanker)
        yield adapter, ranker
        if adapter == NO_ADAPTER:
            yield "none, candidates first", replace(ranker, readout=ChoiceReadout(candidates_first=True))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("train_directory", type=Path, metavar="TRAIN")
    parser.add_argument("dev_directory", type=Path, metavar="DEV")
    parser.add_argument("adapters", nargs="*", default=[NO_ADAPTER], metavar="ADAPTER")
    arguments = parser.parse_args()

    photos = open_split_dataset(arguments.dev_directory, "photos")
    paraphrases = build_paraphrase_dataset(arguments.train_directory, Reranker().components.ranker)
    columns = [
        ("The same caption", build_caption_dataset(arguments.dev_directory), LONG_LIST_LENGTH),
        ("Another caption", paraphrases, LONG_LIST_LENGTH),
        ("Photos", photos, SHORT_LIST_LENGTH),
        ("Photos", photos, LONG_LIST_LENGTH),
    ]
    print("Lists:", [len(dataset.judged_query_ids) for _, dataset, _ in columns])
    print("| Adapter |", " | ".join(f"{title}, K = {list_length}" for title, _, list_length in columns), "|")

    for ranker_name, ranker in open_rankers(arguments.adapters):
        hit_rates = [measure_hit_rate(ranker, dataset, list_length) for _, dataset, list_length in columns]
        print(f"| {ranker_name} |", " | ".join(f"{hit_rate:.2f}" for hit_rate in hit_rates), "|", flush=True)


if __name__ == "__main__":
    main()
