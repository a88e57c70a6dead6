"""An append-only record of each list's features, from which an interrupted evaluation resumes."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sightrank._util.digests import hash_values
from sightrank.scoring.features import FeatureSource, FeatureVector
from sightrank.scoring.usage import ModelUsage

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class JournalEntry:
    """What ranking one list produced and cost.

    Attributes:
        inputs_digest: A digest of the models' inputs.
        features: In input order, with None for a blank candidate. Features are stored instead of scores, so that
            another calibration or fusion needs no forward pass.
        failure: The name of the error's type. The first of `notes` is then its message.
        encoders: By role, the identity of each encoder that contributed a feature.
    """

    inputs_digest: str
    features: list[FeatureVector | None]
    seconds: float = 0
    prompt_tokens: int = 0
    forward_passes: int = 0
    label_ids: tuple[int, ...] = ()
    notes: tuple[str, ...] = ()
    failure: str | None = None
    encoders: Mapping[str, str] = field(default_factory=dict)
    usage: Sequence[ModelUsage] = ()

    @property
    def vlm_tokens(self) -> int:
        """The number of input tokens that the VLM read."""
        for model_usage in self.usage:
            if model_usage.role == FeatureSource.VLM:
                return model_usage.tokens
        return self.prompt_tokens  # "usage" is optional in a journal line

    def to_dict(self) -> dict[str, Any]:
        """Serialize as one journal line. The keys are a stored format."""
        return {
            "inputs": self.inputs_digest,
            "signals": [vector.to_dict() if vector else None for vector in self.features],
            "seconds": self.seconds,
            "prompt_tokens": self.prompt_tokens,
            "forward_passes": self.forward_passes,
            "label_ids": self.label_ids,
            "notes": self.notes,
            "failure": self.failure,
            "encoders": dict(self.encoders),
            "usage": [model_usage.to_dict() for model_usage in self.usage],
        }

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> JournalEntry:
        return cls(
            inputs_digest=record["inputs"],
            features=[FeatureVector.from_dict(vector) if vector else None for vector in record["signals"]],
            seconds=record.get("seconds", 0),
            prompt_tokens=record.get("prompt_tokens", 0),
            forward_passes=record.get("forward_passes", 0),
            label_ids=tuple(record.get("label_ids", ())),
            notes=tuple(record.get("notes", ())),
            failure=record.get("failure"),
            encoders=record.get("encoders", {}),
            usage=[ModelUsage.from_dict(model_usage) for model_usage in record.get("usage", ())],
        )

    @classmethod
    def from_error(cls, error: Exception, seconds: float) -> JournalEntry:
        return cls(inputs_digest="", features=[], seconds=seconds, notes=(str(error),), failure=type(error).__name__)


class Journal:
    """A JSON Lines file in `directory`, named by a hash of `settings`.

    Attributes:
        entries: By `inputs_digest`.
    """

    def __init__(self, directory: Path, settings: Mapping[str, object]) -> None:
        self._path = directory / f"journal-v{_FORMAT_VERSION}-{hash_values(settings)[:16]}.jsonl"
        self.entries = _read_entries(self._path)

    def add_entry(self, entry: JournalEntry) -> None:
        self.entries[entry.inputs_digest] = entry
        with self._path.open("ab") as file:
            # The newline comes first, to terminate a line that a killed process left incomplete.
            file.write(b"\n" + json.dumps(entry.to_dict()).encode())


def _read_entries(path: Path) -> dict[str, JournalEntry]:
    """Read a journal. An incomplete line is skipped, so its list is ranked again."""
    if not path.exists():
        return {}
    entries = {}
    for line in path.read_bytes().splitlines():
        with suppress(ValueError, TypeError, KeyError):
            entry = JournalEntry.from_dict(json.loads(line))
            entries[entry.inputs_digest] = entry
    return entries
