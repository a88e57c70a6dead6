"""A server follows changes in its directories, and is cheap while there are none."""

import time
from types import SimpleNamespace

import pytest
from disks import write_files
from serving import run_serve_command, run_server, search_snippets, wait_until, wait_until_indexed

from sightrank import ModelError
from sightrank.search import watcher
from sightrank.search.service import SearchService
from sightrank.storage import recovery


@pytest.fixture(autouse=True)
def _shorten_intervals(monkeypatch):
    monkeypatch.setattr(watcher, "_MIN_INTERVAL_SECONDS", 0.02)
    monkeypatch.setattr(watcher, "_FAILURE_INTERVAL_SECONDS", 0.02)


@pytest.fixture
def docs(tmp_path):
    return write_files(tmp_path / "v1", {"notes.txt": "The first version."})


@pytest.fixture
def scan_counter(monkeypatch):
    """Count the scans, and make each appear to take a second of CPU time, as a scan of 100,000 files does."""
    counter = SimpleNamespace(value=0)
    scan_paths = watcher.scan_paths

    def count_scan(*arguments):
        counter.value += 1
        return scan_paths(*arguments)

    monkeypatch.setattr(watcher, "scan_paths", count_scan)
    monkeypatch.setattr(watcher, "time", SimpleNamespace(monotonic=time.monotonic, thread_time=lambda: counter.value))
    return counter


@pytest.fixture
def client(make_reranker, docs, scan_counter):
    with run_server(make_reranker(encoders="none"), paths=[docs]) as client:
        wait_until_indexed(client)
        yield client


def test_server_follows_retargeted_root_link(run_cli, docs, tmp_path, cache_directory):
    write_files(tmp_path / "v2", {"notes.txt": "The second version."})
    link = tmp_path / "current"
    link.symlink_to("v1")

    with run_serve_command(run_cli, link, "--cache-dir", cache_directory) as client:
        assert search_snippets(client, "version") == ["The first version."]

        link.unlink()
        link.symlink_to("v2")

        wait_until(lambda: search_snippets(client, "version") == ["The second version."])


def test_idle_server_postpones_next_scan(client, scan_counter):
    time.sleep(1.5)
    client.get("/v1/status")

    assert scan_counter.value == 1


def test_new_file_triggers_early_scan(client, docs):
    write_files(docs, {"new.txt": "Another file."})

    wait_until(lambda: client.get("/v1/status").json()["files"] == 2)


def test_search_never_returns_old_text_of_rewritten_file(client, docs):
    (docs / "notes.txt").write_text("A corrected version.")

    assert "The first version." not in search_snippets(client, "version")
    wait_until(lambda: search_snippets(client, "version") == ["A corrected version."])


def fail_first_warm_up(monkeypatch, build_error):
    """Make the first warm-up raise `build_error(listing)`. Return a list that gets the listing of every attempt."""
    attempts = []
    warm_up = SearchService.warm_up

    def warm_up_or_fail(service, listing):
        attempts.append(listing)
        if len(attempts) == 1:
            raise build_error(listing)
        warm_up(service, listing)

    monkeypatch.setattr(SearchService, "warm_up", warm_up_or_fail)
    return attempts


def test_failed_warm_up_is_retried(make_reranker, docs, monkeypatch):
    attempts = fail_first_warm_up(monkeypatch, lambda listing: ModelError("The encoder's download failed."))

    with run_server(make_reranker(encoders="none"), paths=[docs]) as client:
        wait_until(lambda: len(attempts) == 2)
        wait_until(lambda: client.get("/v1/status").json()["error"] is None)

        assert search_snippets(client, "version") == ["The first version."]

    assert len(attempts) == 2


def test_damage_during_warm_up_repairs_index(make_indexing_reranker, docs, monkeypatch):
    attempts = fail_first_warm_up(monkeypatch, lambda listing: listing.index.database.build_damage_error("a test"))
    repaired_databases = []
    monkeypatch.setattr(recovery, "repair", repaired_databases.append)

    with run_server(make_indexing_reranker(), paths=[docs]):
        wait_until(lambda: len(attempts) == 2)

    assert repaired_databases == [attempts[0].index.database]
