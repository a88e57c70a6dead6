"""The labelled lists that weights are fitted on and measured with: those of each set, and variants of them."""

import json
import random
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from harness import DEPTH
from PIL import Image, ImageOps

from sightrank import MultimodalInput
from sightrank.documents.inputs import parse_content
from sightrank.evaluation.dataset import Dataset, ScoredList, build_constant_loader, get_candidate_ids
from sightrank.evaluation.evaluate import Evaluation, EvaluationConfig
from sightrank.evaluation.sources import open_dataset
from sightrank.ranking.cascade import CascadeRanker
from sightrank.scoring.calibration import Calibration
from sightrank.scoring.effort import Effort
from sightrank.scoring.fitting import LabelledList
from sightrank.text.bm25 import Bm25, select_top_k
from sightrank.text.terms import extract_words

PHOTO_QUERY_FORMS = ("keywords", "Latin script", "other scripts")  # keys in photo_queries.json
# A shorter list would lack the answers that share few terms with their questions, which search does retrieve.
ANSWER_FILING_PAGE_COUNT = 64

_KEYWORD_PATTERNS = (r"\b[a-z]{4,}\b", r"\b[a-z]{4,} [a-z]{4,}\b")
_KEYWORD_LIST_LENGTH = 6
_MAX_KEYWORD_ATTEMPTS = 20
_MAX_KEYWORD_MATCHES = 3
_WRONG_FILING_PAGE_COUNT = 2
_CROP_BORDER_DIVISOR = 5  # each border is this fraction of the shorter side


@dataclass(frozen=True)
class ListEvaluator:
    """A runner of `sightrank eval`'s code. The journals in `output_directory` make a second run quick."""

    ranker: CascadeRanker
    output_directory: Path

    def replace_calibration(self, calibration: Calibration) -> ListEvaluator:
        """Return an evaluator with the same models and journals that ranks under `calibration`."""
        return replace(self, ranker=replace(self.ranker, calibration=calibration))

    def with_effort(self, effort: Effort) -> ListEvaluator:
        """Return an evaluator with the same models and journals that ranks at `effort`."""
        return replace(self, ranker=self.ranker.with_effort(effort))

    def evaluate_dataset(self, journal_name: str, dataset: Dataset, **options: Any) -> Evaluation:
        """Rerank every list of `dataset`, with `options` as in `EvaluationConfig`. No query may fail."""
        evaluation = Evaluation(dataset, self.ranker, self.output_directory / journal_name, EvaluationConfig(**options))
        assert not any(entry.failure for entry in evaluation.entries.values()), evaluation.notes
        return evaluation

    def build_labelled_lists(self, journal_name: str, dataset: Dataset, **options: Any) -> dict[str, LabelledList]:
        """Return the features and labels of each list of `dataset`, by query id."""
        return self.evaluate_dataset(journal_name, dataset, **options).build_labelled_lists()


def open_split_dataset(split_directory: Path, dataset_name: str, run_file_name: str | None = None) -> Dataset:
    """Open one set of a split, with its default run or with another run file in the set's directory."""
    directory = split_directory / dataset_name
    run_path = None if run_file_name is None else directory / run_file_name
    return open_dataset(str(directory), run_path)


def read_corpus_rows(dataset_directory: Path) -> dict[str, dict[str, Any]]:
    """Return the rows of a set's corpus.jsonl, by candidate id."""
    lines = (dataset_directory / "corpus.jsonl").read_text().splitlines()
    return {row["id"]: row for row in map(json.loads, lines)}


def group_by_language_pair(query_ids: Sequence[str]) -> dict[str, list[str]]:
    """Group the query ids of the languages set, such as "de-en-7", by their pair of languages, in sorted order."""
    ids_by_language_pair = defaultdict(list)
    for query_id in query_ids:
        language_pair, _, _ = query_id.rpartition("-")
        ids_by_language_pair[language_pair].append(query_id)
    return dict(sorted(ids_by_language_pair.items()))


def remove_answers(labelled_list: LabelledList) -> LabelledList:
    """Return the list without its relevant candidates."""
    indices = [index for index, is_relevant in enumerate(labelled_list.labels) if not is_relevant]
    return labelled_list.select(indices)


def subsample_queries(dataset: Dataset, step: int) -> Dataset:
    """Return the set with only every `step`-th judged query."""
    qrels = {query_id: dataset.qrels[query_id] for query_id in dataset.judged_query_ids[::step]}
    return replace(dataset, qrels=qrels)


