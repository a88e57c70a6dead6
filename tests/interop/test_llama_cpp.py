"""A real llama.cpp server against the local backend, on the same weights."""

import os
import subprocess
import time
from contextlib import suppress
from itertools import product

import httpx
import pytest
from drawings import DRAWINGS
from gguf_files import convert_to_gguf
from serving import find_free_port

from sightrank import DEFAULT_MODEL, ContextError, Reranker
from sightrank.runtime.checkpoint import find_checkpoint

TOPICS = ["owls", "bread", "rivers", "tax", "chess", "<image>", "rain", "glass"]
TEXTS = [f"A {genre} about {topic}." for genre, topic in product(("note", "book"), TOPICS)]
STARTUP_TIMEOUT_SECONDS = 120
POLL_INTERVAL_SECONDS = 0.5


def wait_until_healthy(process, url):
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        assert process.poll() is None
        with suppress(httpx.HTTPError):
            httpx.get(f"{url}/health").raise_for_status()
            return
        time.sleep(POLL_INTERVAL_SECONDS)
    pytest.fail(f"llama-server was not healthy after timeout={STARTUP_TIMEOUT_SECONDS} s.")


@pytest.fixture(scope="module")
def server_url(tmp_path_factory):
    checkpoint = find_checkpoint(DEFAULT_MODEL)
    decoder_path, vision_encoder_path = convert_to_gguf(checkpoint.directory, tmp_path_factory.mktemp("gguf"))
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    command = [os.environ.get("LLAMA_SERVER", "llama-server"), "-m", decoder_path, "--mmproj", vision_encoder_path]
    command += ["--port", str(port), "--jinja", "-c", "2048", "-np", "1", "-t", "2"]

    with subprocess.Popen(command) as process:
        try:
            wait_until_healthy(process, url)
            yield url
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("readout", "candidates", "tolerance"),
    [("choice", TEXTS, 0.01), ("yes-no", TEXTS[:4], 0.01), ("choice", DRAWINGS[:2], 0.05)],
    ids=["choice", "yes-no", "images"],
)
def test_scores_match_local_backend(server_url, readout, candidates, tolerance):
    expected = Reranker(readout=readout, dtype="float32").rank("bread", candidates)

    result = Reranker(server=server_url, readout=readout).rank("bread", candidates)

    print(f"{readout}: {result.prompt_tokens} tokens on the server, and {expected.prompt_tokens} locally")
    assert result.scores == pytest.approx(expected.scores, abs=tolerance)


def test_overlong_prompt_raises_context_error(server_url):
    with pytest.raises(ContextError):
        Reranker(server=server_url, readout="choice").rank("bread", ["7" * 1200, "8" * 1200])
