"""Synthetic queries."""

import random

import pytest

from sightrank.evaluation.dataset import get_candidate_ids
from sightrank.tuning.synthetic import generate_queries

QUERY_COUNT = 100


@pytest.fixture(scope="module")
def page_texts():
    """Twenty pages of random words that end in a number, and a blank page."""
    rng = random.Random(0)
    texts = {}
    for index in range(20):
        words = ["".join(rng.choices("bcdfgo", k=7)) for _ in range(30)]
        texts[f"p{index}"] = " ".join([*words, "1,234"])
    return texts | {"blank": ""}


@pytest.fixture(scope="module")
def queries(page_texts):
    return list(generate_queries(page_texts, QUERY_COUNT, 16, random.Random(0)))


def test_distinct_pages_give_requested_query_count(queries):
    assert len(queries) == QUERY_COUNT


def test_query_shares_word_with_its_only_answer(queries, page_texts):
    for query in queries:
        (answer_id,) = query.answer_ids
        assert any(word in query.text for word in page_texts[answer_id].split())


def test_query_omits_numbers(queries):
    assert not [query for query in queries if "1,234" in query.text]


def test_bm25_ranks_answer_in_top_three(queries):
    for query in queries:
        assert query.answer_ids[0] in get_candidate_ids(query.bm25_list[:3])
