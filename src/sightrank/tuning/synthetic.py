"""Generates synthetic queries by rule from pages' own words, for users who have no labels."""

import math
import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from sightrank.encoders.models import TextEncoder
from sightrank.evaluation.dataset import ScoredList, get_candidate_ids
from sightrank.text.bm25 import Bm25, select_top_k
from sightrank.text.terms import extract_words

_MIN_WORDS_PER_PAGE = 8
_MAX_TOKENS_PER_PAGE = 2000
_MAX_PHRASE_WORDS = 4
_MAX_OTHER_ANSWERS = 1  # phrases that are on more pages are a heading or a footer

# A word's sampling weight is its IDF, since a rare word distinguishes pages.
_IDF_OFFSET = 0.1
_MIN_WORD_WEIGHT = 1e-3
# A word shortly before a number is a label, which users ask about.
_LABEL_BOOST = 4
_MAX_LABEL_DISTANCE = 2
# A page's sampling weight grows with its share of numbers, since tables and charts hold more answers.
_NUMBER_SHARE_BOOST = 10
_MAX_NUMBER_SHARE = 0.3

# Users' questions differ from their page in case and wording, and have words that it lacks.
_LOWERCASE_PROBABILITY = 0.6
_PARAPHRASE_PROBABILITY = 0.5
_DISTRACTOR_PROBABILITY = 0.4
_DISTRACTOR_PREPOSITIONS = ("in", "for", "of")

_MAX_VOCABULARY_SIZE = 3000
_MIN_VOCABULARY_WORD_LENGTH = 4
_NEIGHBOUR_COUNT = 5

# Users ask for numbers, so the only ones in a query are years and single digits, such as a figure's.
_TOKEN = re.compile(r"[^\W\d_][\w'&-]{0,24}|\b(?:(?:19|20)\d\d|\d)\b(?![.,]\d|%)|(?P<number>\d[\d.,]*)")
_TEMPLATES = (
    "{0}",
    "{0} {1}",
    "What is the {0}?",
    "What is the {0} of {1}?",
    "what was the {0} for {1}?",
    "Which {0} {1}?",
    "How many {0} are there?",
    "How many {0} in {1}?",
    "How much is {0} compared to {1}?",
    "Who {0}?",
    "What percentage of {0} {1}?",
    "According to the document, what is {0}?",
    "When did {0} {1}?",
    "How does {0}?",
    "What is the difference between {0} and {1}?",
    "List the {0} mentioned under {1}.",
    "In {1}, which {0}?",
)
# Three quarters of the queries get no suffix.
_SUFFIXES = (" Answer with a number.", " Give a short answer.", " Write the answer as a list.") + ("",) * 9


@dataclass(frozen=True)
class SyntheticQuery:
    """A generated query. The first of `answer_ids` is the page that it was generated from."""

    text: str
    answer_ids: list[str]
    bm25_list: ScoredList


class _Page:
    """A page's words, with the weights by which it and they are sampled."""

    def __init__(self, text: str, idf: Mapping[str, float]) -> None:
        tokens = list(_TOKEN.finditer(text))[:_MAX_TOKENS_PER_PAGE]
        word_indices = [index for index, token in enumerate(tokens) if not token["number"]]
        self.words = [tokens[index][0] for index in word_indices]
        self.stems = set(extract_words(text))
        self._word_weights = [_compute_word_weight(tokens, index, idf) for index in word_indices]
        self._padded_text = f" {' '.join(self.words)} "

        number_share = 1 - len(self.words) / max(1, len(tokens))
        self.weight = 1 + _NUMBER_SHARE_BOOST * min(_MAX_NUMBER_SHARE, number_share)

    def sample_phrase(self, rng: random.Random) -> str:
        (word_index,) = rng.choices(range(len(self.words)), self._word_weights)
        length = rng.randint(1, _MAX_PHRASE_WORDS)
        start = max(0, word_index - rng.randrange(length))
        return " ".join(self.words[start : start + length])

    def contains_phrases(self, phrases: Iterable[str]) -> bool:
        return all(f" {phrase} " in self._padded_text for phrase in phrases)


