"""The second stage of a ranking: cheap features for every candidate, and the selection of the contenders."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from sightrank.documents.inputs import Content
from sightrank.encoders.models import Encoders, PrecomputedEmbeddings
from sightrank.ranking.batch import CandidateBatch, CandidateRecord
from sightrank.ranking.extractors import build_extractors
from sightrank.ranking.refinement import has_little_text, select_open_records, select_vlm_input
from sightrank.readouts.base import Readout
from sightrank.readouts.pair_types import is_textless_page
from sightrank.readouts.pointwise import PointwiseReadout
from sightrank.result import RELEVANCE_THRESHOLD
from sightrank.scoring.calibration import Calibration
from sightrank.scoring.features import (
    CHEAP_SOURCES,
    ENCODER_SOURCES,
    EXPENSIVE_SOURCES,
    FeatureSource,
    FeatureVector,
)
from sightrank.scoring.fusion import ScoreScale, fuse_logits, to_probability
from sightrank.text.language import is_english
from sightrank.text.terms import extract_terms

# A candidate outside the prefilter's best top_k stays a contender if it has this probability of being the answer.
_MIN_CONTENDER_PROBABILITY = 0.08
# Outside the lexical best top_k, a page is embedded if it is at least this probable, relative to the first.
_MIN_EMBEDDED_PROBABILITY_RATIO = 0.2
_MIN_CONTENDER_COUNT = 3
_MIN_TEXT_ONLY_CHARACTERS = 40  # for a page in another language to be ranked by its text alone
_PLACEHOLDER_QUERY = Content("a query")  # determines pair types before the query is known


@dataclass(frozen=True)
class Prefilter:
    """Computes the cheap features that `calibration` has weights for. The paper's readouts have none."""

    readout: Readout
    calibration: Calibration
    encoders: Encoders

    @classmethod
    def from_defaults(cls, encoders: Encoders) -> Self:
        """Build the prefilter with the built-in weights, which selects candidates for any readout or server."""
        readout = PointwiseReadout()
        return cls(readout, readout.calibration.adapt_to_models(encoders.names, is_same_vlm=True), encoders)

    def extract_features(self, batch: CandidateBatch, top_k: int | None = None) -> None:
        """Set each record's pair type and cheap features, reusing its cached ones.

        With `top_k`, a record that its lexical features put out of contention is not embedded.
        """
        self._extract_lexical_features(batch)
        # The candidates of a search were retrieved by their embeddings too, and need not share a term with the query.
        is_search = batch.first_stage is not None and batch.first_stage.scale is ScoreScale.LOG_ODDS
        if top_k is not None and not is_search:
            self._select_records_to_embed(batch, top_k)
        contenders = [record for record in batch.records if record.is_contender]
        self._run_extractors(batch, contenders, ENCODER_SOURCES & CHEAP_SOURCES)
        self._restore_unmatched_pages(batch, contenders)

    def compute_lexical_logits(self, batch: CandidateBatch) -> dict[CandidateRecord, float]:
        """Extract the features that need no model. Return the fused logits of the records that have such weights."""
        self._extract_lexical_features(batch)
        return self._compute_fused_logits(batch, self.calibration.compute_lexical_logit)

    def compute_logits(self, batch: CandidateBatch) -> dict[CandidateRecord, float]:
        """Return the logits from the cheap features, fused with the first stage, of the records that have any."""
        return self._compute_fused_logits(batch, self.calibration.compute_prefilter_logit)

    def select_contenders(self, batch: CandidateBatch, top_k: int | None) -> None:
        """Clear `is_contender` on the records that can't reach the best `top_k`. One without a logit always can."""
        if top_k is None:
            return
        logits = self.compute_logits(batch)
        log_partition = np.logaddexp.reduce([*logits.values(), -np.inf])
        _demote_records(logits, top_k, log_partition + math.log(_MIN_CONTENDER_PROBABILITY))

    def select_refinements(self, batch: CandidateBatch) -> None:
        """Set `refinement_source` on the contenders whose order is open, if there are two or more."""
        if not any(weights.refinement for weights in self.calibration.weights_by_pair_type.values()):
            return
        logits = {record: logit for record, logit in self.compute_logits(batch).items() if record.is_contender}
        # The cheap features ignore an instruction, so they settle nothing under one.
        open_records = list(logits) if batch.instruction else select_open_records(logits)

        sources_by_record = {}
        for record in open_records:
            weights = self.calibration.get_weights(record.features)
            if weights.refinement and not weights.has_early_exit(record.features):
                sources_by_record[record] = select_vlm_input(weights, record.content)
        if len(sources_by_record) > 1:
            for record, source in sources_by_record.items():
                record.refinement_source = source

    def prepare(self, contents: Sequence[Content], embeddings: PrecomputedEmbeddings) -> None:
        """Compute and cache the embeddings that a text query would need."""
        texts = []
        images = []
        for content in contents:
            sources = self._get_required_sources(self._get_pair_type(_PLACEHOLDER_QUERY, content))
            if FeatureSource.TEXT_ENCODER in sources:
                texts.append(content.all_text)
            if FeatureSource.IMAGE_ENCODER in sources:
                images += [image for image in content.images if image.has_pixels]

        if self.encoders.text and texts:
            self.encoders.text.get_embeddings(texts, embeddings.text)
        if self.encoders.image and images:
            self.encoders.image.get_embeddings(images, embeddings.image)

    def has_image_embeddings(self, content: Content) -> bool:
        """Return whether the cheap features of `content` for a text query can be computed without its pixels."""
        if len(content.extracted_texts) < len(content.images):
            return False
        encoder = self.encoders.image
        sources = self._get_required_sources(self._get_pair_type(_PLACEHOLDER_QUERY, content))
        if encoder is None or FeatureSource.IMAGE_ENCODER not in sources:
            return True
        return all(encoder.load_stored_embedding(image.digest) for image in content.images)

    def needs_vlm(self, content: Content) -> bool:
        """Return whether the VLM would read the whole of `content` for a text query, rather than an excerpt."""
        weights = self.calibration.weights_by_pair_type[self._get_pair_type(_PLACEHOLDER_QUERY, content)]
        if weights.refinement:
            return select_vlm_input(weights, content) is FeatureSource.VLM
        return FeatureSource.VLM in weights.sources

    def _extract_lexical_features(self, batch: CandidateBatch) -> None:
        for record in batch.records:
            record.features = self._restore_features(record, self._get_pair_type(batch.query, record.content))
        self._run_extractors(batch, batch.records, CHEAP_SOURCES - ENCODER_SOURCES)

    def _run_extractors(
        self, batch: CandidateBatch, records: Sequence[CandidateRecord], sources: Collection[FeatureSource]
    ) -> None:
        """Add the features of `sources` to each of `records` whose pair type has weights for them."""
        sources_by_record = {record: self._get_required_sources(record.features.pair_type) for record in records}
        for extractor in build_extractors(self.encoders):
            if extractor.source in sources:
                matching_records = [record for record in records if extractor.source in sources_by_record[record]]
                extractor.add_features(batch, matching_records)

    def _select_records_to_embed(self, batch: CandidateBatch, top_k: int) -> None:
        """Demote the records that are far behind by their lexical features, if those show a likely match."""
        logits = self._compute_fused_logits(batch, self.calibration.compute_lexical_logit)
        unfused_logits = [self.calibration.compute_lexical_logit(record.features) or 0 for record in logits]
        if not logits or to_probability(max(unfused_logits)) < RELEVANCE_THRESHOLD:
            return  # the query may be a paraphrase, which only the embeddings can match
        _demote_records(logits, top_k, max(logits.values()) + math.log(_MIN_EMBEDDED_PROBABILITY_RATIO))
        for record in logits:
            if has_little_text(record.content):  # it is cheap to embed, too
                record.is_contender = True
            if not record.is_contender:  # its cached features are dropped, so that no result depends on the cache
                record.features = record.features.select_sources(CHEAP_SOURCES - ENCODER_SOURCES)

    def _restore_unmatched_pages(self, batch: CandidateBatch, records: Sequence[CandidateRecord]) -> None:
        """Rank a textless page as a page again, unless it is a likely match as a photo.

        An unrelated photo's logit is higher than a weakly matching page's, so it would displace those.
        """
        unmatched_records = []
        for record in records:
            pair_type = self.readout.get_pair_type(batch.query, record.content)
            if record.features.pair_type != self.calibration.weights_by_pair_type[pair_type].textless_pair_type:
                continue
            logit = self.calibration.compute_prefilter_logit(record.features)
            if logit is None or to_probability(logit) < RELEVANCE_THRESHOLD:
                record.features = self._restore_features(record, pair_type)
                unmatched_records.append(record)
        self._run_extractors(batch, unmatched_records, CHEAP_SOURCES)

    def _compute_fused_logits(
        self, batch: CandidateBatch, compute_logit: Callable[[FeatureVector], float | None]
    ) -> dict[CandidateRecord, float]:
        logits_by_record = {}
        for record in batch.records:
            logit = compute_logit(record.features)
            if logit is not None:
                logits_by_record[record] = logit
        if not logits_by_record:
            return {}

        records = list(logits_by_record)
        features = [record.features for record in records]
        logits = np.array(list(logits_by_record.values()))
        fused_logits = fuse_logits(self.calibration, features, logits, batch.select_first_stage(records))
        return dict(zip(records, fused_logits.tolist(), strict=True))

    def _get_pair_type(self, query: Content, candidate: Content) -> str:
        """Return the readout's pair type, or its variant for a page without text or in another language."""
        pair_type = self.readout.get_pair_type(query, candidate)
        weights = self.calibration.weights_by_pair_type[pair_type]
        text = candidate.all_text
        if weights.textless_pair_type and is_textless_page(candidate) and not _has_common_term(query.text, text):
            return weights.textless_pair_type
        if weights.non_english_pair_type is None or len(text) < _MIN_TEXT_ONLY_CHARACTERS:
            return pair_type
        return pair_type if is_english(query.text) and is_english(text) else weights.non_english_pair_type

    def _get_required_sources(self, pair_type: str) -> set[FeatureSource]:
        return self.calibration.weights_by_pair_type[pair_type].sources

    def _restore_features(self, record: CandidateRecord, pair_type: str) -> FeatureVector:
        """Return the cached features that are valid for `pair_type`. The scorer drops unneeded expensive ones."""
        cached_features = record.cached_features
        if cached_features is None:
            return FeatureVector(pair_type, {})
        sources = self._get_required_sources(pair_type) | EXPENSIVE_SOURCES
        if not self.readout.has_same_features(cached_features.pair_type, pair_type):
            sources -= {FeatureSource.VLM}
        return FeatureVector(pair_type, cached_features.select_sources(sources).values)


def _has_common_term(query_text: str, text: str) -> bool:
    return not set(extract_terms(query_text)).isdisjoint(extract_terms(text))


def _demote_records(logits: Mapping[CandidateRecord, float], top_k: int, min_logit: float) -> None:
    """Clear `is_contender` on the records after the best `top_k` whose logit is under `min_logit`."""
    ranked_records = sorted(logits, key=lambda record: -logits[record])
    for record in ranked_records[max(top_k, _MIN_CONTENDER_COUNT) :]:
        if logits[record] < min_logit:
            record.is_contender = False
