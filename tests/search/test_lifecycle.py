"""Stored content is retained while an existing path or a handle refers to it."""

import json
import shutil

import pytest
from disks import is_stored, join_snippets, mount_drive, write_files
from index_tables import count_rows
from samples import build_noise_image, build_page_text, write_pdf, write_raw_pdf
from serving import run_serve_command, search_snippets

from sightrank import HandleError, on_progress, pdf_pages, read_file

SECRET = "zyxwvutsr"


@pytest.fixture
def reranker(make_indexing_reranker):
    return make_indexing_reranker()


@pytest.fixture
def docs(tmp_path):
    return write_files(tmp_path / "docs", {"open.txt": "The museum opens.", "sub/secret.txt": f"It is {SECRET}."})


@pytest.fixture
def other_docs(tmp_path):
    return write_files(tmp_path / "other", {"a.txt": "Tides rise."})


def count_feature_files(cache_directory):
    return len(list(cache_directory.glob("store-v1/features/*")))


def delete_files(reranker, docs):
    (docs / "scan.png").unlink()
    shutil.rmtree(docs / "sub")
    reranker.search("moon", docs)


def change_files(reranker, docs):
    (docs / "scan.png").unlink()
    (docs / "sub/secret.txt").write_text("Nothing.")
    reranker.search("moon", docs)


def forget_files(reranker, docs):
    assert reranker.forget([docs / "sub", docs / "scan.png"]) == 2


@pytest.mark.parametrize("remove_content", [delete_files, change_files, forget_files])
def test_removed_content_leaves_cache_directory(make_reranker, docs, scanned_page, cache_directory, remove_content):
    write_pdf(docs / "a.pdf", [build_page_text("moon"), build_page_text("harbour")])
    scanned_page.save(docs / "scan.png")
    reranker = make_reranker(cache_dir=cache_directory)
    reranker.index(docs)
    scan_handles = reranker.prepare([docs / "scan.png"])
    feature_file_count = count_feature_files(cache_directory)
    assert is_stored(cache_directory, SECRET)
    assert is_stored(cache_directory, "glacierx")

    remove_content(reranker, docs)

    assert not is_stored(cache_directory, SECRET)
    assert not is_stored(cache_directory, "glacierx")
    assert is_stored(cache_directory, "harbour")
    assert count_feature_files(cache_directory) == feature_file_count - 1
    with pytest.raises(HandleError):
        reranker.rank("a", scan_handles)


def test_search_removes_old_text_of_moved_edited_file(reranker, docs, cache_directory):
    reranker.search("secret", docs)
    moved_directory = (docs / "sub").rename(docs.parent / "moved")
    (moved_directory / "secret.txt").write_text("Redacted.")

    reranker.search("secret", moved_directory)

    assert not is_stored(cache_directory, SECRET)


def test_unrelated_search_removes_deleted_root(reranker, docs, other_docs, cache_directory):
    reranker.search("secret", [docs, other_docs])
    shutil.rmtree(docs)

    reranker.search("tides", other_docs)

    assert not is_stored(cache_directory, SECRET)
    assert not is_stored(cache_directory, str(docs))


def test_search_removes_subdirectory_replaced_by_empty_directory(reranker, docs, cache_directory):
    reranker.search("secret", docs)
    (docs.parent / "empty").mkdir()
    shutil.rmtree(docs / "sub")
    (docs.parent / "empty").rename(docs / "sub")

    reranker.search("secret", docs)

    assert not is_stored(cache_directory, SECRET)


@pytest.mark.parametrize("root", ["docs", "docs/drive"])
def test_search_retains_unmounted_drive(reranker, run_cli, docs, cache_directory, root):
    (docs / "drive").mkdir()
    with mount_drive(docs / "drive") as drive:
        write_files(drive, {"reports/offline.txt": "qwertzuiop"})
        reranker.search("offline", docs.parent / root)

    reranker.search("offline", docs.parent / root)

    status = json.loads(run_cli("cache", "--json", "--cache-dir", cache_directory).stdout)
    assert is_stored(cache_directory, "qwertzuiop")
    assert [directory["missing"] for directory in status["folders"]] == [1]


def test_search_removes_last_file_of_mounted_drive(reranker, docs, cache_directory):
    with mount_drive(docs) as drive:
        write_files(drive, {"reports/last.txt": SECRET})
        reranker.search("last", drive)
        shutil.rmtree(drive / "reports")

        reranker.search("last", drive)

    assert not is_stored(cache_directory, SECRET)


def delete_link(link, target):
    link.unlink()


def retarget_link(link, target):
    link.unlink()
    link.symlink_to("open.txt")


def delete_target(link, target):
    target.unlink()


def make_target_circular(link, target):
    target.unlink()
    target.symlink_to(target)


@pytest.mark.parametrize("break_link", [delete_link, retarget_link, delete_target, make_target_circular])
def test_search_removes_outside_target_of_broken_link(reranker, docs, cache_directory, break_link):
    target = (docs / "sub/secret.txt").rename(docs.parent / "outside.txt")
    link = docs / "link.txt"
    link.symlink_to(target)
    assert SECRET in join_snippets(reranker.search("secret", docs))
    break_link(link, target)

    reranker.search("secret", docs)

    assert not is_stored(cache_directory, SECRET)


@pytest.mark.parametrize("target", ["secret.txt", "missing.txt"], ids=["circular", "dangling"])
def test_search_removes_file_replaced_by_broken_link(reranker, docs, cache_directory, target):
    reranker.search("secret", docs)
    (docs / "sub/secret.txt").unlink()
    (docs / "sub/secret.txt").symlink_to(target)

    reranker.search("secret", docs)

    assert not is_stored(cache_directory, SECRET)


