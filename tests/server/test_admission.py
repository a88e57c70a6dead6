"""The checks of a request's origin, host name and API key, and the request metrics."""

import pytest
from serving import post_rerank, post_search, run_server

AUTHORIZATION = {"Authorization": "Bearer k"}


@pytest.fixture(scope="module")
def protected_client(reranker):
    with run_server(reranker, api_key="k") as client:
        yield client


def test_other_origin_is_rejected(client):
    assert post_rerank(client, ["a"], headers={"Origin": "http://other.example"}).status_code == 403


def test_rebound_host_name_is_rejected(client):
    headers = {"Host": "other.example", "Origin": "http://other.example"}
    assert post_rerank(client, ["a"], headers=headers).status_code == 403


def test_same_origin_is_accepted(client):
    assert post_rerank(client, ["a"], headers={"Origin": str(client.base_url)}).status_code == 200


@pytest.mark.parametrize("path", ["/health", "/docs"])
def test_public_path_needs_no_api_key(protected_client, path):
    assert protected_client.get(path).status_code == 200


@pytest.mark.parametrize("path", ["/metrics", "/v1/status", "/v1/pictures/2-1", "/v1/models"])
def test_data_path_needs_api_key(protected_client, path):
    assert protected_client.get(path).status_code == 401


def test_search_needs_api_key(protected_client):
    assert post_search(protected_client, "a").status_code == 401


def test_wrong_api_key_is_rejected(protected_client):
    assert post_rerank(protected_client, ["a"], headers={"Authorization": "Bearer wrong"}).status_code == 401


def test_correct_api_key_is_accepted(protected_client):
    assert post_rerank(protected_client, ["a"], headers=AUTHORIZATION).status_code == 200


def test_metrics_count_requests_by_route_template(reranker):
    with run_server(reranker, api_key="k") as client:
        post_rerank(client, ["a"], headers=AUTHORIZATION)
        client.delete("/v1/files/private", headers=AUTHORIZATION)
        metrics = client.get("/metrics", headers=AUTHORIZATION).text

    assert 'sightrank_requests_total{route="/v1/rerank",status="200"} 1.0' in metrics
    assert 'sightrank_requests_total{route="/v1/files/{id}",status="204"} 1.0' in metrics
