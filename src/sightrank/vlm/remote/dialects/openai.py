"""The dialects that find labels among the top log-probabilities of OpenAI's chat completions route."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sightrank.errors import ContextError, ServerError
from sightrank.vlm.base import LogprobOutput, MessageStart, Prompt, UserText
from sightrank.vlm.remote.connection import Connection, RefusedError
from sightrank.vlm.remote.dialects.base import Dialect, ImageEncoder, get_prompt_tokens

NO_THINKING_FIELDS: Mapping[str, object] = {"chat_template_kwargs": {"enable_thinking": False}}

_UNDERFLOW_LOGPROB = -9999  # OpenAI's and vLLM's sentinel for a probability that is too small to list
_MAX_LOG_TOTAL_PROBABILITY = 0.05  # 0, with a margin for rounding
_PROBE_PROMPT = Prompt((), ("Which letter is the first of the alphabet? Answer with that capital letter only.",))

_PADDING = " 1." * 32
_MIN_PADDING_TOKENS = 32
_MIN_TRUNCATED_TOKENS = 1000  # half of the smallest context that a server is run with
_TRUNCATION_TOKENS_PER_IMAGE = 768  # what Ollama counts for an image when it truncates, whatever its real cost


class _PromptSize(NamedTuple):
    """The measures of a prompt on which a server's truncation may depend."""

    token_count: int
    text_bytes: int
    image_count: int
    pixel_count: int

    def is_within(self, limit: _PromptSize) -> bool:
        return all(value <= max_value for value, max_value in zip(self, limit, strict=True))


class OpenAiDialect(Dialect):
    """Any chat server that returns top log-probabilities.

    Attributes:
        can_truncate: Whether the server may silently truncate a long prompt. The known engines reject it instead.
        needs_reasoning_effort: Whether the model may reason before it answers, unless `reasoning_effort` is "none".
        top_logprobs_counts: The values of `top_logprobs` to try in turn, until a response has every label.
        extra_fields: Server-specific fields of every request.
    """

    name = "openai"
    can_truncate: ClassVar[bool] = True
    needs_reasoning_effort: ClassVar[bool] = True
    top_logprobs_counts: ClassVar[tuple[int, ...]] = (20,)
    extra_fields: ClassVar[Mapping[str, object]] = {}

    def __init__(self, connection: Connection, model_name: str, encode_image: ImageEncoder) -> None:
        super().__init__(connection, model_name, encode_image)
        self._extra_fields = self.extra_fields
        self._untruncated_sizes: list[_PromptSize] = []  # the largest prompts that the server is known to accept

    def fetch_logprobs(self, prompt: Prompt) -> LogprobOutput:
        if prompt.top_token_count:
            return self._fetch_top_tokens(prompt)

        labels = prompt.labels or ("A",)  # a request needs a label even if only its span is scored
        output = self.fetch_label_logprobs(prompt, [self._label_prefix + label for label in labels])

        estimated_tokens = output.token_count + _TRUNCATION_TOKENS_PER_IMAGE * len(prompt.images)
        if self.can_truncate and estimated_tokens >= _MIN_TRUNCATED_TOKENS:
            self._check_not_truncated(prompt, output.token_count)
        return replace(output, label_logprobs=output.label_logprobs[: len(prompt.labels)])

    def fetch_label_logprobs(self, prompt: Prompt, labels: Sequence[str], *, is_probe: bool = False) -> LogprobOutput:
        """Fetch the log-probability of each label as the first token. A probe tolerates missing labels."""
        for top_logprobs in self.top_logprobs_counts:
            response = self.request_completion(prompt, top_logprobs=top_logprobs)
            logprobs = parse_label_logprobs(response, labels)
            if is_probe or not np.isnan(logprobs).any():
                break
        return LogprobOutput(logprobs, get_prompt_tokens(response))

    def request_completion(self, prompt: Prompt, **fields: object) -> Any:
        """Request one token with its log-probabilities, and return the response in OpenAI's format."""
        body = {
            "model": self.model_name,
            "messages": self.format_messages(prompt.prefix + prompt.suffix),
            "max_tokens": 1,
            "temperature": 1,
            "top_p": 1,
            "logprobs": True,
            **self._extra_fields,
            **fields,
        }
        return self.connection.request_json("/v1/chat/completions", body)

    def _fetch_top_tokens(self, prompt: Prompt) -> LogprobOutput:
        response = self.request_completion(
            prompt, top_logprobs=min(prompt.top_token_count, self.top_logprobs_counts[-1])
        )
        logprob_by_token = _parse_top_logprobs(response)
        logprobs = np.array(list(logprob_by_token.values()))
        return LogprobOutput(logprobs, get_prompt_tokens(response), top_tokens=tuple(logprob_by_token))

    @cached_property
    def _label_prefix(self) -> str:
        """A space if the model starts its answers with one. The chat template is on the server, so this is probed."""
        if self.needs_reasoning_effort:
            self._disable_reasoning()
        output = self.fetch_label_logprobs(_PROBE_PROMPT, ["A", " A"], is_probe=True)
        unspaced_logprob, spaced_logprob = np.nan_to_num(output.label_logprobs, nan=-np.inf)
        return " " if spaced_logprob > unspaced_logprob else ""

    def _disable_reasoning(self) -> None:
        with suppress(RefusedError):  # OpenAI rejects the field for a model without reasoning
            self.request_completion(_PROBE_PROMPT, top_logprobs=1, reasoning_effort="none")
            self._extra_fields = {**self._extra_fields, "reasoning_effort": "none"}

    def _check_not_truncated(self, prompt: Prompt, token_count: int) -> None:
        """Raise `ContextError` if padding doesn't increase the token count. Only a new largest prompt is tested."""
        size = _measure_prompt(prompt, token_count)
        if any(size.is_within(limit) for limit in self._untruncated_sizes):
            return

        is_padding_dropped = self._fetch_token_count(_pad_prompt(prompt)) < token_count + _MIN_PADDING_TOKENS
        # The short probe excludes a server that reports the same count for every prompt.
        if is_padding_dropped and self._fetch_token_count(_PROBE_PROMPT) < token_count:
            raise ContextError(f"The server truncates the prompt to about {token_count:,} tokens. Raise its context.")

        # The padding fitted, so a slightly longer query will too. No token is shorter than a byte.
        margin = _MIN_PADDING_TOKENS - 1
        new_limit = size._replace(token_count=size.token_count + margin, text_bytes=size.text_bytes + margin)
        other_limits = [limit for limit in self._untruncated_sizes if not limit.is_within(new_limit)]
        self._untruncated_sizes = [new_limit, *other_limits]

    def _fetch_token_count(self, prompt: Prompt) -> int:
        return get_prompt_tokens(self.request_completion(prompt, top_logprobs=1))


