"""The two-level cache of model outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from sightrank.storage.keys import Array, ArrayKey
from sightrank.storage.levels import StorageLevels
from sightrank.storage.owners import OwnerTable


@dataclass(frozen=True)
class ArrayEntry[A: Array]:
    """An entry to store. `owners` are the digests of the texts and images that `arrays` were computed from."""

    key: ArrayKey[A]
    arrays: tuple[A, ...]
    owners: Sequence[str]


class ArrayCache:
    """Tuples of arrays. Memory holds them in their library's type and on their device; the disk holds NumPy arrays."""

    def __init__(self, levels: StorageLevels, owner_table: OwnerTable) -> None:
        self._levels = levels
        self._owner_table = owner_table

    def has[A: Array](self, key: ArrayKey[A]) -> bool:
        """Return whether either level has the entry, without reading its file."""
        levels = self._levels
        if levels.memory_cache.touch(key, include_volatile=not levels.is_disk_writable) is not None:
            return True
        return levels.disk_cache is not None and levels.disk_cache.has(key.tier, key.digest)

    def get[A: Array](self, key: ArrayKey[A], from_host: Callable[[np.ndarray], A]) -> tuple[A, ...] | None:
        """Return the entry's arrays, or None. `from_host` converts each array that is read from disk."""
        arrays = self._levels.get_from_memory(key)
        disk_cache = self._levels.disk_cache
        if arrays is not None or disk_cache is None:
            return arrays

        host_arrays = disk_cache.get(key.tier, key.digest)
        if not host_arrays:
            return None
        arrays = tuple(from_host(host_arrays[name]) for name in sorted(host_arrays, key=int))
        self._levels.memory_cache.put(key, arrays, _measure_bytes(arrays))
        return arrays

    def put[A: Array](self, entries: Sequence[ArrayEntry[A]], to_host: Callable[[A], np.ndarray] | None) -> None:
        """Store `entries`. A failed write to disk is recorded and not raised.

        Args:
            entries: They share one transaction, since each transaction waits for the disk.
            to_host: Converts each array for the disk. With None, the entries stay in memory only.
        """
        for entry in entries:
            self._levels.put_in_memory(entry.key, entry.arrays, _measure_bytes(entry.arrays), entry.owners)
        if entries and to_host is not None and self._levels.is_disk_writable:
            self._levels.try_disk_operation(lambda: self._write_entries(entries, to_host))

    def _write_entries[A: Array](self, entries: Sequence[ArrayEntry[A]], to_host: Callable[[A], np.ndarray]) -> None:
        disk_cache = self._levels.disk_cache
        assert disk_cache is not None

        # Owners come first, so that a killed process leaves no file without an owner.
        with self._levels.database.open_transaction():
            for entry in entries:
                self._owner_table.add(entry.key.tier, entry.key.digest, entry.owners)

        for entry in entries:
            host_arrays = {str(index): to_host(array) for index, array in enumerate(entry.arrays)}
            disk_cache.put(entry.key.tier, entry.key.digest, host_arrays)
        self._owner_table.remove_entries(disk_cache.pop_evicted_digests())


def _measure_bytes(arrays: Sequence[Array]) -> int:
    return sum(array.nbytes for array in arrays)
