"""Creates and connects the storage objects of one reranker."""

from pathlib import Path

from sightrank.storage.arrays import ArrayCache
from sightrank.storage.budget import (
    DEFAULT_DISK_GB,
    MemoryBudget,
    get_initial_memory_bytes,
    to_bytes,
)
from sightrank.storage.cleanup import DiskCleaner
from sightrank.storage.database import Database
from sightrank.storage.disk_cache import DiskCache
from sightrank.storage.levels import StorageLevels
from sightrank.storage.memory_cache import MemoryCache
from sightrank.storage.monitor import CacheMonitor
from sightrank.storage.origins import OriginTable
from sightrank.storage.owners import OwnerTable
from sightrank.storage.records import RecordStore


class Store:
    """All that one reranker stores: the caches, which are bounded, and the database, which is not.

    Args:
        cache_directory: The directory of the disk cache and the database. With None, everything is in memory.
        memory_gb: The memory cache's budget. With None, it adapts to the model and the workload.
        disk_gb: The disk cache's budget.

    Attributes:
        memory_cache: The first level, and the only one for entries that must not reach the disk.
        disk_cache: The second level for arrays, or None.
        database: The SQLite database of the index, the records, the owners and the origins.
        owners: The texts and images that each entry on disk was computed from.
        origins: The files and handles that each of those texts and images came from.
        arrays: Model outputs, in both caches.
        records: Handles and OCR results.
        memory_budget: Adjusts the default of `memory_gb`.
        cleaner: Removes entries from the disk.
        monitor: Reports hits, misses, evictions and failed writes.
    """

    def __init__(
        self, cache_directory: Path | None = None, memory_gb: float | None = None, disk_gb: float = DEFAULT_DISK_GB
    ) -> None:
        self.memory_cache = MemoryCache(get_initial_memory_bytes(memory_gb, has_disk=cache_directory is not None))
        self.disk_cache = None if cache_directory is None else DiskCache(cache_directory, to_bytes(disk_gb))
        self.database = Database(cache_directory)
        levels = StorageLevels(self.memory_cache, self.disk_cache, self.database)

        self.owners = OwnerTable(self.database)
        self.origins = OriginTable(levels)
        self.arrays = ArrayCache(levels, self.owners)
        self.records = RecordStore(levels, self.owners, self.origins)
        self.memory_budget = MemoryBudget(levels, is_fixed=bool(memory_gb))
        self.cleaner = DiskCleaner(levels, self.owners)
        self.monitor = CacheMonitor(levels, self.records)

    def close(self) -> None:
        """Release the memory cache and the database connection."""
        self.memory_cache.clear()
        self.database.close()
