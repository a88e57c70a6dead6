"""Downloads repositories from the Hugging Face Hub."""

import json
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

_MAX_ETAG_TIMEOUT_SECONDS = 86_400


def find_complete_snapshot(repository: str, patterns: Sequence[str]) -> Path | None:
    """Look in the Hub's cache without importing its HTTP client, which is slow.

    Returns:
        The directory of the main branch, if the cache's listing shows that it has every file that matches `patterns`.
        After None, `download_snapshot` may still find the repository in the cache.
    """
    from huggingface_hub import constants

    repository_directory = Path(constants.HF_HUB_CACHE).expanduser() / f"models--{repository.replace('/', '--')}"
    try:
        commit = (repository_directory / "refs" / "main").read_text()
        listing = json.loads((repository_directory / "trees" / f"{commit}.json").read_bytes())
        file_names = [name for name in listing["files"] if any(fnmatchcase(name, pattern) for pattern in patterns)]
    except OSError, ValueError, LookupError, TypeError:
        return None
    directory = repository_directory / "snapshots" / commit
    return directory if all((directory / name).is_file() for name in file_names) else None


def download_snapshot(repository: str, **options: Any) -> Path:
    """Download `repository` unless it is cached, and return its directory. `options` go to `snapshot_download`."""
    from huggingface_hub import constants, snapshot_download

    # Behind a mirror, HF_HUB_ETAG_TIMEOUT may be set to years to disable the timeout. It overrides any argument, and
    # the Hub's HTTP client (httpcore2 2.19) can't connect with a timeout of over 24 days.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_ETAG_TIMEOUT_SECONDS)
    return Path(snapshot_download(repository, **options))
