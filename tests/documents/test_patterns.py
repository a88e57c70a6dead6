"""`include` and `exclude` take .gitignore patterns, or paths."""

import os

import pytest
from disks import is_stored, join_snippets, write_files
from samples import build_noise_image, build_page_text, write_pdf
from serving import run_serve_command

from sightrank import InputError

PUBLIC_TEXT = "The museum opens at nine."


@pytest.fixture(scope="module")
def reranker(make_reranker):
    return make_reranker(encoders="none")


@pytest.fixture
def docs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_files(tmp_path / "docs", {"open.txt": PUBLIC_TEXT, "private/pay.txt": "Salaries are confidential."})


@pytest.fixture(scope="module")
def mixed_docs(tmp_path_factory):
    directory = write_files(tmp_path_factory.mktemp("mixed"), {"notes.md": "The lighthouse.", "broken.pdf": "nothing"})
    (directory / "déjà").mkdir()
    write_pdf(directory / "déjà/Report.PDF", [build_page_text("volcano")])
    write_pdf(directory / "other.pdf", [build_page_text("glacier")])
    build_noise_image(0).save(directory / "sunflower.jpg")
    return directory


@pytest.mark.parametrize(
    ("patterns", "expected_name"),
    [
        pytest.param({"include": "*.md"}, "notes.md", id="include"),
        pytest.param({"exclude": ["*.pdf", "déjà/", "*.jpg"]}, "notes.md", id="exclude"),
        pytest.param({"include": ["/déjà/**", "*.jpg"], "exclude": ["*", "!*/", "!*.PDF"]}, "Report.PDF", id="negated"),
    ],
)
def test_patterns_follow_gitignore_syntax(reranker, mixed_docs, patterns, expected_name):
    result = reranker.search("moon", mixed_docs, **patterns)

    assert {os.path.basename(hit.metadata["file"]) for hit in result} == {expected_name}


@pytest.mark.parametrize(
    "patterns", [{"include": "*.md"}, {"exclude": ["*.pdf", "déjà/", "*.jpg"]}], ids=["include", "exclude"]
)
def test_filtered_file_is_never_indexed(make_indexing_reranker, mixed_docs, cache_directory, patterns):
    make_indexing_reranker().search("moon", mixed_docs, **patterns)

    assert is_stored(cache_directory, "lighthouse")
    assert not is_stored(cache_directory, "volcano")


def test_search_rejects_pattern_above_wildcard_limit(reranker, docs):
    with pytest.raises(InputError, match="wildcards"):
        reranker.search("moon", docs, include="*a" * 20)


@pytest.mark.parametrize(
    "pattern",
    ["docs/private", "./private", "./docs/private/", "{docs}/private", "~/docs/private", "docs/private/*.txt"],
)
def test_exclude_accepts_path(reranker, docs, pattern, monkeypatch):
    monkeypatch.setenv("HOME", str(docs.parent))

    result = reranker.search("salaries", "docs", exclude=pattern.format(docs=docs))

    assert join_snippets(result) == PUBLIC_TEXT
    assert not any("matches nothing" in note for note in result.notes)


def test_exclude_accepts_path_through_link(reranker, docs, tmp_path):
    (tmp_path / "current").symlink_to("docs")

    assert len(reranker.search("salaries", "docs", exclude=tmp_path / "current/private")) == 1


def test_exclude_accepts_real_path_of_linked_root(reranker, docs, tmp_path):
    (tmp_path / "current").symlink_to("docs")

    assert len(reranker.search("salaries", "current", exclude="docs/private")) == 1


def test_exclude_accepts_path_with_brackets(reranker, docs):
    (docs / "private").rename(docs / "[old] private")

    assert len(reranker.search("salaries", "docs", exclude="docs/[old] private")) == 1


def test_exclude_applies_to_root_from_shell_expansion(reranker, docs):
    assert len(reranker.search("salaries", ["docs/open.txt", "docs/private"], exclude="docs/private")) == 1


def test_search_reports_unmatched_patterns(reranker, docs):
    result = reranker.search("salaries", docs, include=["*.txt", "Mail/"], exclude=["private", "privat"])

    assert result.notes[:2] == [
        "The include pattern 'Mail/' matches nothing that would be searched.",
        "The exclude pattern 'privat' matches nothing that would be searched.",
    ]


def test_server_reports_unmatched_pattern(run_cli, docs, cache_directory):
    with run_serve_command(run_cli, docs, "--exclude", "privat", "--cache-dir", cache_directory) as client:
        status = client.get("/v1/status").json()

    assert "'privat' matches nothing" in status["notes"][0]
    assert "'privat' matches nothing" in client.outcome.stderr
