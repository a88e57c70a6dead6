"""Reports a request's cache activity: hits and misses to the log, evictions and failed writes as diagnostics."""

import logging
from dataclasses import dataclass

from sightrank.diagnostics import Diagnostic, DiagnosticCode
from sightrank.storage.budget import BYTES_PER_GB
from sightrank.storage.levels import StorageLevels
from sightrank.storage.lookups import LookupCounts
from sightrank.storage.records import RecordStore

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CacheSnapshot:
    """A store's cumulative counters at one time. The disk's are zero without a cache directory."""

    memory_eviction_count: int
    disk_eviction_count: int
    disk_failure_count: int
    lookups_by_level: dict[str, LookupCounts]


class CacheMonitor:
    """Compares a store's counters with an earlier snapshot. Concurrent requests count toward each other's reports."""

    def __init__(self, levels: StorageLevels, records: RecordStore) -> None:
        self._memory_cache = levels.memory_cache
        self._disk_cache = levels.disk_cache
        self._records = records

    def take_snapshot(self) -> CacheSnapshot:
        lookups_by_level = {"memory": self._memory_cache.lookup_counts.copy()}
        if self._disk_cache is not None:
            lookups_by_level["disk"] = self._disk_cache.lookup_counts.copy()
            lookups_by_level["database"] = self._records.lookup_counts.copy()
        return CacheSnapshot(
            memory_eviction_count=self._memory_cache.eviction_count,
            disk_eviction_count=self._disk_cache.eviction_count if self._disk_cache else 0,
            disk_failure_count=self._disk_cache.failure_count if self._disk_cache else 0,
            lookups_by_level=lookups_by_level,
        )

    def report_since(self, start: CacheSnapshot) -> list[Diagnostic]:
        """Log the hits and misses since `start` at DEBUG, and return diagnostics for the entries that were lost."""
        end = self.take_snapshot()
        if logger.isEnabledFor(logging.DEBUG):
            for level, lookup_counts in end.lookups_by_level.items():
                logger.debug("Cache lookups (%s): %s", level, lookup_counts - start.lookups_by_level[level])
        return self._describe_losses(start, end)

    def _describe_losses(self, start: CacheSnapshot, end: CacheSnapshot) -> list[Diagnostic]:
        if self._disk_cache is None:  # with a disk cache, an entry that is evicted from memory is not lost
            if end.memory_eviction_count == start.memory_eviction_count:
                return []
            return [_describe_eviction("memory_gb", self._memory_cache.budget_bytes)]

        diagnostics = []
        if end.disk_eviction_count > start.disk_eviction_count:
            diagnostics.append(_describe_eviction("disk_gb", self._disk_cache.budget_bytes))
        failure_count = end.disk_failure_count - start.disk_failure_count
        if failure_count:
            message = f"{failure_count} cache entries were not stored, because {self._disk_cache.last_failure}."
            diagnostics.append(Diagnostic(DiagnosticCode.STORAGE_FAILURE, message))
        return diagnostics


def _describe_eviction(option_name: str, budget_bytes: int) -> Diagnostic:
    # The message has no count, so that a run of many queries can deduplicate it.
    message = f"Cache entries were evicted to stay within {option_name}={budget_bytes / BYTES_PER_GB:g}."
    return Diagnostic(DiagnosticCode.CACHE_EVICTION, message)
