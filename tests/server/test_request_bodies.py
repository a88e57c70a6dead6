"""The limits on a request's size, structure and transmission time."""

import socket
from contextlib import ExitStack

import pytest
from serving import post_rerank, run_server

from sightrank.server import header_timeout, request_bodies

SOCKET_TIMEOUT_SECONDS = 20


def post_raw_json(client, content):
    return client.post("/rerank", content=content, headers={"Content-Type": "application/json"})


def post_with_unknown_array(client, elements):
    """Post a valid request with an unknown field, whose array starts with the bytes in `elements`."""
    return post_raw_json(client, b'{"query": "a \\" [", "documents": ["a"], "unknown": [' + elements + b"0]}")


@pytest.fixture
def small_body_limit(monkeypatch):
    monkeypatch.setattr(request_bodies, "MAX_BODY_BYTES", 1000)


@pytest.fixture
def forbid_model(reranker, monkeypatch):
    monkeypatch.setattr(
        reranker.components.ranker.readout, "compute_features", lambda *_: pytest.fail("The model ran.")
    )


def test_document_count_over_limit_is_rejected(client):
    assert post_rerank(client, ["a"] * 1001).status_code == 413


def test_deeply_nested_json_is_rejected(client):
    assert post_raw_json(client, b"[" * 100_000).status_code in (400, 422)


def test_lone_surrogate_causes_no_server_error(client):
    assert post_raw_json(client, b'{"query": "\\ud800", "documents": []}').status_code < 500


def test_content_length_over_limit_is_rejected(client, small_body_limit):
    assert post_rerank(client, ["a" * 2000]).status_code == 413


def test_chunked_body_over_limit_is_rejected(client, small_body_limit):
    chunks = iter([b" " * 600] * 2)
    assert post_raw_json(client, chunks).status_code == 413


def test_delimiters_inside_string_are_not_counted_as_values(client):
    string_element = b'"' + b',[{\\"\\\\' * 200_000 + b'",'
    assert post_with_unknown_array(client, string_element).status_code == 200


@pytest.mark.parametrize("element", [b"[],", b'"",', b"0,"], ids=["arrays", "strings", "numbers"])
def test_json_value_count_over_limit_is_rejected(client, forbid_model, element):
    assert post_with_unknown_array(client, element * 300_000).status_code == 413


def test_long_instruction_is_rejected(client, forbid_model):
    assert post_rerank(client, ["a"] * 1000, instruction="x" * 990_000).status_code == 413


def test_duplicate_rank_fields_are_rejected(client, forbid_model):
    response = post_rerank(client, [{"body": "x" * 15_000}] * 1000, rank_fields=["body"] * 64)
    assert "twice" in response.text


# Slow clients


@pytest.fixture
def small_queue_client(reranker, small_body_limit):
    with run_server(reranker, max_queue_size=2) as client:
        yield client


@pytest.fixture
def send_partial_request(small_queue_client):
    """A function that opens a connection, sends the start of a request, and returns the socket."""
    address = ("127.0.0.1", small_queue_client.base_url.port)
    with ExitStack() as stack:

        def send_partial_request(data):
            connection = stack.enter_context(socket.create_connection(address, SOCKET_TIMEOUT_SECONDS))
            connection.sendall(b"POST /rerank HTTP/1.1\r\nHost: localhost\r\n" + data)
            return connection

        yield send_partial_request


@pytest.fixture
def stalled_connections(send_partial_request):
    return [send_partial_request(b"Content-Length: 1000\r\n\r\n" + b" " * 900) for _ in range(32)]


def test_incomplete_requests_occupy_no_queue_slot(small_queue_client, stalled_connections, send_partial_request):
    send_partial_request(b"X-Incomplete: header")
    assert post_rerank(small_queue_client, ["a"]).status_code == 200


def test_oldest_incomplete_body_is_evicted(stalled_connections):
    assert b" 408 " in stalled_connections[0].recv(100)


def test_incomplete_headers_time_out(send_partial_request, monkeypatch):
    monkeypatch.setattr(header_timeout, "_HEADER_TIMEOUT_SECONDS", 0.3)
    connection = send_partial_request(b"X-Incomplete: header")
    assert connection.recv(100) == b""
