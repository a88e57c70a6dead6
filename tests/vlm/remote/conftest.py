from functools import partial

import pytest
import transformers
from model_server import ModelServer

from sightrank import ForwardVLMReranker, Reranker
from sightrank.vlm.remote import connection


@pytest.fixture(scope="session")
def local_reranker(tiny_model_directory):
    processor = transformers.AutoProcessor.from_pretrained(tiny_model_directory)
    model = transformers.AutoModelForImageTextToText.from_pretrained(tiny_model_directory)
    return ForwardVLMReranker(processor, model)


@pytest.fixture
def start_server(local_reranker, monkeypatch):
    """A factory of servers on the tiny model."""
    monkeypatch.setattr(connection, "_INITIAL_BACKOFF_SECONDS", 0.01)
    return partial(ModelServer, local_reranker._ranker.backend)


@pytest.fixture
def vllm_server(start_server):
    with start_server("vllm") as server:
        yield server


@pytest.fixture
def openai_server(start_server):
    with start_server("openai") as server:
        yield server


@pytest.fixture
def connect_reranker():
    """A factory of rerankers whose first-use probes are complete, so that a fault hits the request under test."""

    def connect_to_server(server, readout="choice", **options):
        reranker = Reranker(server=server.url, readout=readout, **options)
        reranker.rank("red", ["a", "b"])
        server.bodies.clear()
        return reranker

    return connect_to_server
