"""The rerank and prepare routes, in the request formats of Cohere, Jina, vLLM and TEI."""

import cohere
import pytest
from model_server import ModelServer
from samples import build_noise_image, encode_image, write_pdf
from serving import encode_base64, post_rerank, prepare_handles, read_json, read_scores, run_server

from sightrank import ForwardVLMReranker, MultimodalInput, Reranker, pdf_pages

TEXTS = ["a red bicycle", "the sea", "notes.pdf", ""]
TEI_TEXTS = ["Bread needs flour.", "Owls hunt at night."]
PNG = encode_image(build_noise_image(0))
DATA_URL = f"data:image/png;base64,{encode_base64(PNG)}"


@pytest.fixture(scope="module")
def pdf_path(tmp_path_factory):
    return write_pdf(tmp_path_factory.mktemp("pdf") / "a.pdf", ["one", "two"])


# Cohere's clients


@pytest.fixture(scope="module")
def cohere_options(reranker):
    with run_server(reranker, api_key="k") as client:
        yield {"api_key": "k", "base_url": str(client.base_url)}


def test_cohere_v2_client_gets_library_order(cohere_options, reranker):
    reply = cohere.ClientV2(**cohere_options).rerank(model="any", query="red", documents=TEXTS)
    assert [hit.index for hit in reply.results] == reranker.rank("red", TEXTS).ranked_indices


def test_cohere_v1_client_ranks_by_rank_fields(cohere_options, reranker):
    documents = [{"text": "unused", "body": text} for text in TEXTS]
    reply = cohere.Client(**cohere_options).rerank(query="red", documents=documents, rank_fields=["body"], top_n=3)
    assert [hit.index for hit in reply.results] == reranker.rank("red", TEXTS).ranked_indices[:3]


def test_cohere_client_accepts_timings(cohere_options, reranker):
    reply = cohere.ClientV2(**cohere_options).rerank(model="any", query="red", documents=TEXTS)
    assert list(reply.timings) == list(reranker.rank("red", TEXTS).timings)


# Jina's and vLLM's formats


@pytest.fixture(scope="module")
def mixed_documents(pdf_path):
    parts = [{"type": "text", "text": "both"}, {"type": "image_url", "image_url": {"url": DATA_URL}}]
    pdf_page = {"pdf": encode_base64(pdf_path.read_bytes()), "page": 2}
    return [{"text": "sea"}, {"image": encode_base64(PNG)}, {"content": parts}, pdf_page]


@pytest.fixture(scope="module")
def mixed_candidates(pdf_path):
    """`mixed_documents` for the Python API."""
    return ["sea", PNG, MultimodalInput("both", [PNG]), *pdf_pages(pdf_path, [2])]


@pytest.mark.parametrize(
    ("query", "library_query"), [("red", "red"), ({"image": DATA_URL}, PNG)], ids=["text", "image"]
)
def test_mixed_documents_get_library_scores(client, reranker, mixed_documents, mixed_candidates, query, library_query):
    response = post_rerank(client, mixed_documents, query, "/rerank", top_n=0)

    expected_scores = reranker.rank(library_query, mixed_candidates).scores
    assert read_scores(response) == pytest.approx(expected_scores, abs=1e-4)


def test_reply_echoes_text_of_each_document(client, mixed_documents):
    reply = read_json(post_rerank(client, mixed_documents, path="/rerank"))
    assert {hit["document"]["text"] for hit in reply["results"]} == {"sea", "both", ""}


@pytest.mark.parametrize(("path", "is_echoed"), [("/v1/rerank", True), ("/v2/rerank", False)])
def test_default_echo_depends_on_api_version(client, path, is_echoed):
    (hit,) = read_json(post_rerank(client, ["sea"], path=path))["results"]
    assert ("document" in hit) == is_echoed


