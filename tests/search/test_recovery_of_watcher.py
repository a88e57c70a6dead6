"""A server's background indexing recovers from an unexpected error, and from the loss of its index."""

import shutil
from unittest.mock import Mock

import pytest
from disks import is_stored, write_museum_files
from serving import run_serve_command, run_server, search_snippets, wait_until, wait_until_indexed

from sightrank.search import watcher
from sightrank.search.reading import DocumentReader


def get_status(client):
    return client.get("/v1/status").json()


@pytest.fixture
def documents_directory(tmp_path):
    return write_museum_files(tmp_path / "docs")


def test_status_reports_background_error_until_recovery(make_indexing_reranker, documents_directory, monkeypatch):
    monkeypatch.setattr(watcher, "_FAILURE_INTERVAL_SECONDS", 0.1)

    with run_server(make_indexing_reranker(), paths=[documents_directory]) as client:
        wait_until_indexed(client)
        with monkeypatch.context() as patch:
            patch.setattr(DocumentReader, "build_document", Mock(side_effect=KeyError("unexpected")))
            (documents_directory / "new.txt").write_text("Tides rise.")
            error = wait_until(lambda: get_status(client)["error"])
        wait_until(lambda: get_status(client)["files"] == 3)

        assert "KeyError: 'unexpected'" in error
        assert get_status(client)["error"] is None


def test_server_rebuilds_cleared_or_deleted_index(run_cli, documents_directory, cache_directory):
    with run_serve_command(run_cli, documents_directory, "--cache-dir", cache_directory) as client:
        assert run_cli("cache", "clear", "--cache-dir", cache_directory).exit_code == 0
        wait_until(lambda: len(search_snippets(client, "museum")) == 2)

        shutil.rmtree(cache_directory)
        (documents_directory / "secret.txt").write_text("Tides rise.")
        wait_until(lambda: is_stored(cache_directory, "Tides") and is_stored(cache_directory, "museum"))
