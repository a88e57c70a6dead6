"""A full disk fails `index`, but not `rank` or `search`, and the disk is used again once it has space."""

import errno
import os
from unittest.mock import Mock

import pytest
from disks import SECRET, is_stored, join_snippets, limit_file_size
from samples import build_noise_image, build_page_text, write_pdf
from serving import run_serve_command, wait_until

from sightrank import StorageError
from sightrank.encoders.models import TextEncoder
from sightrank.storage.database import Database

IMAGES = [build_noise_image(seed) for seed in range(4)]
NEW_TEXT = "Tides rise twice a day."


def list_cache_tier_files(cache_directory):
    return [path for path in (cache_directory / "store-v1").rglob("*") if path.is_file()]


@pytest.fixture
def failing_rename(monkeypatch):
    """Fail the last step of each write to the disk cache."""

    def raise_no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "replace", raise_no_space)


def test_rank_survives_failed_cache_writes(make_reranker, reranker, cache_directory, request):
    expected = reranker.rank("red", IMAGES)
    request.getfixturevalue("failing_rename")

    result = make_reranker(cache_dir=cache_directory).rank("red", IMAGES)

    assert result.scores == pytest.approx(expected.scores, abs=1e-4)
    assert "No space left" in result.notes[-1]
    assert not list_cache_tier_files(cache_directory)


@pytest.mark.usefixtures("failing_rename")
def test_index_raises_on_failed_cache_writes(make_indexing_reranker, cache_directory, tmp_path):
    pdf_path = write_pdf(tmp_path / "a.pdf", [build_page_text("moon")])

    with pytest.raises(StorageError, match="No space left"):
        make_indexing_reranker().index(pdf_path)

    assert not list_cache_tier_files(cache_directory)


class TestSearchOnFullDisk:
    @pytest.fixture
    def indexing_reranker(self, make_indexing_reranker):
        return make_indexing_reranker()

    @pytest.fixture
    def fallback_result(self, indexing_reranker, documents_directory):
        """Search a changed file while the disk is full."""
        indexing_reranker.search("museum", documents_directory)
        (documents_directory / "secret.txt").write_text(NEW_TEXT)
        with limit_file_size(100):
            return indexing_reranker.search("tides", documents_directory)

    def test_search_falls_back_to_memory(self, fallback_result):
        assert "Tides" in join_snippets(fallback_result)
        assert "kept in memory" in fallback_result.notes[0]

    @pytest.mark.usefixtures("fallback_result")
    def test_next_search_updates_disk(self, indexing_reranker, documents_directory, cache_directory):
        result = indexing_reranker.search("tides", documents_directory)

        assert not any("memory" in note for note in result.notes)
        assert is_stored(cache_directory, "Tides")
        assert not is_stored(cache_directory, SECRET)


def test_index_raises_after_search_fell_back_to_memory(make_indexing_reranker, documents_directory):
    reranker = make_indexing_reranker()

    with limit_file_size(100):
        assert len(reranker.search("museum", documents_directory)) == 2
        with pytest.raises(StorageError, match="can't be written"):
            reranker.index(documents_directory, prepare=False)


def test_index_reuses_embeddings_of_memory_fallback(make_indexing_reranker, documents_directory, monkeypatch):
    reranker = make_indexing_reranker(encoders="auto")
    reranker.search("museum", documents_directory)
    (documents_directory / "secret.txt").write_text(NEW_TEXT)
    with monkeypatch.context() as patch:  # `limit_file_size` would also fail the tests' inference cache
        failing_transaction = Mock(side_effect=StorageError("Disk full."))
        patch.setattr(reranker.components.store.database, Database.open_transaction.__name__, failing_transaction)
        assert "kept in memory" in reranker.search("tides", documents_directory).notes[0]
    monkeypatch.setattr(TextEncoder, "encode", Mock(side_effect=AssertionError("A text was embedded again.")))

    report = reranker.index(documents_directory, prepare=False)

    assert report.notes == []


def test_server_status_reports_full_disk_until_it_has_space(run_cli, documents_directory, cache_directory):
    def get_status():
        return client.get("/v1/status").json()

    with run_serve_command(run_cli, documents_directory, "--cache-dir", cache_directory) as client:
        with limit_file_size(1000):
            (documents_directory / "secret.txt").unlink()
            wait_until(lambda: "kept in memory" in " ".join(get_status()["notes"]))
        wait_until(lambda: get_status()["notes"] == [])

        assert get_status()["error"] is None
        assert not is_stored(cache_directory, SECRET)