def build_other_document_dataset(pages: Dataset) -> Dataset:
    """Give each question the list of a question about another PDF."""
    document_digests = {}
    for query_id, scored_list in pages.run.items():
        first_page_id, _ = scored_list[0]
        document_digests[query_id] = pages.corpus[first_page_id]().images[0].document_digest

    def is_unrelated(query_id: str, other_query_id: str) -> bool:
        return document_digests[query_id] != document_digests[other_query_id]

    return _swap_lists(pages, is_unrelated)


def build_unrelated_query_dataset(passages: Dataset) -> Dataset:
    """Give each query the list of another query, which has none of its judged or retrieved candidates."""
    heads = {query_id: get_candidate_ids(passages.run[query_id][:DEPTH]) for query_id in passages.judged_query_ids}
    related_ids = {query_id: {*passages.qrels[query_id], *head} for query_id, head in heads.items()}

    def is_unrelated(query_id: str, other_query_id: str) -> bool:
        return related_ids[query_id].isdisjoint(heads[other_query_id])

    return _swap_lists(passages, is_unrelated)


def _swap_lists(dataset: Dataset, is_unrelated: Callable[[str, str], bool]) -> Dataset:
    rng = random.Random(0)
    query_ids = dataset.judged_query_ids
    run = {}
    for query_id in query_ids:
        unrelated_ids = [other_query_id for other_query_id in query_ids if is_unrelated(query_id, other_query_id)]
        run[query_id] = dataset.run[rng.choice(unrelated_ids)]
    return replace(dataset, run=run)


def build_short_text_dataset(query_form: str) -> Dataset:
    """Build a set of model-written passages, whose `query_form` is "paraphrase" or "keywords"."""
    rows = _read_data_file("short_texts.json")
    queries = {str(index): build_constant_loader(row[query_form]) for index, row in enumerate(rows)}
    corpus = {str(index): build_constant_loader(row["text"]) for index, row in enumerate(rows)}
    qrels = {query_id: {query_id: 1} for query_id in queries}
    return Dataset(query_form, "", queries, corpus, qrels, _build_sliding_run(list(queries)))


def build_photo_query_dataset(photos: Dataset, query_form: str) -> Dataset:
    """Build a set of model-written queries for the train photos, in one of `PHOTO_QUERY_FORMS`.

    A sentence gets the photos that BM25 retrieves for the answer's caption. Keywords would match those photos too,
    so they get arbitrary ones. The answer comes last.
    """
    queries = {row["photo"]: build_constant_loader(row[query_form]) for row in _read_data_file("photo_queries.json")}
    caption_ids = {}
    for caption_id in photos.judged_query_ids:
        caption_ids |= dict.fromkeys(photos.qrels[caption_id], caption_id)

    photo_ids = list(queries)
    run = {}
    for index, photo_id in enumerate(photo_ids):
        if query_form == "keywords":
            distractor_ids = photo_ids[index:] + photo_ids
        else:
            distractor_ids = get_candidate_ids(photos.run[caption_ids[photo_id]])
        candidate_ids = list(dict.fromkeys([photo_id, *distractor_ids]))[:DEPTH]
        run[photo_id] = [(candidate_id, 0.0) for candidate_id in reversed(candidate_ids)]

    qrels = {photo_id: {photo_id: 1} for photo_id in photo_ids}
    return Dataset(query_form, "", queries, photos.corpus, qrels, run)


def invert_photo_query_dataset(dataset: Dataset) -> Dataset:
    """Make each photo of `build_photo_query_dataset` a query, and the texts its candidates."""
    photo_ids = list(dataset.queries)
    queries = {photo_id: dataset.corpus[photo_id] for photo_id in photo_ids}
    return replace(dataset, queries=queries, corpus=dataset.queries, run=_build_sliding_run(photo_ids))


def _build_sliding_run(pair_ids: Sequence[str]) -> dict[str, ScoredList]:
    """Give each query the `DEPTH` candidates that end with its answer, which has the query's id. They wrap around."""
    run = {}
    for index, pair_id in enumerate(pair_ids):
        candidate_indices = range(index - DEPTH + 1, index + 1)
        run[pair_id] = [(pair_ids[candidate_index % len(pair_ids)], 0.0) for candidate_index in candidate_indices]
    return run


def _read_data_file(file_name: str) -> list[dict[str, str]]:
    return json.loads(Path(__file__).with_name(file_name).read_text())


