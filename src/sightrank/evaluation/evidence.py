"""Evidence records: the provenance of a result, with no image, user text, local path or credential."""

import json
import platform
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from sightrank.ranking.base import Ranker
from sightrank.ranking.cascade import CascadeRanker
from sightrank.scoring.effort import Effort
from sightrank.vlm.base import ModelInfo
from sightrank.vlm.lazy import LazyBackend

_RECORDED_PACKAGES = ("sightrank", "torch", "transformers", "openvino")
_HUB_NAME_PARTS = 2  # OWNER/NAME


def build_evidence_record(model: ModelInfo, dataset: object, extra_fields: Mapping[str, object]) -> dict[str, Any]:
    """Build a record of the model, the code and the package versions.

    Args:
        model: The model that ran.
        dataset: A JSON value that identifies the data.
        extra_fields: They are appended to the record.
    """
    return {
        "checkpoint_id": to_public_name(model.name),
        "checkpoint_revision": model.revision,
        "dataset": dataset,
        "code_commit": _find_code_commit(),
        "versions": _get_versions(),
        "device": model.device,
        "dtype": model.dtype,
        **extra_fields,
    }


def describe_ranker_model(ranker: Ranker) -> ModelInfo:
    """Return the ranker's VLM. At low effort that is only a name, since the other fields would need a download."""
    if isinstance(ranker, CascadeRanker) and ranker.effort is Effort.LOW and isinstance(ranker.backend, LazyBackend):
        return ModelInfo(ranker.backend.name, revision=None, family="", device="none", dtype="none")
    return ranker.model_info


def to_public_name(name: str) -> str:
    """Return a hub name unchanged, and only the last component of a local path."""
    path = Path(name)
    is_local_path = path.is_absolute() or name.startswith((".", "~")) or len(path.parts) > _HUB_NAME_PARTS
    return path.name if is_local_path else name


def _find_code_commit() -> str | None:
    """Return the commit of a checkout or of an install from git, and None for a wheel from an index."""
    repository_root = Path(__file__).parents[3]
    if (repository_root / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.check_output(command, cwd=repository_root, text=True, stderr=subprocess.DEVNULL).strip()
    origin = json.loads(metadata.distribution("sightrank").read_text("direct_url.json") or "{}")
    commit: str | None = origin.get("vcs_info", {}).get("commit_id")
    return commit


def _get_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _RECORDED_PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
