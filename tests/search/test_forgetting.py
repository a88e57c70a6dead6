"""`forget` removes everything that is stored about a file."""

import json
import os
import shutil
import warnings

import numpy as np
import pytest
from disks import is_stored, join_snippets, write_files
from index_tables import count_rows
from samples import build_noise_image, build_page_text, write_pdf
from serving import run_serve_command

from sightrank import HandleError, on_progress, pdf_pages, read_file
from sightrank._util.digests import hash_values
from sightrank.storage.disk_cache import DiskCache
from sightrank.storage.keys import (
    VlmImageKey,
)
from sightrank.storage.tiers import Tier

SECRET = "zyxwvutsr"
TABLES = ["folders", "files", "documents", "units", "embeddings", "terms", "records", "owners", "origins"]


@pytest.fixture
def reranker(make_indexing_reranker):
    return make_indexing_reranker()


@pytest.fixture
def docs(tmp_path):
    return write_files(tmp_path / "docs", {"open.txt": "The museum opens.", "sub/secret.txt": f"It is {SECRET}."})


def test_forget_removes_renamed_directory(reranker, docs, cache_directory):
    reranker.search("secret", docs)
    renamed_directory = docs.rename(docs.with_name("renamed"))
    reranker.search("secret", renamed_directory)

    file_count = reranker.forget(renamed_directory)

    assert file_count == 2
    assert not is_stored(cache_directory, SECRET)


def test_forget_removes_renamed_directory_linked_from_old_path(reranker, docs, cache_directory):
    reranker.search("secret", docs)
    renamed_directory = docs.rename(docs.with_name("renamed"))
    docs.symlink_to(renamed_directory)

    reranker.forget(renamed_directory)

    assert not is_stored(cache_directory, SECRET)


@pytest.mark.parametrize("is_searched_again", [True, False], ids=["searched again", "not searched again"])
def test_forget_removes_renamed_file(reranker, docs, cache_directory, is_searched_again):
    reranker.search("secret", docs)
    renamed_path = (docs / "sub/secret.txt").rename(docs.parent / "renamed.txt")
    if is_searched_again:
        reranker.search("secret", renamed_path)

    reranker.forget(renamed_path)

    assert not is_stored(cache_directory, SECRET)


def test_forget_removes_file_indexed_through_link(reranker, docs, cache_directory):
    target = (docs / "sub/secret.txt").rename(docs.parent / "outside.txt")
    (docs / "link.txt").symlink_to(target)
    assert SECRET in join_snippets(reranker.search("secret", docs))

    reranker.forget(target)

    assert not is_stored(cache_directory, SECRET)


def test_forget_retains_content_shared_with_copy(reranker, docs):
    copied_directory = shutil.copytree(docs, docs.with_name("copy"))
    reranker.search("secret", [docs, copied_directory])

    reranker.forget(docs)

    tasks = []
    with on_progress(lambda task, *_: tasks.append(task)):
        result = reranker.search("secret", copied_directory)
    assert SECRET in join_snippets(result)
    assert "Reading files" not in tasks


def test_forget_removes_ocr_of_deleted_ranked_file(reranker, scanned_page, tmp_path, cache_directory):
    path = tmp_path / "scan.png"
    scanned_page.save(path)
    reranker.rank("glacier", [path])
    path.unlink()
    assert is_stored(cache_directory, "glacierx")

    reranker.forget(path)

    assert not is_stored(cache_directory, "glacierx")
    assert not list(cache_directory.glob("store-v1/features/*"))


def test_forget_removes_legacy_ocr_of_deleted_file(reranker, docs, cache_directory):
    records = [[SECRET, ""], {"digest": "0" * 64, "units": [{"text": SECRET, "page": None}]}]  # of release 0.2.0
    for number, record in enumerate(records):
        data = np.frombuffer(json.dumps(record).encode(), np.uint8)
        DiskCache(cache_directory, 10**9).put(Tier.RECORDS, hash_values(number), {"json": data})

    reranker.forget(docs / "deleted.png")

    assert not is_stored(cache_directory, SECRET)


