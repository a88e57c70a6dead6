"""The dialects of vLLM's generation and pooling runners."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from sightrank.errors import ServerError, UnreadableError
from sightrank.vlm.base import LogprobOutput, Pair, Prompt, PromptPart, UserText
from sightrank.vlm.chat import Message
from sightrank.vlm.remote.connection import Connection
from sightrank.vlm.remote.dialects.base import Dialect, ImageEncoder, escape_control_tokens, get_prompt_tokens
from sightrank.vlm.remote.dialects.openai import NO_THINKING_FIELDS, OpenAiDialect, parse_label_logprobs

# Older servers ignore the first field. The second, which the paper uses, needs processed log-probabilities.
_LABEL_IDS_FIELD = "logprob_token_ids"
_FALLBACK_LABEL_IDS_FIELD = "allowed_token_ids"

_MINIMAL_PAIR = Pair(("a",), ("b",))
_MIN_TEMPLATE_TOKENS = 30  # half the length of Qwen3-VL-Reranker's template
# The pooling runner's sigmoid is in float32, and rounds to 0 and 1 beyond these.
_MIN_YES_PROBABILITY = 2.0**-126
_MIN_NO_PROBABILITY = 2.0**-25


class VllmDialect(OpenAiDialect):
    """vLLM's generation runner, which returns the log-probabilities of chosen token ids and of the prompt."""

    name = "vllm"
    scores_spans = True
    can_truncate = False
    needs_reasoning_effort = False
    # Processed log-probabilities would otherwise pass through the model's default sampling settings.
    extra_fields: ClassVar[Mapping[str, object]] = {
        **NO_THINKING_FIELDS,
        "top_k": 0,
        "min_p": 0,
        "repetition_penalty": 1,
    }

    def __init__(self, connection: Connection, model_name: str, encode_image: ImageEncoder) -> None:
        super().__init__(connection, model_name, encode_image)
        self._token_ids_by_label: dict[str, list[int]] = {}
        self._label_ids_field = _LABEL_IDS_FIELD  # the field that last worked

    def fetch_label_logprobs(self, prompt: Prompt, labels: Sequence[str], *, is_probe: bool = False) -> LogprobOutput:
        label_ids = [self._fetch_label_id(label) for label in labels]
        if not is_probe and len(set(label_ids)) < len(label_ids):
            raise UnreadableError("Two labels are the same token under the server's tokenizer.")

        scored_text = next((part for part in prompt.suffix if isinstance(part, UserText) and part.is_scored), None)
        fields = {"top_logprobs": len(label_ids), "return_tokens_as_token_ids": True}
        if scored_text:
            fields["prompt_logprobs"] = 0

        for label_ids_field in dict.fromkeys([self._label_ids_field, _FALLBACK_LABEL_IDS_FIELD]):
            response = self.request_completion(prompt, **fields, **{label_ids_field: label_ids})
            logprobs = parse_label_logprobs(response, [f"token_id:{label_id}" for label_id in label_ids])
            if not np.isnan(logprobs).any():
                if not is_probe:
                    self._label_ids_field = label_ids_field
                break

        span_logprobs = self._extract_span_logprobs(response, prompt, scored_text) if scored_text else np.empty(0)
        is_renormalized = label_ids_field == _FALLBACK_LABEL_IDS_FIELD
        token_count = get_prompt_tokens(response)
        return LogprobOutput(logprobs, token_count, span_logprobs, tuple(label_ids), is_renormalized=is_renormalized)

    def _tokenize_text(self, text: str) -> list[int]:
        body = {"model": self.model_name, "prompt": text, "add_special_tokens": False}
        return [int(token_id) for token_id in self.connection.request_json("/tokenize", body)["tokens"]]

    def _fetch_label_id(self, label: str) -> int:
        if label not in self._token_ids_by_label:
            self._token_ids_by_label[label] = self._tokenize_text(label)

        token_ids = self._token_ids_by_label[label]
        if len(token_ids) != 1:
            raise UnreadableError(f"The label {label!r} is not one token under the server's tokenizer.")
        return token_ids[0]

    def _extract_span_logprobs(self, response: Any, prompt: Prompt, scored_text: UserText) -> np.ndarray:
        """Return the log-probability of each token of `scored_text`."""
        if not response.get("prompt_logprobs"):
            raise UnreadableError("pointwise needs the prompt's log-probabilities, which this server didn't return.")

        # With prompt_logprobs=0, each position lists only its own token. The first position has no entry.
        entries = [next(iter(position.items())) for position in response["prompt_logprobs"][1:]]
        prompt_ids = [int(token_id) for token_id, _ in entries]

        # The text may also occur in the candidate or in the final question, so the search includes the preceding part.
        span_ids = self._tokenize_text(" " + escape_control_tokens(scored_text.value))
        preceding_part = prompt.suffix[prompt.suffix.index(scored_text) - 1]
        preceding_ids = self._tokenize_text(str(preceding_part).rstrip())
        match_start = _find_last_occurrence(prompt_ids, preceding_ids + span_ids)
        if match_start is None:
            raise UnreadableError("The server's prompt log-probabilities don't contain the scored text.")

        span_start = match_start + len(preceding_ids)
        span_entries = entries[span_start : span_start + len(span_ids)]
        return np.array([float(entry["logprob"]) for _, entry in span_entries])