class LlamaCppDialect(OpenAiDialect):
    """llama.cpp. Its top log-probabilities precede sampling and have no limit, so a longer list has any label."""

    name = "llama.cpp"
    can_truncate = False
    needs_reasoning_effort = False
    top_logprobs_counts = (128, 4096, 300_000)
    extra_fields = NO_THINKING_FIELDS


class SgLangDialect(OpenAiDialect):
    """SGLang's chat route, which has no limit of 20. Its route for chosen tokens, /generate, takes no messages."""

    name = "sglang"
    can_truncate = False
    needs_reasoning_effort = False
    top_logprobs_counts = (128, 4096)
    extra_fields: ClassVar[Mapping[str, object]] = {
        **NO_THINKING_FIELDS,
        "top_k": -1,
        "min_p": 0,
        "repetition_penalty": 1,
        "separate_reasoning": False,
    }


def parse_label_logprobs(response: Any, labels: Sequence[str]) -> np.ndarray:
    """Return the log-probability of each label in a chat completion, or NaN for one that it doesn't list."""
    logprob_by_token = _parse_top_logprobs(response)
    return np.array([logprob_by_token.get(label, np.nan) for label in labels])


def _parse_top_logprobs(response: Any) -> dict[str, float]:
    logprobs = response["choices"][0].get("logprobs")
    if not logprobs or not logprobs["content"]:
        raise ServerError("The server returned no log-probabilities. Turn off its reasoning parser, if it has one.")

    logprob_by_token: dict[str, float] = {}
    for entry in logprobs["content"][0]["top_logprobs"]:
        if entry["logprob"] is not None and entry["logprob"] > _UNDERFLOW_LOGPROB:
            logprob_by_token.setdefault(entry["token"], float(entry["logprob"]))

    if np.logaddexp.reduce([*logprob_by_token.values(), -np.inf]) > _MAX_LOG_TOTAL_PROBABILITY:
        raise ServerError("The server's probabilities sum to more than 1. It may give logits, or decode speculatively.")
    return logprob_by_token


def _measure_prompt(prompt: Prompt, token_count: int) -> _PromptSize:
    text_bytes = 0
    for part in prompt.prefix + prompt.suffix:
        if isinstance(part, UserText):
            text_bytes += len(part.value.encode())
        elif isinstance(part, str):
            text_bytes += len(part.encode())

    images = prompt.images
    pixel_count = sum(image.size[0] * image.size[1] for image in images)
    return _PromptSize(token_count, text_bytes, len(images), pixel_count)


def _pad_prompt(prompt: Prompt) -> Prompt:
    """Insert padding at the start of the last message, where a server that drops leading content parts loses it."""
    parts = prompt.prefix + prompt.suffix
    message_starts = [index + 1 for index, part in enumerate(parts) if isinstance(part, MessageStart)]
    start = max(message_starts, default=0)
    return Prompt((), (*parts[:start], _PADDING, *parts[start:]))
