"""An index of format 1, as stored/write_index.py wrote it, and a record of release 0.2.0 open without loss."""

import json
import os
import shutil
import sqlite3
import zlib
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from disks import INDEX_FILE, is_stored, join_snippets, limit_file_size
from stored.write_index import QUERIES

from sightrank import Handle, on_progress
from sightrank.documents import ocr
from sightrank.documents.source import get_file_state
from sightrank.encoders.models import ImageEncoder
from sightrank.storage.store import Store

STORED_DIRECTORY = Path(__file__).parents[1] / "stored/index-1"
EXPECTED = json.loads((STORED_DIRECTORY / "expected.json").read_text())
HANDLE = Handle(EXPECTED["handle"])


@pytest.fixture
def directory(tmp_path):
    """Copy the stored directory, and give its index the paths and file states of the copy."""
    directory = shutil.copytree(STORED_DIRECTORY, tmp_path.resolve() / "stored")
    with closing(sqlite3.connect(directory / "cache" / INDEX_FILE)) as connection, connection:
        for table in ("folders", "files"):
            for (old_path,) in connection.execute(f"SELECT path FROM {table}").fetchall():
                path = old_path.replace(os.fsencode(EXPECTED["directory"]), os.fsencode(directory))
                connection.execute(f"UPDATE {table} SET path = ? WHERE path = ?", (path, old_path))
                connection.execute("UPDATE files SET state = ? WHERE path = ?", (get_file_state(path), path))
    return directory


@pytest.fixture
def reranker(make_reranker, directory):
    return make_reranker(cache_dir=directory / "cache")


def test_search_reparses_no_file(reranker, directory, monkeypatch):
    monkeypatch.setattr(ocr, "recognize_lines", None)
    monkeypatch.setattr(ImageEncoder, "encode", None)

    tasks = []
    with on_progress(lambda task, *_: tasks.append(task)):
        results = [reranker.search(query, directory / "docs") for query in QUERIES]

    assert [Path(result[0].id).name for result in results] == EXPECTED["first_hits"]
    assert "Reading files" not in tasks


def test_migrated_index_passes_integrity_check(reranker, directory):
    assert reranker.index(directory / "docs", prepare=False).candidates == 5


def test_handle_survives_migration(reranker, directory):
    reranker.search("tides", directory / "docs")

    result = reranker.rank("passage", [HANDLE])

    assert join_snippets(result) == "A prepared passage."


def test_table_is_reparsed_with_empty_cells(make_reranker, reranker, directory):
    path = directory / "other/accounts.csv"
    expected_snippet = join_snippets(make_reranker().search("Acme", path))

    snippet = join_snippets(reranker.search("Acme", path))

    assert snippet == expected_snippet
    assert "Acme | 500" not in snippet


def test_file_parsed_by_link_extension_is_reparsed(reranker, directory):
    result = reranker.search("tides", directory / "other/page.html")

    assert join_snippets(result) == "Tides rise."


def test_forget_removes_migrated_text(reranker, directory):
    reranker.forget(directory / "docs")

    assert not is_stored(directory / "cache", "glacier")


def test_index_opens_when_migration_cannot_be_written(make_reranker, directory):
    reranker = make_reranker(cache_dir=directory / "cache", encoders="none")
    index_path = directory / "cache" / INDEX_FILE
    original_bytes = index_path.read_bytes()

    tasks = []
    with limit_file_size(100), on_progress(lambda task, *_: tasks.append(task)):
        rank_result = reranker.rank("passage", [HANDLE])
        search_result = reranker.search("the harbour", directory / "docs")

    assert len(rank_result) == 1
    assert len(search_result) == 5
    assert "Reading files" not in tasks
    assert index_path.read_bytes() == original_bytes


def test_record_of_release_020_is_readable(tmp_path):
    data = np.frombuffer(json.dumps({"a": 1}).encode(), np.uint8)
    checksum = zlib.crc32(b"json(8,)uint8" + data.tobytes())
    records_directory = tmp_path / "store-v1/records"
    records_directory.mkdir(parents=True)
    safetensors.numpy.save_file({"json": data}, records_directory / "digest.safetensors", {"crc32": str(checksum)})

    record = Store(tmp_path).records.get_record("digest")

    assert record == {"a": 1}
