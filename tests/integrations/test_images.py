"""A framework's image document is ranked as an image, or rejected with the remedy."""

import os
from pathlib import Path

import pytest
from langchain_core.documents import Document
from llama_index.core.schema import ImageDocument, ImageNode, MediaResource, Node, NodeWithScore, TextNode
from samples import build_noise_image, encode_image
from serving import encode_base64

from sightrank import InputError
from sightrank.integrations.langchain import SightrankCompressor
from sightrank.integrations.llama_index import SightrankPostprocessor

os.environ["HAYSTACK_TELEMETRY_ENABLED"] = "False"  # Haystack reads it on import

import haystack
from haystack.components.converters.image import ImageFileToDocument
from haystack.dataclasses import ByteStream

from sightrank.integrations.haystack import SightrankRanker

PNG = encode_image(build_noise_image(0))
DATA_URL = f"data:image/png;base64,{encode_base64(PNG)}"


@pytest.fixture(scope="module")
def vlm_reranker(make_reranker):
    return make_reranker(encoders="none")


@pytest.fixture(scope="module")
def expected_score(vlm_reranker):
    return pytest.approx(vlm_reranker.rank("red", [PNG]).scores[0], rel=1e-4)


@pytest.fixture
def image_path(tmp_path):
    (tmp_path / "photo.png").write_bytes(PNG)
    return tmp_path / "photo.png"


def score_node(reranker, node):
    postprocessor = SightrankPostprocessor(reranker=reranker)
    return postprocessor.postprocess_nodes([NodeWithScore(node=node)], query_str="red")[0].score


def test_haystack_image_file_documents_are_rejected_with_remedy(vlm_reranker, image_path):
    documents = ImageFileToDocument(store_full_path=True).run(sources=[image_path])["documents"]
    with pytest.raises(InputError, match=r"to_candidate=lambda d: Path\(d.meta\['file_path'\]\)"):
        SightrankRanker(reranker=vlm_reranker).run("red", documents)


def test_haystack_image_file_documents_are_ranked_with_to_candidate(vlm_reranker, image_path, expected_score):
    documents = ImageFileToDocument(store_full_path=True).run(sources=[image_path])["documents"]
    ranker = SightrankRanker(reranker=vlm_reranker, to_candidate=lambda document: Path(document.meta["file_path"]))
    assert ranker.run("red", documents)["documents"][0].score == expected_score


def test_haystack_documents_converted_from_bytes_are_rejected(vlm_reranker):
    documents = ImageFileToDocument().run(sources=[ByteStream(PNG)])["documents"]
    with pytest.raises(InputError, match="neither content nor an image blob"):
        SightrankRanker(reranker=vlm_reranker).run("red", documents)


def test_haystack_blob_without_mime_type_is_ranked(vlm_reranker, image_path, expected_score):
    document = haystack.Document(blob=ByteStream.from_file_path(image_path))
    assert SightrankRanker(reranker=vlm_reranker).run("red", [document])["documents"][0].score == expected_score


@pytest.mark.parametrize(
    "build_node",
    [
        pytest.param(lambda _: Node(image_resource=MediaResource(data=PNG)), id="resource-data"),
        pytest.param(lambda path: Node(image_resource=MediaResource(path=path)), id="resource-path"),
        pytest.param(lambda _: Node(image_resource=MediaResource(url=DATA_URL)), id="resource-data-url"),
        pytest.param(lambda _: ImageDocument(image=PNG), id="image-document"),
        pytest.param(lambda _: ImageNode(image=DATA_URL), id="image-node-data-url"),
    ],
)
def test_llama_index_images_are_ranked(vlm_reranker, image_path, expected_score, build_node):
    assert score_node(vlm_reranker, build_node(image_path)) == expected_score


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (Node(image_resource=MediaResource(url="https://example.invalid/a.png")), "fetches none"),
        (ImageNode(image_resource=MediaResource(data=PNG)), "neither text nor image data"),
        (Node(audio_resource=MediaResource(data=b"\0\1")), "neither text nor image data"),
        (TextNode(metadata={"file_path": "photo.png"}), "to_candidate"),
    ],
)
def test_llama_index_nodes_without_usable_content_are_rejected(vlm_reranker, node, message):
    with pytest.raises(InputError, match=message):
        score_node(vlm_reranker, node)


@pytest.mark.parametrize("page_content", [encode_base64(PNG), DATA_URL], ids=["base64", "data-url"])
def test_langchain_encoded_images_are_ranked(vlm_reranker, expected_score, page_content):
    (document,) = SightrankCompressor(reranker=vlm_reranker).compress_documents([Document(page_content)], "red")
    assert document.metadata["relevance_score"] == expected_score


@pytest.mark.parametrize("metadata", [{"source": "photo.JPG"}, {"image_url": "https://example.invalid/7"}])
def test_langchain_image_references_are_rejected(vlm_reranker, metadata):
    with pytest.raises(InputError, match="to_candidate"):
        SightrankCompressor(reranker=vlm_reranker).compress_documents([Document("", metadata=metadata)], "red")


def test_empty_pdf_chunk_is_ranked_last(vlm_reranker):
    documents = [Document("", metadata={"source": "a.pdf"}), Document("red", metadata={"source": "a.png"})]
    ranked = SightrankCompressor(reranker=vlm_reranker).compress_documents(documents, "red")
    assert [document.page_content for document in ranked] == ["red", ""]
