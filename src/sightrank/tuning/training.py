"""One run of `tune_adapter`: build the examples, train, validate, and write the best adapter."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from sightrank._util.disk import translate_write_errors
from sightrank._util.memory import retain_freed_memory
from sightrank._util.progress import report_progress
from sightrank.components import Components
from sightrank.config import RerankerConfig
from sightrank.diagnostics import Diagnostic, DiagnosticCode
from sightrank.errors import InputError, translate_model_errors
from sightrank.ranking.cascade import CascadeRanker
from sightrank.storage.migrations import PASSAGE_PAIR_TYPE, SCAN_PAIR_TYPE, add_format1_pair_types
from sightrank.tuning.lora_model import LoraModel
from sightrank.tuning.objectives import Objective, build_objective, resolve_readout_name
from sightrank.tuning.output import ResultWriter
from sightrank.tuning.resume import RunIdentity, open_state
from sightrank.tuning.state import BEST_WEIGHTS_GROUP, BestCheckpoint, TrainingState, save_state
from sightrank.tuning.trainer import Trainer
from sightrank.tuning.training_data import TrainingData, build_training_data
from sightrank.tuning.validation import ValidationResult, Validator
from sightrank.vlm.adapter import Adapter

logger = logging.getLogger(__name__)

_VALIDATION_COUNT = 3  # at equal intervals, the last at the end
_SAVE_INTERVAL_SECONDS = 30
_FORMAT1_PAIR_TYPES = frozenset({SCAN_PAIR_TYPE, PASSAGE_PAIR_TYPE})


@dataclass(frozen=True)
class TuningConfig:
    """The options of `sightrank tune_adapter`.

    Attributes:
        minutes: The total duration of the steps.
        steps: Their number. It takes precedence over `minutes`.
        seed: It determines the examples, their order and the initial weights.
        text_only: Whether images are replaced with text.
        candidates_first: For `choice`, whether the candidates precede the query in the prompt.
    """

    minutes: float
    steps: int | None = None
    seed: int = 0
    text_only: bool = False
    candidates_first: bool = False


def tune_adapter(
    set_names: Sequence[str], output_directory: Path, reranker_config: RerankerConfig, config: TuningConfig
) -> dict[str, Any]:
    """Train an adapter, or resume the run in `output_directory`.

    Args:
        set_names: Labelled sets, and files or directories of pages.
        output_directory: It receives the adapter, tuning.json and the training state.
        reranker_config: The model and readout. Its adapter is both the starting point and the baseline.
        config: The options of the run.

    Returns:
        The fields of tuning.json.

    Raises:
        InputError: The data or an option is invalid, or `output_directory` belongs to another run.
        ModelError: The model failed, or its gradient is not finite.
        StorageError: `output_directory` can't be written.
    """
    readout_name = resolve_readout_name(reranker_config.readout, config.candidates_first)
    components = Components(replace(reranker_config, readout=readout_name))
    base_ranker = components.build_cascade(components.open_local_backend(None), adapter=None)

    with _lock_directory(output_directory), translate_model_errors():
        data = build_training_data(set_names, base_ranker, config.seed, text_only=config.text_only)
        logger.info("Built %d training and %d validation examples.", len(data.training), len(data.validation))
        objective = build_objective(
            readout_name, data.training, base_ranker.prefilter, candidates_first=config.candidates_first
        )
        training_run = _set_up_run(components, base_ranker, data, objective, output_directory, config)
        with retain_freed_memory():
            return training_run.train_to_completion()


@dataclass(frozen=True)
class _TrainingRun:
    """The schedule of steps, validations and saves.

    Attributes:
        is_baseline_eligible: Whether the starting weights may be the result. An adapter for fewer pair types may not.
    """

    config: TuningConfig
    output_directory: Path
    state: TrainingState
    model: LoraModel
    trainer: Trainer
    validator: Validator
    writer: ResultWriter
    is_baseline_eligible: bool

    def train_to_completion(self) -> dict[str, Any]:
        """Run the remaining steps, and return the fields of tuning.json."""
        if self.state.baseline_metrics is None:
            self._measure_baseline()
        self.trainer.restore_tensors(self.state)
        self._save_state()

        logger.info("Training from step %d.", self.state.step)
        self._run_steps()
        if self.state.last_validated_step < self.state.step:
            self._validate_checkpoint()
        return self.writer.write_results(self.state)

    @property
    def _progress(self) -> float:
        """The completed fraction of the run."""
        if self.config.steps:
            return self.state.step / self.config.steps
        return self.state.seconds / (60 * self.config.minutes)

    def _run_steps(self) -> None:
        last_save_time = time.monotonic()
        while self._progress < 1:
            previous_progress = self._progress
            report_progress("Training", int(100 * previous_progress), 100)
            self.trainer.run_step(self.state, previous_progress)
            logger.debug("Finished step %d after %.1f s of training.", self.state.step, self.state.seconds)

            if _is_interim_validation_due(previous_progress, self._progress):
                self._validate_checkpoint()
                self.writer.write_results(self.state)
            if time.monotonic() - last_save_time > _SAVE_INTERVAL_SECONDS:
                self._save_state()
                last_save_time = time.monotonic()
        report_progress("Training", 100, 100)

    def _measure_baseline(self) -> None:
        baseline = self.validator.measure_baseline()
        logger.info("The validation loss before training is %.4f.", baseline.metrics.loss)
        self.state.baseline_metrics = baseline.metrics
        if self.is_baseline_eligible:  # it stays the result unless a checkpoint has a lower loss
            self._record_best_checkpoint(0, baseline)

    def _validate_checkpoint(self) -> None:
        result = self.validator.validate_checkpoint()
        logger.info("The validation loss at step %d is %.4f.", self.state.step, result.metrics.loss)
        best_checkpoint = self.state.best_checkpoint
        if best_checkpoint is None or result.metrics.loss < best_checkpoint.metrics.loss:
            self._record_best_checkpoint(self.state.step, result)
        self.state.last_validated_step = self.state.step
        self._save_state()

    def _record_best_checkpoint(self, step: int, result: ValidationResult) -> None:
        self.state.best_checkpoint = BestCheckpoint(step, result.metrics, result.calibration.to_json())
        self.state.array_groups[BEST_WEIGHTS_GROUP] = self.model.export_arrays()

    def _save_state(self) -> None:
        self.trainer.store_tensors(self.state)
        with translate_write_errors(self.output_directory):
            save_state(self.state, self.output_directory)


def _set_up_run(
    components: Components,
    base_ranker: CascadeRanker,
    data: TrainingData,
    objective: Objective,
    output_directory: Path,
    config: TuningConfig,
) -> _TrainingRun:
    """Open the stored state, and build the model with the objects that train, validate and write it."""
    checkpoint = components.checkpoint
    assert checkpoint is not None
    identity = RunIdentity(
        data=data,
        text_only=config.text_only,
        model_fingerprint=checkpoint.fingerprint,
        initial_adapter_digest=components.adapter.digest if components.adapter else None,
        seed=config.seed,
        prompt_name=objective.readout.prompt_name,
        max_side=components.config.max_side,
    )
    state, resume_diagnostics = open_state(output_directory, identity)
    initial_adapter, adapter_diagnostics = _select_initial_adapter(components.adapter, objective)
    is_baseline_eligible = initial_adapter is None or set(objective.pair_types) <= set(initial_adapter.pair_types)

    torch.manual_seed(config.seed)
    model = LoraModel(base_ranker.backend, checkpoint, objective.answer_words, adapts_mlp=objective.adapts_mlp)
    if initial_adapter:
        model.load_arrays(initial_adapter.arrays)

    ranker = replace(base_ranker, backend=model)
    writer = ResultWriter(
        output_directory=output_directory,
        checkpoint=checkpoint,
        objective=objective,
        data=data,
        seed=config.seed,
        fallback_adapter=initial_adapter if is_baseline_eligible else None,
        diagnostics=data.diagnostics + resume_diagnostics + adapter_diagnostics,
    )
    return _TrainingRun(
        config=config,
        output_directory=output_directory,
        state=state,
        model=model,
        trainer=Trainer(model, objective, data.training, config.seed),
        validator=Validator(ranker, checkpoint.name, components, objective, data, initial_adapter),
        writer=writer,
        is_baseline_eligible=is_baseline_eligible,
    )


def _select_initial_adapter(adapter: Adapter | None, objective: Objective) -> tuple[Adapter | None, list[Diagnostic]]:
    """Return `adapter`, or None if the examples have none of its pair types. A diagnostic names those they lack."""
    if adapter is None:
        return None, []
    untrained_pair_types = set(adapter.pair_types) - set(add_format1_pair_types(objective.pair_types))
    if not untrained_pair_types:
        return adapter, []

    names = " or ".join(sorted(untrained_pair_types - _FORMAT1_PAIR_TYPES))
    message = f"There was no {names} to train on, so under this adapter the untuned model scores those pair types."
    diagnostics = [Diagnostic(DiagnosticCode.TRAINING, message)]
    if untrained_pair_types == set(adapter.pair_types):
        return None, diagnostics
    return adapter, diagnostics


def _is_interim_validation_due(previous_progress: float, progress: float) -> bool:
    previous_interval = int(_VALIDATION_COUNT * previous_progress)
    interval = int(_VALIDATION_COUNT * progress)
    return previous_interval < interval < _VALIDATION_COUNT


@contextmanager
def _lock_directory(output_directory: Path) -> Iterator[None]:
    """Create `output_directory`, and exclude other runs from it."""
    lock = FileLock(output_directory / "training.lock", timeout=0)
    with translate_write_errors(output_directory):
        output_directory.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"Another run of tune is writing to {output_directory}.") from None
    try:
        yield
    finally:
        lock.release()
