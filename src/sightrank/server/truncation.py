"""Applies the limits that a rerank request sets on the length of its texts."""

import re
from dataclasses import dataclass, replace

from tokenizers import Tokenizer

from sightrank._util.scheduling import yield_to_scheduler
from sightrank.diagnostics import Diagnostic, DiagnosticCode
from sightrank.documents.inputs import Content, Handle
from sightrank.ranking.base import Ranker

_BYTES_PER_TOKEN = 4  # the estimate for a model whose tokenizer is on another server
# An encoder's tokenizer truncates its input to the model's context, so a text is tokenized in short segments.
_SEGMENT_PATTERN = re.compile(r".{1,120}(?=\s|\Z)|.{1,120}", re.DOTALL)


@dataclass(frozen=True)
class TruncationResult:
    """Inputs after truncation, in their original order, and a diagnostic for each effect of the limit."""

    inputs: list[Content | Handle]
    diagnostics: list[Diagnostic]


def apply_token_limit(
    ranker: Ranker, inputs_by_name: dict[str, Content | Handle], max_tokens: int | None, field_name: str
) -> TruncationResult:
    """Truncate each input's text.

    Args:
        ranker: Provides the tokenizer, and the content of handles.
        inputs_by_name: The inputs, by the names that identify them in errors.
        max_tokens: The limit for each text. 0 or None is no limit.
        field_name: The request's field that set `max_tokens`, for the diagnostics.
    """
    if not max_tokens:
        return TruncationResult(list(inputs_by_name.values()), [])

    tokenizer = ranker.get_tokenizer()
    inputs: list[Content | Handle] = []
    truncated_count = 0
    has_images = False
    for name, value in inputs_by_name.items():
        yield_to_scheduler()
        content = ranker.preprocessor.load_content(value, name) if isinstance(value, Handle) else value
        has_images |= bool(content.images)
        text = _truncate_text(content.text, max_tokens, tokenizer)
        if text == content.text:
            inputs.append(value)
        else:
            inputs.append(replace(content, text=text))
            truncated_count += 1

    diagnostics = []
    if truncated_count:
        estimate = "" if tokenizer else f", at an estimated {_BYTES_PER_TOKEN} bytes a token"
        message = f"{field_name}={max_tokens} truncated {truncated_count} of {len(inputs)} texts{estimate}."
        diagnostics.append(Diagnostic(DiagnosticCode.TRUNCATED_TEXT, message))
    if has_images:
        message = f"{field_name} doesn't apply to images, PDF pages or the text in them."
        diagnostics.append(Diagnostic(DiagnosticCode.IGNORED_OPTION, message))
    return TruncationResult(inputs, diagnostics)


def truncate_left(text: str, max_bytes: int) -> str:
    """Return the last `max_bytes` of `text` in UTF-8. The ranker's own truncation would keep the first."""
    data = text.encode(errors="surrogatepass")
    if len(data) <= max_bytes:
        return text
    return data[-max_bytes:].decode(errors="ignore")


def _truncate_text(text: str, max_tokens: int, tokenizer: Tokenizer | None) -> str:
    if tokenizer is None:
        return text.encode()[: max_tokens * _BYTES_PER_TOKEN].decode(errors="ignore").rstrip()
    if len(text.encode()) < max_tokens:  # no token is shorter than a byte
        return text

    remaining_tokens = max_tokens
    for segment in _SEGMENT_PATTERN.finditer(text):
        offsets = tokenizer.encode(segment[0], add_special_tokens=False).offsets
        if len(offsets) > remaining_tokens:
            first_excess_character = segment.start() + offsets[remaining_tokens][0]
            return text[: max(first_excess_character, 1)].rstrip()
        remaining_tokens -= len(offsets)
    return text
