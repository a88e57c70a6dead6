"""A first search, which compiles models and runs OCR, opens no connection."""

import os
import subprocess
import sys

from sightrank.runtime.checkpoint import find_checkpoint

AUDITED_SEARCH_SCRIPT = """
import sys

events = []

def record_event(name, arguments):
    if name in ("socket.connect", "socket.getaddrinfo", "os.fork"):
        events.append(name)

sys.addaudithook(record_event)

import sightrank

model_directory, docs_directory, encoder_directory = sys.argv[1:]
encoders = {"text": encoder_directory, "picture": None, "cross": None}
reranker = sightrank.Reranker(model_directory, dtype="int8", encoders=encoders)
print(len(reranker.search("glacier", docs_directory)))
print(events)
print([name for name in ("openvino", "openvino_telemetry", "onnxruntime") if sys.modules.get(name)])
"""


def test_first_search_sends_no_telemetry(tiny_model_directory, mixed_docs, tmp_path):
    # The environment omits CI, which disables OpenVINO's telemetry. When enabled, that writes a client id below HOME.
    home_directory = tmp_path / "home"
    home_directory.mkdir()
    environment = {"HOME": str(home_directory), "SIGHTRANK_CACHE": str(tmp_path / "cache"), "PATH": os.environ["PATH"]}
    encoder_directory = find_checkpoint("sentence-transformers/all-MiniLM-L6-v2").directory
    command = [sys.executable, "-c", AUDITED_SEARCH_SCRIPT, tiny_model_directory, mixed_docs, encoder_directory]

    output = subprocess.check_output(command, env=environment, text=True)

    hit_count, audit_events, imported_modules = output.splitlines()
    assert hit_count == "7"
    assert audit_events == "[]"
    assert imported_modules == "['openvino']"
    assert not list(home_directory.glob("intel*"))
