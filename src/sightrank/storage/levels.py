"""The storage levels, memory and disk, and the rules for which of them an operation uses."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from sightrank.errors import StorageError
from sightrank.storage.database import Database
from sightrank.storage.disk_cache import DiskCache
from sightrank.storage.keys import CacheKey
from sightrank.storage.memory_cache import MemoryCache
from sightrank.storage.recovery import call_with_repair

# A context variable, because concurrent requests with different settings share one store.
_is_memory_only = ContextVar("sightrank_memory_only", default=False)


@contextmanager
def keep_in_memory() -> Iterator[None]:
    """Prevent every store from writing to disk inside the block. Servers use it for content that a client sent."""
    token = _is_memory_only.set(True)
    try:
        yield
    finally:
        _is_memory_only.reset(token)


@dataclass(frozen=True)
class StorageLevels:
    """The memory cache, and the disk cache and database behind it.

    Attributes:
        memory_cache: The first level.
        disk_cache: None without a cache directory.
        database: In memory without a cache directory, where it holds only the index.
    """

    memory_cache: MemoryCache
    disk_cache: DiskCache | None
    database: Database

    @property
    def is_disk_writable(self) -> bool:
        """Whether there is a cache directory, and the caller is outside `keep_in_memory`."""
        return self.disk_cache is not None and not _is_memory_only.get()

    @property
    def has_database_file(self) -> bool:
        """Whether the database is on disk. Lookups check it first, because a query would create the file."""
        return self.disk_cache is not None and self.database.exists

    def get_from_memory[T](self, key: CacheKey[T]) -> T | None:
        """Return the value of `key`, or None.

        If the disk is writable, an entry from inside `keep_in_memory` is a miss, so it is recomputed and persisted.
        """
        return self.memory_cache.get(key, include_volatile=not self.is_disk_writable)

    def put_in_memory[T](self, key: CacheKey[T], value: T, size_bytes: int, owners: Sequence[str]) -> None:
        self.memory_cache.put(key, value, size_bytes, owners, is_volatile=_is_memory_only.get())

    def try_disk_operation[T](self, operation: Callable[[], T]) -> T | None:
        """Return `operation()`, repairing a damaged database if necessary.

        A `StorageError` is recorded and gives None, because the caller has its result or can recompute it.
        """
        assert self.disk_cache is not None
        try:
            return call_with_repair(self.database, operation)
        except StorageError as error:
            self.disk_cache.record_failure(error)
            return None
