"""Decides whether a run can resume from the state in its output directory."""

from dataclasses import dataclass, replace
from pathlib import Path

from sightrank._util.digests import hash_values
from sightrank._util.disk import translate_write_errors, write_atomically
from sightrank.diagnostics import Diagnostic, DiagnosticCode
from sightrank.errors import InputError
from sightrank.storage.migrations import matches_legacy_training_run
from sightrank.tuning.output import RECORD_FILE_NAME
from sightrank.tuning.state import TrainingState, load_state
from sightrank.tuning.training_data import TrainingData
from sightrank.vlm.adapter import MANIFEST_FILE_NAME, read_manifest


@dataclass(frozen=True)
class RunIdentity:
    """All that determines a run but its length. The digests are stored, so the order of their values is fixed."""

    data: TrainingData
    text_only: bool
    model_fingerprint: str
    initial_adapter_digest: str | None
    seed: int
    prompt_name: str
    max_side: int | None

    @property
    def settings_digest(self) -> str:
        return self._hash_with_settings(self.data.examples_digest)

    @property
    def inputs_digest(self) -> str:
        return self._hash_with_settings([self.data.sources_digest, self.text_only])

    def _hash_with_settings(self, data_key: object) -> str:
        return hash_values(
            data_key, self.model_fingerprint, self.initial_adapter_digest, self.seed, self.prompt_name, self.max_side
        )


def open_state(output_directory: Path, identity: RunIdentity) -> tuple[TrainingState, list[Diagnostic]]:
    """Return the stored state of the run that `identity` describes, or a new state.

    The same data gives other examples if a release reads pages differently. The run then resumes on the new examples,
    after a backup, and a diagnostic reports that.

    Raises:
        InputError: `output_directory` holds an adapter or a state from other data or settings.
    """
    settings_digest = identity.settings_digest
    inputs_digest = identity.inputs_digest
    stored_state = load_state(output_directory)
    if stored_state is None and not (output_directory / MANIFEST_FILE_NAME).exists():
        return TrainingState(settings_digest, inputs_digest), []
    if stored_state is not None and stored_state.settings_digest == settings_digest:
        return replace(stored_state, inputs_digest=inputs_digest), []
    if stored_state is None or not _has_same_inputs(stored_state, identity, output_directory):
        raise InputError(
            f"{output_directory} holds an adapter or a run with other data or settings. Give another --out."
        )

    backup_directory = output_directory / f"step-{stored_state.step}"
    _copy_run_files(output_directory, backup_directory)
    # The stored metrics are for other validation lists.
    state = replace(
        stored_state,
        settings_digest=settings_digest,
        inputs_digest=inputs_digest,
        baseline_metrics=None,
        best_checkpoint=None,
        last_validated_step=0,
    )
    message = f"The run resumes with other examples than it began with. Its earlier state is in {backup_directory}."
    return state, [Diagnostic(DiagnosticCode.TRAINING, message)]


def _has_same_inputs(state: TrainingState, identity: RunIdentity, output_directory: Path) -> bool:
    if state.inputs_digest is None:
        return _matches_release_0_2_0_run(identity, output_directory)
    return state.inputs_digest == identity.inputs_digest


def _matches_release_0_2_0_run(identity: RunIdentity, output_directory: Path) -> bool:
    """Return whether a state without `inputs_digest` may be from this run, whose synthetic examples differ."""
    if not any(example.is_synthetic for example in identity.data.training):
        return False
    if not (output_directory / MANIFEST_FILE_NAME).exists():
        return True
    manifest = read_manifest(output_directory)
    return matches_legacy_training_run(manifest, identity.model_fingerprint, identity.prompt_name)


def _copy_run_files(source_directory: Path, backup_directory: Path) -> None:
    with translate_write_errors(backup_directory):
        backup_directory.mkdir(exist_ok=True)
        for pattern in (MANIFEST_FILE_NAME, "*.safetensors", RECORD_FILE_NAME):
            for path in source_directory.glob(pattern):
                write_atomically(backup_directory / path.name, path.read_bytes())
