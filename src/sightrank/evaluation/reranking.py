"""Reranks each query's list through the journal, and holds the results."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from sightrank._util.digests import hash_values
from sightrank._util.parallel import map_concurrently
from sightrank._util.progress import report_progress
from sightrank.diagnostics import Diagnostic, DiagnosticCode
from sightrank.documents.inputs import Content, RerankCandidate
from sightrank.errors import SightrankError
from sightrank.evaluation.dataset import InputLoader, Orders, Run, ScoredList, get_candidate_ids, get_scores
from sightrank.evaluation.first_stage import FirstStageResult
from sightrank.evaluation.journal import Journal, JournalEntry
from sightrank.ranking.base import Ranker
from sightrank.ranking.batch import RankingRequest
from sightrank.result import RerankResult
from sightrank.scoring.calibration import Calibration
from sightrank.scoring.features import VLM_SOURCES, FeatureSource, FeatureVector, get_sources
from sightrank.scoring.fitting import LabelledList, compute_calibration_error
from sightrank.scoring.fusion import FirstStageScores, ScoreScale, fuse
from sightrank.scoring.usage import ModelUsage

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ListResult:
    """The outcome of ranking one list. After a failure, `order` and `relevance` are empty.

    Attributes:
        entry: The features and costs, or the failure.
        order: Candidate indices, best first.
        relevance: In input order.
        is_journal_hit: Whether the journal supplied every feature that needs a model.
    """

    entry: JournalEntry
    order: Sequence[int] = ()
    relevance: Sequence[float | None] = ()
    is_journal_hit: bool = False


@dataclass(frozen=True)
class JournaledRanker:
    """A ranker that reuses the features in a journal, and records new ones. It has no access to the labels.

    Attributes:
        instructions: By query id.
        fusion_scale: The scale of the first stage's scores, or None to rank without them.
    """

    ranker: Ranker
    journal: Journal
    queries: Mapping[str, InputLoader]
    corpus: Mapping[str, InputLoader]
    instructions: Mapping[str, str]
    top_k: int | None
    fusion_scale: ScoreScale | None

    def rank_lists(self, lists: Run) -> dict[str, ListResult]:
        """Rank each query's list. Failures aren't journaled, so the next run retries them."""

        def rank_query(query_id: str) -> ListResult:
            return self._rank_list(query_id, lists[query_id])

        results: dict[str, ListResult] = {}
        report_progress("Queries", 0, len(lists))
        result_stream = map_concurrently(rank_query, lists, self.ranker.capabilities.concurrency)
        for query_id, result in zip(lists, result_stream, strict=True):
            if not result.is_journal_hit and not result.entry.failure:
                self.journal.add_entry(result.entry)
            results[query_id] = result
            report_progress("Queries", len(results), len(lists))

        hit_count = sum(result.is_journal_hit for result in results.values())
        logger.debug("The journal had %d of %d lists.", hit_count, len(results))
        return results

    def _rank_list(self, query_id: str, scored_list: ScoredList) -> ListResult:
        start_time = time.perf_counter()
        instruction = self.instructions.get(query_id)
        try:
            query = self.ranker.preprocessor.load_content(self.queries[query_id](), f"query {query_id}")
            candidate_ids = get_candidate_ids(scored_list)
            contents = self._load_candidates(candidate_ids)
            inputs_digest = _hash_inputs(query, instruction, contents)
            old_entry = self.journal.entries.get(inputs_digest, JournalEntry(inputs_digest, []))
            request = RankingRequest(
                query=query,
                candidates=list(map(RerankCandidate, candidate_ids, contents, strict=True)),
                instruction=instruction,
                first_stage=_build_first_stage_scores(scored_list, self.fusion_scale),
                top_k=self.top_k,
                cached_features=self._select_reusable_features(old_entry),
            )
            result = self.ranker.rank(request)
        except SightrankError as error:
            return ListResult(JournalEntry.from_error(error, time.perf_counter() - start_time))

        usage = _restore_vlm_usage(result.usage, old_entry)
        is_journal_hit = bool(old_entry.features) and not self._has_run_models(result, request.cached_features)
        if is_journal_hit:
            entry = replace(old_entry, features=result.features, usage=usage)
        else:
            entry = self._build_entry(inputs_digest, result, usage, time.perf_counter() - start_time)
        return ListResult(entry, result.ranked_indices, result.relevance, is_journal_hit)

    def _load_candidates(self, candidate_ids: Sequence[str]) -> Sequence[Content]:
        candidates = [RerankCandidate(candidate_id, self.corpus[candidate_id]()) for candidate_id in candidate_ids]
        return self.ranker.preprocessor.load_candidates(candidates)

    @cached_property
    def _encoder_identities(self) -> dict[str, str]:
        """By role."""
        return {str(encoder.role): encoder.identity for encoder in self.ranker.encoders.enabled_encoders}

    def _select_reusable_features(self, entry: JournalEntry) -> dict[int, FeatureVector]:
        """Return, by candidate index, the features of the VLM and of the encoders that haven't changed.

        Features that need no model are computed again, since this release may define them differently.
        """
        sources: list[str] = [*VLM_SOURCES]
        sources += [role for role, identity in entry.encoders.items() if self._encoder_identities.get(role) == identity]
        return {index: vector.select_sources(sources) for index, vector in enumerate(entry.features) if vector}

    def _has_run_models(self, result: RerankResult, cached_features: Mapping[int, FeatureVector]) -> bool:
        """Return whether the VLM or an encoder contributed a feature that `cached_features` lacks."""
        if not result.features:  # another sightrank server returns none
            return True
        model_sources = {*VLM_SOURCES, *self._encoder_identities}
        for index, vector in enumerate(result.features):
            new_sources = _get_feature_sources(vector) - _get_feature_sources(cached_features.get(index))
            if new_sources & model_sources:
                return True
        return False

    def _build_entry(
        self, inputs_digest: str, result: RerankResult, usage: Sequence[ModelUsage], seconds: float
    ) -> JournalEntry:
        sources = set[str]().union(*map(_get_feature_sources, result.features))
        return JournalEntry(
            inputs_digest=inputs_digest,
            features=result.features,
            seconds=seconds,
            prompt_tokens=result.prompt_tokens,
            forward_passes=result.forward_passes,
            label_ids=tuple(result.label_ids),
            notes=tuple(result.notes),
            encoders={role: identity for role, identity in self._encoder_identities.items() if role in sources},
            usage=usage,
        )


@dataclass(frozen=True)
class Reranking:
    """The results of reranking a first stage's run.

    Attributes:
        first_stage: The whole run, and its labels.
        heads: By query id, the candidates within the depth, in the order that the ranker received them.
        results: By query id. Their indices refer to `heads`.
        fusion_scale: The scale of the first stage's scores, or None if they weren't fused in.
    """

    first_stage: FirstStageResult
    heads: Run
    results: dict[str, ListResult]
    fusion_scale: ScoreScale | None

    @cached_property
    def entries(self) -> dict[str, JournalEntry]:
        return {query_id: result.entry for query_id, result in self.results.items()}

    @cached_property
    def orders(self) -> Orders:
        """By query id, the reranked head followed by the rest of the first stage's list."""
        return {query_id: self._build_order(query_id) for query_id in self.results}

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """One for each failed query, then the distinct notes of the others."""
        failures = []
        notes: list[str] = []
        for query_id, entry in self.entries.items():
            if entry.failure:
                message = f"Query {query_id} failed: {entry.notes[0]}"
                failures.append(Diagnostic(DiagnosticCode.RANKING_FAILURE, message))
            else:
                notes += entry.notes
        # The journal stores messages without their codes.
        return failures + [Diagnostic(DiagnosticCode.DATASET, note) for note in dict.fromkeys(notes)]

    def build_labelled_lists(self) -> dict[str, LabelledList]:
        """Build each query's features and labels, without blank candidates and failed queries."""
        labelled_lists = {}
        for query_id, entry in self.entries.items():
            vectors_by_index = {index: vector for index, vector in enumerate(entry.features) if vector}
            if not vectors_by_index:
                continue
            scores = get_scores(self.heads[query_id])
            labelled_lists[query_id] = LabelledList(
                features=tuple(vectors_by_index.values()),
                labels=tuple(self._is_relevant(query_id, index) for index in vectors_by_index),
                first_stage_scores=tuple(scores[index] for index in vectors_by_index),
                scale=self.first_stage.scale,
            )
        return labelled_lists

    def rescore_lists(self, calibrations: Mapping[str, Calibration]) -> Reranking:
        """Order each list again from its features, under the calibration for its query id."""
        results = {}
        for query_id, entry in self.entries.items():
            first_stage_scores = _build_first_stage_scores(self.heads[query_id], self.fusion_scale)
            ranking = fuse(calibrations[query_id], entry.features, first_stage_scores)
            results[query_id] = ListResult(entry, ranking.order, ranking.relevance)
        return replace(self, results=results)

    def compute_calibration_error(self) -> float | None:
        """Compute the ECE of `relevance` over the candidates that aren't blank, or None if none has a relevance."""
        probabilities = []
        labels = []
        for query_id, result in self.results.items():
            blank_indices = {index for index, vector in enumerate(result.entry.features) if vector is None}
            for index, relevance in enumerate(result.relevance):
                if relevance is not None and index not in blank_indices:
                    probabilities.append(relevance)
                    labels.append(self._is_relevant(query_id, index))
        return compute_calibration_error(probabilities, labels) if probabilities else None

    def _build_order(self, query_id: str) -> list[str]:
        """Build one entry of `orders`. A failed query keeps the first stage's order, and counts in the metrics."""
        first_stage_ids = get_candidate_ids(self.first_stage.run[query_id])
        result = self.results[query_id]
        if result.entry.failure:
            return first_stage_ids
        head_ids = get_candidate_ids(self.heads[query_id])
        return [head_ids[index] for index in result.order] + first_stage_ids[len(head_ids) :]

    def _is_relevant(self, query_id: str, candidate_index: int) -> bool:
        candidate_id, _ = self.heads[query_id][candidate_index]
        return self.first_stage.qrels[query_id].get(candidate_id, 0) > 0


def _build_first_stage_scores(scored_list: ScoredList, scale: ScoreScale | None) -> FirstStageScores | None:
    return None if scale is None else FirstStageScores(get_scores(scored_list), scale)


def _hash_inputs(query: Content, instruction: str | None, contents: Sequence[Content]) -> str:
    """Hash the models' inputs. The result is the key of a journal entry, and so a stored format."""
    content_digests = [Content(content.text, content.views).digest for content in contents]
    return hash_values(query.digest, instruction, content_digests)


def _get_feature_sources(vector: FeatureVector | None) -> set[str]:
    return set(get_sources(vector.values)) if vector else set()


def _restore_vlm_usage(usage: Sequence[ModelUsage], journal_entry: JournalEntry) -> list[ModelUsage]:
    """Take the VLM's token count from `journal_entry` if its features came from there, since it then didn't run."""
    restored_usage = []
    for model_usage in usage:
        if model_usage.role == FeatureSource.VLM and not model_usage.tokens:
            model_usage = replace(model_usage, tokens=journal_entry.vlm_tokens)
        restored_usage.append(model_usage)
    return restored_usage
