"""Downloads with the hub's real client, from a mirror on loopback."""

import shutil
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest

from sightrank._util.hub import download_snapshot, find_complete_snapshot
from sightrank.encoders.selection import DEFAULT_ENCODERS
from sightrank.runtime.checkpoint import find_checkpoint


class MirrorHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200)
        self.send_header("ETag", '"a"')
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("Content-Length", "2")
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"{}")


@pytest.fixture
def mirror_url():
    with ThreadingHTTPServer(("127.0.0.1", 0), MirrorHandler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_download_succeeds_with_etag_timeout_of_years(mirror_url, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    # A snapshot fetches each file with hf_hub_download. Calling it directly spares the mirror a file listing.
    download_config = partial(huggingface_hub.hf_hub_download, filename="config.json")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_config)

    config_path = download_snapshot("owner/model", endpoint=mirror_url, cache_dir=tmp_path)

    assert config_path.read_text() == "{}"


def test_cached_snapshot_is_found_only_while_it_is_complete(tmp_path, monkeypatch):
    repository_directory = find_checkpoint(DEFAULT_ENCODERS["text"]).directory.parents[1]
    copied_directory = tmp_path / repository_directory.name
    shutil.copytree(repository_directory, copied_directory, symlinks=True, copy_function=copy_small_file)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    snapshot_directory = copied_directory / "snapshots" / (copied_directory / "refs/main").read_text()

    assert find_complete_snapshot(DEFAULT_ENCODERS["text"], ["*.json"]) == snapshot_directory

    (snapshot_directory / "1_Pooling/config.json").unlink()
    assert find_complete_snapshot(DEFAULT_ENCODERS["text"], ["*.json"]) is None
    assert find_complete_snapshot("owner/missing", ["*.json"]) is None


def copy_small_file(source, destination):
    """Copy the start of a file, which is all of a listing, but little of the weights."""
    with open(source, "rb") as file:
        Path(destination).write_bytes(file.read(2**16))
