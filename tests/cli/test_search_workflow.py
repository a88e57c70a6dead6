"""The commands `index`, `search`, `cache` and `forget` on one cache directory."""

import json

import pytest
from PIL import Image
from samples import build_page_text, write_pdf

from sightrank import pdf_pages

NOTE_COUNT = 80  # more than a search embeds on demand


@pytest.fixture
def pdf_path(tmp_path):
    directory = tmp_path / "docs"
    directory.mkdir()
    (directory / "bad.pdf").write_bytes(b"junk")
    return write_pdf(directory / "a.pdf", [build_page_text("moon"), build_page_text("harbour")])


@pytest.fixture
def run_command(run_cli, cache_directory):
    return lambda *arguments: run_cli(*arguments, "--cache-dir", cache_directory)


@pytest.fixture
def index_result(run_command, pdf_path):
    """The result of indexing the directory of `pdf_path`."""
    return run_command("index", pdf_path.parent, "--effort", "high")


def read_json_output(cli_result):
    return json.loads(cli_result.stdout)


def test_index_reports_page_counts(index_result):
    assert "Indexed 2 pages" in index_result.stdout
    assert "2 of the 2 pages" in index_result.stdout


def test_cache_describes_indexed_directory(run_command, index_result):
    status = read_json_output(run_command("cache", "--json"))

    (directory_status,) = status["folders"]
    assert status["features"]["entries"] == 2
    assert directory_status["files"] == 1
    assert directory_status["pages"] == 2
    assert len(directory_status["skipped"]) == 1
    assert "bad.pdf is not a readable PDF" in run_command("cache").stdout


def test_search_prints_page_with_highlighted_snippet(run_command, pdf_path):
    cli_result = run_command("search", "<script>harbour", pdf_path, "--depth", 1)

    _, row, snippet = cli_result.stdout.splitlines()
    assert row.split()[-2:] == ["2", str(pdf_path)]
    assert "the **harbour**" in snippet


def test_search_writes_escaped_html_report(run_command, pdf_path, tmp_path):
    run_command("search", "<script>harbour", pdf_path, "--depth", 1, "--html", tmp_path / "hits.html")

    html = (tmp_path / "hits.html").read_text()
    assert "<script>" not in html
    assert html.count("data:image/jpeg") == 1
    assert "<mark>harbour</mark>" in html


def test_search_refuses_to_overwrite_input_with_html_report(run_command, pdf_path):
    cli_result = run_command("search", "moon", pdf_path, "--html", pdf_path)

    assert cli_result.exit_code == 2
    assert len(pdf_pages(pdf_path)) == 2


def test_search_json_has_snippet_with_regions(run_command, pdf_path):
    (hit,) = read_json_output(run_command("search", "harbour", pdf_path, "--top", 1, "--json"))["hits"]

    assert hit["snippet"].startswith("All about the harbour")
    assert len(hit["regions"]) == 4


def test_search_json_has_complete_coverage_in_pipe(run_command, pdf_path):
    output = read_json_output(run_command("search", "harbour", pdf_path, "--effort", "low", "--json"))

    assert output["coverage"]["is_complete"]


def test_search_without_wait_reports_incomplete_index(run_command, tmp_path, monkeypatch):
    monkeypatch.setattr("sightrank.search.completion._BASE_SHARE_SECONDS", 0)
    monkeypatch.setattr("sightrank.search.completion._TEXTLESS_SHARE_SECONDS", 0)
    directory = tmp_path / "notes"
    directory.mkdir()
    for index in range(NOTE_COUNT):
        (directory / f"{index}.txt").write_text(f"Note {index}.")

    cli_result = run_command("search", "note 7", directory, "--no-wait", "--depth", 1, "--json")

    assert read_json_output(cli_result)["coverage"]["pending_text_embedding_count"] > 0
    assert "Indexing is incomplete" in cli_result.stderr
    assert "add --wait" in cli_result.stderr


def test_search_succeeds_when_min_relevance_drops_every_hit(run_command, pdf_path):
    cli_result = run_command("search", "harbour", pdf_path, "--min-relevance", 1)

    assert cli_result.exit_code == 0
    assert len(cli_result.stdout.splitlines()) == 1
    assert "No hit has a relevance of 1" in cli_result.stderr


def test_search_accepts_query_image_without_text(run_command, pdf_path, tmp_path):
    Image.new("RGB", (64, 64)).save(tmp_path / "query.png")

    cli_result = run_command("search", "", pdf_path, "--query-image", tmp_path / "query.png")

    assert cli_result.exit_code == 0


def test_forget_empties_index_but_keeps_files(run_command, pdf_path, index_result):
    cli_result = run_command("forget", pdf_path.parent)

    status = read_json_output(run_command("cache", "--json"))
    assert cli_result.stdout == "Forgot 2 indexed files.\n"
    assert status["folders"] == []
    assert status["index"]["entries"] == 0
    assert len(pdf_pages(pdf_path)) == 2


def test_index_restores_forgotten_file(run_command, pdf_path, index_result):
    run_command("forget", pdf_path.parent)

    cli_result = run_command("index", pdf_path)

    assert cli_result.exit_code == 0
    assert read_json_output(run_command("cache", "--json"))["index"]["entries"] == 2


def test_cache_clear_with_keep_index_retains_index(run_command, index_result):
    status = read_json_output(run_command("cache", "clear", "--keep-index", "--json"))

    assert status["index"]["entries"] == 2


def test_cache_clear_removes_everything_but_files(run_command, pdf_path, index_result):
    status = read_json_output(run_command("cache", "clear", "--json"))

    assert status["features"]["entries"] == 0
    assert status["index"]["entries"] == 0
    assert len(pdf_pages(pdf_path)) == 2
