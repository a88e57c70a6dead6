"""`Bm25` against an independent implementation."""

import bm25s
import numpy as np
import pytest

from sightrank.text.bm25 import Bm25
from sightrank.text.terms import extract_words


def test_scores_match_bm25s():
    texts = ["red red bicycle", "a blue bicycle by the sea", "seas", "ed"]
    reference = bm25s.BM25()
    reference.index([extract_words(text) for text in texts], show_progress=False)
    expected_scores = reference.get_scores(extract_words("red sea bicycle"))

    scores = Bm25(texts).compute_scores("red sea bicycles zebra")

    np.testing.assert_allclose(scores, expected_scores, rtol=1e-6)


@pytest.mark.parametrize("texts", [["", "the"], []], ids=["no terms", "no texts"])
def test_scores_are_zero_for_empty_corpus(texts):
    assert Bm25(texts).compute_scores("red").tolist() == [0] * len(texts)
