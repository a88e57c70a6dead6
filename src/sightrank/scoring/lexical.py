"""Features of the term overlap between a query and a text, and of the query's form."""

import math
from collections import Counter
from itertools import pairwise

from sightrank.scoring.features import FeatureValues
from sightrank.text.language import is_english
from sightrank.text.terms import APPROXIMATE_WORD, Token, extract_terms, tokenize

# BM25's length norm, with a fixed average length, so that the features don't depend on the other candidates.
_K1 = 1.2
_CONSTANT_NORM_WEIGHT = 0.1  # 1 - b
_LENGTH_NORM_WEIGHT = 0.9  # b
_AVERAGE_TEXT_WORDS = 200

_MIN_SENTENCE_WORDS = 6  # a shorter query counts as keywords
_MAX_CHARS_PER_WORD = 12  # bounds the prefix in which words are counted


def compute_lexical_features(query: str, text: str) -> FeatureValues:
    """Measure how many of the query's words and bigrams occur in `text`. No corpus statistics are needed."""
    # Where a token has several spellings, each side takes the one that the other side has.
    query_terms = _select_query_terms(tokenize(query), set(extract_terms(text)))
    distinct_query_terms = set(query_terms)
    text_terms = _select_text_terms(tokenize(text), distinct_query_terms)

    frequencies = Counter(term for term in text_terms if term in distinct_query_terms).values()
    length_norm = _K1 * (_CONSTANT_NORM_WEIGHT + _LENGTH_NORM_WEIGHT * len(text_terms) / _AVERAGE_TEXT_WORDS)
    term_score = sum(frequency / (frequency + length_norm) for frequency in frequencies)
    query_term_count = max(1, len(distinct_query_terms))

    query_bigrams = set(pairwise(query_terms))
    matching_bigrams = query_bigrams.intersection(pairwise(text_terms))

    return {
        "words": term_score / query_term_count**0.5,
        "pairs": len(matching_bigrams) / max(1, len(query_bigrams)) ** 0.5,
        # In every other feature, one or two keywords match a long text only weakly, even if it has them all.
        "keyword_match": _compute_keyword_brevity(query) * len(frequencies) / query_term_count,
        # Short texts share fewer terms by chance, so a weak match between them is stronger evidence.
        "query_brevity": _compute_brevity(query, min_words=7, max_words=40),
        "text_brevity": _compute_brevity(text, min_words=15, max_words=300),
    }


def compute_query_form_features(text: str) -> FeatureValues:
    """Measure how `text` differs from an English sentence.

    The models match images most confidently with English sentences, so a weak match with other text is stronger
    evidence.
    """
    return {"keywords": _compute_keyword_brevity(text), "not_english": float(not is_english(text))}


def _select_query_terms(query_tokens: list[Token], text_vocabulary: set[str]) -> list[str]:
    """Take each token's words, unless the text lacks one of them and has a variant."""
    terms: list[str] = []
    for words, variants in query_tokens:
        matching_variants = [variant for variant in variants if variant in text_vocabulary]
        has_all_words = bool(words) and text_vocabulary.issuperset(words)
        if matching_variants and not has_all_words:
            terms += matching_variants
        else:
            terms += words
    return terms


def _select_text_terms(text_tokens: list[Token], query_terms: set[str]) -> list[str]:
    """Take each token's words. If the query has one of its variants, take only the terms that the query has."""
    terms: list[str] = []
    for token in text_tokens:
        if token.variants and not query_terms.isdisjoint(token.variants):
            terms += [term for term in token.variants + token.words if term in query_terms]
        else:
            terms += token.words
    return terms


def _compute_keyword_brevity(text: str) -> float:
    return _compute_brevity(text, min_words=1, max_words=_MIN_SENTENCE_WORDS)


def _compute_brevity(text: str, min_words: int, max_words: int) -> float:
    """Return log(max_words / word count), with the count clamped between `min_words` and `max_words`."""
    word_count = len(APPROXIMATE_WORD.findall(text[: _MAX_CHARS_PER_WORD * max_words]))
    clamped_count = min(max(word_count, min_words), max_words)
    return math.log(max_words / clamped_count)
