"""`sightrank mcp` in a subprocess, through a real MCP client."""

import base64
import io
import os
import sys

import pytest
from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters
from PIL import Image
from serving import wait_until, write_served_directory


class BlockingClient:
    """Calls an asynchronous MCP client that runs in `portal`'s event loop."""

    def __init__(self, portal, client):
        self._portal = portal
        self._client = client

    def list_tools(self):
        return self._portal.call(self._client.list_tools).tools

    def call_tool(self, name, **arguments):
        return self._portal.call(self._client.call_tool, name, arguments)


@pytest.fixture(scope="module")
def docs_directory(tmp_path_factory):
    return write_served_directory(tmp_path_factory.mktemp("mcp"))


@pytest.fixture(scope="module")
def client(tmp_path_factory, docs_directory):
    """A client of a server at low effort. Its model's directory is empty, so any use of the VLM fails."""
    options = ["--model", tmp_path_factory.mktemp("no_model"), "--effort", "low", "--encoders", "none"]
    arguments = ["-m", "sightrank", "mcp", docs_directory, *options, "--cache-dir", docs_directory.parent / "cache"]
    parameters = StdioServerParameters(command=sys.executable, args=list(map(str, arguments)), env=dict(os.environ))
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(Client(parameters)) as async_client:
        yield BlockingClient(portal, async_client)


@pytest.fixture(scope="module")
def text_hit(client):
    def search_text_files():
        reply = client.call_tool("search", query="owls", include=["*.txt"]).structured_content
        if not reply["hits"]:
            assert "Indexing is" in reply["notes"][0]
            assert not reply["coverage"]["is_complete"]
        return reply["hits"]

    (hit,) = wait_until(search_text_files)
    return hit


def test_server_lists_its_tools(client):
    assert {tool.name for tool in client.list_tools()} == {"search", "read_page"}


def test_read_page_returns_text_with_image(client):
    text_block, image_block = client.call_tool("read_page", file="a.pdf", page=2).content

    image = Image.open(io.BytesIO(base64.b64decode(image_block.data)))
    assert "harbour" in text_block.text
    assert max(image.size) == 1536


def test_search_returns_snippet(text_hit):
    assert text_hit["snippet"] == "Owls hunt at night."


def test_search_with_wait_has_complete_coverage(client):
    reply = client.call_tool("search", query="harbour", wait=True).structured_content

    assert reply["coverage"]["is_complete"]
    assert reply["hits"][0]["page"] == 2


def test_search_effort_overrides_flag(client):
    result = client.call_tool("search", query="harbour", effort="high", wait=True)

    assert result.is_error
    assert "not a transformers model" in result.content[0].text


def test_search_rejects_invalid_effort(client):
    result = client.call_tool("search", query="harbour", effort="extreme")

    assert result.is_error
    assert "'low', 'medium' or 'high'" in result.content[0].text


def test_read_page_opens_search_hit(client, text_hit):
    (text_block,) = client.call_tool("read_page", file=text_hit["file"], page=text_hit["page"]).content
    assert text_hit["snippet"] in text_block.text


@pytest.mark.parametrize(
    "path_template",
    [
        pytest.param("../outside.txt", id="parent"),
        pytest.param("link.txt", id="file-link"),
        pytest.param("up/outside.txt", id="directory-link"),
        pytest.param(".env.txt", id="hidden"),
        pytest.param("{parent}/outside.txt", id="absolute"),
        pytest.param("a\0", id="nul-byte"),
    ],
)
def test_read_page_rejects_unserved_file(client, docs_directory, path_template):
    result = client.call_tool("read_page", file=path_template.format(parent=docs_directory.parent))

    assert result.is_error
    assert "not among the files" in result.content[0].text


def test_read_page_out_of_range_names_last_page(client):
    assert "Its last is 2" in client.call_tool("read_page", file="a.pdf", page=3).content[0].text
