"""The properties of an encoder that preprocessing needs at run time."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image
from tokenizers import Tokenizer

type Role = Literal["text", "picture", "cross"]


@dataclass(frozen=True)
class EncoderSpec:
    """Plain values, so that a compiled encoder starts without importing transformers."""

    max_tokens: int
    token_embedding_size: int
    pad_token_id: int
    query_prompt: str = ""
    document_prompt: str = ""
    image_size: int = 0  # the side of the square input in pixels, or 0 for a model without a vision encoder
    resample_filter: int = 0  # a value of PIL.Image.Resampling
    logit_scale: float = 1.0  # SigLIP's logit is cosine * logit_scale + logit_bias
    logit_bias: float = 0.0

    def configure_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Set truncation, padding and the handling of special tokens, in place."""
        tokenizer.enable_truncation(self.max_tokens)
        tokenizer.encode_special_tokens = True  # "[SEP]" in a user's text is tokenized as ordinary text
        if self.image_size:  # SigLIP was trained on sequences of a fixed length
            tokenizer.enable_padding(length=self.max_tokens, pad_id=self.pad_token_id)
        else:
            tokenizer.no_padding()

    def resize_image(self, image: Image.Image) -> np.ndarray:
        """Return the vision encoder's input pixels for `image`, without preserving its aspect ratio."""
        size = (self.image_size, self.image_size)
        return np.asarray(image.resize(size, Image.Resampling(self.resample_filter)))

    def to_dict(self) -> dict[str, Any]:
        """Serialize for a compiled model's spec.json. The keys are a stored format."""
        return {
            "context": self.max_tokens,
            "width": self.token_embedding_size,
            "pad_id": self.pad_token_id,
            "query_prompt": self.query_prompt,
            "document_prompt": self.document_prompt,
            "edge": self.image_size,
            "resample": self.resample_filter,
            "scale": self.logit_scale,
            "bias": self.logit_bias,
        }

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> EncoderSpec:
        return cls(
            max_tokens=record["context"],
            token_embedding_size=record["width"],
            pad_token_id=record["pad_id"],
            query_prompt=record.get("query_prompt", ""),
            document_prompt=record.get("document_prompt", ""),
            image_size=record.get("edge", 0),
            resample_filter=record.get("resample", 0),
            logit_scale=record.get("scale", 1.0),
            logit_bias=record.get("bias", 0.0),
        )

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(self.to_dict()))
