"""Selects the candidates that the ranker gets: the retriever's best units, ordered by the prefilter."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sightrank._util.scheduling import yield_to_scheduler
from sightrank.documents.inputs import Content
from sightrank.encoders.models import Encoders, PrecomputedEmbeddings
from sightrank.ranking.base import Ranker
from sightrank.ranking.batch import CandidateBatch, CandidateRecord
from sightrank.ranking.prefilter import Prefilter
from sightrank.readouts.pair_types import is_textless_page
from sightrank.search.duplicates import merge_if_duplicate
from sightrank.search.entries import extract_retrieval_text
from sightrank.search.exact_terms import ExactTerm, extract_exact_terms
from sightrank.search.retriever import HybridRetriever, RetrievalScores
from sightrank.search.scope import RetrievedCandidate, Scope
from sightrank.storage.index_rows import StoredUnit
from sightrank.storage.schema import UNIT_BITS
from sightrank.text.bm25 import select_top_k

# benchmarks/search_weights.py fits these three sets of weights. The first orders every unit that has text.
RETRIEVAL_WEIGHTS = {
    "bm25": 1.53,
    "coverage": 1.75,
    "opening": 3.05,
    "name": 1.47,
    "opening_similarity": 6.52,
    "chunk_similarity": 5.51,
}
# The second orders the units of an index that lacks embeddings.
TERM_WEIGHTS = {"bm25": 2.66, "coverage": 0.76, "opening": 4.15, "name": 1.64}
# The third gives log-odds from what the retriever knows and a candidate's own features don't show.
PRIOR_WEIGHTS = {"bm25": 0.66, "coverage": 1.07, "opening": 2.33, "name": 0.82}

_EXACT_MATCH_LOGIT = 8.0  # added to the prior, for each quoted phrase or code
_EXACT_MATCH_SCORE = 4 * _EXACT_MATCH_LOGIT  # added to the retrieval score
_MAX_EXACT_MATCH_CHECKS = 300  # units
_MIN_IMAGE_LOGIT = -6.0  # a page's image adds to its prior from this SigLIP logit on
_IMAGE_PRIOR_WEIGHT = 0.5
_RETRIEVAL_SCORE_OFFSET = -10.0  # converts a retrieval score to approximate log-odds
_MIN_TEXT_CANDIDATES = 64
_MIN_IMAGE_CANDIDATES = 32
_MIN_LEXICAL_CANDIDATES = 128
_OVERFETCH_FACTOR = 4  # since duplicates are merged


@dataclass(frozen=True)
class Shortlist:
    """Retrieved candidates, with the query as the retriever read it and their embeddings from the index."""

    query: Content
    candidates: list[RetrievedCandidate]
    embeddings: PrecomputedEmbeddings


class CandidateSelector:
    """The first stage of `search`, and of `eval` on a set that has no run. Threads may share one."""

    def __init__(self, ranker: Ranker) -> None:
        self.retriever = HybridRetriever(ranker.encoders)
        self._preprocessor = ranker.preprocessor
        self._encoders = ranker.encoders
        self._store = ranker.store
        self._prefilter = Prefilter.from_defaults(ranker.encoders)

    def select(self, scope: Scope, query: Content, min_count: int, pool: Sequence[int] | None = None) -> Shortlist:
        """Run `retrieve` and then `prefilter`."""
        return self.prefilter(self.retrieve(scope, query, min_count, pool))

    def retrieve(
        self,
        scope: Scope,
        query: Content,
        min_count: int,
        pool: Sequence[int] | None = None,
        excluded_ids: np.ndarray | None = None,
    ) -> Shortlist:
        """Collect the best units by text, then the best by image similarity.

        Args:
            scope: The documents to search.
            query: The normalized query.
            min_count: The minimum number of candidates, if the scope has so many.
            pool: The indices of the documents that may be returned. Term statistics still cover the whole scope.
            excluded_ids: The ids of units that may not be returned, since they lack their embeddings.
        """
        if not scope.document_ids:
            return Shortlist(query, [], PrecomputedEmbeddings())
        query, scores = self._score_units(scope, query, uses_embeddings=True)
        is_allowed = np.ones(len(scores.unit_ids), bool) if pool is None else np.isin(scores.document_indices, pool)
        if excluded_ids is not None:
            is_allowed &= ~np.isin(scores.unit_ids, excluded_ids)
        units = _ScoredUnits(scope, query, scores, RETRIEVAL_WEIGHTS, is_allowed)

        candidates: list[RetrievedCandidate] = []
        text_count = max(min_count, _MIN_TEXT_CANDIDATES)
        self._add_best_units(candidates, units, query, units.retrieval_scores, text_count)
        image_count = max(min_count, _MIN_IMAGE_CANDIDATES)
        self._add_best_units(candidates, units, query, units.image_cosines, image_count)

        return self._build_shortlist(query, candidates)

    def select_by_terms(self, scope: Scope, query: Content, min_count: int, textless_ids: np.ndarray) -> Shortlist:
        """Collect the best units by their terms, and order them by lexical and layout features. No encoder runs.

        A unit that such features can't describe, such as a photo or one of `textless_ids`, keeps its position.
        """
        if not scope.document_ids:
            return Shortlist(query, [], PrecomputedEmbeddings())
        query, scores = self._score_units(scope, query, uses_embeddings=False)
        units = _ScoredUnits(scope, query, scores, TERM_WEIGHTS, np.ones(len(scores.unit_ids), bool))
        candidates: list[RetrievedCandidate] = []
        self._add_best_units(candidates, units, query, units.retrieval_scores, max(min_count, _MIN_LEXICAL_CANDIDATES))

        yield_to_scheduler()
        records = {
            candidate: CandidateRecord(self._preprocessor.truncate_text(candidate.content), index)
            for index, candidate in enumerate(candidates)
            if candidate.unit_id not in textless_ids
        }
        record_logits = self._prefilter.compute_lexical_logits(CandidateBatch(query, list(records.values())))
        logits = {
            candidate: record_logits[record] + candidate.prior
            for candidate, record in records.items()
            if record in record_logits
        }
        best_candidates = iter(sorted(logits, key=lambda candidate: -logits[candidate]))
        candidates = [next(best_candidates) if candidate in logits else candidate for candidate in candidates]
        return self._build_shortlist(query, candidates)

    def reload_candidates(self, scope: Scope, shortlist: Shortlist, unit_ids: Collection[int]) -> Shortlist:
        """Read the candidates that are in `unit_ids` from the index again, and drop those that it no longer has."""
        candidates = []
        for candidate in shortlist.candidates:
            if candidate.unit_id not in unit_ids:
                candidates.append(candidate)
            elif row := scope.index.read_unit(candidate.unit_id):
                content = scope.load_content(candidate.document_index, candidate.unit_number, row)
                candidates.append(replace(candidate, row=row, content=content, features=None))
        embeddings = collect_embeddings((candidate.row for candidate in candidates), self._encoders)
        return Shortlist(shortlist.query, candidates, embeddings)

    def prefilter(self, shortlist: Shortlist) -> Shortlist:
        """Order the candidates by their cheap features and priors, and keep the features for the ranker."""
        yield_to_scheduler()
        records = self._extract_features(shortlist)
        calibration = self._prefilter.calibration
        logits = {
            candidate: calibration.compute_prefilter_logit(record.features) for candidate, record in records.items()
        }
        lacks_encoder = None in logits.values()

        def compute_sort_key(candidate: RetrievedCandidate) -> tuple[bool, float]:
            if lacks_encoder:
                logit = candidate.retrieval_score
            elif candidate in logits:
                logit = (logits[candidate] or 0) + candidate.prior
            else:
                logit = candidate.retrieval_score + _RETRIEVAL_SCORE_OFFSET
            return candidate.content.is_blank, -logit

        return Shortlist(shortlist.query, sorted(shortlist.candidates, key=compute_sort_key), shortlist.embeddings)

    def _score_units(self, scope: Scope, query: Content, *, uses_embeddings: bool) -> tuple[Content, RetrievalScores]:
        """Return the query with the text of its images, and the scores of every unit for it."""
        query = self._preprocessor.add_image_text(self._preprocessor.truncate_text(query))
        query_text = extract_retrieval_text(query, self._store)
        return query, self.retriever.score_units(scope, query, query_text, uses_embeddings=uses_embeddings)

    def _build_shortlist(self, query: Content, candidates: list[RetrievedCandidate]) -> Shortlist:
        max_prior = max((candidate.prior for candidate in candidates), default=0)
        for candidate in candidates:
            candidate.prior -= max_prior
        embeddings = collect_embeddings((candidate.row for candidate in candidates), self._encoders)
        return Shortlist(query, candidates, embeddings)

    def _extract_features(self, shortlist: Shortlist) -> dict[RetrievedCandidate, CandidateRecord]:
        records = {}
        for index, candidate in enumerate(shortlist.candidates):
            # For an image query, a page without an image embedding would have to be rendered and encoded.
            if not shortlist.query.images or candidate.row.image_embedding is not None:
                records[candidate] = CandidateRecord(self._preprocessor.truncate_text(candidate.content), index)
        batch = CandidateBatch(shortlist.query, list(records.values()), embeddings=shortlist.embeddings)
        self._prefilter.extract_features(batch)

        for candidate, record in records.items():
            if record.content is candidate.content:  # the ranker may truncate a long text differently
                candidate.features = record.features
        return records

    def _add_best_units(
        self, candidates: list[RetrievedCandidate], units: _ScoredUnits, query: Content, keys: np.ndarray, count: int
    ) -> None:
        """Append up to `count` new, distinct candidates: the units with the highest `keys` that aren't NaN."""
        max_length = len(candidates) + count
        for unit_index in units.select_best(keys, ~np.isnan(keys), _OVERFETCH_FACTOR * count):
            if len(candidates) == max_length:
                return
            candidate = units.load_candidate(unit_index)
            if candidate is None or merge_if_duplicate(candidate, candidates, self._store):
                continue
            candidate.prior += self._compute_image_prior(candidate, query, float(units.image_cosines[unit_index]))
            candidates.append(candidate)

    def _compute_image_prior(self, candidate: RetrievedCandidate, query: Content, cosine: float) -> float:
        """Credit a page that is mostly an image, since its features come from its few words."""
        encoder = self._encoders.image
        if encoder is None or query.images or np.isnan(cosine) or not candidate.content.extracted_texts[0].is_page:
            return 0.0
        if is_textless_page(candidate.content):  # its features are those of a photo, which include the cosine
            return 0.0
        return _IMAGE_PRIOR_WEIGHT * max(0, encoder.compute_logit(cosine) - _MIN_IMAGE_LOGIT)