def test_ranking_options_reach_library(client, reranker, mixed_documents, mixed_candidates):
    options = {"instruction": "Be strict.", "first_stage_scores": [1, 9, 2, 3]}

    response = post_rerank(client, mixed_documents, top_n=None, **options)

    expected_scores = reranker.rank("red", mixed_candidates, **options).scores
    assert read_scores(response) == pytest.approx(expected_scores, abs=1e-4)


def test_blank_document_scores_float_zero(client):
    assert '"relevance_score":0.0' in post_rerank(client, [""]).text


def test_empty_document_list_gives_no_results(client):
    assert read_scores(post_rerank(client, [])) == []


def test_single_document_is_accepted_without_list(client):
    assert len(read_scores(post_rerank(client, "Bread needs flour.", path="/rerank"))) == 1


def test_reply_has_seconds_by_stage(client):
    timings = read_json(post_rerank(client, TEXTS))["timings"]
    assert timings["preprocess"] > 0


# TEI's format


def post_tei_rerank(client, texts, **fields):
    return client.post("/rerank", json={"query": "owls", "texts": texts, **fields})


def test_tei_reply_is_bare_list(client, reranker):
    response = post_tei_rerank(client, TEI_TEXTS, return_text=True, truncate=True)

    hits = reranker.rank("owls", TEI_TEXTS)
    assert response.json() == [{"index": hit.index, "score": hit.score, "text": TEI_TEXTS[hit.index]} for hit in hits]


def test_tei_raw_scores_are_log_odds(client):
    assert post_tei_rerank(client, TEI_TEXTS, raw_scores=True).json()[1]["score"] < 0


def test_tei_validation_error_names_field(client):
    assert "texts" in post_tei_rerank(client, 3).json()["detail"]


# Handles


def test_prepare_returns_handle_for_each_pdf_page(client, pdf_path):
    documents = ["sea", {"pdf": encode_base64(pdf_path.read_bytes())}]

    handles = client.post("/v1/prepare", json={"documents": documents}).json()["handles"]

    assert [(handle["index"], handle.get("page")) for handle in handles] == [(0, None), (1, 1), (1, 2)]


def test_handles_score_like_their_documents(client, pdf_path):
    pdf = encode_base64(pdf_path.read_bytes())
    handles = prepare_handles(client, ["sea", {"pdf": pdf}])

    expected_scores = read_scores(post_rerank(client, ["sea", {"pdf": pdf, "page": 1}, {"pdf": pdf, "page": 2}]))
    assert read_scores(post_rerank(client, handles)) == expected_scores


def test_prepare_rejects_more_than_cache_holds(make_reranker):
    documents = [{"image": encode_base64(encode_image(build_noise_image(seed)))} for seed in range(40)]

    with run_server(make_reranker(memory_gb=0.00002, encoders="none")) as client:
        response = client.post("/v1/prepare", json={"documents": documents})

    assert response.status_code == 413
    assert "doesn't fit" in response.text


# In front of a model server


@pytest.fixture
def local_reranker(tiny_processor_model_pair):
    return ForwardVLMReranker(*tiny_processor_model_pair)


@pytest.fixture
def model_server(local_reranker):
    with ModelServer(local_reranker._ranker.backend, "vllm") as model_server:
        yield model_server


@pytest.fixture
def proxy_client(model_server):
    with run_server(Reranker(server=model_server.url, readout="choice")) as client:
        yield client


def test_model_server_scores_equal_local_scores(proxy_client, local_reranker):
    expected_scores = local_reranker.rank("red", ["a", "b"]).scores
    assert read_scores(post_rerank(proxy_client, ["a", "b"])) == pytest.approx(expected_scores, abs=1e-5)


def test_model_server_failure_gives_502(proxy_client, model_server):
    post_rerank(proxy_client, ["a", "b"]).raise_for_status()  # so that the fault doesn't hit model discovery
    model_server.faults = [500]

    assert post_rerank(proxy_client, ["a", "b"]).status_code == 502
