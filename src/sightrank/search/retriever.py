"""Scores every unit in a scope by its terms, its embeddings, and its document's name and opening."""

import os
import re
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from weakref import WeakKeyDictionary

import numpy as np

from sightrank._util.forks import PerProcess
from sightrank.documents.inputs import Content
from sightrank.encoders.models import Encoders
from sightrank.search.scope import Scope
from sightrank.storage.index import OPENING_UNIT_NUMBER, Index
from sightrank.storage.schema import UNIT_BITS
from sightrank.text import bm25
from sightrank.text.terms import extract_terms, extract_words

_MAX_UNSEARCHED_DOCUMENTS = 200  # in the array cache, such as earlier versions of changed files
_MAX_QUERY_TERMS = 64  # an image of a page has hundreds
_MAX_NAME_QUERY_CHARACTERS = 2000
_FLOAT16_BYTES = 2
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")
_WORD = re.compile(r"[^\W_]+")


@dataclass(frozen=True)
class RetrievalScores:
    """One query's scores, in arrays with an element for each unit.

    Attributes:
        unit_ids: The units' ids in the index.
        document_indices: Each unit's index in `Scope.document_ids`.
        columns: The scores by name. A similarity is NaN for a unit that has no such embedding.
        postings: By query term, the array indices of the units that contain it.
    """

    unit_ids: np.ndarray
    document_indices: np.ndarray
    columns: dict[str, np.ndarray]
    postings: dict[str, np.ndarray]

    def combine_columns(self, weights: Mapping[str, float]) -> np.ndarray:
        """Return the weighted sum of the columns, with NaN as 0."""
        weighted_columns = [weight * np.nan_to_num(self.columns[name]) for name, weight in weights.items()]
        total: np.ndarray = np.sum(weighted_columns, axis=0)
        return total


@dataclass(frozen=True)
class _DocumentArrays:
    """One document's units. The embedding matrices have rows only for the units that have such embeddings."""

    revision: int | None
    unit_ids: np.ndarray
    term_counts: np.ndarray
    chunk_counts: np.ndarray  # each unit's rows in text_embeddings
    text_embeddings: np.ndarray | None
    has_image_embedding: np.ndarray
    image_embeddings: np.ndarray | None


@dataclass(frozen=True)
class _TermScores:
    unit_scores: np.ndarray
    opening_scores: np.ndarray  # one for each document
    postings: dict[str, np.ndarray]


