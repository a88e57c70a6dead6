"""Selects the checkpoint and the adapter that a reranker's options name, and downloads as late as possible."""

import logging
import os
import threading
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from sightrank._util.forks import PerProcess
from sightrank._util.threads import get_thread_count
from sightrank.config import DEFAULT_MODEL, NO_ADAPTER, RerankerConfig
from sightrank.errors import ModelError
from sightrank.ranking import defaults
from sightrank.readouts.pointwise import PointwiseReadout
from sightrank.runtime.checkpoint import Checkpoint, find_cached_checkpoint, get_model_name
from sightrank.scoring.calibration import Calibration
from sightrank.storage.store import Store
from sightrank.vlm.adapter import Adapter, load_adapter, read_manifest
from sightrank.vlm.base import Backend, ModelInfo
from sightrank.vlm.lazy import LazyBackend
from sightrank.vlm.local import (
    describe_local_model,
    find_vlm,
    get_smolvlm_capabilities,
    is_model_compiled,
    open_local_backend,
)

logger = logging.getLogger(__name__)

DEFAULT_CONTEXT_LENGTH = 8192  # of DEFAULT_MODEL, in tokens
_DEFAULT_FAMILY = "idefics3"
_UNKNOWN_MODEL_NAME = "sightrank"


class _ExpectedCheckpoint(Checkpoint):
    """The default VLM as the bundled adapter's manifest describes it. It has no files."""

    @cached_property
    def fingerprint(self) -> str:
        return str(read_manifest(defaults.DEFAULT_ADAPTER_DIRECTORY)["fingerprint"])


@dataclass(frozen=True)
class ModelSelection:
    """A VLM's checkpoint, or None if it runs on a server, and the adapter that applies to it."""

    checkpoint: Checkpoint | None
    adapter: Adapter | None

    @property
    def is_assumed(self) -> bool:
        """Whether the checkpoint is only expected, so that its download may show that other weights apply."""
        return isinstance(self.checkpoint, _ExpectedCheckpoint)


