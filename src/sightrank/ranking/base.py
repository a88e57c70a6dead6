"""The interface that the cascade and a remote sightrank server share."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from sightrank.documents.inputs import Content
from sightrank.encoders.models import Encoders, PrecomputedEmbeddings
from sightrank.ranking.batch import RankingRequest
from sightrank.ranking.preprocessing import Preprocessor
from sightrank.result import RerankResult
from sightrank.scoring.effort import Effort
from sightrank.storage.store import Store
from sightrank.vlm.base import Capabilities, ModelInfo


class Ranker(Protocol):
    """Orders candidates for a query. Threads may share one."""

    @property
    def model_info(self) -> ModelInfo:
        """The VLM's name, revision, device and dtype."""

    @property
    def capabilities(self) -> Capabilities:
        """What the model supports, and how many requests it gains from having at once."""

    @property
    def effort(self) -> Effort:
        """How much work a ranking may do."""

    @property
    def readout_name(self) -> str:
        """The value of `RerankResult.readout`."""

    @property
    def identity(self) -> Mapping[str, object]:
        """Every setting that changes a feature, except the model. Its hash names evaluation journals."""

    @property
    def preprocessor(self) -> Preprocessor:
        """The first stage, for callers that need inputs in the form that the model sees."""

    @property
    def encoders(self) -> Encoders:
        """The encoders on this machine."""

    @property
    def store(self) -> Store:
        """The caches and the index on this machine."""

    def with_effort(self, effort: Effort) -> Ranker:
        """Return a ranker on the same models that works at `effort`."""

    def rank(self, request: RankingRequest) -> RerankResult:
        """Order `request.candidates`, best first."""

    def preload(self) -> None:
        """Hint that pages are about to be ranked, so that a VLM can load during other work. It returns at once."""

    def prepare(self, contents: Sequence[Content], embeddings: PrecomputedEmbeddings) -> None:
        """Compute and cache everything about `contents` that doesn't depend on the query."""

    def create_handles(self, contents: Sequence[Content], *, defer: bool) -> list[str]:
        """Return a handle key for each of `contents`. Unless `defer` is set, prepare them first."""

    def is_prepared(self, content: Content) -> bool:
        """Return whether `content` can be ranked without its pixels."""

    def needs_vlm(self, content: Content) -> bool:
        """Return whether the VLM would read the whole of `content` for a text query, so that preparing it pays."""

    def get_tokenizer(self) -> Any | None:
        """Return the tokenizer of the model that scores text, if it is on this machine."""