def build_keyword_dataset(dataset: Dataset) -> Dataset:
    """Replace each query by one or two words of its first candidate. Candidates that contain either are relevant."""
    rng = random.Random(0)
    run = {query_id: scored_list[:_KEYWORD_LIST_LENGTH] for query_id, scored_list in dataset.run.items()}
    queries = {}
    qrels = {}
    for query_id in dataset.judged_query_ids:
        texts_by_id = {}
        for candidate_id in get_candidate_ids(run[query_id]):
            candidate = dataset.corpus[candidate_id]()
            texts_by_id[candidate_id] = (candidate.text or candidate.images[0].text).lower()

        keywords, matching_ids = _select_keywords(texts_by_id, rng.choice(_KEYWORD_PATTERNS))
        if keywords:
            queries[query_id] = build_constant_loader(keywords)
            qrels[query_id] = dict.fromkeys(matching_ids, 1)
    return replace(dataset, queries=queries, qrels=qrels, run=run)


def _select_keywords(texts_by_id: dict[str, str], pattern: str) -> tuple[str, list[str]]:
    """Return a repeated match of `pattern` in the first text that few texts contain, and their ids. It may be empty."""
    first_text = next(iter(texts_by_id.values()))
    for keywords, frequency in Counter(re.findall(pattern, first_text)).most_common(_MAX_KEYWORD_ATTEMPTS):
        stems = set(extract_words(keywords))
        matching_ids = [candidate_id for candidate_id, text in texts_by_id.items() if stems & set(extract_words(text))]
        has_stem_per_word = len(stems) == len(keywords.split())
        is_selective = len(matching_ids) <= _MAX_KEYWORD_MATCHES < len(texts_by_id)
        if frequency > 1 and has_stem_per_word and is_selective:
            return keywords, matching_ids
    return "", []


def build_filing_datasets(directory: Path) -> tuple[Dataset, Dataset]:
    """Build two sets from files with names such as ACME_2020_10K.pdf.

    Returns:
        A set whose lists have BM25's best pages of the answer's filing, and one whose lists have those of another
        year's filing and another company's.
    """
    dataset = open_dataset(str(directory / "questions.csv"))
    page_ids_by_file = defaultdict(list)
    for page_id in dataset.corpus:
        page_ids_by_file[_get_file_name(page_id)].append(page_id)
    bm25_by_file = {}
    for file_name, page_ids in page_ids_by_file.items():
        bm25_by_file[file_name] = Bm25([dataset.corpus[page_id]().text for page_id in page_ids])

    def retrieve_pages(query_id: str, file_name: str, page_count: int) -> ScoredList:
        scores = bm25_by_file[file_name].compute_scores(dataset.queries[query_id]())
        page_ids = page_ids_by_file[file_name]
        return [(page_ids[index], float(scores[index])) for index in select_top_k(scores, page_count)]

    rng = random.Random(0)
    answered_run = {}
    unanswered_run = {}
    for query_id in dataset.judged_query_ids:
        answer_file_name = _get_file_name(next(iter(dataset.qrels[query_id])))
        answered_run[query_id] = retrieve_pages(query_id, answer_file_name, ANSWER_FILING_PAGE_COUNT)
        unanswered_run[query_id] = []
        for file_names in _list_wrong_filings(answer_file_name, list(page_ids_by_file)):
            if file_names:
                unanswered_run[query_id] += retrieve_pages(query_id, rng.choice(file_names), _WRONG_FILING_PAGE_COUNT)
    return replace(dataset, run=answered_run), replace(dataset, run=unanswered_run)


def _get_file_name(page_id: str) -> str:
    return page_id.partition("#")[0]


def _list_wrong_filings(answer_file_name: str, file_names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the same company's filings of other years, and the filings of other companies."""
    company, _, name_suffix = answer_file_name.partition("_20")
    year_marker = f"_20{name_suffix[:2]}"
    other_year_names = [name for name in file_names if name.startswith(company) and year_marker not in name]
    other_company_names = [name for name in file_names if not name.startswith(company)]
    return other_year_names, other_company_names


def build_image_query_dataset(photos: Dataset, *, includes_caption: bool) -> Dataset:
    """Replace each query by a mirrored crop of its answer, alone or with the caption."""

    def load_crop(query_id: str) -> Image.Image:
        answer_id = next(iter(photos.qrels[query_id]))
        image = parse_content(photos.corpus[answer_id](), answer_id).images[0].load()
        return ImageOps.mirror(ImageOps.crop(image, min(image.size) // _CROP_BORDER_DIVISOR))

    def load_captioned_crop(query_id: str) -> MultimodalInput:
        return MultimodalInput(photos.queries[query_id]().text, [load_crop(query_id)])

    load_query = load_captioned_crop if includes_caption else load_crop
    return replace(photos, queries={query_id: partial(load_query, query_id) for query_id in photos.queries})
