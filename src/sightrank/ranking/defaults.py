"""Selects the adapter and the calibration that apply to a model."""

import json
from collections.abc import Mapping
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

from sightrank.errors import InputError
from sightrank.readouts.base import Readout
from sightrank.readouts.pointwise import FORMAT3_VERSION, load_format3_calibration
from sightrank.runtime.checkpoint import Checkpoint
from sightrank.scoring.calibration import Calibration, parse_calibration
from sightrank.storage.migrations import add_format1_pair_types, is_format1_calibration
from sightrank.vlm.adapter import Adapter, load_adapter, read_manifest

DEFAULT_ADAPTER_DIRECTORY = Path(str(files("sightrank") / "default_adapter"))


def load_default_adapter(checkpoint: Checkpoint, readout_name: str, calibration: Calibration | None) -> Adapter | None:
    """Load the bundled adapter, or return None if it doesn't match the model, the readout or the user's calibration."""
    manifest = read_manifest(DEFAULT_ADAPTER_DIRECTORY)
    if manifest["fingerprint"] != checkpoint.fingerprint or readout_name not in ("auto", manifest["readout"]):
        return None
    if calibration is not None and calibration.adapter != manifest["sha256"]:
        return None

    adapter = load_adapter(DEFAULT_ADAPTER_DIRECTORY)
    if calibration is not None and calibration.version == 1:
        return adapter.with_pair_types(add_format1_pair_types(adapter.pair_types))
    return adapter


def load_user_adapter(directory: Path, checkpoint: Checkpoint) -> Adapter:
    """Load the adapter in `directory`. Raise `InputError` if it was tuned on other weights than `checkpoint`."""
    adapter = load_adapter(directory)
    if adapter.fingerprint != checkpoint.fingerprint:
        raise InputError(
            f"The adapter was tuned on {adapter.model} at revision {adapter.revision[:12]}, "
            f"and {checkpoint.name} at {checkpoint.revision[:12]} has other weights."
        )
    return adapter


def build_default_calibration(
    readout: Readout, adapter: Adapter | None, checkpoint: Checkpoint | None, encoder_names: Mapping[str, str]
) -> Calibration:
    """Build the calibration that applies if the user gives none.

    Args:
        readout: Its built-in weights apply to every pair type that `adapter` wasn't tuned on.
        adapter: Its own weights apply to the other pair types.
        checkpoint: The VLM, or None if it runs on a server.
        encoder_names: By role, the encoders in use.
    """
    calibration = readout.calibration
    adapter_calibration = None
    if adapter is not None:
        adapter_calibration = parse_calibration(json.dumps(adapter.calibration), "The adapter's calibration")
    if calibration.model and calibration.version > 1:
        if adapter_calibration is not None and adapter_calibration.version <= FORMAT3_VERSION:
            calibration = load_format3_calibration()
        calibration = calibration.adapt_to_models(encoder_names, is_same_vlm=_is_default_vlm(checkpoint))
    if adapter is None or adapter_calibration is None:
        return calibration

    adapted_calibration = adapter_calibration.adapt_to_models(encoder_names, is_same_vlm=True)
    weights_by_pair_type = dict(calibration.weights_by_pair_type)
    for pair_type, weights in adapted_calibration.weights_by_pair_type.items():
        if pair_type in adapter.pair_types:
            weights_by_pair_type[pair_type] = weights

    merged_calibration = replace(
        adapter_calibration,
        weights_by_pair_type=weights_by_pair_type,
        encoders=encoder_names,
        version=calibration.version,
    )
    return merged_calibration.bind_to_readout(readout.calibration, None)


def has_format1_calibration(adapter: Adapter | None) -> bool:
    """Return whether `adapter` was tuned on the pair types of calibration format 1."""
    return adapter is not None and is_format1_calibration(adapter.calibration)


def _is_default_vlm(checkpoint: Checkpoint | None) -> bool:
    return checkpoint is not None and checkpoint.fingerprint == read_manifest(DEFAULT_ADAPTER_DIRECTORY)["fingerprint"]
