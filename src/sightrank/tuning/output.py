"""Writes a run's results: the best adapter, and tuning.json."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from sightrank._util.disk import translate_write_errors, write_atomically
from sightrank.diagnostics import Diagnostic, render_notes
from sightrank.evaluation import metrics
from sightrank.readouts.pointwise import PointwiseReadout
from sightrank.runtime.checkpoint import Checkpoint
from sightrank.storage.migrations import add_format1_pair_types
from sightrank.tuning.objectives import Objective
from sightrank.tuning.state import BEST_WEIGHTS_GROUP, TrainingState
from sightrank.tuning.training_data import TrainingData
from sightrank.vlm.adapter import Adapter

RECORD_FILE_NAME = "tuning.json"
_UNPROVEN_DIRECTORY_NAME = "unproven"


@dataclass(frozen=True)
class ResultWriter:
    """A writer of one run's results.

    Attributes:
        fallback_adapter: The adapter that training started from, if it covers every trained pair type.
    """

    output_directory: Path
    checkpoint: Checkpoint
    objective: Objective
    data: TrainingData
    seed: int
    fallback_adapter: Adapter | None
    diagnostics: Sequence[Diagnostic]

    def write_results(self, state: TrainingState) -> dict[str, Any]:
        """Write the best adapter in `state`, and return the fields of tuning.json."""
        adapter = self._build_adapter(state)
        record = self._build_record(state)
        with translate_write_errors(self.output_directory):
            if self._retained_adapter:
                unproven_directory = self.output_directory / _UNPROVEN_DIRECTORY_NAME
                unproven_directory.mkdir(exist_ok=True)
                adapter.save(unproven_directory)
                self._retained_adapter.save(self.output_directory)
            else:
                adapter.save(self.output_directory)
            write_atomically(self.output_directory / RECORD_FILE_NAME, (json.dumps(record, indent=2) + "\n").encode())
        return record

    @property
    def _synthetic_validation_count(self) -> int:
        return sum(example.is_synthetic for example in self.data.validation)

    @property
    def _retained_adapter(self) -> Adapter | None:
        """The adapter that stays the result. A gain on synthetic queries has come with a loss on users' queries."""
        if self._synthetic_validation_count and self.objective.readout.name == PointwiseReadout.name:
            return self.fallback_adapter
        return None

    def _build_adapter(self, state: TrainingState) -> Adapter:
        assert state.best_checkpoint is not None
        calibration_record = json.loads(state.best_checkpoint.calibration_json)
        adapter = Adapter(
            model=self.checkpoint.name,
            revision=self.checkpoint.revision,
            fingerprint=self.checkpoint.fingerprint,
            readout=self.objective.readout.name,
            prompt=self.objective.readout.prompt_name,
            pair_types=_add_format1_pair_types(self.objective.pair_types, calibration_record["version"]),
            arrays=state.array_groups[BEST_WEIGHTS_GROUP],
        )
        return replace(adapter, calibration=calibration_record | {"adapter": adapter.digest})

    def _build_record(self, state: TrainingState) -> dict[str, Any]:
        assert state.baseline_metrics is not None
        assert state.best_checkpoint is not None
        metric = self.objective.metric
        best_metrics = state.best_checkpoint.metrics
        gains = np.subtract(best_metrics.per_query[metric], state.baseline_metrics.per_query[metric])
        verdict = metrics.decide_verdict(gains)
        if verdict == "better" and self._synthetic_validation_count:
            verdict = "no clear difference"

        unique_examples = {id(example): example for example in self.data.training}.values()
        synthetic_count = sum(example.is_synthetic for example in unique_examples)
        return {
            "readout": self.objective.readout.name,
            "trained_on": {"labelled": len(unique_examples) - synthetic_count, "made": synthetic_count},
            "validated_on": {"queries": len(self.data.validation), "made": self._synthetic_validation_count},
            "steps": state.step,
            "best_step": state.best_checkpoint.step,
            "minutes": state.seconds / 60,
            "seed": self.seed,
            "before": state.baseline_metrics.compute_means(),
            "after": best_metrics.compute_means(),
            "metric": metric,
            "interval": metrics.compute_paired_interval(gains),
            "verdict": verdict,
            "unproven": _UNPROVEN_DIRECTORY_NAME if self._retained_adapter else None,
            "notes": render_notes(self.diagnostics),
        }


def _add_format1_pair_types(pair_types: tuple[str, ...], calibration_version: int) -> tuple[str, ...]:
    """Add the pair types of release 0.2.0, if the best checkpoint has a calibration of that release's format."""
    return add_format1_pair_types(pair_types) if calibration_version == 1 else pair_types