def test_search_removes_newly_excluded_file(reranker, docs, cache_directory):
    reranker.search("secret", docs)

    reranker.search("secret", docs, exclude="sub")

    assert not is_stored(cache_directory, SECRET)


def test_search_removes_newly_ignored_file(reranker, docs, cache_directory):
    reranker.search("secret", docs / "sub")
    write_files(docs, {".git/HEAD": "", ".gitignore": "secret.txt"})

    reranker.search("secret", docs)

    assert not is_stored(cache_directory, SECRET)


def test_search_retains_file_outside_include(reranker, docs, cache_directory):
    reranker.search("secret", docs)

    result = reranker.search("secret", docs, include=["*", "!sub/**"])

    assert len(result) == 1
    assert is_stored(cache_directory, SECRET)


def test_search_retains_ignored_directory_indexed_as_root(reranker, docs, cache_directory):
    write_files(docs, {".git/HEAD": "", ".gitignore": "sub/"})
    reranker.search("secret", docs / "sub")

    result = reranker.search("secret", docs)

    assert len(result) == 1
    assert is_stored(cache_directory, SECRET)


def test_exclusion_retains_files_of_running_server(reranker, run_cli, docs, cache_directory):
    with run_serve_command(run_cli, docs, "--cache-dir", cache_directory) as client:
        reranker.search("secret", docs, exclude="sub")

        assert f"It is {SECRET}." in search_snippets(client, "secret")


def test_search_removes_ocr_of_deleted_partly_indexed_file(reranker, scanned_page, docs, cache_directory):
    def interrupt_after_ocr(task, completed_count, total_count):
        if task == "Indexing pages" and completed_count == total_count and is_stored(cache_directory, "glacierx"):
            raise KeyboardInterrupt

    scanned_page.save(docs / "scan.png")
    with pytest.raises(KeyboardInterrupt), on_progress(interrupt_after_ocr):
        reranker.index(docs)
    (docs / "scan.png").unlink()

    reranker.search("glacier", docs)

    assert not is_stored(cache_directory, "glacierx")


@pytest.mark.parametrize("has_cache_directory", [True, False], ids=["on disk", "in memory"])
@pytest.mark.parametrize("is_from_file", [True, False], ids=["from copy", "from string"])
def test_handle_outlives_deleted_file_with_same_content(
    make_indexing_reranker, docs, cache_directory, is_from_file, has_cache_directory
):
    reranker = make_indexing_reranker(cache_dir=cache_directory if has_cache_directory else None)
    copied_path = shutil.copy(docs / "sub/secret.txt", docs.parent)
    candidates = read_file(copied_path) if is_from_file else [f"It is {SECRET}."]
    handles = reranker.prepare(candidates)
    reranker.search("secret", docs)
    shutil.rmtree(docs / "sub")

    reranker.search("secret", docs)

    assert SECRET in join_snippets(reranker.rank("secret", handles))


def test_handle_outlives_exclusion_of_its_file(reranker, make_indexing_reranker, docs):
    handles = reranker.prepare(read_file(docs / "sub/secret.txt"))
    reranker.search("secret", docs)

    reranker.search("secret", docs, exclude="sub")

    assert SECRET in join_snippets(make_indexing_reranker().rank("secret", handles))


def test_handle_outlives_rename_of_its_directory(reranker, make_indexing_reranker, docs, other_docs):
    handles = reranker.prepare(read_file(docs / "sub/secret.txt"))
    reranker.search("secret", docs)
    docs.rename(docs.with_name("renamed"))

    reranker.search("tides", other_docs)

    assert SECRET in join_snippets(make_indexing_reranker().rank("secret", handles))


def test_deferred_handle_retains_page_annotations(make_reranker, tmp_path, cache_directory):
    annotations = "/Annots [<< /Subtype /Text /Rect [10 10 30 30] /Contents (ask the plumber) >>]"
    content_stream = f"BT /F 9 Tf 20 700 Td ({'Hand this in at the desk. ' * 5}) Tj ET"
    pdf_path = write_raw_pdf(tmp_path / "a.pdf", content_stream, page_entries=annotations)
    first_reranker = make_reranker(cache_dir=cache_directory)
    handles = first_reranker.prepare(pdf_pages(pdf_path), defer=True)

    first_result = first_reranker.rank("plumber", handles)
    second_result = make_reranker(cache_dir=cache_directory).rank("plumber", handles)

    assert "plumber" in first_result[0].snippet
    assert second_result.hits == first_result.hits


def test_cache_clear_removes_owner_rows(reranker, run_cli, docs, cache_directory):
    reranker.index(docs)
    assert count_rows(cache_directory, "owners") > 0

    cli_result = run_cli("cache", "clear", "--keep-index", "--cache-dir", cache_directory)

    assert cli_result.exit_code == 0
    assert count_rows(cache_directory, "owners") == 0


def test_cache_clear_with_keep_index_retains_handles(make_indexing_reranker, run_cli, cache_directory):
    handles = make_indexing_reranker().prepare([build_noise_image(0)])
    expected_scores = make_indexing_reranker().rank("red", handles).scores
    make_indexing_reranker().rank("red", [build_noise_image(1)])

    cli_result = run_cli("cache", "clear", "--keep-index", "--json", "--cache-dir", cache_directory)

    status = json.loads(cli_result.stdout)
    assert status["features"]["entries"] == 1
    assert status["prefixes"]["entries"] == 0
    assert make_indexing_reranker().rank("red", handles).scores == pytest.approx(expected_scores, rel=1e-4)
