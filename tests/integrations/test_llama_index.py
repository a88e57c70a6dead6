"""The LlamaIndex components, inside the real framework."""

import asyncio

import pytest
from llama_index.core import Settings
from llama_index.core.llms import MockLLM
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.schema import ImageNode, NodeWithScore, TextNode
from samples import build_noise_image, encode_image
from serving import encode_base64

from sightrank import InputError, MultimodalInput, pdf_pages
from sightrank.integrations.llama_index import SightrankPostprocessor, SightrankRetriever


def load_page(node):
    return pdf_pages(node.metadata["file"], [node.metadata["page"]])[0]


def test_postprocessor_fuses_mixed_nodes(reranker, tmp_path):
    build_noise_image(1).save(tmp_path / "a.png")
    nodes = [
        TextNode(text="sea"),
        ImageNode(image=encode_base64(encode_image(build_noise_image(0))), text="both"),
        ImageNode(image_path=str(tmp_path / "a.png")),
    ]
    scores = [3, 1, 2]
    expected = reranker.rank(
        "red", ["sea", MultimodalInput("both", [build_noise_image(0)]), build_noise_image(1)], first_stage_scores=scores
    )
    scored_nodes = [NodeWithScore(node=node, score=score) for node, score in zip(nodes, scores, strict=True)]

    ranked_nodes = SightrankPostprocessor(reranker=reranker).postprocess_nodes(scored_nodes, query_str="red")

    assert [ranked.node for ranked in ranked_nodes] == [nodes[hit.index] for hit in expected]
    assert [ranked.score for ranked in ranked_nodes] == pytest.approx([hit.score for hit in expected], abs=1e-4)


def test_postprocessor_rejects_image_url(reranker):
    nodes = [NodeWithScore(node=ImageNode(image_url="http://127.0.0.1:1/a"))]

    with pytest.raises(InputError, match="fetches none"):
        SightrankPostprocessor(reranker=reranker).postprocess_nodes(nodes, query_str="red")


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_retriever_finds_page_in_query_engine(default_reranker, slides_path, monkeypatch, is_async):
    monkeypatch.setattr(Settings, "_llm", MockLLM())
    retriever = SightrankRetriever(slides_path, reranker=default_reranker, top_n=2)
    postprocessor = SightrankPostprocessor(reranker=default_reranker, top_n=1, to_candidate=load_page)
    engine = RetrieverQueryEngine.from_args(
        retriever, MockLLM(), node_postprocessors=[postprocessor], response_mode="no_text"
    )

    response = asyncio.run(engine.aquery("red bicycle")) if is_async else engine.query("red bicycle")

    assert [source.node.metadata["page"] for source in response.source_nodes] == [2]
