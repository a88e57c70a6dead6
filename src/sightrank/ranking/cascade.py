"""The ranker that computes features itself, from a VLM on this machine or on a model server."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from sightrank._util.timing import Stage, StageTimer
from sightrank.diagnostics import Diagnostic, DiagnosticCode
from sightrank.documents.inputs import Content
from sightrank.encoders.models import Encoders, PrecomputedEmbeddings
from sightrank.ranking.batch import CandidateBatch, RankingRequest
from sightrank.ranking.depth_limit import DepthLimiter
from sightrank.ranking.hits import build_hits
from sightrank.ranking.prefilter import Prefilter
from sightrank.ranking.preprocessing import Preprocessor
from sightrank.ranking.scorer import Scorer, ScorerOutput
from sightrank.readouts.base import Readout, ReadoutRequest
from sightrank.result import Hit, RerankResult
from sightrank.scoring.calibration import Calibration
from sightrank.scoring.effort import Effort
from sightrank.scoring.fusion import FusedRanking, fuse
from sightrank.storage import handles
from sightrank.storage.store import Store
from sightrank.text.normalization import TextForm
from sightrank.vlm.base import Backend, Capabilities, ModelInfo
from sightrank.vlm.lazy import preload_backend

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CascadeRanker:
    """A `Ranker` that gives every candidate the cheap features, and only the contenders the expensive ones.

    Attributes:
        backend: The VLM.
        readout: It writes the VLM's prompts, and turns log-probabilities into features.
        calibration: The features' weights. They determine which features each pair type needs.
        store: The caches.
        encoders: The small models beside the VLM.
        identity: As in `Ranker`.
        vlm_depth: The maximum number of contenders.
        is_paper_protocol: Whether text stays unnormalized, and blanks and duplicates reach the model.
        effort: It selects among the models of `calibration`. At low effort, `backend` gets no prompt.
    """

    backend: Backend
    readout: Readout
    calibration: Calibration
    store: Store = field(default_factory=Store)
    encoders: Encoders = field(default_factory=Encoders)
    identity: Mapping[str, object] = field(default_factory=dict)
    vlm_depth: int | None = None
    is_paper_protocol: bool = False
    effort: Effort = Effort.MEDIUM

    def with_effort(self, effort: Effort) -> CascadeRanker:
        """Return a ranker on the same models that works at `effort`."""
        return self if effort is self.effort else replace(self, effort=effort)

    def rank(self, request: RankingRequest) -> RerankResult:
        """Order `request.candidates`, best first."""
        timer = StageTimer(logger)
        cache_snapshot = self.store.monitor.take_snapshot()

        with timer.measure(Stage.PREPROCESS):
            batch = self.preprocessor.build_batch(request)

        with timer.measure(Stage.PREFILTER):
            self.prefilter.extract_features(batch, request.top_k)
            if self._depth_limiter:
                self._depth_limiter.limit_contenders(batch)
            self.prefilter.select_contenders(batch, request.top_k)
            self.prefilter.select_refinements(batch)

        with timer.measure(Stage.SCORE):
            scorer_output = self._scorer.score_contenders(batch)

        with timer.measure(Stage.FUSE):
            ranking = fuse(self.effective_calibration, batch.features_by_input, batch.first_stage)

        with timer.measure(Stage.HIGHLIGHT):
            hits = build_hits(request, batch, ranking)

        cache_diagnostics = self.store.monitor.report_since(cache_snapshot)
        return self._build_result(batch, scorer_output, ranking, hits, cache_diagnostics, timer.timings)

    def preload(self) -> None:
        """Start to load the VLM in another thread, if this effort may need it."""
        if self.effort is not Effort.LOW:
            preload_backend(self.backend)

    def prepare(self, contents: Sequence[Content], embeddings: PrecomputedEmbeddings) -> None:
        """Compute and cache the embeddings and VLM prefixes of `contents`."""
        if self._depth_limiter:
            self._depth_limiter.prepare(contents, embeddings)
        contents = [self.preprocessor.truncate_text(content) for content in contents if not content.is_blank]
        self.prefilter.prepare(contents, embeddings)
        vlm_contents = [content for content in contents if content.images or self.needs_vlm(content)]
        if self.effort is not Effort.LOW:
            self.backend.prepare([self.readout.build_reusable_prompt(content) for content in vlm_contents])

    def create_handles(self, contents: Sequence[Content], *, defer: bool) -> list[str]:
        """Store a handle for each of `contents`, and return the keys."""
        self.store.memory_budget.reserve_for_handles()
        if not defer:
            contents = self._complete_image_texts(contents)
            self.prepare(contents, PrecomputedEmbeddings())
        handles.save_handles(self.store, contents, self.is_prepared)
        return [content.digest for content in contents]

    def is_prepared(self, content: Content) -> bool:
        """Return whether the embeddings of all the images in `content` are cached."""
        if self.effort is Effort.LOW:
            return self.prefilter.has_image_embeddings(content)
        prompt = self.readout.build_reusable_prompt(self.preprocessor.truncate_text(content))
        return all(map(self.backend.has_image_embeddings, prompt.images))

    def needs_vlm(self, content: Content) -> bool:
        """Return whether the VLM would read the whole of `content` for a text query."""
        return self.prefilter.needs_vlm(content)

    def get_tokenizer(self) -> Any | None:
        """Return the tokenizer of the encoder that scores text, or else the VLM's, if it is on this machine."""
        cross_encoder = None if self.effort is Effort.LOW else self.encoders.cross
        encoder = cross_encoder or self.encoders.text
        if encoder and self.readout.uses_image_text:
            return encoder.engine.tokenizer
        return None if self.effort is Effort.LOW else self.backend.tokenizer

    @property
    def model_info(self) -> ModelInfo:
        return self.backend.info

    @property
    def capabilities(self) -> Capabilities:
        return self.backend.capabilities

    @property
    def readout_name(self) -> str:
        return self.readout.name

    @cached_property
    def effective_calibration(self) -> Calibration:
        """The weights at this ranker's effort."""
        return self.calibration.for_effort(self.effort)

    @cached_property
    def preprocessor(self) -> Preprocessor:
        return Preprocessor(
            store=self.store,
            resolve_handle=partial(handles.resolve_handle, self.store),
            text_form=TextForm.COLLAPSED if self.is_paper_protocol else self.readout.text_form,
            # A token is at least one byte long, so a quarter of the context stays free for the rest of the prompt.
            max_text_bytes=self.backend.context_length * 3 // 4,
            extracts_image_text=self.readout.uses_image_text,
            skips_artwork=self.effort is Effort.LOW,
            keeps_every_candidate=self.is_paper_protocol,
            needs_vlm=self.prefilter.needs_vlm,
        )

    @cached_property
    def prefilter(self) -> Prefilter:
        return Prefilter(self.readout, self.effective_calibration, self.encoders)

    @cached_property
    def _depth_limiter(self) -> DepthLimiter | None:
        if not self.vlm_depth or self.effort is Effort.LOW:
            return None
        return DepthLimiter(self.vlm_depth, self.preprocessor, self.encoders)

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self.backend, self.readout, self.effective_calibration, self.encoders)

    def _complete_image_texts(self, contents: Sequence[Content]) -> Sequence[Content]:
        """Add the OCR that low effort skips, since a handle may be ranked at any effort."""
        if not self.preprocessor.skips_artwork:
            return contents
        unread_contents = [replace(content, extracted_texts=()) for content in contents]
        return list(replace(self.preprocessor, skips_artwork=False).add_image_texts(unread_contents))

    def _build_result(
        self,
        batch: CandidateBatch,
        scorer_output: ScorerOutput,
        ranking: FusedRanking,
        hits: list[Hit],
        cache_diagnostics: list[Diagnostic],
        timings: dict[str, float],
    ) -> RerankResult:
        features = batch.features_by_input
        readout_output = scorer_output.readout_output
        readout_request = ReadoutRequest(batch.query, [record.content for record in batch.records], batch.instruction)
        diagnostics = batch.diagnostics + scorer_output.diagnostics + self._describe_missing_relevance(batch)
        return RerankResult(
            hits=hits,
            readout=self.readout.name,
            forward_passes=readout_output.forward_passes,
            prompt_tokens=readout_output.prompt_tokens,
            usage=scorer_output.usage,
            diagnostics=diagnostics + cache_diagnostics,
            timings=timings,
            features=features,
            unfused_scores=ranking.unfused_scores,
            **self.readout.build_result_fields(readout_request, readout_output, features),
        )

    def _describe_missing_relevance(self, batch: CandidateBatch) -> list[Diagnostic]:
        weights = [self.effective_calibration.get_weights(record.features) for record in batch.records]
        if not all(pair_weights.full for pair_weights in weights):
            message = 'At effort="low", only the picture encoder scores images, and it is off. They were put last.'
            return [Diagnostic(DiagnosticCode.UNCALIBRATED, message)]
        if all(pair_weights.has_relevance for pair_weights in weights):
            return []
        message = "There is no relevance, since the weights weren't fitted for these models. `eval --fit` does that."
        return [Diagnostic(DiagnosticCode.UNCALIBRATED, message)]
