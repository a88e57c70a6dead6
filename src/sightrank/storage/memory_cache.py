"""A bounded in-memory cache that evicts by tier, and within a tier the least recently used (LRU) entry."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

from sightrank._util.forks import PerProcess
from sightrank._util.memory import trim_heap
from sightrank.storage.keys import CacheKey
from sightrank.storage.lookups import LookupCounts
from sightrank.storage.tiers import Tier, select_eviction_tier

_HEAP_TRIM_INTERVAL_BYTES = 50_000_000  # of evicted entries


class _CacheEntry(NamedTuple):
    value: Any
    size_bytes: int
    owners: Sequence[str]
    is_volatile: bool


class MemoryCache:
    """A thread-safe cache of Python objects, whose total size stays within `budget_bytes`."""

    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self.used_bytes = 0
        self.written_bytes = 0
        self.eviction_count = 0
        self.lookup_counts = LookupCounts()
        self._entries_by_tier: dict[Tier, OrderedDict[str, _CacheEntry]] = {tier: OrderedDict() for tier in Tier}
        self._bytes_by_tier: Counter[Tier] = Counter()
        self._untrimmed_bytes = 0  # evicted since the last `trim_heap`
        self._lock = PerProcess(threading.Lock)

    def get[T](self, key: CacheKey[T], *, include_volatile: bool = True) -> T | None:
        """Return the value of `key`, or None, and count the hit or miss."""
        value = self.touch(key, include_volatile=include_volatile)
        self.lookup_counts.count_lookup(key.tier, is_hit=value is not None)
        return value

    def touch[T](self, key: CacheKey[T], *, include_volatile: bool = True) -> T | None:
        """Mark the entry as recently used and return its value, or None. The lookup is not counted."""
        with self._lock():
            entries = self._entries_by_tier[key.tier]
            entry = entries.get(key.digest)
            if entry is None or (entry.is_volatile and not include_volatile):
                return None
            entries.move_to_end(key.digest)
            value: T = entry.value
            return value

    def find_by_prefix[T](self, prefix: CacheKey[T]) -> list[T]:
        """Return the values in `prefix.tier` whose digest starts with `prefix.digest`."""
        with self._lock():
            entries = self._entries_by_tier[prefix.tier]
            return [entry.value for digest, entry in entries.items() if digest.startswith(prefix.digest)]

    def put[T](
        self, key: CacheKey[T], value: T, size_bytes: int, owners: Sequence[str] = (), *, is_volatile: bool = False
    ) -> None:
        """Store `value`, and evict entries until the cache is within its budget.

        Args:
            key: The entry's key.
            value: The entry's value, which is not copied.
            size_bytes: The size that counts against the budget.
            owners: The digests of the texts and images that `value` was computed from, for `remove_by_owners`.
            is_volatile: Whether the entry was deliberately not written to disk.
        """
        with self._lock():
            self._discard_entry(key.tier, key.digest)
            self._entries_by_tier[key.tier][key.digest] = _CacheEntry(value, size_bytes, owners, is_volatile)
            self._add_usage(key.tier, size_bytes)
            self.written_bytes += size_bytes
            self._evict_to_budget()

    def remove(self, tier: Tier, digest: str, *, include_volatile: bool = True) -> None:
        with self._lock():
            entry = self._entries_by_tier[tier].get(digest)
            if entry is not None and (include_volatile or not entry.is_volatile):
                self._discard_entry(tier, digest)

    def remove_by_owners(self, owners: set[str]) -> None:
        """Remove every entry that was computed from one of `owners`."""
        with self._lock():
            for tier, entries in self._entries_by_tier.items():
                digests = [digest for digest, entry in entries.items() if not owners.isdisjoint(entry.owners)]
                for digest in digests:
                    self._discard_entry(tier, digest)

    def clear_tier(self, tier: Tier) -> None:
        with self._lock():
            self._entries_by_tier[tier].clear()
            self._add_usage(tier, -self._bytes_by_tier[tier])

    def clear(self) -> None:
        for tier in Tier:
            self.clear_tier(tier)

    def measure_usage(self) -> Counter[Tier]:
        """Return the size of each tier, in bytes."""
        return self._bytes_by_tier.copy()

    def _evict_to_budget(self) -> None:
        while self.used_bytes > self.budget_bytes:
            tier = select_eviction_tier(self._bytes_by_tier, self.budget_bytes)
            # No variable refers to the entry, so its value is freed before `trim_heap`.
            freed_bytes = self._entries_by_tier[tier].popitem(last=False)[1].size_bytes
            self._add_usage(tier, -freed_bytes)
            self._untrimmed_bytes += freed_bytes
            self.eviction_count += 1

        if self._untrimmed_bytes > _HEAP_TRIM_INTERVAL_BYTES:
            self._untrimmed_bytes = 0
            trim_heap()

    def _discard_entry(self, tier: Tier, digest: str) -> None:
        entry = self._entries_by_tier[tier].pop(digest, None)
        if entry is not None:
            self._add_usage(tier, -entry.size_bytes)

    def _add_usage(self, tier: Tier, size_bytes: int) -> None:
        self._bytes_by_tier[tier] += size_bytes
        self.used_bytes += size_bytes
