"""Chooses the memory cache's budget."""

from sightrank.storage.levels import StorageLevels

BYTES_PER_GB = 1e9
DEFAULT_MEMORY_GB = 1.0
DEFAULT_DISK_GB = 10.0
# The default where no handle depends on the memory cache. It holds three lists of pages, and leaves memory for OCR.
_REDUCED_MEMORY_GB = 0.4


def to_bytes(gigabytes: float) -> int:
    return int(gigabytes * BYTES_PER_GB)


def get_initial_memory_bytes(memory_gb: float | None, *, has_disk: bool) -> int:
    """Return the user's `memory_gb` in bytes, or else the default."""
    default_gb = _REDUCED_MEMORY_GB if has_disk else DEFAULT_MEMORY_GB
    return to_bytes(memory_gb or default_gb)


class MemoryBudget:
    """Adjusts the memory cache's default budget to the workload. With `is_fixed`, the user's budget never changes."""

    def __init__(self, levels: StorageLevels, *, is_fixed: bool) -> None:
        self._levels = levels
        self._memory_cache = levels.memory_cache
        self._is_fixed = is_fixed
        self._reserved_bytes = 0

    def reserve(self, size_bytes: int) -> None:
        """Keep the budget at `size_bytes` or more, as a large model requires."""
        if self._is_fixed:
            return
        self._reserved_bytes = max(self._reserved_bytes, size_bytes)
        self._memory_cache.budget_bytes = max(self._memory_cache.budget_bytes, size_bytes)

    def reserve_for_handles(self) -> None:
        """Restore the full default inside `keep_in_memory`: the reduced one assumes that handles are on disk."""
        if self._levels.disk_cache is not None and not self._levels.is_disk_writable:
            self.reserve(to_bytes(DEFAULT_MEMORY_GB))

    def reduce(self) -> None:
        """Use the reduced default, for a job that creates no handles."""
        if not self._is_fixed:
            self._memory_cache.budget_bytes = max(to_bytes(_REDUCED_MEMORY_GB), self._reserved_bytes)
