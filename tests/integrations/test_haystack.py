"""The Haystack ranker, inside the real framework."""

import os

import pytest

os.environ["HAYSTACK_TELEMETRY_ENABLED"] = "False"  # Haystack reads it on import

import haystack

from sightrank.integrations.haystack import SightrankRanker


@pytest.fixture
def pipeline(tiny_model_directory):
    pipeline = haystack.Pipeline()
    options = {"model": str(tiny_model_directory), "dtype": "float32"}
    pipeline.add_component("ranker", SightrankRanker(reranker=options, top_k=2))
    return pipeline


@pytest.fixture
def documents(texts):
    return [haystack.Document(content=text) for text in texts]


def run_pipeline(pipeline, documents):
    return pipeline.run({"ranker": {"query": "red", "documents": documents}})["ranker"]["documents"]


def test_ranker_returns_scored_copies(pipeline, reranker, texts, documents):
    expected_hits = reranker.rank("red", texts, top_k=2).top(2)

    ranked_documents = run_pipeline(pipeline, documents)

    assert [document.content for document in ranked_documents] == [texts[hit.index] for hit in expected_hits]
    assert [document.score for document in ranked_documents] == pytest.approx([hit.score for hit in expected_hits])
    assert documents[0].score is None


def test_ranker_survives_serialization(pipeline, documents):
    restored_ranker = SightrankRanker.from_dict(pipeline.to_dict()["components"]["ranker"])

    assert restored_ranker.run("red", documents)["documents"] == run_pipeline(pipeline, documents)
