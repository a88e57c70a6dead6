"""The database's lock protects it from other processes."""

import sqlite3
from contextlib import closing

from disks import INDEX_FILE, SECRET, is_stored

from sightrank.storage import database


def test_clear_deletes_nothing_while_index_is_locked(
    make_indexing_reranker, run_cli, documents_directory, cache_directory, monkeypatch
):
    monkeypatch.setattr(database, "_CLEAR_TIMEOUT_SECONDS", 0.1)
    make_indexing_reranker().index(documents_directory)

    with closing(sqlite3.connect(cache_directory / INDEX_FILE)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        outcome = run_cli("cache", "clear", "--cache-dir", cache_directory)

    assert outcome.exit_code == 1
    assert "is busy" in outcome.stderr
    assert is_stored(cache_directory, SECRET)
    assert list(cache_directory.glob("store-v1/prefixes/*"))