class HybridRetriever:
    """Exhaustive lexical and dense retrieval. Statistics cover only the searched documents, whatever else is indexed.

    Each index's embeddings stay in memory between queries, until their document gets a new revision.
    """

    def __init__(self, encoders: Encoders) -> None:
        self._encoders = encoders
        self._arrays_by_index = WeakKeyDictionary[Index, dict[int, _DocumentArrays]]()
        self._lock = PerProcess(threading.Lock)

    def score_units(
        self, scope: Scope, query: Content, query_text: str, *, uses_embeddings: bool = True
    ) -> RetrievalScores:
        """Score each unit of `scope`.

        Args:
            scope: The documents, at least one.
            query: The normalized query.
            query_text: Its text, including the text in its images.
            uses_embeddings: Whether there are columns of similarities too, for which the query is encoded.
        """
        documents = self._load_documents(scope)
        unit_ids = np.concatenate([document.unit_ids for document in documents])
        document_indices = np.repeat(np.arange(len(documents)), [len(document.unit_ids) for document in documents])

        terms = list(dict.fromkeys(extract_terms(query_text)))[:_MAX_QUERY_TERMS]
        term_scores = _score_terms(scope, documents, unit_ids, terms)
        columns = {
            "bm25": term_scores.unit_scores,
            "coverage": _compute_coverage(terms, term_scores.postings, len(unit_ids)),
            "opening": term_scores.opening_scores[document_indices],
            "name": _score_names(query_text, scope.names)[document_indices],
        }
        if uses_embeddings:
            columns |= self._compute_text_similarities(documents, query_text)
            columns["picture"] = self._compute_image_cosines(documents, query)
        return RetrievalScores(unit_ids, document_indices, columns, term_scores.postings)

    def _load_documents(self, scope: Scope) -> list[_DocumentArrays]:
        with self._lock():
            arrays_by_document = self._arrays_by_index.setdefault(scope.index, {})
            if len(arrays_by_document) > len(scope.document_ids) + _MAX_UNSEARCHED_DOCUMENTS:
                for document_id in arrays_by_document.keys() - scope.document_ids:
                    del arrays_by_document[document_id]
            # The revisions are read first, so that a concurrent write leaves the arrays marked as outdated.
            revisions = scope.index.read_revisions(scope.document_ids)
            for document_id in scope.document_ids:
                arrays = arrays_by_document.get(document_id)
                revision = revisions.get(document_id)
                if arrays is None or arrays.revision != revision:
                    arrays_by_document[document_id] = self._read_document(scope.index, document_id, revision)
            return [arrays_by_document[document_id] for document_id in scope.document_ids]

    def _read_document(self, index: Index, document_id: int, revision: int | None) -> _DocumentArrays:
        unit_ids = []
        term_counts = []
        text_blobs = []
        image_blobs = []
        for unit_id, term_count, image_blob, text_blob in index.read_unit_features(document_id):
            unit_ids.append(unit_id)
            term_counts.append(term_count)
            text_blobs.append(text_blob if text_blob and self._encoders.text else b"")
            image_blobs.append(image_blob if image_blob and self._encoders.image else b"")

        # Reading the width loads the text encoder, which a document without text doesn't need.
        text_width = self._encoders.text.embedding_dimension if self._encoders.text and any(text_blobs) else 1
        image_width = max(map(len, image_blobs), default=0) // _FLOAT16_BYTES
        return _DocumentArrays(
            revision=revision,
            unit_ids=np.array(unit_ids, np.int64),
            term_counts=np.array(term_counts, np.int64),
            chunk_counts=np.array([len(blob) // (_FLOAT16_BYTES * text_width) for blob in text_blobs], np.int64),
            text_embeddings=_decode_matrix(text_blobs, text_width),
            has_image_embedding=np.array([bool(blob) for blob in image_blobs], bool),
            image_embeddings=_decode_matrix(image_blobs, image_width),
        )

    def _compute_text_similarities(
        self, documents: Sequence[_DocumentArrays], query_text: str
    ) -> dict[str, np.ndarray]:
        """Return the similarity of each unit's first chunk, and of its best chunk."""
        encoder = self._encoders.text
        chunk_counts = np.concatenate([document.chunk_counts for document in documents])
        opening_similarities = np.full(len(chunk_counts), np.nan)
        max_similarities = np.full(len(chunk_counts), np.nan)
        if encoder and query_text.strip() and chunk_counts.any():
            matrices = [document.text_embeddings for document in documents]
            cosines = _compute_cosines(matrices, encoder.encode_query(query_text))
            similarities = encoder.rescale_cosines(query_text, cosines)
            has_chunks = chunk_counts > 0
            first_chunk_indices = (np.cumsum(chunk_counts) - chunk_counts)[has_chunks]
            opening_similarities[has_chunks] = similarities[first_chunk_indices]
            max_similarities[has_chunks] = np.maximum.reduceat(similarities, first_chunk_indices)
        return {"opening_similarity": opening_similarities, "chunk_similarity": max_similarities}

    def _compute_image_cosines(self, documents: Sequence[_DocumentArrays], query: Content) -> np.ndarray:
        """Return each unit's cosine with the sum of the query's text and image embeddings."""
        encoder = self._encoders.image
        has_embedding = np.concatenate([document.has_image_embedding for document in documents])
        cosines = np.full(len(has_embedding), np.nan)
        if encoder and has_embedding.any():
            query_embeddings = encoder.get_embeddings(query.images)
            if query.text:
                query_embeddings.append(encoder.encode_query(query.text))
            query_embedding = np.sum(query_embeddings, axis=0, dtype=np.float32)
            matrices = [document.image_embeddings for document in documents]
            cosines[has_embedding] = _compute_cosines(matrices, query_embedding)
        return cosines


class _UnitLocator:
    """Maps ids in the index to array indices, in bulk.

    Each document has a run of slots, one for each unit number up to its last. The slot of its opening, which is number
    0, holds the document's index, and the other slots hold the units' indices.
    """

    def __init__(self, document_ids: Sequence[int], documents: Sequence[_DocumentArrays], unit_ids: np.ndarray) -> None:
        last_numbers = [document.unit_ids[-1] % 2**UNIT_BITS if len(document.unit_ids) else 0 for document in documents]
        self._slot_counts = np.array(last_numbers) + 1
        self._first_slots = np.cumsum(self._slot_counts) - self._slot_counts
        self._document_order = np.argsort(document_ids)
        self._sorted_document_ids = np.asarray(document_ids)[self._document_order]

        self._indices_by_slot = np.full(self._slot_counts.sum(), -1, np.int64)
        self._indices_by_slot[self._first_slots] = np.arange(len(documents))
        self._indices_by_slot[self._find_slots(unit_ids)] = np.arange(len(unit_ids))

    def find_indices(self, ids: np.ndarray) -> np.ndarray:
        """Return the array index of each of `ids`, or -1 for one outside the scope."""
        slots = self._find_slots(ids)
        return np.where(slots >= 0, self._indices_by_slot[slots], -1)

    def _find_slots(self, ids: np.ndarray) -> np.ndarray:
        document_ids = ids >> UNIT_BITS
        unit_numbers = ids % 2**UNIT_BITS
        positions = np.searchsorted(self._sorted_document_ids, document_ids).clip(max=len(self._document_order) - 1)
        document_indices = self._document_order[positions]
        is_in_scope = self._sorted_document_ids[positions] == document_ids
        has_slot = is_in_scope & (unit_numbers < self._slot_counts[document_indices])
        return np.where(has_slot, self._first_slots[document_indices] + unit_numbers, -1)


def _score_terms(
    scope: Scope, documents: Sequence[_DocumentArrays], unit_ids: np.ndarray, terms: Sequence[str]
) -> _TermScores:
    """Compute BM25 for each unit and each document's opening, divided by the square root of the query's length."""
    locator = _UnitLocator(scope.document_ids, documents, unit_ids)
    unit_norms = bm25.compute_length_norms(np.concatenate([document.term_counts for document in documents]))
    opening_norms = np.ones(len(documents))
    unit_scores = np.zeros(len(unit_ids))
    opening_scores = np.zeros(len(documents))
    postings = {}

    for term in terms:
        ids_by_frequency = scope.index.read_postings(term)
        if not ids_by_frequency:
            continue
        ids = np.concatenate(list(ids_by_frequency.values()))
        frequencies = np.repeat(list(ids_by_frequency), [len(group) for group in ids_by_frequency.values()])
        indices = locator.find_indices(ids)
        is_opening = (indices >= 0) & (ids % 2**UNIT_BITS == OPENING_UNIT_NUMBER)
        is_unit = (indices >= 0) & ~is_opening

        postings[term] = indices[is_unit]
        bm25.add_term_scores(unit_scores, unit_norms, postings[term], frequencies[is_unit])
        bm25.add_term_scores(opening_scores, opening_norms, indices[is_opening], frequencies[is_opening])

    scale = max(1, len(terms)) ** 0.5
    return _TermScores(unit_scores / scale, opening_scores / scale, postings)


def _compute_coverage(terms: Sequence[str], postings: Mapping[str, np.ndarray], unit_count: int) -> np.ndarray:
    """Return the share of the query's IDF that each unit contains, squared because values near 1 matter most."""
    idf_by_term = {term: bm25.compute_idf(len(postings.get(term, ())), unit_count) for term in terms}
    matched_idf = np.zeros(unit_count)
    for term, unit_indices in postings.items():
        matched_idf[unit_indices] += idf_by_term[term]
    total_idf = sum(idf_by_term.values()) or 1
    return (matched_idf / total_idf) ** 2


def _score_names(query_text: str, names: Sequence[str]) -> np.ndarray:
    """Return the summed IDF of the query's terms in each of `names`."""
    query_terms = _extract_name_query_terms(query_text[:_MAX_NAME_QUERY_CHARACTERS])
    postings = defaultdict(list)
    for document_index, name in enumerate(names):
        for term in query_terms.intersection(_extract_name_terms(name)):
            postings[term].append(document_index)

    scores = np.zeros(len(names))
    for term in sorted(postings):
        scores[postings[term]] += bm25.compute_idf(len(postings[term]), len(names))
    return scores


def _extract_name_query_terms(query_text: str) -> set[str]:
    """Return the query's terms, and its adjacent words joined, since file names often omit spaces, as in BESTBUY."""
    joined_pairs = [first + second for first, second in pairwise(_WORD.findall(query_text))]
    joined_text = " ".join(filter(str.isalpha, joined_pairs))
    return {*extract_terms(query_text), *extract_words(joined_text)}


@lru_cache(200_000)
def _extract_name_terms(name: str) -> frozenset[str]:
    stems = [os.path.splitext(path)[0] for path in name.split("\0")]
    text = " ".join(stems).replace("_", " ")
    return frozenset(extract_terms(f"{text} {_CAMEL_CASE_BOUNDARY.sub(' ', text)}"))


def _decode_matrix(blobs: Sequence[bytes], width: int) -> np.ndarray | None:
    if not any(blobs):
        return None
    return np.frombuffer(b"".join(blobs), "<f2").reshape(-1, width).astype(np.float32)


def _compute_cosines(matrices: Sequence[np.ndarray | None], query_embedding: np.ndarray) -> np.ndarray:
    return np.concatenate([matrix @ query_embedding for matrix in matrices if matrix is not None])
