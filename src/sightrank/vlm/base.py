"""The interface between readouts, which build prompts, and backends, which compute log-probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from sightrank.documents.lazy_image import LazyImage

SMOLVLM_FAMILIES = ("idefics3", "smolvlm")  # transformers' `model_type` for SmolVLM and SmolVLM2


@dataclass(frozen=True)
class UserText:
    """A user's text, which is never tokenized as a special token."""

    value: str
    is_scored: bool = False  # whether the backend returns the log-probability of each of its tokens


@dataclass(frozen=True)
class MessageStart:
    """The start of a chat message from `role`. A prompt starts with the role "user"."""

    role: str


type PromptPart = str | UserText | LazyImage | MessageStart  # a str is text of the prompt template itself


@dataclass(frozen=True)
class Decision:
    """The question in a prompt's last part, for an endpoint that formats the question itself."""

    question: str
    options: tuple[str, ...] = ()  # one for each label; empty for a yes/no question


@dataclass(frozen=True)
class Pair:
    """The inputs that a prompt was built from, for an endpoint that applies the model's template itself."""

    query: tuple[PromptPart, ...]
    document: tuple[PromptPart, ...]
    instruction: str | None = None


@dataclass(frozen=True)
class Prompt:
    """A conversation that ends where the model's answer would start.

    Attributes:
        prefix: The parts that other prompts share, whose KV cache may be reused. It must end at a token boundary.
        suffix: The remaining parts. A scored text must follow every image, and at least one token of `suffix`.
        labels: The candidates for the answer's first token, whose log-probabilities are returned.
        top_token_count: If positive, this number of most probable first tokens is returned instead of `labels`.
        uses_adapter: Whether the adapter applies to `suffix`, and its decision head scores `labels`.
        is_query_first: Whether `prefix` holds the query. Its KV cache then serves one list, and stays off the disk.
        max_tokens: Above this length, a local backend truncates the text before the template's closing tokens.
    """

    prefix: tuple[PromptPart, ...]
    suffix: tuple[PromptPart, ...]
    labels: tuple[str, ...] = ()
    top_token_count: int = 0
    uses_adapter: bool = False
    is_query_first: bool = False
    decision: Decision | None = None
    pair: Pair | None = None
    max_tokens: int | None = None

    @property
    def images(self) -> list[LazyImage]:
        """The images of the prefix and the suffix, in order."""
        return [part for part in self.prefix + self.suffix if isinstance(part, LazyImage)]


@dataclass(frozen=True)
class LogprobOutput:
    """The log-probabilities for one prompt, normalized over the whole vocabulary.

    Attributes:
        label_logprobs: One for each of the prompt's labels, or for each of `top_tokens`.
        token_count: The length of the prompt.
        span_logprobs: One for each token of the scored text.
        label_ids: The token ids of the labels, if the backend has them.
        top_tokens: The most probable first tokens, if the prompt sets `top_token_count`.
        log_normalizer: The offset from `label_logprobs` to the raw logits, if the backend has those.
        missing_label_count: The number of labels that a server didn't return. Their log-probabilities are NaN.
        is_renormalized: Whether the labels were normalized among themselves, which hides their probability mass.
    """

    label_logprobs: np.ndarray
    token_count: int
    span_logprobs: np.ndarray = field(default_factory=lambda: np.empty(0))
    label_ids: tuple[int, ...] = ()
    top_tokens: tuple[str, ...] = ()
    log_normalizer: float = 0.0
    missing_label_count: int = 0
    is_renormalized: bool = False

    @classmethod
    def from_decision_logits(cls, logits: np.ndarray, token_count: int, span_logprobs: np.ndarray) -> LogprobOutput:
        """Normalize the logits of a decision head, which has outputs for the labels only."""
        log_normalizer = float(np.logaddexp.reduce(logits))
        return cls(
            logits - log_normalizer, token_count, span_logprobs, log_normalizer=log_normalizer, is_renormalized=True
        )


@dataclass(frozen=True)
class ModelInfo:
    """The identity of a model, and the device and dtype that it runs with."""

    name: str
    revision: str | None
    family: str
    device: str
    dtype: str

    def to_dict(self) -> dict[str, Any]:
        """Serialize for JSON output, and for the digest in an evaluation journal's file name."""
        return {
            "name": self.name,
            "revision": self.revision,
            "family": self.family,
            "device": self.device,
            "dtype": self.dtype,
        }


@dataclass(frozen=True)
class Capabilities:
    """What a backend declares about itself, so that no caller has to recognize it by name.

    Attributes:
        scores_spans: Whether it returns the log-probabilities of prompt tokens.
        shares_batches: Whether concurrent requests finish sooner than consecutive ones.
        concurrency: The number of concurrent requests up to which its throughput grows.
        has_costly_spans: Whether scoring a span may exhaust its memory, as on vLLM (vllm#5907).
        is_decision_model: Whether it answers a choice between options natively.
    """

    scores_spans: bool = True
    shares_batches: bool = False
    concurrency: int = 1
    has_costly_spans: bool = False
    is_decision_model: bool = False


class Backend(Protocol):
    """A VLM on this machine or on a server."""

    context_length: int  # in tokens

    @property
    def info(self) -> ModelInfo: ...

    @property
    def capabilities(self) -> Capabilities: ...

    @property
    def tokenizer(self) -> Any | None:
        """The tokenizer, or None if it is on a server."""

    def compute_logprobs(self, prompts: Sequence[Prompt]) -> list[LogprobOutput]:
        """Run one forward pass for each prompt.

        Args:
            prompts: The prompts, which a backend may run in any order or batch.

        Returns:
            One output for each prompt, in the order of `prompts`.

        Raises:
            ContextError: A prompt has more than `context_length` tokens.
            UnreadableError: A label is not a single token.
            ModelError: The model or its server failed.
        """

    def prepare(self, prompts: Sequence[Prompt]) -> None:
        """Precompute whatever the backend can cache for the prefixes and images of `prompts`."""

    def has_image_embeddings(self, image: LazyImage) -> bool:
        """Return whether the embeddings of `image` are cached, so that a prompt doesn't need its pixels."""
