"""Each framework component passes `effort` to the reranker."""

import os

import pytest

os.environ["HAYSTACK_TELEMETRY_ENABLED"] = "False"  # Haystack reads it on import

import haystack
from langchain_core.documents import Document
from llama_index.core.schema import NodeWithScore, TextNode
from prompt_recording import record_vlm_prompts

from sightrank.integrations import langchain, llama_index
from sightrank.integrations.haystack import SightrankRanker

TEXTS = ["the sea", "a red bicycle"]


def run_langchain_compressor(directory, **options):
    return langchain.SightrankCompressor(**options).compress_documents(list(map(Document, TEXTS)), "red")


def run_langchain_retriever(directory, **options):
    return langchain.SightrankRetriever(paths=directory, **options).invoke("red")


def run_llama_index_postprocessor(directory, **options):
    nodes = [NodeWithScore(node=TextNode(text=text)) for text in TEXTS]
    return llama_index.SightrankPostprocessor(**options).postprocess_nodes(nodes, query_str="red")


def run_llama_index_retriever(directory, **options):
    return llama_index.SightrankRetriever(directory, **options).retrieve("red")


def run_haystack_ranker(directory, **options):
    return SightrankRanker(**options).run("red", [haystack.Document(content=text) for text in TEXTS])["documents"]


def run_haystack_ranker_with_call_effort(directory, reranker, effort):
    documents = [haystack.Document(content=text) for text in TEXTS]
    return SightrankRanker(reranker=reranker, effort="high").run("red", documents, effort=effort)["documents"]


@pytest.fixture(scope="module")
def high_effort_reranker(make_reranker):
    """A reranker without encoders, so that the VLM scores text."""
    return make_reranker(effort="high", encoders="none")


@pytest.fixture(scope="module")
def text_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("texts")
    for index, text in enumerate(TEXTS):
        (directory / f"{index}.txt").write_text(text)
    return directory


@pytest.mark.parametrize(("effort", "runs_vlm"), [(None, True), ("low", False)])
@pytest.mark.parametrize(
    "run_component",
    [
        run_langchain_compressor,
        run_langchain_retriever,
        run_llama_index_postprocessor,
        run_llama_index_retriever,
        run_haystack_ranker,
        run_haystack_ranker_with_call_effort,
    ],
)
def test_effort_overrides_default(high_effort_reranker, text_directory, monkeypatch, run_component, effort, runs_vlm):
    vlm_prompts = record_vlm_prompts(monkeypatch)

    documents = run_component(text_directory, reranker=high_effort_reranker, effort=effort)

    assert len(documents) == len(TEXTS)
    assert bool(vlm_prompts) == runs_vlm


def test_haystack_ranker_serializes_effort():
    assert SightrankRanker.from_dict(SightrankRanker(effort="low").to_dict()).effort == "low"


def test_haystack_ranker_loads_pipeline_of_release_0_3_0():
    parameters = {"reranker": None, "to_candidate": None, "top_k": 3, "min_relevance": 0, "fusion": True}
    data = {"type": "sightrank.integrations.haystack.SightrankRanker", "init_parameters": parameters}

    assert SightrankRanker.from_dict(data).effort is None


def test_llama_index_postprocessor_serializes_effort(high_effort_reranker):
    data = llama_index.SightrankPostprocessor(reranker=high_effort_reranker, effort="low").to_dict()

    assert llama_index.SightrankPostprocessor.from_dict(data, reranker=high_effort_reranker).effort == "low"
