"""Finds a model's files, locally or on the hub, without importing torch."""

import hashlib
import json
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from sightrank._util.digests import hash_values
from sightrank._util.hub import download_snapshot, find_complete_snapshot
from sightrank.errors import ModelError

logger = logging.getLogger(__name__)

_WEIGHTS_PATTERN = "*.safetensors"
_FILE_PATTERNS = ["*.json", _WEIGHTS_PATTERN, "*.jinja", "*.txt", "*.model"]
_FINGERPRINT_SAMPLE_COUNT = 256  # per weights file
_FINGERPRINT_SAMPLE_BYTES = 1024

type ConfigValidator = Callable[[str, Path], None]


@dataclass(frozen=True)
class Checkpoint:
    """A model's files on the local disk.

    Attributes:
        name: The hub name, or the last component of a local path.
        directory: The directory of config.json and the weights.
        revision: The hub's commit, or for a local directory a digest of its top-level files' names, sizes and mtimes.
        family: The `model_type` of config.json.
        lora_directory: The LoRA weights, if the model is published as an adapter for the one in `directory`.
    """

    name: str
    directory: Path
    revision: str
    family: str
    lora_directory: Path | None = None

    @property
    def weight_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.directory.glob(_WEIGHTS_PATTERN))

    @cached_property
    def fingerprint(self) -> str:
        """A digest of evenly spaced samples of the weights. Adapters store it, so the algorithm must never change."""
        paths = sorted(self.directory.glob(_WEIGHTS_PATTERN))
        if self.lora_directory:
            paths += sorted(self.lora_directory.glob(_WEIGHTS_PATTERN))

        digest = hashlib.sha256()
        for path in paths:
            file_size = path.stat().st_size
            with path.open("rb") as file:
                for sample_index in range(_FINGERPRINT_SAMPLE_COUNT):
                    file.seek(file_size * sample_index // _FINGERPRINT_SAMPLE_COUNT)
                    digest.update(file.read(_FINGERPRINT_SAMPLE_BYTES))
        return digest.hexdigest()


def find_checkpoint(model: str | os.PathLike[str], validate_config: ConfigValidator | None = None) -> Checkpoint:
    """Locate a model's files, and download them if necessary.

    Args:
        model: A local directory or a hub name.
        validate_config: Called before the weights are downloaded, with the name and a directory of the other files.

    Returns:
        The checkpoint. For a LoRA adapter, its `directory` and `family` are those of the base model.

    Raises:
        ModelError: The download failed, or the files are not a transformers model.
    """
    name = os.fspath(model)
    if os.path.isdir(name):
        directory = Path(name).resolve()
        revision = _compute_local_revision(directory)
        name = get_model_name(name)
    else:
        directory = _find_or_download_snapshot(name, validate_config)
        revision = directory.name

    config_path = directory / "config.json"
    adapter_config_path = directory / "adapter_config.json"
    try:
        if adapter_config_path.exists() and not config_path.exists():
            base_name = json.loads(adapter_config_path.read_bytes())["base_model_name_or_path"]
            base_checkpoint = find_checkpoint(base_name, validate_config)
            return replace(
                base_checkpoint, name=name, revision=f"{revision}+{base_checkpoint.revision}", lora_directory=directory
            )
        family = json.loads(config_path.read_bytes())["model_type"]
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise ModelError(f"{model} is not a transformers model: it has no config.json with a model_type.") from error
    return Checkpoint(name, directory, revision, family)


def find_cached_checkpoint(name: str) -> Checkpoint | None:
    """Return the checkpoint of a hub model if it is completely downloaded, or else None."""
    with _translate_hub_errors(name):
        directory = _find_cached_snapshot(name)
    return None if directory is None else find_checkpoint(name)


def get_model_name(model: str) -> str:
    """Return a hub name, or a directory's last component, since evidence records must contain no local path."""
    return Path(model).resolve().name if os.path.isdir(model) else model


def _compute_local_revision(directory: Path) -> str:
    paths: list[Path] = []
    for pattern in _FILE_PATTERNS:
        paths.extend(directory.glob(pattern))

    file_signatures = []
    for path in sorted(paths):
        status = path.stat()
        file_signatures.append((path.name, status.st_size, status.st_mtime_ns))
    return hash_values(file_signatures)


def _find_or_download_snapshot(name: str, validate_config: ConfigValidator | None) -> Path:
    """Prefer a cached snapshot, which costs no request and keeps the model at its revision."""
    with _translate_hub_errors(name):
        return _find_cached_snapshot(name) or _download_snapshot(name, validate_config)


@contextmanager
def _translate_hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # the hub's errors share no base class
        reason = str(error).strip().splitlines()[0]
        raise ModelError(f"{name!r} is not a directory, and can't be downloaded from the hub: {reason}") from error


def _find_cached_snapshot(name: str) -> Path | None:
    try:
        directory = find_complete_snapshot(name, _FILE_PATTERNS)
        directory = directory or download_snapshot(name, allow_patterns=_FILE_PATTERNS, local_files_only=True)
    except FileNotFoundError:
        return None
    has_weights = any(directory.glob(_WEIGHTS_PATTERN))
    return directory if has_weights else None


def _download_snapshot(name: str, validate_config: ConfigValidator | None) -> Path:
    logger.info("Downloading %s", name)
    start_time = time.perf_counter()

    if validate_config:
        directory = download_snapshot(name, allow_patterns=_FILE_PATTERNS, ignore_patterns=_WEIGHTS_PATTERN)
        if (directory / "config.json").exists():  # a LoRA adapter has none, and its base model is validated instead
            validate_config(name, directory)

    directory = download_snapshot(name, allow_patterns=_FILE_PATTERNS)
    logger.info("Downloaded %s at revision %s in %.1f s", name, directory.name, time.perf_counter() - start_time)
    return directory
