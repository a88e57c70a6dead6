"""Stores compiled models in the user's cache directory, with checksums and a size limit."""

import json
import logging
import mmap
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from weakref import WeakSet

import xxhash
from filelock import FileLock, Timeout

from sightrank._util.disk import get_user_cache_directory, translate_write_errors, write_atomically
from sightrank.errors import StorageError

logger = logging.getLogger(__name__)

MAX_TOTAL_BYTES = 4 * 10**9  # enough for the default models with three adapters
_CHECKSUMS_FILE_NAME = "checksums.json"
_DIRECTORY_NAME_LENGTH = 32
_STAMP_SUFFIX = ".verified"
_MIN_STAMP_AGE_SECONDS = 2  # within a file system's clock resolution, a second write may keep the timestamps
_BOOT_ID_PATH = Path("/proc/sys/kernel/random/boot_id")


class CompiledModel:
    """A directory of build outputs, which is rebuilt when it is missing or damaged.

    Args:
        key: A digest of everything that the files depend on.
        build: Writes the files into the empty directory that it is passed.
    """

    def __init__(self, key: str, build: Callable[[Path], None]) -> None:
        self.directory = _get_root_directory() / key[:_DIRECTORY_NAME_LENGTH]
        self._build = build
        _evictor.pin_model(self)

    def build_if_missing(self) -> None:
        """Build the directory if it is missing. Checksums are verified later, when a file is mapped."""
        if not self.is_built():
            self._rebuild_unless(self.is_built)
        with suppress(OSError):
            os.utime(self.directory)  # eviction orders the directories by mtime

    def map_file(self, file_name: str) -> mmap.mmap:
        """Map a file copy-on-write, and rebuild the directory first if the file's checksum is wrong.

        Raises:
            StorageError: The directory can't be written, or the checksum is still wrong after the rebuild.
        """
        mapping = self._map_if_intact(file_name)
        if mapping is None:
            logger.info("Compiled file %s/%s is missing or damaged", self.directory.name, file_name)
            self._rebuild_unless(partial(self._is_intact, file_name))
            mapping = self._map_if_intact(file_name)
        if mapping is None:
            raise StorageError(f"{self.directory / file_name} fails its checksum after a rebuild. Check the disk.")
        return mapping

    def is_built(self) -> bool:
        """Return whether the directory is complete. Its files are not verified."""
        return (self.directory / _CHECKSUMS_FILE_NAME).exists()

    def _is_intact(self, file_name: str) -> bool:
        return self._map_if_intact(file_name) is not None

    def _map_if_intact(self, file_name: str) -> mmap.mmap | None:
        with suppress(OSError, ValueError, LookupError, TypeError):
            checksums = json.loads((self.directory / _CHECKSUMS_FILE_NAME).read_bytes())
            expected_checksum = checksums[file_name]
            return _map_verified_file(self.directory / file_name, expected_checksum)
        return None

    def _rebuild_unless(self, is_valid: Callable[[], bool]) -> None:
        """Rebuild under the directory's file lock, unless another process made `is_valid` true during the wait."""
        root_directory = self.directory.parent
        with translate_write_errors(root_directory):
            root_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(_get_lock_path(self.directory)):
                if is_valid():
                    return
                self._build_atomically()
            _evictor.enforce_size_limit()

    def _build_atomically(self) -> None:
        staging_directory = self.directory.with_suffix(".partial")
        shutil.rmtree(self.directory, ignore_errors=True)
        shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.mkdir()
        try:
            self._build(staging_directory)
            _write_checksums(staging_directory)
            staging_directory.rename(self.directory)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)


class _Evictor:
    """The LRU eviction of compiled models, which skips those that this process references."""

    def __init__(self) -> None:
        self._pinned_models: WeakSet[CompiledModel] = WeakSet()

    def pin_model(self, model: CompiledModel) -> None:
        """Exempt `model` from eviction until it is garbage-collected."""
        self._pinned_models.add(model)

    def enforce_size_limit(self) -> None:
        """Evict down to MAX_TOTAL_BYTES. A directory that another process is building is locked, and is skipped."""
        cache_entries = list_entries()
        pinned_directories = {model.directory for model in self._pinned_models}
        excess_bytes = sum(size for _, size, _ in cache_entries) - MAX_TOTAL_BYTES
        for _, size, directory in cache_entries:
            if excess_bytes <= 0:
                break
            if directory in pinned_directories:
                continue
            with suppress(Timeout), FileLock(_get_lock_path(directory), timeout=0):
                shutil.rmtree(directory, ignore_errors=True)
                excess_bytes -= size
                logger.debug("Evicted compiled model %s (%d bytes)", directory.name, size)


# Process-wide, because all rerankers share the cache directory, and one must not evict the models of another.
_evictor = _Evictor()


def list_entries() -> list[tuple[float, int, Path]]:
    """List each compiled model's time of last use, size in bytes and directory, least recently used first."""
    cache_entries = []
    for directory in _get_root_directory().glob("*/"):
        with suppress(FileNotFoundError):  # another process evicted it
            last_use_time = directory.stat().st_mtime
            size = sum(path.stat().st_size for path in directory.iterdir())
            cache_entries.append((last_use_time, size, directory))
    return sorted(cache_entries)


def delete_all_entries() -> None:
    """Delete all compiled models."""
    root_directory = _get_root_directory()
    if root_directory.exists():
        shutil.rmtree(root_directory)


def _get_root_directory() -> Path:
    return get_user_cache_directory() / "engines"


def _get_lock_path(directory: Path) -> Path:
    return directory.with_suffix(".lock")


def _map_copy_on_write(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def _map_verified_file(path: Path, expected_checksum: str) -> mmap.mmap | None:
    """Map `path`, or return None if its checksum is wrong. A file that is unchanged since it passed is not read."""
    stamp = _build_stamp(path, expected_checksum)
    stamp_path = path.with_name(path.name + _STAMP_SUFFIX)
    mapping = _map_copy_on_write(path)
    with suppress(OSError):
        if stamp_path.read_bytes() == stamp:
            return mapping

    if _compute_checksum(mapping) != expected_checksum:
        return None
    if stamp is not None:
        with suppress(OSError):  # the cache may be read-only
            write_atomically(stamp_path, stamp)
    return mapping


def _build_stamp(path: Path, checksum: str) -> bytes | None:
    """Describe the file's version, or return None if damage might leave that description unchanged."""
    status = path.stat()
    if time.time() - status.st_ctime < _MIN_STAMP_AGE_SECONDS:
        return None
    try:
        # A crash can lose a file's data but not its metadata, so each boot verifies it again.
        boot_id = _BOOT_ID_PATH.read_text()
    except OSError:
        return None
    version = [checksum, boot_id, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return json.dumps(version).encode()


def _compute_checksum(mapping: mmap.mmap) -> str:
    # XXH3 reads 9 GB/s, three times as fast as zlib's CRC.
    return xxhash.xxh3_64_hexdigest(mapping)


def _write_checksums(directory: Path) -> None:
    checksums = {path.name: _compute_checksum(_map_copy_on_write(path)) for path in directory.iterdir()}
    (directory / _CHECKSUMS_FILE_NAME).write_text(json.dumps(checksums))
