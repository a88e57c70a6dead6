"""A bounded on-disk cache of arrays that evicts by tier, and within a tier the least recently used (LRU) entry."""

import os
import shutil
import threading
import time
import zlib
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from sightrank._util.disk import write_atomically
from sightrank._util.forks import PerProcess
from sightrank.storage.lookups import LookupCounts
from sightrank.storage.tiers import DISK_TIERS, Tier, select_eviction_tier

type NamedArrays = dict[str, np.ndarray]

_DIRECTORY_NAME = "store-v1"
_MAX_PARTIAL_FILE_AGE_SECONDS = 3600  # an older one was left by a killed writer
# Eviction leaves 10% of the budget free, and a process measures the directory after writing 5% of it.
# Two concurrent writers therefore stay within the budget.
_EVICTION_TARGET_FRACTION = 0.9
_MEASUREMENTS_PER_BUDGET = 20


class CacheFile(NamedTuple):
    """The file of one entry. Instances sort from the least to the most recently used."""

    last_use_time: float
    size_bytes: int
    path: Path

    @property
    def digest(self) -> str:
        return self.path.stem


class DiskCache:
    """One checksummed safetensors file for each entry. Processes share it without locks: every write is a rename."""

    def __init__(self, cache_directory: Path, budget_bytes: int) -> None:
        self.root = cache_directory.expanduser().absolute() / _DIRECTORY_NAME
        self.budget_bytes = budget_bytes
        self.written_bytes = 0
        self.eviction_count = 0
        self.failure_count = 0
        self.last_failure = ""
        self.lookup_counts = LookupCounts()
        self._evicted_digests: list[str] = []
        self._bytes_until_measurement = 0
        self._lock = PerProcess(threading.Lock)

    def has(self, tier: Tier, digest: str) -> bool:
        return os.path.isfile(self._get_path(tier, digest))

    def get(self, tier: Tier, digest: str) -> NamedArrays | None:
        """Return the entry's arrays, or None if its file is missing or damaged."""
        path = self._get_path(tier, digest)
        arrays = _read_arrays(path)
        self.lookup_counts.count_lookup(tier, is_hit=arrays is not None)
        if arrays is not None:
            with suppress(OSError):
                path.touch()  # the modification time is the time of last use
        return arrays

    def put(self, tier: Tier, digest: str, arrays: NamedArrays) -> None:
        """Write the entry. A failure is recorded and not raised, because the caller still has its result."""
        arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        data = safetensors.numpy.save(arrays, {"crc32": _compute_checksum(arrays)})
        try:
            for directory in (self.root, self.root / tier):
                directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(self._get_path(tier, digest), data)
            with self._lock():
                self.written_bytes += len(data)
                self._bytes_until_measurement -= len(data)
                if self._bytes_until_measurement < 0:
                    self._evict_to_budget()
        except OSError as error:
            self.record_failure(f"{self.root.parent} can't be written: {error.strerror}")

    def record_failure(self, cause: object) -> None:
        self.failure_count += 1
        self.last_failure = str(cause).rstrip(".")

    def remove(self, tier: Tier, digest: str) -> None:
        self._get_path(tier, digest).unlink(missing_ok=True)

    def clear(self) -> None:
        if self.root.exists():
            shutil.rmtree(self.root)

    def pop_evicted_digests(self) -> list[str]:
        """Return the digests that this process has evicted since the last call."""
        digests = self._evicted_digests
        self._evicted_digests = []
        return digests

    def measure_usage(self) -> Counter[Tier]:
        """Return the size of each tier, in bytes."""
        return Counter({tier: _sum_sizes(self.list_files(tier)) for tier in DISK_TIERS})

    def list_files(self, tier: Tier) -> list[CacheFile]:
        """Return the files in `tier`, least recently used first."""
        files = []
        for path in (self.root / tier).glob("*"):
            with suppress(FileNotFoundError):  # another process evicted it
                status = path.stat()
                files.append(CacheFile(status.st_mtime, status.st_size, path))
        return sorted(files)

    def _get_path(self, tier: Tier, digest: str) -> Path:
        return self.root / tier / f"{digest}.safetensors"

    def _evict_to_budget(self) -> None:
        files_by_tier = {tier: self._collect_evictable_files(tier) for tier in DISK_TIERS}
        bytes_by_tier = Counter({tier: _sum_sizes(files) for tier, files in files_by_tier.items()})
        target_bytes = _EVICTION_TARGET_FRACTION * self.budget_bytes

        while bytes_by_tier.total() > target_bytes:
            tier = select_eviction_tier(bytes_by_tier, target_bytes)
            file = files_by_tier[tier].pop()
            file.path.unlink(missing_ok=True)
            bytes_by_tier[tier] -= file.size_bytes
            self.eviction_count += 1
            self._evicted_digests.append(file.digest)

        self._bytes_until_measurement = self.budget_bytes // _MEASUREMENTS_PER_BUDGET

    def _collect_evictable_files(self, tier: Tier) -> list[CacheFile]:
        """Return the complete files in `tier`, least recently used last, and delete abandoned partial files."""
        complete_files = []
        for file in reversed(self.list_files(tier)):
            if file.path.suffix != ".partial":
                complete_files.append(file)
            elif file.last_use_time < time.time() - _MAX_PARTIAL_FILE_AGE_SECONDS:
                file.path.unlink(missing_ok=True)
        return complete_files


def _sum_sizes(files: list[CacheFile]) -> int:
    return sum(file.size_bytes for file in files)


def _read_arrays(path: Path) -> NamedArrays | None:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata() or {}
    except OSError, safetensors.SafetensorError:
        return None
    return arrays if metadata.get("crc32") == _compute_checksum(arrays) else None


def _compute_checksum(arrays: NamedArrays) -> str:
    checksum = 0
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name}{array.shape}{array.dtype}".encode(), checksum)
        checksum = zlib.crc32(array.data, checksum)
    return str(checksum)
