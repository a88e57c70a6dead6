"""Replaces the images in examples with text, for `tune --text-only`."""

import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

from sightrank.documents.inputs import Content
from sightrank.errors import InputError
from sightrank.tuning.example import Example

_MAX_PASSAGE_CHARACTERS = 300


def replace_images_with_text(
    examples: Sequence[Example], labelled_examples: Sequence[Example], page_texts: Mapping[str, str], rng: random.Random
) -> list[Example]:
    """Replace each image with the start of its text, or else with another query that it answers, such as a caption.

    Args:
        examples: The examples to convert. Those left without an answer or a negative are dropped.
        labelled_examples: The source of the other queries.
        page_texts: Extracted text, by content digest.
        rng: It chooses among an image's other queries.

    Raises:
        InputError: A query has an image.
    """
    if any(example.query.images for example in examples):
        raise InputError("--text-only needs queries that are text.")

    queries_by_answer: dict[str, list[str]] = defaultdict(list)
    for example in labelled_examples:
        for answer in example.answers:
            queries_by_answer[answer.digest].append(example.query.text)

    text_examples = [_convert_example(example, queries_by_answer, page_texts, rng) for example in examples]
    return [example for example in text_examples if example.answers and example.negatives]


def _convert_example(
    example: Example, queries_by_answer: Mapping[str, list[str]], page_texts: Mapping[str, str], rng: random.Random
) -> Example:
    @cache  # so that an answer gets the same text in `answers` and in `candidates`
    def to_text(content: Content) -> Content:
        if not content.images:
            return content
        image_text = page_texts.get(content.digest) or content.all_text
        queries = queries_by_answer.get(content.digest, [])
        other_queries = [query for query in queries if query and query != example.query.text]
        if image_text or not other_queries:
            return Content(image_text[:_MAX_PASSAGE_CHARACTERS])
        return Content(rng.choice(other_queries))

    answers = tuple(answer for answer in map(to_text, example.answers) if not answer.is_blank)
    candidates = tuple(map(to_text, example.candidates))
    indices = [index for index, candidate in enumerate(candidates) if not candidate.is_blank]
    return replace(example, answers=answers, candidates=candidates).select_candidates(indices)
