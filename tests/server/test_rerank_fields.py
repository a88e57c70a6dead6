"""The rerank routes' optional fields, and the models and tokens in their replies, with the default models."""

import cohere
import pytest
from samples import build_noise_image, encode_image
from serving import encode_base64, post_rerank, prepare_handles, read_json, run_server

from sightrank import Reranker
from sightrank.encoders.selection import DEFAULT_ENCODERS
from sightrank.vlm.remote.connection import Connection

QUERY = "When do owls hunt?"
TEXTS = ["Add two spoons of sugar.", "Owls hunt at night."]
EIGHT_TOKENS = "the " * 8
LATE_ANSWER = EIGHT_TOKENS + "Owls hunt at night."


@pytest.fixture(scope="module")
def client(default_reranker):
    with run_server(default_reranker) as client:
        yield client


def fetch_reply(client, documents, path="/v2/rerank", query=QUERY, **fields):
    return read_json(post_rerank(client, documents, query, path, **fields))


def get_first_score(reply):
    return reply["results"][0]["relevance_score"]


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_min_relevance_omits_unlikely_results(client, path):
    reply = fetch_reply(client, TEXTS, path, min_relevance=0.05)
    assert [hit["index"] for hit in reply["results"]] == [1]


def test_min_relevance_applies_to_tei_format(client):
    hits = client.post("/rerank", json={"query": QUERY, "texts": TEXTS, "min_relevance": 0.05}).json()
    assert [hit["index"] for hit in hits] == [1]


def test_notes_name_unsupported_fields(client):
    reply = fetch_reply(client, TEXTS, max_chunks_per_doc=2, use_activation=False, priority=1, return_embeddings=None)
    assert reply["notes"] == [
        "These fields are not supported, and were ignored: 'max_chunks_per_doc', 'use_activation'."
    ]


# Truncation


def test_max_tokens_per_doc_from_cohere_client_truncates_documents(client):
    cohere_client = cohere.ClientV2(api_key="unused", base_url=str(client.base_url))

    reply = cohere_client.rerank(model="any", query=QUERY, documents=[LATE_ANSWER], max_tokens_per_doc=8)

    assert reply.results[0].relevance_score == get_first_score(fetch_reply(client, [EIGHT_TOKENS]))
    assert reply.notes == ["max_tokens_per_doc=8 truncated 1 of 1 texts."]


def test_max_tokens_per_doc_counts_beyond_encoder_context(client):
    documents = ["the " * 600]
    assert fetch_reply(client, documents, max_tokens_per_doc=600)["notes"] == []
    assert "truncated 1 of 1" in fetch_reply(client, documents, max_tokens_per_doc=599)["notes"][0]


def test_max_tokens_per_doc_truncates_prepared_document(client):
    handles = prepare_handles(client, [LATE_ANSWER])
    reply = fetch_reply(client, handles, max_tokens_per_doc=8)
    assert get_first_score(reply) == get_first_score(fetch_reply(client, [EIGHT_TOKENS]))


def test_max_tokens_per_doc_uses_vlm_tokenizer_without_encoders(make_reranker):
    reranker = make_reranker(encoders="none")
    encoding = reranker.components.ranker.backend.chat_tokenizer.tokenizer.encode(LATE_ANSWER, add_special_tokens=False)
    _, second_token_end = encoding.offsets[1]
    expected_result = reranker.rank(QUERY, [LATE_ANSWER[:second_token_end]])

    with run_server(reranker) as client:
        reply = fetch_reply(client, [LATE_ANSWER], max_tokens_per_doc=2)

    assert get_first_score(reply) == pytest.approx(expected_result.scores[0])


def test_max_tokens_per_query_truncates_query(client):
    reply = fetch_reply(client, TEXTS, query="the the owls", max_tokens_per_query=2)
    assert reply["results"] == fetch_reply(client, TEXTS, query="the the")["results"]


def test_tei_left_truncation_keeps_end_of_text(client, default_reranker):
    padding = " " * default_reranker.components.ranker.backend.context_length
    text = "Owls hunt at night." + padding + TEXTS[0]
    body = {"query": QUERY, "texts": [text], "truncation_direction": "Left", "return_text": True}

    hits = client.post("/rerank", json=body).json()

    expected_score = get_first_score(fetch_reply(client, TEXTS[:1]))
    assert hits == [{"index": 0, "score": expected_score, "text": text}]


# Usage


@pytest.fixture(scope="module")
def text_reply(client):
    return fetch_reply(client, TEXTS)


def test_text_reply_names_encoders_as_model(text_reply):
    assert text_reply["model"] == f"{DEFAULT_ENCODERS['text']}, {DEFAULT_ENCODERS['cross']}"


def test_total_tokens_sums_tokens_of_models(text_reply):
    usage = text_reply["usage"]
    assert usage["total_tokens"] > 0
    assert usage["total_tokens"] == sum(model["tokens"] for model in usage["models"])


def test_text_reply_has_no_forward_passes(text_reply):
    assert text_reply["usage"]["forward_passes"] == 0


def test_usage_counts_image_patches(client):
    image = {"image": encode_base64(encode_image(build_noise_image(0)))}
    patches_per_image = (224 // 16) ** 2

    reply = fetch_reply(client, [image], query=image)

    tokens_by_role = {model["role"]: model["tokens"] for model in reply["usage"]["models"]}
    assert tokens_by_role["picture"] == 2 * patches_per_image


def test_remote_reranker_reports_server_usage(client, default_reranker):
    result = Reranker(server=str(client.base_url)).rank(QUERY, TEXTS)

    assert result.usage == default_reranker.rank(QUERY, TEXTS).usage
    assert result.prompt_tokens == 0


def test_remote_reranker_reads_usage_of_older_server(client, monkeypatch):
    original_call = Connection.request_json

    def call_older_server(connection, path, body=None):
        reply = original_call(connection, path, body)
        if not body:
            return reply
        return reply | {"model": "vlm", "usage": {"total_tokens": 70, "forward_passes": 2}}

    monkeypatch.setattr(Connection, "request_json", call_older_server)

    result = Reranker(server=str(client.base_url)).rank(QUERY, TEXTS)

    assert result.prompt_tokens == 70
    assert result.total_tokens == 70
    assert result.forward_passes == 2