def test_forget_removes_handle_of_deleted_file(reranker, run_cli, docs, cache_directory):
    path = docs / "sub/secret.txt"
    handles = reranker.prepare(read_file(path))
    path.unlink()
    status = json.loads(run_cli("cache", "--json", "--cache-dir", cache_directory).stdout)
    assert status["other_files"] == [str(path)]

    reranker.forget(path)

    assert not is_stored(cache_directory, SECRET)
    with pytest.raises(HandleError):
        reranker.rank("secret", handles)


@pytest.fixture
def page_candidates(docs, scanned_page):
    """The pages of a PDF and a scan in `docs`."""
    pdf_path = write_pdf(docs / "a.pdf", [build_page_text("moon"), build_page_text("harbour")])
    scanned_page.save(docs / "scan.png")
    return [*pdf_pages(pdf_path), docs / "scan.png"]


def test_forget_removes_prepared_unindexed_files(make_reranker, docs, page_candidates, cache_directory):
    make_reranker(cache_dir=cache_directory).prepare(page_candidates)

    file_count = make_reranker(cache_dir=cache_directory).forget(docs)

    assert file_count == 0
    assert not is_stored(cache_directory, "harbour")
    assert not is_stored(cache_directory, "glacierx")
    assert not list(cache_directory.glob("store-v1/[pf]*/*"))  # prefixes and features


def test_forget_works_without_cache_directory(make_reranker, docs, page_candidates):
    reranker = make_reranker()
    *file_handles, unrelated_handle = reranker.prepare([*page_candidates, build_noise_image(0)])

    reranker.forget(docs)

    for handle in file_handles:
        with pytest.raises(HandleError):
            reranker.rank("a", [handle])
    assert len(reranker.components.store.memory_cache.find_by_prefix(VlmImageKey(""))) == 1
    assert len(reranker.rank("a", [unrelated_handle])) == 1


def test_forgetting_every_file_empties_every_table(reranker, scanned_page, docs, cache_directory):
    scanned_page.save(docs / "scan.png")
    reranker.search("glacier", docs)
    reranker.prepare([docs / "scan.png"])

    reranker.forget(docs)

    row_counts = {table: count_rows(cache_directory, table) for table in TABLES}
    assert row_counts == dict.fromkeys(TABLES, 0)


def test_forget_warns_about_running_server(reranker, run_cli, docs, cache_directory):
    with (
        run_serve_command(run_cli, docs, "--cache-dir", cache_directory),
        pytest.warns(UserWarning, match="still watches"),
    ):
        reranker.forget(docs / "sub/secret.txt")


@pytest.mark.parametrize(
    "path", ["link.txt", "docs/sub/secret.txt", "docs"], ids=["link", "target", "directory of target"]
)
def test_forget_warns_about_server_of_link(reranker, run_cli, docs, tmp_path, cache_directory, path):
    link = tmp_path / "link.txt"
    link.symlink_to(docs / "sub/secret.txt")

    with (
        run_serve_command(run_cli, link, "--cache-dir", cache_directory),
        pytest.warns(UserWarning, match="still watches"),
    ):
        reranker.forget(tmp_path / path)


def test_forget_ignores_server_of_link_to_other_file(reranker, run_cli, docs, tmp_path, cache_directory):
    link = tmp_path / "link.txt"
    link.symlink_to(docs / "open.txt")

    with run_serve_command(run_cli, link, "--cache-dir", cache_directory), warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        reranker.forget(docs / "sub/secret.txt")


def test_forget_command_names_only_running_server_of_file(run_cli, docs, cache_directory):
    with run_serve_command(run_cli, docs, "--exclude", "sub", "--cache-dir", cache_directory):
        served_result = run_cli("forget", docs, "--cache-dir", cache_directory)
        excluded_result = run_cli("forget", docs / "sub", "--cache-dir", cache_directory)
    stopped_result = run_cli("forget", docs, "--cache-dir", cache_directory)

    assert f"(process {os.getpid()}) still watches {docs}" in served_result.stderr
    assert excluded_result.stderr == ""
    assert stopped_result.stderr == ""
