"""Builds the training and validation examples from labelled queries and synthetic ones."""

import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

from sightrank._util.digests import hash_values
from sightrank._util.progress import track_progress
from sightrank.diagnostics import Diagnostic
from sightrank.documents.inputs import Content
from sightrank.documents.text_extraction import release_ocr_model
from sightrank.errors import InputError
from sightrank.evaluation.dataset import get_candidate_ids, get_scores
from sightrank.ranking.base import Ranker
from sightrank.text.normalization import collapse_whitespace
from sightrank.tuning.example import LIST_DEPTH, Example, get_document_id
from sightrank.tuning.sources import SourceData, read_sources
from sightrank.tuning.synthetic import generate_queries
from sightrank.tuning.text_only import replace_images_with_text

_TARGET_EXAMPLE_COUNT = 2400  # synthetic queries fill up to this, about 20 minutes of training on two cores
_MIN_EXAMPLES_PER_SOURCE = _TARGET_EXAMPLE_COUNT // 4  # labelled queries are repeated to reach this
_MAX_REPEATS = 8
_MAX_PAGES = 500  # to generate queries from. Preparing a page costs as much as several steps.
_MAX_SYNTHETIC_QUERIES_PER_PAGE = 12

_MIN_QUERIES_FOR_LABELLED_VALIDATION = 30
_MIN_DOCUMENTS_TO_SPLIT_BY_DOCUMENT = 4
_HELD_OUT_FRACTION = 0.2
_MAX_HELD_OUT_FRACTION = 0.5
_MAX_VALIDATION_EXAMPLES = 40


@dataclass(frozen=True)
class TrainingData:
    """The examples of one run.

    Attributes:
        training: An example with a higher weight occurs several times.
        validation: Their answers occur in no training example.
        diagnostics: What was skipped or truncated.
        sources_digest: A digest of the user's labels and pages, which is the same in every release.
    """

    training: list[Example]
    validation: list[Example]
    diagnostics: list[Diagnostic]
    sources_digest: str

    @property
    def examples_digest(self) -> str:
        """A digest of the examples, which changes with the way that they are built."""
        content_digests = []
        for example in self.training + self.validation:
            contents = (example.query, *example.answers, *example.candidates)
            content_digests.append([content.digest for content in contents])
        return hash_values(content_digests)


def build_training_data(names: Sequence[str], ranker: Ranker, seed: int, *, text_only: bool) -> TrainingData:
    """Read the user's data, add synthetic queries, and split the examples.

    The order of the draws from the generator is fixed, because a stored run resumes only on the same examples.

    Args:
        names: Labelled sets, and files or directories of pages.
        ranker: It supplies the preprocessor and the encoders.
        seed: The same seed gives the same examples.
        text_only: Whether images are replaced with text.

    Raises:
        InputError: A set is invalid, or there is too little data to both train and validate.
    """
    rng = random.Random(seed)
    source_data = read_sources(names, ranker)
    sources_digest = source_data.digest
    labelled_examples = source_data.labelled_examples

    repeat_count = _compute_repeat_count(len(labelled_examples))
    synthetic_budget = _compute_synthetic_budget(source_data, repeat_count)
    pages = _select_pages(source_data, ranker, rng) if synthetic_budget else {}
    page_texts = {digest: collapse_whitespace(page.all_text) for digest, page in pages.items()}
    synthetic_examples = _generate_examples(pages, page_texts, synthetic_budget, ranker, rng)

    training, validation = _split_examples(labelled_examples, synthetic_examples, rng)
    if text_only:
        training = replace_images_with_text(training, labelled_examples, page_texts, rng)
        validation = replace_images_with_text(validation, labelled_examples, page_texts, rng)
    if not training or not validation:
        raise InputError(
            f"There is too little to train and validate on: {len(labelled_examples)} labelled queries, and "
            f"{len(pages)} pages to generate queries from. Give more labelled queries, or more pages with text on them."
        )
    release_ocr_model()

    weighted_training = []
    for example in training:
        weighted_training += [example] * (1 if example.is_synthetic else repeat_count)
    return TrainingData(weighted_training, validation, source_data.diagnostics, sources_digest)


def _compute_repeat_count(labelled_count: int) -> int:
    repeat_count = _MIN_EXAMPLES_PER_SOURCE // max(labelled_count, 1)
    return min(max(repeat_count, 1), _MAX_REPEATS)


