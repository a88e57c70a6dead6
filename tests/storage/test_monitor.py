"""Cache hits and misses are logged for each request."""

import logging

import numpy as np

from sightrank.storage.arrays import ArrayEntry
from sightrank.storage.keys import EmbeddingKey
from sightrank.storage.store import Store


def test_report_logs_only_counts_since_snapshot(tmp_path, caplog):
    key = EmbeddingKey("digest")
    Store(tmp_path).arrays.put([ArrayEntry(key, (np.zeros(1),), ["owner"])], np.asarray)
    store = Store(tmp_path)
    store.arrays.get(EmbeddingKey("before the snapshot"), np.asarray)
    snapshot = store.monitor.take_snapshot()
    store.arrays.get(key, np.asarray)
    store.arrays.get(key, np.asarray)
    store.records.get_record("missing")

    with caplog.at_level(logging.DEBUG, "sightrank.storage"):
        store.monitor.report_since(snapshot)

    assert caplog.messages == [
        "Cache lookups (memory): vectors hits=1 misses=1, records hits=0 misses=1",
        "Cache lookups (disk): vectors hits=1 misses=0",
        "Cache lookups (database): records hits=0 misses=1",
    ]
