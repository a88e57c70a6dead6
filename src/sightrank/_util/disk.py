"""Locates the cache directory, and writes files safely."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from sightrank.errors import StorageError

type StrPath = str | os.PathLike[str]


def get_user_cache_directory() -> Path:
    """Return the directory in SIGHTRANK_CACHE, or else the platform's cache directory for this user."""
    directory = os.environ.get("SIGHTRANK_CACHE") or platformdirs.user_cache_dir("sightrank")
    return Path(os.path.expanduser(directory))


def write_atomically(path: Path, data: bytes) -> None:
    """Replace `path` with a file of mode 0o600. Readers never see partial data, even if the writer crashes."""
    descriptor, temporary_path = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
        os.replace(temporary_path, path)
    finally:
        Path(temporary_path).unlink(missing_ok=True)


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Translate an `OSError` into a `StorageError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"{path} can't be written: {error.strerror}.") from error
