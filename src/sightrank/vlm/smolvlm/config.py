"""The settings of a SmolVLM checkpoint that the batched backend needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class SmolVlmConfig:
    """JSON-serializable values, so that the OpenVINO engine starts without importing transformers."""

    chat_template: str
    special_tokens: dict[str, str]
    tokenizer_json: str
    tile_size: int  # the side of a tile, in pixels
    tokens_per_tile: int
    context_length: int
    hidden_size: int
    vocabulary_size: int

    @classmethod
    def from_transformers(cls, processor: Any, model_config: Any) -> SmolVlmConfig:
        special_tokens = processor.tokenizer.special_tokens_map
        text_config = model_config.text_config
        return cls(
            chat_template=processor.chat_template,
            special_tokens={name: token for name, token in special_tokens.items() if isinstance(token, str)},
            tokenizer_json=processor.tokenizer.backend_tokenizer.to_str(),
            tile_size=processor.image_processor.max_image_size["longest_edge"],
            tokens_per_tile=processor.image_seq_len,
            context_length=text_config.max_position_embeddings,
            hidden_size=text_config.hidden_size,
            vocabulary_size=text_config.vocab_size,
        )

    def to_dict(self) -> dict[str, Any]:
        """Serialize for a compiled model's spec.json. The keys are a stored format."""
        return {
            "chat_template": self.chat_template,
            "special_tokens": self.special_tokens,
            "tokenizer": self.tokenizer_json,
            "tile": self.tile_size,
            "tile_tokens": self.tokens_per_tile,
            "context": self.context_length,
            "width": self.hidden_size,
            "vocabulary": self.vocabulary_size,
        }

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> SmolVlmConfig:
        return cls(
            chat_template=record["chat_template"],
            special_tokens=record["special_tokens"],
            tokenizer_json=record["tokenizer"],
            tile_size=record["tile"],
            tokens_per_tile=record["tile_tokens"],
            context_length=record["context"],
            hidden_size=record["width"],
            vocabulary_size=record["vocabulary"],
        )