class _ScoredUnits:
    """Every unit in a scope, scored for one query. A unit's row and content are loaded on demand."""

    def __init__(
        self,
        scope: Scope,
        query: Content,
        scores: RetrievalScores,
        weights: Mapping[str, float],
        is_allowed: np.ndarray,
    ) -> None:
        self.retrieval_scores = scores.combine_columns(weights)
        self.image_cosines = scores.columns.get("picture", np.full(len(scores.unit_ids), np.nan))
        self._priors = scores.combine_columns(PRIOR_WEIGHTS)
        self._scope = scope
        self._scores = scores
        self._candidates: dict[int, RetrievedCandidate | None] = {}
        self._is_allowed = is_allowed
        for exact_term in extract_exact_terms(query.text):
            self._boost_exact_matches(exact_term)

    def select_best(self, keys: np.ndarray, mask: np.ndarray, count: int) -> list[int]:
        """Return the indices of the `count` allowed units in `mask` that have the highest `keys`."""
        unit_indices = np.flatnonzero(mask & self._is_allowed)
        best_indices: list[int] = unit_indices[select_top_k(keys[unit_indices], count)].tolist()
        return best_indices

    def load_candidate(self, unit_index: int) -> RetrievedCandidate | None:
        """Return a unit as a candidate, the same object each time, or None if another process has just removed it."""
        if unit_index not in self._candidates:
            self._candidates[unit_index] = self._read_candidate(unit_index)
        return self._candidates[unit_index]

    def _boost_exact_matches(self, exact_term: ExactTerm) -> None:
        """Raise the score and the prior of the units that contain a quoted phrase or a code."""
        has_terms = np.zeros(len(self.retrieval_scores), bool)
        has_terms[exact_term.find_candidate_units(self._scores.postings)] = True
        if has_terms.any():
            unit_indices = self.select_best(self.retrieval_scores, has_terms, _MAX_EXACT_MATCH_CHECKS)
        else:
            unit_indices = self.select_best(self.retrieval_scores, self._is_allowed, _MIN_TEXT_CANDIDATES)

        matches = {}
        for unit_index in unit_indices:
            candidate = self.load_candidate(unit_index)
            if candidate is not None and exact_term.is_in_text(candidate.content.all_text):
                matches[unit_index] = candidate
        if not exact_term.is_selective(len(matches)):
            return
        for unit_index, candidate in matches.items():
            self.retrieval_scores[unit_index] += _EXACT_MATCH_SCORE
            candidate.retrieval_score += _EXACT_MATCH_SCORE
            candidate.prior += _EXACT_MATCH_LOGIT

    def _read_candidate(self, unit_index: int) -> RetrievedCandidate | None:
        unit_id = int(self._scores.unit_ids[unit_index])
        row = self._scope.index.read_unit(unit_id)
        if row is None:
            return None
        document_index = int(self._scores.document_indices[unit_index])
        unit_number = unit_id % 2**UNIT_BITS
        return RetrievedCandidate(
            document_index=document_index,
            unit_id=unit_id,
            row=row,
            content=self._scope.load_content(document_index, unit_number, row),
            retrieval_score=float(self.retrieval_scores[unit_index]),
            prior=float(self._priors[unit_index]),
        )


def collect_embeddings(rows: Iterable[StoredUnit], encoders: Encoders) -> PrecomputedEmbeddings:
    """Decode the embeddings in `rows`, so that the ranker doesn't compute them again."""
    embeddings = PrecomputedEmbeddings()
    for row in rows:
        if encoders.text and row.text_digest and row.text_embeddings:
            values = np.frombuffer(row.text_embeddings, "<f2")
            embeddings.text[row.text_digest] = values.reshape(-1, encoders.text.embedding_dimension)
        if encoders.image and row.image_digest and row.image_embedding:
            embeddings.image[row.image_digest] = np.frombuffer(row.image_embedding, "<f2")
    return embeddings
