"""The third stage of a ranking: the expensive features of the contenders."""

import logging
import math
from dataclasses import dataclass, replace

from sightrank.diagnostics import Diagnostic, DiagnosticCode
from sightrank.encoders.models import Encoders
from sightrank.errors import ModelError
from sightrank.ranking.batch import CandidateBatch, CandidateRecord
from sightrank.ranking.extractors import build_extractors
from sightrank.readouts.base import Readout, ReadoutOutput, ReadoutRequest
from sightrank.readouts.pointwise import compute_excerpt_features
from sightrank.scoring.calibration import Calibration
from sightrank.scoring.features import CHEAP_SOURCES, EXPENSIVE_SOURCES, VLM_SOURCES, Cost, FeatureSource, get_sources
from sightrank.scoring.usage import ModelUsage
from sightrank.vlm.base import Backend

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScorerOutput:
    """What scoring yields besides the features, which it stores in the records."""

    readout_output: ReadoutOutput
    usage: list[ModelUsage]
    diagnostics: list[Diagnostic]


@dataclass(frozen=True)
class Scorer:
    """Runs the cross-encoder and the VLM on each contender whose weights use them."""

    backend: Backend
    readout: Readout
    calibration: Calibration
    encoders: Encoders

    def score_contenders(self, batch: CandidateBatch) -> ScorerOutput:
        """Add the expensive features to the records of `batch`.

        Raises:
            ModelError: A feature is not finite.
        """
        records_by_source = self._assign_sources(batch)
        for extractor in build_extractors(self.encoders):
            if extractor.cost is Cost.EXPENSIVE:
                extractor.add_features(batch, records_by_source[extractor.source])

        readout_output = self._run_vlm(batch, records_by_source[FeatureSource.VLM], FeatureSource.VLM)
        excerpt_output = self._run_vlm(batch, records_by_source[FeatureSource.VLM_EXCERPT], FeatureSource.VLM_EXCERPT)
        if excerpt_output.forward_passes:
            logprob_outputs = readout_output.logprob_outputs + excerpt_output.logprob_outputs
            readout_output = replace(readout_output, logprob_outputs=logprob_outputs, requires_labels=False)
        _check_finite(batch)
        logger.debug(
            "Of %d distinct candidates, the cross-encoder scored %d, and the VLM %d whole and %d by an excerpt.",
            len(batch.records),
            len(records_by_source[FeatureSource.CROSS_ENCODER]),
            len(records_by_source[FeatureSource.VLM]),
            len(records_by_source[FeatureSource.VLM_EXCERPT]),
        )

        usage = self._count_encoder_usage(batch)
        if any(records_by_source[source] for source in VLM_SOURCES):
            usage.insert(0, ModelUsage(self.backend.info.name, FeatureSource.VLM.value, readout_output.prompt_tokens))
        return ScorerOutput(readout_output, usage, self._build_diagnostics(batch, readout_output))

    def _assign_sources(self, batch: CandidateBatch) -> dict[FeatureSource, list[CandidateRecord]]:
        """Return the records that need each expensive source.

        Cached features of other expensive sources are dropped, so that a result doesn't depend on the cache.
        """
        records_by_source: dict[FeatureSource, list[CandidateRecord]] = {source: [] for source in EXPENSIVE_SOURCES}
        for record in batch.records:
            sources: set[FeatureSource] = set()
            if record.is_contender:
                weights = self.calibration.get_weights(record.features).select_weights(record.features)
                sources = get_sources(weights) & EXPENSIVE_SOURCES
            if record.refinement_source:
                sources.add(record.refinement_source)
            record.features = record.features.select_sources(CHEAP_SOURCES | sources)
            for source in sources:
                records_by_source[source].append(record)
        return records_by_source

    def _run_vlm(self, batch: CandidateBatch, records: list[CandidateRecord], source: FeatureSource) -> ReadoutOutput:
        """Run the VLM on all of `records` unless all are cached, because a listwise readout compares them."""
        if all(source in record.features.sources for record in records):
            return ReadoutOutput([], [])
        pair_types = {record.content.digest: record.features.pair_type for record in records}
        request = ReadoutRequest(batch.query, [record.content for record in records], batch.instruction, pair_types)
        if source is FeatureSource.VLM_EXCERPT:
            output = compute_excerpt_features(self.backend, request)
        else:
            output = self.readout.compute_features(self.backend, request)
        for record, features in zip(records, output.features, strict=True):
            record.features = record.features.merge_values(features.values)
        return output

    def _count_encoder_usage(self, batch: CandidateBatch) -> list[ModelUsage]:
        usage = []
        for extractor in build_extractors(self.encoders):
            records = [record for record in batch.records if extractor.has_features(record)]
            model_usage = extractor.count_usage(batch, records) if records else None
            if model_usage is not None:
                usage.append(model_usage)
        return usage

    def _build_diagnostics(self, batch: CandidateBatch, output: ReadoutOutput) -> list[Diagnostic]:
        diagnostics = list(output.diagnostics)
        if output.has_low_label_mass:
            message = (
                f"The labels hold {output.label_mass:.2g} of the probability: the model isn't answering the question."
            )
            diagnostics.insert(0, Diagnostic(DiagnosticCode.LOW_LABEL_MASS, message))

        weights = [self.calibration.get_weights(record.features) for record in batch.records]
        if batch.instruction and any(VLM_SOURCES.isdisjoint(pair_weights.sources) for pair_weights in weights):
            message = (
                'The encoders take no instruction. With encoders="none", the VLM reads every candidate, '
                'except at effort="low".'
            )
            diagnostics.append(Diagnostic(DiagnosticCode.IGNORED_OPTION, message))
        return diagnostics


def _check_finite(batch: CandidateBatch) -> None:
    for record in batch.records:
        for name, value in record.features.values.items():
            if not math.isfinite(value):
                raise ModelError(f'The feature {name!r} is {value}, which is not finite. Try dtype="float32".')
