"""The adapter that `sightrank tune` trains, and its directory format."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from sightrank._util.disk import write_atomically
from sightrank.documents.source import read_bytes, read_text
from sightrank.errors import InputError
from sightrank.storage.disk_cache import NamedArrays

FORMAT = "sightrank-adapter"
VERSION = 1
MANIFEST_FILE_NAME = "adapter.json"

_FILE_NAME_DIGEST_LENGTH = 16
_WEIGHTS_FILE_PATTERN = f"adapter-{'[0-9a-f]' * _FILE_NAME_DIGEST_LENGTH}.safetensors"


@dataclass(frozen=True)
class LoraFactors:
    """The low-rank factors of one layer, whose weight delta is `up @ down`."""

    up: np.ndarray
    down: np.ndarray


@dataclass(frozen=True)
class Adapter:
    """LoRA factors and a decision head for one base model.

    Attributes:
        fingerprint: A digest of the base model's weights. Unlike `revision`, it survives a copy or a new model card.
        pair_types: The pair types that it was trained on, and applies to.
        arrays: The decision head, `head.weight` and `head.bias`, and each layer's `.down` and `.up` factors.
        calibration: The content of a calibration file.
        weights_file_content: The safetensors file that `arrays` was loaded from, if any. Calibrations refer to its
            digest, and another release of safetensors may serialize the same arrays differently.
    """

    model: str
    revision: str
    fingerprint: str
    readout: str
    prompt: str
    pair_types: tuple[str, ...]
    arrays: NamedArrays = field(repr=False)
    calibration: Mapping[str, Any] = field(default_factory=dict, repr=False)
    weights_file_content: bytes | None = field(default=None, repr=False, kw_only=True)

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the weights file."""
        return hashlib.sha256(self._serialized_weights).hexdigest()

    @property
    def lora_factors(self) -> dict[str, LoraFactors]:
        """The factors, by the layer's name in the text model."""
        layer_names = [name.removesuffix(".up") for name in self.arrays if name.endswith(".up")]
        return {name: LoraFactors(self.arrays[f"{name}.up"], self.arrays[f"{name}.down"]) for name in layer_names}

    def with_pair_types(self, pair_types: tuple[str, ...]) -> Adapter:
        """Return this adapter, with the same digest, for other pair types."""
        return replace(self, pair_types=pair_types)

    def compute_decision_logits(self, hidden_state: np.ndarray, label_count: int) -> np.ndarray:
        """Apply the decision head to the last token's hidden state. Return the first `label_count` logits."""
        logits: np.ndarray = self.arrays["head.weight"] @ hidden_state + self.arrays["head.bias"]
        return logits[:label_count]

    def save(self, directory: Path) -> None:
        """Write the adapter to `directory`, replacing any that is there.

        The manifest names the weights file and is replaced last, so a killed process leaves one complete adapter.
        """
        manifest = {
            "format": FORMAT,
            "version": VERSION,
            "model": self.model,
            "revision": self.revision,
            "fingerprint": self.fingerprint,
            "readout": self.readout,
            "prompt": self.prompt,
            "kinds": self.pair_types,
            "sha256": self.digest,
            "calibration": self.calibration,
        }
        weights_path = _get_weights_path(directory, self.digest)
        write_atomically(weights_path, self._serialized_weights)
        write_atomically(directory / MANIFEST_FILE_NAME, (json.dumps(manifest, indent=2) + "\n").encode())

        stale_paths = set(directory.glob(_WEIGHTS_FILE_PATTERN)) - {weights_path}
        for stale_path in stale_paths:
            stale_path.unlink()

    @cached_property
    def _serialized_weights(self) -> bytes:
        if self.weights_file_content is not None:
            return self.weights_file_content
        return safetensors.numpy.save(self.arrays)


def read_manifest(directory: Path) -> dict[str, Any]:
    """Read an adapter's manifest, without its weights.

    Args:
        directory: A directory that `Adapter.save` wrote.

    Returns:
        The manifest's JSON object.

    Raises:
        InputError: The manifest is missing, invalid, or of another format version.
    """
    manifest_path = directory / MANIFEST_FILE_NAME
    if not manifest_path.is_file():
        raise InputError(f"{directory} is not an adapter that `sightrank tune` wrote: it has no {MANIFEST_FILE_NAME}.")

    with _translate_format_errors(directory):
        manifest: dict[str, Any] = json.loads(read_text(manifest_path))
        if manifest["format"] != FORMAT or manifest["version"] != VERSION:
            raise ValueError(f"this release reads {FORMAT} version {VERSION}")
    return manifest


def load_adapter(directory: Path) -> Adapter:
    """Load an adapter, and verify the checksum of its weights.

    Args:
        directory: A directory that `Adapter.save` wrote.

    Returns:
        The adapter, whose `digest` equals the manifest's.

    Raises:
        InputError: A file is missing or damaged, or has another format version.
    """
    manifest = read_manifest(directory)
    with _translate_format_errors(directory):
        weights_path = _get_weights_path(directory, manifest["sha256"])
        file_content = read_bytes(weights_path)
        if hashlib.sha256(file_content).hexdigest() != manifest["sha256"]:
            raise ValueError(
                f"{weights_path.name} is damaged, since its SHA-256 differs from that in {MANIFEST_FILE_NAME}"
            )

        return Adapter(
            model=str(manifest["model"]),
            revision=str(manifest["revision"]),
            fingerprint=str(manifest["fingerprint"]),
            readout=str(manifest["readout"]),
            prompt=str(manifest["prompt"]),
            pair_types=tuple(manifest["kinds"]),
            arrays=safetensors.numpy.load(file_content),
            calibration=manifest["calibration"],
            weights_file_content=file_content,
        )


def _get_weights_path(directory: Path, digest: str) -> Path:
    return directory / f"adapter-{digest[:_FILE_NAME_DIGEST_LENGTH]}.safetensors"


@contextmanager
def _translate_format_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, RecursionError, safetensors.SafetensorError) as error:
        raise InputError(f"The adapter in {directory} can't be used: {str(error).rstrip('.')}.") from error
