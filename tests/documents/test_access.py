"""No interface reads a hidden or excluded file, whether directly or through a link."""

import asyncio
import os
from contextlib import nullcontext

import pytest
from disks import join_snippets, write_files
from mcp import Client
from serving import run_serve_command, search_snippets

from sightrank.documents.access import FileFilter
from sightrank.integrations import mcp

PUBLIC_TEXT = "The museum opens at nine."


@pytest.fixture(scope="module")
def reranker(make_reranker):
    return make_reranker(encoders="none")


@pytest.fixture
def docs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts_by_path = {
        "open.txt": PUBLIC_TEXT,
        "private/pay.txt": "Salaries are confidential.",
        ".env": "TOKEN=confidential",
    }
    return write_files(tmp_path / "docs", texts_by_path)


@pytest.fixture
def linked_docs(docs):
    (docs / "pay.txt").symlink_to("private/pay.txt")
    (docs / "settings.txt").symlink_to(".env")
    return docs


def test_search_skips_links_to_denied_files(reranker, linked_docs):
    result = reranker.search("salaries", linked_docs, exclude="private")

    assert join_snippets(result) == PUBLIC_TEXT
    assert "Skipped 2 links whose targets are hidden, excluded or ignored by git." in result.notes


@pytest.mark.parametrize(
    "target", [".ssh/key.txt", "private/key.txt", "repository/key.txt"], ids=["hidden", "excluded", "ignored"]
)
def test_search_skips_link_to_denied_file_outside_root(reranker, docs, tmp_path, target):
    write_files(tmp_path, {target: "A confidential key.", "repository/.git/HEAD": "", "repository/.gitignore": "key*"})
    (docs / "link.txt").symlink_to(tmp_path / target)

    result = reranker.search("key", docs, exclude="private")

    assert "confidential" not in join_snippets(result)


def test_search_follows_link_to_allowed_file_outside_root(reranker, tmp_path):
    write_files(tmp_path, {".data/docs/open.txt": "Open.", ".data/other/tides.txt": "Tides rise twice a day."})
    (tmp_path / ".data/docs/link.txt").symlink_to("../other/tides.txt")

    result = reranker.search("tides", tmp_path / ".data/docs")

    assert "Tides" in join_snippets(result)


def test_search_reads_hidden_file_named_as_root(reranker, docs):
    result = reranker.search("token", docs / ".env")

    assert join_snippets(result) == "TOKEN=confidential"


class JunctionEntry:
    """An `os.DirEntry` that reports "private" as a Windows junction, which is a directory and not a symbolic link."""

    def __init__(self, entry):
        self._entry = entry

    def __getattr__(self, name):
        return getattr(self._entry, name)

    def is_junction(self):
        return self.name == "private"


def test_search_skips_junction(reranker, docs, monkeypatch):
    scandir = os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: nullcontext([JunctionEntry(entry) for entry in scandir(path)]))

    result = reranker.search("salaries", docs)

    assert "confidential" not in join_snippets(result)


@pytest.mark.parametrize("flags", [("--exclude", "private"), ("--include", "/*.txt")], ids=["exclude", "include"])
def test_server_skips_links_to_denied_files(run_cli, linked_docs, cache_directory, flags):
    with run_serve_command(run_cli, linked_docs, *flags, "--cache-dir", cache_directory) as client:
        assert search_snippets(client, "salaries") == [PUBLIC_TEXT]


def test_request_exclusion_applies_to_link_target(run_cli, docs, cache_directory):
    (docs / "private/pay.txt").rename(docs / "private/pay.dat")
    (docs / "pay.txt").symlink_to("private/pay.dat")

    with run_serve_command(run_cli, docs, "--cache-dir", cache_directory) as client:
        assert len(search_snippets(client, "salaries")) == 2
        assert search_snippets(client, "salaries", exclude="private") == [PUBLIC_TEXT]


def test_mcp_rejects_denied_file_under_any_name(reranker, linked_docs):
    server = mcp.create_server(lambda: reranker, [linked_docs], FileFilter(exclude="private"))
    denied_names = ["pay.txt", "settings.txt", "private/pay.txt", str(linked_docs / "private/pay.txt"), "docs/.env"]

    async def read_pages(names):
        async with Client(server) as client:
            return [await client.call_tool("read_page", {"file": name}) for name in names]

    allowed_reply, *denied_replies = asyncio.run(read_pages(["open.txt", *denied_names]))

    assert "museum" in allowed_reply.content[0].text
    assert [reply.is_error for reply in denied_replies] == [True] * len(denied_names)


def test_cli_expands_tilde_in_paths(run_cli, docs, monkeypatch):
    monkeypatch.setenv("HOME", str(docs.parent))
    flags = ["--html", "~/hits.html", "--encoders", "none", "--cache-dir", "~/cache"]

    cli_result = run_cli("search", "museum", "~/docs", *flags)

    assert "museum" in cli_result.stdout
    assert "museum" in (docs.parent / "hits.html").read_text()
