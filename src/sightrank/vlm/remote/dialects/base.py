"""The interface of a dialect, and the helpers that all dialects use."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from sightrank.documents.lazy_image import LazyImage
from sightrank.vlm.base import LogprobOutput, Prompt, PromptPart
from sightrank.vlm.chat import Message, build_messages, build_token_escaper
from sightrank.vlm.remote.connection import Connection

type ImageEncoder = Callable[[LazyImage], str]  # returns a data URL

# The server's control tokens are unknown, so this escapes everything that has their shape.
escape_control_tokens = build_token_escaper()


class Dialect(ABC):
    """Converts prompts to one server's requests, and its responses to log-probabilities.

    Attributes:
        name: What `model_info.device` reports.
        scores_spans: Whether the server returns the log-probabilities of a prompt's own tokens.
        is_decision_model: Whether it answers a choice between options natively.
    """

    name: ClassVar[str]
    scores_spans: ClassVar[bool] = False
    is_decision_model: ClassVar[bool] = False

    def __init__(self, connection: Connection, model_name: str, encode_image: ImageEncoder) -> None:
        self.connection = connection
        self.model_name = model_name
        self.encode_image = encode_image

    @abstractmethod
    def fetch_logprobs(self, prompt: Prompt) -> LogprobOutput:
        """Run one prompt. A malformed response may raise any error that `Connection.translate_parse_errors` handles."""

    def format_messages(self, parts: Sequence[PromptPart]) -> list[Message]:
        """Convert `parts` to chat messages."""
        return build_messages(parts, escape_control_tokens, self.build_image_part)

    def build_image_part(self, image: LazyImage) -> Message:
        """Build the content part for `image`, by default in OpenAI's format."""
        return {"type": "image_url", "image_url": {"url": self.encode_image(image)}}


def get_prompt_tokens(response: Any) -> int:
    """Return the prompt's length according to `response`, or 0 if it has no usage."""
    usage = response.get("usage") or {}
    return int(usage.get("prompt_tokens", usage.get("total_tokens", 0)))
