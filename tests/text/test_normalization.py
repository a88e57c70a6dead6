"""Unicode and whitespace normalization."""

import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sightrank.text.normalization import normalize_text

TWO_PARAGRAPHS = "Le café crème\ndu matin.\n\nDeuxième partie."


@given(st.text())
def test_normalization_is_idempotent(text):
    normalized_text = normalize_text(text)

    assert normalize_text(normalized_text) == normalized_text


@given(st.text())
def test_normalized_text_has_no_redundant_whitespace(text):
    normalized_text = normalize_text(text)

    assert "  " not in normalized_text
    assert "\n\n\n" not in normalized_text


@given(st.text())
def test_normalization_reverses_decomposition(text):
    normalized_text = normalize_text(text)

    assert normalize_text(unicodedata.normalize("NFD", normalized_text)) == normalized_text


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("\ufeff one\u00a0two\t\r\n\r\n \r\nthree\rfour ", "one two\n\nthree\nfour"),
        ("of\ufb01ce co\u00adop\u200berate", "office cooperate"),
        ("Pr¨ufung, caf´e, gar¸con, na¨ıve", "Prüfung, café, garçon, naïve"),
        ("it´s 10² or ½ of `all'", "it´s 10² or ½ of `all'"),
        ("\x1b[1;32mpassed\x1b[0m twice", "passed twice"),
    ],
    ids=["whitespace", "ligatures-soft-hyphens", "spacing-accents", "unchanged", "ansi-escapes"],
)
def test_normalize_text_gives_expected_text(text, expected_text):
    assert normalize_text(text) == expected_text


def test_equivalent_texts_get_equal_scores(reranker):
    equivalent_texts = [
        TWO_PARAGRAPHS,
        unicodedata.normalize("NFD", TWO_PARAGRAPHS),
        TWO_PARAGRAPHS.replace("\n", "\r\n"),
        TWO_PARAGRAPHS.replace("e\nd", "e d"),
    ]

    scores = set()
    for text in equivalent_texts:
        for query in ("café", "cafe\u0301"):
            scores.update(reranker.rank(query, [text]).scores)

    assert len(scores) == 1


def test_paragraph_break_changes_score(reranker):
    joined_text = TWO_PARAGRAPHS.replace("\n\n", " ")

    assert reranker.rank("café", [joined_text]).scores != reranker.rank("café", [TWO_PARAGRAPHS]).scores