def _compute_synthetic_budget(source_data: SourceData, repeat_count: int) -> int:
    """Return the maximum number of synthetic queries. Unlabelled pages get some, however many labels there are."""
    remaining_count = _TARGET_EXAMPLE_COUNT - repeat_count * len(source_data.labelled_examples)
    min_count = _MIN_EXAMPLES_PER_SOURCE if source_data.pages else 0
    return max(remaining_count, min_count)


def _select_pages(source_data: SourceData, ranker: Ranker, rng: random.Random) -> dict[str, Content]:
    """Return up to _MAX_PAGES pages with their text, by digest.

    Whole documents are sampled, because a page's neighbours are its hardest negatives.
    """
    pages = list(source_data.pages)
    for example in source_data.labelled_examples:
        pages += [candidate for candidate in example.candidates if _is_page(candidate)]
    unique_pages = list({page.digest: page for page in pages}.values())

    # There is one draw for each page, and a document keeps its last.
    sort_keys = {get_document_id(page): rng.random() for page in unique_pages}
    selected_pages = sorted(unique_pages, key=lambda page: sort_keys[get_document_id(page)])[:_MAX_PAGES]
    pages_with_text = map(ranker.preprocessor.add_image_text, track_progress("Reading pages", selected_pages))
    # The ranker computes no features for a blank page, so it can't be in a list.
    return {page.digest: page for page in pages_with_text if not page.is_blank}


def _is_page(content: Content) -> bool:
    return any(extracted_text.is_page for extracted_text in content.extracted_texts)


def _generate_examples(
    pages: Mapping[str, Content], page_texts: Mapping[str, str], max_count: int, ranker: Ranker, rng: random.Random
) -> list[Example]:
    query_count = min(max_count, _MAX_SYNTHETIC_QUERIES_PER_PAGE * len(pages))
    examples = []
    for query in generate_queries(page_texts, query_count, LIST_DEPTH, rng, ranker.encoders.text):
        example = Example(
            query=Content(query.text),
            answers=tuple(pages[page_id] for page_id in query.answer_ids),
            candidates=tuple(pages[page_id] for page_id in get_candidate_ids(query.bm25_list)),
            first_stage_scores=tuple(get_scores(query.bm25_list)),
            is_synthetic=True,
        )
        examples.append(example)
    return examples


def _split_examples(
    labelled_examples: list[Example], synthetic_examples: list[Example], rng: random.Random
) -> tuple[list[Example], list[Example]]:
    """Return the training and the validation examples.

    No page of a held-out document is trained on, even as a negative. With few documents, single pages are held out.
    """
    examples = labelled_examples + synthetic_examples
    has_sufficient_labels = len(labelled_examples) >= _MIN_QUERIES_FOR_LABELLED_VALIDATION
    validation_pool = labelled_examples if has_sufficient_labels else examples

    document_ids = {get_document_id(example.answers[0]) for example in validation_pool}
    get_group: Callable[[Content], str] = get_document_id
    if len(document_ids) < _MIN_DOCUMENTS_TO_SPLIT_BY_DOCUMENT:
        get_group = attrgetter("digest")
    group_sizes = Counter(get_group(example.answers[0]) for example in validation_pool)
    held_out_groups = _sample_held_out_groups(group_sizes, rng)

    training = []
    for example in examples:
        if any(get_group(answer) in held_out_groups for answer in example.answers):
            continue
        groups = map(get_group, example.candidates)
        indices = [index for index, group in enumerate(groups) if group not in held_out_groups]
        training_example = example.select_candidates(indices)
        if training_example.negatives:
            training.append(training_example)

    validation = []
    for example in validation_pool:
        if get_group(example.answers[0]) in held_out_groups and any(example.labels) and example.negatives:
            validation.append(example)
    return training, rng.sample(validation, min(len(validation), _MAX_VALIDATION_EXAMPLES))


def _sample_held_out_groups(group_sizes: Counter[str], rng: random.Random) -> set[str]:
    """Sample groups until they have _HELD_OUT_FRACTION of the examples."""
    target_size = _HELD_OUT_FRACTION * group_sizes.total()
    max_size = _MAX_HELD_OUT_FRACTION * group_sizes.total()
    held_out_groups = set()
    held_out_size = 0
    for group in rng.sample(list(group_sizes), len(group_sizes)):
        if held_out_size < target_size and held_out_size + group_sizes[group] <= max_size:
            held_out_groups.add(group)
            held_out_size += group_sizes[group]
    return held_out_groups
