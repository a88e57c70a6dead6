"""The routes that describe the server."""

import pytest

import sightrank


def test_models_route_names_model(client, reranker):
    assert client.get("/v1/models").json()["data"][0]["id"] == reranker.model_info.name


@pytest.mark.parametrize("expected_text", ["Bearer", "413", "32 MiB", "curl ADDRESS/v1/search"])
def test_api_page_documents_usage(client, expected_text):
    assert expected_text in client.get("/docs").text


def test_openapi_has_package_version(client):
    assert client.get("/openapi.json").json()["info"]["version"] == sightrank.__version__
