"""The ranker that delegates to another `sightrank serve`."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from sightrank._util import limits
from sightrank._util.timing import Stage, StageTimer
from sightrank.diagnostics import Diagnostic, DiagnosticCode
from sightrank.documents.inputs import Content
from sightrank.encoders.models import Encoders, PrecomputedEmbeddings
from sightrank.ranking.batch import CandidateBatch, CandidateRecord, RankingRequest
from sightrank.ranking.depth_limit import DepthLimiter
from sightrank.ranking.hits import build_hits
from sightrank.ranking.preprocessing import Preprocessor
from sightrank.ranking.remote_client import RemoteReply, RemoteScore, SightrankClient
from sightrank.readouts.registry import CheckReport
from sightrank.readouts.self_check import run_drawing_test
from sightrank.result import RerankResult
from sightrank.scoring.calibration import ANY_PAIR_TYPE, Calibration
from sightrank.scoring.effort import Effort
from sightrank.scoring.features import DEPTH_LIMIT_LOGIT
from sightrank.scoring.fusion import FusedRanking, ScoreScale, to_probability
from sightrank.storage.store import Store
from sightrank.text.normalization import TextForm
from sightrank.vlm.base import Capabilities, ModelInfo

READOUT_NAME = "served"
_MAX_UTF8_BYTES_PER_CHARACTER = 4

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RemoteRanker:
    """A `Ranker` whose scores come from another sightrank. The server holds the handles, and truncates text.

    Attributes:
        client: The server's HTTP API.
        store: The caches and the index on this machine.
        encoders: They select the candidates to send, for `search` and `vlm_depth`.
        identity: As in `Ranker`.
        vlm_depth: The maximum number of candidates that are sent.
        calibration: Weights that release 0.3.0 fitted on this server's scores.
        effort: It is sent with each request, and overrides the server's default.
    """

    client: SightrankClient
    store: Store
    encoders: Encoders = field(default_factory=Encoders)
    identity: Mapping[str, object] = field(default_factory=dict)
    vlm_depth: int | None = None
    calibration: Calibration | None = None
    effort: Effort = Effort.MEDIUM

    def with_effort(self, effort: Effort) -> RemoteRanker:
        """Return a ranker on the same models that works at `effort`."""
        return self if effort is self.effort else replace(self, effort=effort)

    def rank(self, request: RankingRequest) -> RerankResult:
        """Order `request.candidates`, best first."""
        timer = StageTimer(logger)
        cache_snapshot = self.store.monitor.take_snapshot()

        with timer.measure(Stage.PREPROCESS):
            batch = self.preprocessor.build_batch(request)

        if self._depth_limiter:
            with timer.measure(Stage.PREFILTER):
                self._depth_limiter.limit_contenders(batch)

        with timer.measure(Stage.SCORE):
            contenders = [record for record in batch.records if record.is_contender]
            reply = self._request_scores(batch, contenders, request.top_k)

        with timer.measure(Stage.FUSE):
            scores = {contenders[index].input_index: score for index, score in reply.scores_by_index.items()}
            ranking = self._fuse(batch, scores)

        with timer.measure(Stage.HIGHLIGHT):
            hits = build_hits(request, batch, ranking)

        server_diagnostics = [Diagnostic(DiagnosticCode.SERVER_NOTE, note) for note in reply.notes]
        return RerankResult(
            hits=hits,
            readout=READOUT_NAME,
            forward_passes=reply.forward_passes,
            prompt_tokens=reply.prompt_tokens,
            usage=reply.usage,
            diagnostics=batch.diagnostics + server_diagnostics + self.store.monitor.report_since(cache_snapshot),
            timings=timer.timings,
            unfused_scores=ranking.unfused_scores,
        )

    def preload(self) -> None:
        """Do nothing, since the server has its models loaded."""

    def prepare(self, contents: Sequence[Content], embeddings: PrecomputedEmbeddings) -> None:
        """Upload `contents` for the server to prepare."""
        if self._depth_limiter:
            self._depth_limiter.prepare(contents, embeddings)
        self.client.create_handles(contents, defer=False)

    def create_handles(self, contents: Sequence[Content], *, defer: bool) -> list[str]:
        """Upload `contents`, and return the server's handle keys."""
        return self.client.create_handles(contents, defer=defer)

    def is_prepared(self, content: Content) -> bool:
        """Return whether the server has been sent all the images in `content`."""
        return all(self.client.get_handle_key(Content(images=(image,))) for image in content.images)

    def needs_vlm(self, content: Content) -> bool:
        """Return True unless the effort is low, since only the server knows its weights."""
        return self.effort is not Effort.LOW

    def get_tokenizer(self) -> None:
        """Return None, since the tokenizers are on the server."""

    def check_server(self) -> CheckReport:
        """Test whether the server finds the obvious answer among a few drawings."""

        def find_best_index(query: Content, drawings: Sequence[Content]) -> int:
            scores = self.client.rerank(query, drawings, instruction=None, effort=self.effort).scores_by_index
            return max(scores, key=lambda index: scores[index].logit, default=-1)

        return CheckReport(self.model_info, READOUT_NAME, [run_drawing_test(READOUT_NAME, find_best_index)])

    @property
    def model_info(self) -> ModelInfo:
        return ModelInfo(self.client.model_name, revision=None, family="", device="sightrank", dtype="server")

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(scores_spans=False, shares_batches=True, concurrency=self.client.concurrency)

    @property
    def readout_name(self) -> str:
        return READOUT_NAME

    @cached_property
    def preprocessor(self) -> Preprocessor:
        return Preprocessor(
            store=self.store,
            resolve_handle=self.client.resolve_handle,
            text_form=TextForm.ORIGINAL,
            max_text_bytes=_MAX_UTF8_BYTES_PER_CHARACTER * limits.MAX_TEXT_CHARACTERS,
            keeps_every_candidate=True,
        )

    @cached_property
    def _depth_limiter(self) -> DepthLimiter | None:
        return DepthLimiter(self.vlm_depth, self.preprocessor, self.encoders) if self.vlm_depth else None

    def _request_scores(self, batch: CandidateBatch, records: list[CandidateRecord], top_k: int | None) -> RemoteReply:
        if not records:
            return RemoteReply()
        contents = [record.content for record in records]
        rerank = partial(self.client.rerank, batch.query, contents, batch.instruction, self.effort)
        first_stage = batch.select_first_stage(records)
        if first_stage is None:
            return rerank(top_k=top_k)
        if first_stage.scale is ScoreScale.LOG_ODDS:
            # The HTTP API takes no priors. They are added here, so every candidate needs a score.
            return rerank()
        return rerank(first_stage.values, top_k)

    def _fuse(self, batch: CandidateBatch, scores: Mapping[int, RemoteScore]) -> FusedRanking:
        """Order the scored candidates, then those that the server omitted, then those beyond `vlm_depth`."""
        count = len(batch.records)
        ranking = FusedRanking([], [None] * count, [None] * count, [None] * count)
        logits = {}
        for index in sorted(scores):
            score = self._apply_calibration(scores[index])
            logits[index] = score.logit
            if batch.first_stage is not None and batch.first_stage.scale is ScoreScale.LOG_ODDS:
                logits[index] += batch.first_stage.values[index]
            ranking.scores[index] = to_probability(logits[index])
            ranking.unfused_scores[index] = to_probability(score.unfused_logit)
            ranking.relevance[index] = score.relevance

        omitted_indices = []
        depth_limit_logits = {}
        for record in batch.records:
            if not record.is_contender:
                depth_limit_logits[record.input_index] = record.features.values[DEPTH_LIMIT_LOGIT]
            elif record.input_index not in scores:
                omitted_indices.append(record.input_index)
        return replace(ranking, order=_sort_descending(logits) + omitted_indices + _sort_descending(depth_limit_logits))

    def _apply_calibration(self, score: RemoteScore) -> RemoteScore:
        """Rescale the server's logit, and what its fusion added, by the stored weights."""
        if self.calibration is None:
            return score
        weights = self.calibration.weights_by_pair_type[ANY_PAIR_TYPE]
        unfused_logit = weights.full["served"] * score.unfused_logit
        fusion_increment = score.logit - score.unfused_logit
        logit = weights.fusion["own"] * unfused_logit + weights.fusion["served_fusion"] * fusion_increment
        return RemoteScore(logit, unfused_logit, relevance=to_probability(unfused_logit))


def _sort_descending(logits_by_index: Mapping[int, float]) -> list[int]:
    return sorted(logits_by_index, key=lambda index: -logits_by_index[index])
