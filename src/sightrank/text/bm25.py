"""BM25 scoring, in Lucene's variant."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from sightrank.text.terms import extract_terms

_K1 = 1.5  # term frequency saturation
_B = 0.75  # length normalization
_MIN_AVERAGE_LENGTH = 1e-9  # avoids a division by zero if every text is empty


def compute_idf(document_frequency: int, document_count: int) -> float:
    """Return the inverse document frequency of a term that occurs in `document_frequency` texts."""
    return float(np.log(1 + (document_count - document_frequency + 0.5) / (document_frequency + 0.5)))


def compute_length_norms(lengths: np.ndarray) -> np.ndarray:
    """Return each text's length norm: the term frequency at which a term has half of its maximum weight."""
    average_length = max(lengths.sum() / max(len(lengths), 1), _MIN_AVERAGE_LENGTH)
    length_norms: np.ndarray = _K1 * (1 - _B + _B * lengths / average_length)
    return length_norms


def add_term_scores(scores: np.ndarray, length_norms: np.ndarray, indices: np.ndarray, frequencies: np.ndarray) -> None:
    """Add one term's weights to `scores`, in place.

    Args:
        scores: One score for each text.
        length_norms: The output of `compute_length_norms`.
        indices: The texts that contain the term.
        frequencies: The term's frequency in each of those texts.
    """
    term_idf = compute_idf(len(indices), len(scores))
    scores[indices] += term_idf * frequencies / (frequencies + length_norms[indices])


class Bm25:
    """An in-memory BM25 index, for up to a few thousand texts."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._postings: dict[str, list[tuple[int, int]]] = defaultdict(list)  # (text index, term frequency)
        lengths = []
        for index, text in enumerate(texts):
            terms = extract_terms(text)
            lengths.append(len(terms))
            for term, frequency in Counter(terms).items():
                self._postings[term].append((index, frequency))
        self._length_norms = compute_length_norms(np.array(lengths))

    def compute_scores(self, query: str) -> np.ndarray:
        """Return one score for each text. A term that `query` repeats counts once."""
        text_scores = np.zeros(len(self._length_norms))
        for term in dict.fromkeys(extract_terms(query)):
            if term in self._postings:
                indices, frequencies = np.array(self._postings[term]).T
                add_term_scores(text_scores, self._length_norms, indices, frequencies)
        return text_scores


def select_top_k(scores: np.ndarray, k: int | None) -> list[int]:
    """Return the indices of the `k` highest scores, or of all for None, best first. Ties keep their order."""
    if k and k < len(scores):
        threshold = np.partition(scores, -k)[-k]
        indices = np.flatnonzero(scores >= threshold)
    else:
        indices = np.arange(len(scores))

    order = np.argsort(-scores[indices], kind="stable")
    top_indices: list[int] = indices[order][:k].tolist()
    return top_indices