def _find_last_occurrence(token_ids: list[int], pattern: list[int]) -> int | None:
    for start in reversed(range(len(token_ids) - len(pattern) + 1)):
        if token_ids[start : start + len(pattern)] == pattern:
            return start
    return None


class VllmPoolingDialect(Dialect):
    """vLLM's pooling runner, which applies a reranker's template itself, and returns only P(yes)."""

    name = "vllm-pooling"

    def fetch_logprobs(self, prompt: Prompt) -> LogprobOutput:
        if prompt.pair is None:
            raise UnreadableError(
                "vLLM's pooling runner serves only Qwen3-VL-Reranker, under a name that starts so. "
                "For another model or readout, start it without --runner pooling."
            )
        if 0 < self._minimal_pair_tokens < _MIN_TEMPLATE_TOKENS:
            raise ServerError(
                "vLLM lacks the reranker's prompt. Start it with --chat-template qwen3_vl_reranker.jinja."
            )
        if prompt.pair.instruction and not self._supports_instructions:
            raise UnreadableError("This vLLM, or its chat template, ignores instructions. Update both, or give none.")

        response = self._request_rerank(prompt.pair)
        probability = float(response["results"][0]["relevance_score"])
        if not 0 <= probability <= 1:
            raise ValueError(f"relevance_score={probability} is not a probability")

        logprobs = np.log([max(probability, _MIN_YES_PROBABILITY), max(1 - probability, _MIN_NO_PROBABILITY)])
        return LogprobOutput(logprobs, get_prompt_tokens(response), is_renormalized=True)

    def _request_rerank(self, pair: Pair) -> Any:
        body: Message = {
            "model": self.model_name,
            "query": self._build_content(pair.query),
            "documents": [self._build_content(pair.document)],
        }
        if pair.instruction:
            body["instruction"] = escape_control_tokens(pair.instruction)
        return self.connection.request_json("/v1/rerank", body)

    def _build_content(self, parts: Sequence[PromptPart]) -> Message:
        return {"content": self.format_messages(parts)[0]["content"]}

    @cached_property
    def _minimal_pair_tokens(self) -> int:
        return get_prompt_tokens(self._request_rerank(_MINIMAL_PAIR))

    @cached_property
    def _supports_instructions(self) -> bool:
        """Whether an instruction changes the token count. Before May 2026, vLLM silently dropped it (vllm#42391)."""
        response = self._request_rerank(replace(_MINIMAL_PAIR, instruction="c"))
        return get_prompt_tokens(response) != self._minimal_pair_tokens
