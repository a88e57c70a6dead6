"""Token accounting for the models that scored a ranking."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ModelUsage:
    """The input tokens of one model in one ranking.

    Attributes:
        model: The model's name.
        role: "vlm", or an encoder's role: "text", "picture" or "cross".
        tokens: The number of input tokens, including those of inputs whose result came from the cache.
    """

    model: str
    role: str
    tokens: int

    def to_dict(self) -> dict[str, Any]:
        """Serialize for the evaluation journal and JSON output."""
        return {
            "model": self.model,
            "role": self.role,
            "tokens": self.tokens,
        }

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> ModelUsage:
        """Deserialize the output of `to_dict`."""
        return cls(
            model=record["model"],
            role=record["role"],
            tokens=record["tokens"],
        )
