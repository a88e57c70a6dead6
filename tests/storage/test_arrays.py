"""The array cache's two levels, and the ownership of its entries."""

import numpy as np
from disks import list_cache_files

from sightrank.storage.arrays import ArrayEntry
from sightrank.storage.keys import EmbeddingKey
from sightrank.storage.levels import keep_in_memory
from sightrank.storage.store import Store
from sightrank.storage.tiers import Tier

ENTRY = ArrayEntry(EmbeddingKey("digest"), (np.arange(3),), owners=["owner"])


def test_entry_is_readable_by_another_store(tmp_path):
    Store(tmp_path).arrays.put([ENTRY], np.asarray)

    (array,) = Store(tmp_path).arrays.get(ENTRY.key, np.asarray)

    assert array.tolist() == [0, 1, 2]


def test_keep_in_memory_writes_no_file(tmp_path):
    store = Store(tmp_path)

    with keep_in_memory():
        store.arrays.put([ENTRY], np.asarray)
        assert store.arrays.has(ENTRY.key)

    assert not list_cache_files(tmp_path)


def test_volatile_entry_is_miss_outside_keep_in_memory(tmp_path):
    store = Store(tmp_path)

    with keep_in_memory():
        store.arrays.put([ENTRY], np.asarray)

    assert store.arrays.get(ENTRY.key, np.asarray) is None


def test_eviction_removes_ownership_rows(tmp_path):
    store = Store(tmp_path, disk_gb=1e-4)

    for index in range(40):
        entry = ArrayEntry(EmbeddingKey(f"digest{index}"), (np.zeros(1000),), [f"owner{index}"])
        store.arrays.put([entry], np.asarray)

    remaining_digests = {file.digest for file in store.disk_cache.list_files(Tier.VECTORS)}
    assert store.disk_cache.eviction_count > 0
    assert store.owners.list_owned_digests() == remaining_digests
