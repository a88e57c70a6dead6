"""Retries, timeouts, authentication and the concurrency limit."""

import logging

import pytest

from sightrank import InputError, Reranker, ServerError

TEXTS = ["a", "b"]
API_KEY = "s3cret"


def set_logprobs_to_zero(response):
    for entry in response["choices"][0]["logprobs"]["content"][0]["top_logprobs"]:
        entry["logprob"] = 0.0
    return response


INVALID_RESPONSES = {
    "html": (lambda _: b"<html>", "not JSON"),
    "list": (lambda _: [], "malformed response"),
    "no-choices": (lambda _: {"choices": []}, "malformed response"),
    "null-logprobs": (lambda _: {"choices": [{"logprobs": None}]}, "no log-probabilities"),
    "unnormalized": (set_logprobs_to_zero, "more than 1"),
}


def test_transient_errors_are_retried(vllm_server, connect_reranker):
    reranker = connect_reranker(vllm_server)
    vllm_server.faults = [503, 429, 502]

    result = reranker.rank("red", TEXTS)

    assert result.forward_passes == 1
    assert len(vllm_server.bodies) == 4


def test_retry_is_logged_without_response_body(vllm_server, connect_reranker, caplog):
    reranker = connect_reranker(vllm_server)
    vllm_server.faults = [503]

    with caplog.at_level(logging.DEBUG, "sightrank.vlm.remote"):
        reranker.rank("red", TEXTS)

    assert "Attempt 1 of 4 failed with status 503" in caplog.text
    assert "refused" not in caplog.text


@pytest.mark.parametrize(
    ("status_codes", "message"),
    [([429] * 4, "429 Too Many"), ([400], "400 Bad Request"), ([500], "500")],
    ids=["persistent-429", "400", "500"],
)
def test_permanent_error_ends_retries(vllm_server, connect_reranker, status_codes, message):
    reranker = connect_reranker(vllm_server)
    vllm_server.faults = list(status_codes)

    with pytest.raises(ServerError, match=message):
        reranker.rank("red", TEXTS)

    assert len(vllm_server.bodies) == len(status_codes)


@pytest.mark.parametrize("case", INVALID_RESPONSES)
def test_invalid_response_raises_server_error(vllm_server, connect_reranker, case):
    fault, message = INVALID_RESPONSES[case]
    reranker = connect_reranker(vllm_server)
    vllm_server.faults = [fault]

    with pytest.raises(ServerError, match=message):
        reranker.rank("red", TEXTS)


@pytest.mark.parametrize("case", INVALID_RESPONSES)
def test_invalid_response_falls_back_to_first_stage(vllm_server, connect_reranker, case):
    fault, _ = INVALID_RESPONSES[case]
    reranker = connect_reranker(vllm_server)
    vllm_server.faults = [fault]

    result = reranker.rank("red", TEXTS, on_error="keep_first_stage")

    assert result.ranked_ids == ["0", "1"]
    assert result.probabilities is None
    assert result.failure_type == "ServerError"


def test_slow_server_times_out(start_server):
    with start_server("vllm", delay_seconds=0.5) as server, pytest.raises(ServerError, match=r"timeout=0\.1"):
        Reranker(server=server.url, readout="choice", timeout=0.1).rank("red", TEXTS)


@pytest.fixture
def stopped_server_url(start_server):
    with start_server("vllm") as server:
        return server.url


def test_unreachable_server_raises_server_error(stopped_server_url):
    reranker = Reranker(server=stopped_server_url)

    with pytest.raises(ServerError, match="can't be reached"):
        reranker.rank("red", TEXTS)


def test_unreachable_server_falls_back_to_first_stage(stopped_server_url):
    result = Reranker(server=stopped_server_url).rank("red", TEXTS, on_error="keep_first_stage")

    assert result.ranked_ids == ["0", "1"]


def test_authentication_error_names_key_variable(start_server, connect_reranker):
    with start_server("vllm", api_key=API_KEY) as server, pytest.raises(ServerError, match="SIGHTRANK_SERVER_KEY"):
        connect_reranker(server)


def test_api_key_is_redacted_from_errors(start_server, connect_reranker, monkeypatch):
    monkeypatch.setenv("SIGHTRANK_SERVER_KEY", API_KEY)
    with start_server("vllm", api_key=API_KEY) as server:
        reranker = connect_reranker(server)
        server.faults = [400]

        with pytest.raises(ServerError, match="refused Bearer …"):
            reranker.rank("red", TEXTS)


def test_url_with_password_is_rejected_without_echo(vllm_server):
    url = vllm_server.url.replace("//", f"//user:{API_KEY}@")

    with pytest.raises(InputError, match="must be a URL") as exception_info:
        Reranker(server=url)

    assert API_KEY not in str(exception_info.value)


def test_peak_concurrency_equals_limit(vllm_server, connect_reranker):
    reranker = connect_reranker(vllm_server, readout="yes-no", concurrency=3)
    vllm_server.delay_seconds = 0.1

    results = list(reranker.rank_many((f"query {index}", ["a", "b", "c"]) for index in range(4)))

    assert len(results) == 4
    assert vllm_server.peak_concurrency == 3
