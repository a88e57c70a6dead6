"""The stored state of a training run, from which an interrupted run resumes."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from sightrank._util.disk import write_atomically
from sightrank.errors import InputError
from sightrank.storage.disk_cache import NamedArrays

_STATE_FILE_NAME = "training.safetensors"
_METADATA_KEY = "state-1"  # with the format's version
_INITIAL_LIST_LENGTH = 4

# The keys of `TrainingState.array_groups`, which are a stored format.
CURRENT_WEIGHTS_GROUP = "weights"
BEST_WEIGHTS_GROUP = "best"
MOMENT_GROUPS = ("exp_avg", "exp_avg_sq")  # AdamW's names


@dataclass(frozen=True)
class ValidationMetrics:
    """The results on the validation lists.

    Attributes:
        loss: The mean of -log P(an answer is ranked first).
        per_query: By metric name, one value for each list.
    """

    loss: float
    per_query: dict[str, list[float]]

    def compute_means(self) -> dict[str, float]:
        return {"loss": self.loss} | {name: float(np.mean(values)) for name, values in self.per_query.items()}

    def to_dict(self) -> dict[str, Any]:
        """Serialize for the training state. The keys are a stored format."""
        return {"loss": self.loss, "per_query": self.per_query}

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> ValidationMetrics:
        return cls(loss=record["loss"], per_query=record["per_query"])


@dataclass(frozen=True)
class BestCheckpoint:
    """The validation with the lowest loss. Its weights are in BEST_WEIGHTS_GROUP."""

    step: int
    metrics: ValidationMetrics
    calibration_json: str

    def to_dict(self) -> dict[str, Any]:
        """Serialize for the training state. The keys are a stored format."""
        return {"step": self.step, "figures": self.metrics.to_dict(), "calibration": self.calibration_json}

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> BestCheckpoint:
        return cls(record["step"], ValidationMetrics.from_dict(record["figures"]), record["calibration"])


@dataclass
class Curriculum:
    """The number of candidates in a training list, and the moving average of the accuracy at that length."""

    list_length: int = _INITIAL_LIST_LENGTH
    accuracy: float = 0


@dataclass
class TrainingState:
    """All that a run needs to resume.

    Attributes:
        settings_digest: A digest of the examples and of every setting but the run's length.
        inputs_digest: The same, with the user's data in place of the examples. Release 0.2.0 stored none.
        step: The number of completed steps.
        seconds: Their total duration.
        curriculum: The current list length.
        last_validated_step: The value of `step` at the last validation.
        baseline_metrics: The metrics before training.
        best_checkpoint: The best validation so far.
        array_groups: The current weights, the optimizer's moments and the best weights.
    """

    settings_digest: str
    inputs_digest: str | None = None
    step: int = 0
    seconds: float = 0
    curriculum: Curriculum = field(default_factory=Curriculum)
    last_validated_step: int = 0
    baseline_metrics: ValidationMetrics | None = None
    best_checkpoint: BestCheckpoint | None = None
    array_groups: dict[str, NamedArrays] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """Serialize for the file's metadata. The keys are a stored format, and `array_groups` are stored as tensors."""
        return {
            "settings": self.settings_digest,
            "step": self.step,
            "seconds": self.seconds,
            "width": self.curriculum.list_length,
            "accuracy": self.curriculum.accuracy,
            "validated": self.last_validated_step,
            "before": self.baseline_metrics.to_dict() if self.baseline_metrics else None,
            "best": self.best_checkpoint.to_dict() if self.best_checkpoint else None,
            "inputs": self.inputs_digest,
            "arrays": {},
        }

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> TrainingState:
        baseline_record = record.get("before")
        best_record = record.get("best")
        return cls(
            settings_digest=record["settings"],
            inputs_digest=record.get("inputs"),
            step=record.get("step", 0),
            seconds=record.get("seconds", 0),
            curriculum=Curriculum(record.get("width", _INITIAL_LIST_LENGTH), record.get("accuracy", 0)),
            last_validated_step=record.get("validated", 0),
            baseline_metrics=ValidationMetrics.from_dict(baseline_record) if baseline_record else None,
            best_checkpoint=BestCheckpoint.from_dict(best_record) if best_record else None,
        )


def save_state(state: TrainingState, directory: Path) -> None:
    tensors = {}
    for group, arrays in state.array_groups.items():
        for name, array in arrays.items():
            tensors[f"{group}/{name}"] = array
    metadata = {_METADATA_KEY: json.dumps(state.to_dict())}
    write_atomically(directory / _STATE_FILE_NAME, safetensors.numpy.save(tensors, metadata))


def load_state(directory: Path) -> TrainingState | None:
    """Return the state in `directory`, or None if it has none. Raise `InputError` if the file is damaged."""
    path = directory / _STATE_FILE_NAME
    if not path.exists():
        return None
    try:
        with safetensors.safe_open(path, "numpy") as file:
            state = TrainingState.from_dict(json.loads(file.metadata()[_METADATA_KEY]))
            for key in file.keys():  # noqa: SIM118
                group, name = key.split("/")
                state.array_groups.setdefault(group, {})[name] = file.get_tensor(key)
    except (OSError, ValueError, TypeError, KeyError, AttributeError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is damaged ({error}). Give another --out.") from error
    return state
