"""Matching a query with other spellings of its words."""

import pytest

from sightrank.scoring import lexical
from sightrank.text.bm25 import Bm25
from sightrank.text.normalization import normalize_text

EQUIVALENT_SPELLINGS = [
    ("mortgage refinancing", "the mort-\ngage and its refi- nancing"),
    ("water cooled", "a water-\ncooled engine"),
    ("watercooled", "a water-cooled engine"),
    ("e-mail", "send an email"),
    ("الضمان", "مُدَّةُ الضَّمَانِ"),
    ("ضمان", "الضمـــان"),
    ("السلام", "\ufe8d\ufedf\ufeb4\ufefc\ufee1"),
    ("שלום", "שָׁלוֹם"),
    ("냉장고 배송일", "냉장고의 배송일은"),
    ("집", "집을 샀다"),
    ("гарантия", "срок гарантии"),
    ("12480", "it comes to $12,480.00 in all"),
    ("12480", "it comes to $12.480,00 in all"),
    ("12480", "it comes to $12 480 in all"),
    ("12480", "it comes to $12'480 in all"),
    ("12480", "it comes to $١٢٤٨٠ in all"),
    ("12,480.00", "sum 12480"),
    ("44712209", "serial 4471-2209."),
    ("4471 2209", "serial 44712209"),
    ("IT", "the IT desk"),
]


@pytest.mark.parametrize(("query", "text"), EQUIVALENT_SPELLINGS)
def test_equivalent_spelling_scores_like_exact_match(query, text):
    query = normalize_text(query)
    exact_match_score = lexical.compute_lexical_features(query, query)["words"]

    score = lexical.compute_lexical_features(query, normalize_text(text))["words"]

    assert score > 0.8 * min(1, exact_match_score)


@pytest.mark.parametrize(("query", "text"), EQUIVALENT_SPELLINGS)
def test_bm25_retrieves_equivalent_spelling(query, text):
    index = Bm25([normalize_text(text), "it is of no concern: 12.48, 4471"])

    matching_score, distractor_score = index.compute_scores(normalize_text(query))

    assert matching_score > distractor_score


@pytest.mark.parametrize(("query", "text"), [("35", "3.5"), ("IT", "it is"), ("1248000", "12,480.00"), ("कल", "काल")])
def test_similar_spelling_of_different_term_scores_zero(query, text):
    assert lexical.compute_lexical_features(query, text)["words"] == 0
