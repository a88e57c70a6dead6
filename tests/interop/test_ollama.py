"""A real Ollama server against the local backend, on the same weights."""

import os
import subprocess

import pytest
from gguf_files import convert_to_gguf
from serving import find_free_port, wait_until

from sightrank import DEFAULT_MODEL, ContextError, Reranker
from sightrank.runtime.checkpoint import find_checkpoint

CHAT_TEMPLATE = "<|im_start|>{{ range .Messages }}User: {{ .Content }}<end_of_utterance>\n{{ end }}Assistant:"
TEXTS = ["A note about owls.", "A note about bread.", "A note about rivers."]


def write_modelfile(directory):
    decoder_path, _ = convert_to_gguf(find_checkpoint(DEFAULT_MODEL).directory, directory)
    modelfile_path = directory / "Modelfile"
    modelfile_path.write_text(f'FROM {decoder_path}\nTEMPLATE """{CHAT_TEMPLATE}"""\nPARAMETER num_ctx 2048\n')
    return modelfile_path


@pytest.fixture(scope="module")
def server_url(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ollama")
    executable = os.environ.get("OLLAMA", "ollama")
    address = f"127.0.0.1:{find_free_port()}"
    environment = {"OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1", "HOME": str(directory), "PATH": os.environ["PATH"]}
    create_command = [executable, "create", "smol", "-f", write_modelfile(directory)]

    def is_server_ready():
        return subprocess.run([executable, "list"], env=environment, capture_output=True).returncode == 0

    with subprocess.Popen(
        [executable, "serve"], env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            wait_until(is_server_ready)
            subprocess.run(create_command, env=environment, check=True, capture_output=True)
            yield f"http://{address}"
        finally:
            process.terminate()


def test_ollama_dialect_is_detected(server_url):
    assert Reranker("smol", server=server_url, readout="choice").model_info.device == "ollama"


@pytest.mark.parametrize("readout", ["choice", "yes-no"])
def test_scores_match_local_backend(server_url, readout):
    expected = Reranker(readout=readout, dtype="float32").rank("bread", TEXTS)

    result = Reranker("smol", server=server_url, readout=readout).rank("bread", TEXTS)

    assert result.scores == pytest.approx(expected.scores, abs=0.01)


def test_overlong_prompt_raises_context_error(server_url):
    with pytest.raises(ContextError):
        Reranker(server=server_url, readout="choice").rank("bread", ["7" * 1200, "8" * 1200])