class _Paraphraser:
    """A vocabulary in which words are replaced by their nearest neighbours. It is empty without a text encoder."""

    def __init__(self, pages: Iterable[_Page], encoder: TextEncoder | None) -> None:
        self._vocabulary = _build_vocabulary(pages) if encoder else []
        self._word_indices = {word: index for index, word in enumerate(self._vocabulary)}
        if encoder and self._vocabulary:
            self._embeddings = np.concatenate(encoder.encode(self._vocabulary), dtype=np.float32)

    def paraphrase_words(self, phrase: str, page: _Page, rng: random.Random) -> str:
        words = []
        for word in phrase.split():
            should_replace = rng.random() < _PARAPHRASE_PROBABILITY
            words.append(self._find_neighbour(word, page) if should_replace else word)
        return " ".join(words)

    def _find_neighbour(self, word: str, page: _Page) -> str:
        """Return the nearest word that isn't on `page`, or else `word`."""
        word_index = self._word_indices.get(word.lower())
        if word_index is None:
            return word
        similarities = self._embeddings @ self._embeddings[word_index]
        for neighbour_index in select_top_k(similarities, _NEIGHBOUR_COUNT):
            neighbour = self._vocabulary[neighbour_index]
            if page.stems.isdisjoint(extract_words(neighbour)):
                return neighbour
        return word


def generate_queries(
    page_texts: Mapping[str, str], max_count: int, depth: int, rng: random.Random, encoder: TextEncoder | None = None
) -> Iterator[SyntheticQuery]:
    """Yield up to `max_count` queries, each with BM25's best `depth` pages.

    Args:
        page_texts: By page id.
        max_count: The number of attempts. A query that matches many pages is discarded.
        depth: The length of each query's list.
        rng: The source of all randomness.
        encoder: It supplies the paraphrases. Without it, words aren't replaced.
    """
    idf = _compute_idf(page_texts)
    pages = {page_id: _Page(text, idf) for page_id, text in page_texts.items()}
    source_ids = [page_id for page_id, page in pages.items() if len(page.words) >= _MIN_WORDS_PER_PAGE]
    if not source_ids:
        return
    source_pages = [pages[page_id] for page_id in source_ids]
    page_ids = list(page_texts)
    bm25 = Bm25(list(page_texts.values()))
    paraphraser = _Paraphraser(pages.values(), encoder)

    for source_id in rng.choices(source_ids, [page.weight for page in source_pages], k=max_count):
        template = rng.choice(_TEMPLATES)
        phrases = [pages[source_id].sample_phrase(rng) for _ in range(template.count("{"))]
        query_phrases = [_perturb_phrase(phrase, pages[source_id], paraphraser, rng) for phrase in phrases]
        if rng.random() < _DISTRACTOR_PROBABILITY:
            query_phrases[-1] += _sample_distractor(source_pages, rng)
        text = template.format(*query_phrases) + rng.choice(_SUFFIXES)

        scores = bm25.compute_scores(text)
        bm25_list = [(page_ids[index], float(scores[index])) for index in select_top_k(scores, depth)]
        other_answer_ids = [
            page_id
            for page_id in get_candidate_ids(bm25_list)
            if page_id != source_id and pages[page_id].contains_phrases(phrases)
        ]
        if len(other_answer_ids) <= _MAX_OTHER_ANSWERS:
            yield SyntheticQuery(text, [source_id, *other_answer_ids], bm25_list)


def _compute_idf(page_texts: Mapping[str, str]) -> dict[str, float]:
    document_frequencies: Counter[str] = Counter()
    for text in page_texts.values():
        document_frequencies.update(set(extract_words(text)))
    return {stem: math.log(len(page_texts) / frequency) for stem, frequency in document_frequencies.items()}


def _compute_word_weight(tokens: Sequence[re.Match[str]], index: int, idf: Mapping[str, float]) -> float:
    weight = sum(idf[stem] + _IDF_OFFSET for stem in extract_words(tokens[index][0]) if stem in idf)
    following_tokens = tokens[index + 1 : index + 1 + _MAX_LABEL_DISTANCE]
    if any(token["number"] for token in following_tokens):
        weight *= _LABEL_BOOST
    return weight + _MIN_WORD_WEIGHT


def _build_vocabulary(pages: Iterable[_Page]) -> list[str]:
    """Return the most frequent words, other than short ones and stop words."""
    word_counts: Counter[str] = Counter()
    for page in pages:
        for word in page.words:
            if len(word) >= _MIN_VOCABULARY_WORD_LENGTH and extract_words(word):
                word_counts[word.lower()] += 1
    return [word for word, _ in word_counts.most_common(_MAX_VOCABULARY_SIZE)]


def _perturb_phrase(phrase: str, page: _Page, paraphraser: _Paraphraser, rng: random.Random) -> str:
    if rng.random() < _LOWERCASE_PROBABILITY:
        phrase = phrase.lower()
    return paraphraser.paraphrase_words(phrase, page, rng)


def _sample_distractor(pages: Sequence[_Page], rng: random.Random) -> str:
    """Sample a prepositional phrase from any page."""
    preposition = rng.choice(_DISTRACTOR_PREPOSITIONS)
    phrase = rng.choice(pages).sample_phrase(rng)
    return f" {preposition} {phrase}"
