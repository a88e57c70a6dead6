"""Converts prompts to chat messages, text and token ids."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from sightrank.documents.lazy_image import LazyImage
from sightrank.errors import ContextError, UnreadableError
from sightrank.vlm.base import MessageStart, Prompt, PromptPart, UserText

type Message = dict[str, Any]

_SENTINEL = "\ufdd0"  # a Unicode noncharacter, which marks offsets in the chat template's output
# The usual forms of special tokens, for servers, whose vocabulary can't be listed.
_SPECIAL_TOKEN_PATTERN = r"<[^\s<>]{1,64}>|\[/?[A-Z_]{3,32}\]|\[img-\d+\]"
_NO_MATCH_PATTERN = "(?!)"
_DEFAULT_CONTEXT_REMEDY = "Lower detail, or use fewer images or less text."


def build_token_escaper(special_tokens: Iterable[str] | None = None) -> Callable[[str], str]:
    """Build a function that inserts a zero-width space into each special token of a text, so that it stays text.

    Args:
        special_tokens: The tokenizer's special tokens, or None to escape whatever has the usual form of one.
    """
    if special_tokens is None:
        pattern = _SPECIAL_TOKEN_PATTERN
    else:
        alternatives = [re.escape(token) for token in special_tokens if len(token) > 1 and token.strip()]
        pattern = "|".join(alternatives) if alternatives else _NO_MATCH_PATTERN
    first_character = re.compile(f"(?={pattern})(.)", re.DOTALL)

    def escape_special_tokens(text: str) -> str:
        return first_character.sub("\\1\u200b", text.replace(_SENTINEL, ""))

    return escape_special_tokens


def build_messages(
    parts: Iterable[PromptPart], escape_text: Callable[[str], str], format_image: Callable[[LazyImage], Message]
) -> list[Message]:
    """Convert a prompt's parts to chat messages.

    Args:
        parts: The parts, in order.
        escape_text: It is applied to each user's text, and not to the template's.
        format_image: It returns the content item for an image.

    Returns:
        The messages that have content.
    """
    messages: list[Message] = [{"role": "user", "content": []}]
    for part in parts:
        content = messages[-1]["content"]
        if isinstance(part, MessageStart):
            messages.append({"role": part.role, "content": []})
        elif isinstance(part, LazyImage):
            content.append(format_image(part))
        elif isinstance(part, UserText):
            _append_text(content, escape_text(part.value))
        else:
            _append_text(content, part)
    return [message for message in messages if message["content"]]


def _append_text(content: list[Message], text: str) -> None:
    """Merge adjacent text into one item, because some templates and servers put a separator between items."""
    if not text:
        return
    if content and content[-1]["type"] == "text":
        content[-1]["text"] += text
    else:
        content.append({"type": "text", "text": text})


@dataclass(frozen=True)
class RenderedPrompt:
    """A prompt after the chat template. Each image is a single placeholder."""

    prefix: str
    suffix: str
    span: range  # the character offsets of the scored text in `suffix`


class ChatTokenizer:
    """A model's chat template and tokenizer. `apply_template(messages, add_generation_prompt)` returns text."""

    def __init__(self, apply_template: Callable[[list[Message], bool], str], tokenizer_json: str) -> None:
        self._apply_template = apply_template
        self.tokenizer = Tokenizer.from_str(tokenizer_json)
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()

        added_tokens = self.tokenizer.get_added_tokens_decoder().values()
        self._escape_text = build_token_escaper(token.content for token in added_tokens)
        self._ids_by_label: dict[str, int] = {}

    def render_prompt(self, prompt: Prompt) -> RenderedPrompt:
        """Apply the chat template, and locate the end of the prefix and the scored text in its output."""
        parts: list[PromptPart] = []
        if prompt.prefix:
            parts += [*prompt.prefix, _SENTINEL]
        for part in prompt.suffix:
            if isinstance(part, UserText) and part.is_scored:
                parts += [_SENTINEL, part, _SENTINEL]
            else:
                parts.append(part)

        segments = self._render_parts(parts).split(_SENTINEL)
        prefix = segments.pop(0) if prompt.prefix else ""
        span = range(0)
        if len(segments) > 1:
            span_start = len(segments[0])
            span = range(span_start, span_start + len(segments[1]))
        return RenderedPrompt(prefix, "".join(segments), span)

    def encode(self, text: str) -> list[int]:
        """Return the token ids of `text`, without adding special tokens."""
        token_ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False).ids
        return token_ids

    def find_span_positions(self, rendered_prompt: RenderedPrompt) -> np.ndarray:
        """Return the scored tokens' positions as negative indices, which expanding image placeholders doesn't shift."""
        span = rendered_prompt.span
        if not span:
            return np.empty(0, np.int64)

        offsets = self.tokenizer.encode(rendered_prompt.suffix, add_special_tokens=False).offsets
        positions = [index for index, (start, stop) in enumerate(offsets) if stop > span.start and start < span.stop]
        return np.array(positions, dtype=np.int64) - len(offsets)

    def get_label_ids(self, labels: Sequence[str]) -> tuple[int, ...]:
        """Return each label's token id as the model would generate it at the start of its answer.

        Raises:
            UnreadableError: A label is not a single token there.
        """
        for label in labels:
            if label not in self._ids_by_label:
                self._ids_by_label[label] = self._encode_label(label)
        return tuple(self._ids_by_label[label] for label in labels)

    def select_top_tokens(self, logprobs: np.ndarray, token_count: int) -> tuple[np.ndarray, tuple[str, ...]]:
        """Return the log-probabilities and the texts of the `token_count` most probable tokens."""
        top_ids = np.argsort(-logprobs)[:token_count]
        top_tokens = tuple(self.tokenizer.decode([token_id]) for token_id in top_ids.tolist())
        return logprobs[top_ids], top_tokens

    def _render_parts(self, parts: Sequence[PromptPart], add_generation_prompt: bool = True) -> str:
        messages = build_messages(parts, self._escape_text, lambda _: {"type": "image"})
        return self._apply_template(messages, add_generation_prompt)

    def _encode_label(self, label: str) -> int:
        prompt_text = self._sample_prompt_text
        *prompt_ids, label_id = self.encode(prompt_text + self._answer_separator + label)
        if prompt_ids != self.encode(prompt_text) or self.tokenizer.decode([label_id]).strip() != label:
            raise UnreadableError(f"The label {label!r} is not one token under this model's tokenizer.")
        return label_id

    @cached_property
    def _sample_prompt_text(self) -> str:
        """A minimal prompt that ends with the generation prompt."""
        return self._render_parts(["?"])

    @cached_property
    def _answer_separator(self) -> str:
        """The space, if any, that the template puts between the generation prompt and an answer."""
        conversation = self._render_parts(["?", MessageStart("assistant"), _SENTINEL], add_generation_prompt=False)
        needs_space = f" {_SENTINEL}" in conversation and not self._sample_prompt_text[-1:].isspace()
        return " " if needs_space else ""


def check_context_length(token_count: int, context_length: int, remedy: str = _DEFAULT_CONTEXT_REMEDY) -> None:
    """Raise `ContextError`, whose message ends with `remedy`, if `token_count` exceeds `context_length`."""
    if token_count > context_length:
        raise ContextError(
            f"The prompt has {token_count:,} tokens and the model's context is {context_length:,}. {remedy}"
        )