class ModelSelector:
    """The VLM and the adapter of one reranker. The constructor reads no file.

    Args:
        config: The reranker's options.
        calibration: The user's calibration, which determines whether the bundled adapter applies.
        store: The caches of the backends that it opens.
    """

    def __init__(self, config: RerankerConfig, calibration: Calibration | None, store: Store) -> None:
        self._store = store
        self._config = config
        self._calibration = calibration
        self._source = DEFAULT_MODEL if config.model is None else os.path.expanduser(config.model)
        self._lock = PerProcess(threading.RLock)
        self._selection: ModelSelection | None = None

    @property
    def model_name(self) -> str:
        """The name that the checkpoint will have. For a server, it is the option `model` or else a placeholder."""
        if self._config.server is not None:
            return str(self._config.model or _UNKNOWN_MODEL_NAME)
        return get_model_name(self._source)

    @property
    def is_default_model(self) -> bool:
        """Whether the VLM is DEFAULT_MODEL from the hub, on this machine."""
        return self._config.server is None and self._source == DEFAULT_MODEL and not os.path.isdir(self._source)

    def select_model(self) -> ModelSelection:
        """Return the current selection. It is assumed if the default VLM and its adapter would need a download.

        Raises:
            InputError: The user's adapter can't be read, or was tuned on other weights.
            ModelError: A model that the user named can't be found.
        """
        selection = self._selection
        if selection is not None:  # no lock, which a download holds for minutes
            return selection
        with self._lock():
            if self._selection is None:
                self._selection = self._create_selection(self._find_initial_checkpoint())
            return self._selection

    def resolve_model(self) -> ModelSelection:
        """Return a selection that is not assumed, and download the checkpoint if necessary."""
        with self._lock():
            selection = self.select_model()
            if not selection.is_assumed:
                return selection

            checkpoint = find_vlm(self._source)
            if not has_same_weights(checkpoint, selection.checkpoint):
                logger.warning(_describe_changed_weights(checkpoint))
            self._selection = self._create_selection(checkpoint)
            return self._selection

    def select_low_effort_weights(self) -> ModelSelection:
        """Return the selection whose weights apply at low effort. No VLM runs there, so every VLM has the default's."""
        checkpoint = _create_expected_checkpoint()
        if self._adapter_directory is None:
            return self._create_selection(checkpoint)
        adapter = load_adapter(self._adapter_directory)
        return ModelSelection(checkpoint, adapter if adapter.readout == PointwiseReadout.name else None)

    def describe_model(self) -> ModelInfo:
        """Return the local VLM's `info`. It downloads the checkpoint if necessary, but loads nothing."""
        return describe_local_model(self._resolve_checkpoint(), self._config.device_name, self._config.dtype)

    def open_backend(self, adapter: Adapter | None) -> Backend:
        """Load the local VLM, with `adapter` merged in."""
        config = self._config
        checkpoint = self._resolve_checkpoint()
        return open_local_backend(checkpoint, adapter, config.device_name, config.dtype, config.max_side, self._store)

    def create_default_backend(self, selection: ModelSelection) -> LazyBackend:
        """Create the default VLM's backend for a ranker whose adapter and calibration were chosen for `selection`."""
        device = self._config.device_name
        dtype = self._config.dtype

        def open_selected_backend() -> Backend:
            checkpoint = self._resolve_checkpoint()
            if not has_same_weights(checkpoint, selection.checkpoint):
                raise ModelError(f"{_describe_changed_weights(checkpoint)} Repeat the request to rank without them.")
            return self.open_backend(selection.adapter)

        def can_preload() -> bool:
            if selection.is_assumed or selection.checkpoint is None or get_thread_count() == 1:
                return False
            return is_model_compiled(selection.checkpoint, device, dtype)

        get_capabilities = partial(get_smolvlm_capabilities, device, dtype)
        return LazyBackend(
            DEFAULT_MODEL,
            DEFAULT_CONTEXT_LENGTH,
            get_capabilities,
            self.describe_model,
            open_selected_backend,
            can_preload,
        )

    def _resolve_checkpoint(self) -> Checkpoint:
        checkpoint = self.resolve_model().checkpoint
        assert checkpoint is not None
        return checkpoint

    @property
    def _adapter_directory(self) -> Path | None:
        """The directory of the user's adapter."""
        adapter = self._config.adapter
        if adapter is None or adapter == NO_ADAPTER:
            return None
        return Path(os.path.expanduser(adapter))

    def _find_initial_checkpoint(self) -> Checkpoint | None:
        if self._config.server is not None:
            return None
        if self.is_default_model and self._adapter_directory is None:
            return find_cached_checkpoint(self._source) or _create_expected_checkpoint()
        return find_vlm(self._source)

    def _create_selection(self, checkpoint: Checkpoint | None) -> ModelSelection:
        if checkpoint is None or self._config.adapter == NO_ADAPTER:
            return ModelSelection(checkpoint, None)
        if self._adapter_directory is not None:
            return ModelSelection(checkpoint, defaults.load_user_adapter(self._adapter_directory, checkpoint))
        adapter = defaults.load_default_adapter(checkpoint, self._config.readout, self._calibration)
        return ModelSelection(checkpoint, adapter)


def has_same_weights(checkpoint: Checkpoint | None, other_checkpoint: Checkpoint | None) -> bool:
    """Return whether two checkpoints have the same fingerprint, or are both None."""
    if checkpoint is None or other_checkpoint is None:
        return checkpoint is other_checkpoint
    return checkpoint is other_checkpoint or checkpoint.fingerprint == other_checkpoint.fingerprint


def _describe_changed_weights(checkpoint: Checkpoint) -> str:
    """Explain that the downloaded default VLM is not the one that the bundled adapter was tuned on."""
    return (
        f"{checkpoint.name} at revision {checkpoint.revision[:12]} has other weights than this release was fitted on, "
        "so the bundled adapter and the VLM's calibration don't apply."
    )


def _create_expected_checkpoint() -> Checkpoint:
    manifest = read_manifest(defaults.DEFAULT_ADAPTER_DIRECTORY)
    return _ExpectedCheckpoint(DEFAULT_MODEL, Path(os.devnull), manifest["revision"], _DEFAULT_FAMILY)
