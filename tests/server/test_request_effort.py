"""The field `effort`, and the warm-up of `sightrank serve`."""

import socket

import pytest
from prompt_recording import record_vlm_prompts
from samples import build_noise_image, build_page_text, encode_image, write_pdf
from serving import (
    HOST,
    encode_base64,
    find_free_port,
    post_rerank,
    post_search,
    read_json,
    run_serve_command,
    run_server,
)

from sightrank import ModelError, Reranker

IMAGE_DOCUMENTS = [{"image": encode_base64(encode_image(build_noise_image(seed)))} for seed in range(2)]
TEXTS = ["Add two spoons of sugar.", "Owls hunt at night."]


@pytest.fixture(scope="module")
def pdf_path(tmp_path_factory):
    pages = [build_page_text("moon"), build_page_text("harbour")]
    return write_pdf(tmp_path_factory.mktemp("effort") / "a.pdf", pages, (640, 360))


@pytest.fixture(scope="module")
def low_client(make_reranker, pdf_path):
    """A client of a server at low effort. It has no encoders, so any other effort runs the VLM, even on text."""
    with run_server(make_reranker(effort="low", encoders="none"), paths=[pdf_path]) as client:
        yield client


@pytest.fixture
def vlm_prompts(monkeypatch):
    return record_vlm_prompts(monkeypatch)


BODIES_BY_ROUTE = [
    pytest.param("/v1/rerank", {"documents": TEXTS}, id="v1"),
    pytest.param("/v2/rerank", {"documents": TEXTS}, id="v2"),
    pytest.param("/rerank", {"documents": TEXTS}, id="unversioned"),
    pytest.param("/rerank", {"texts": TEXTS}, id="tei"),
    pytest.param("/v1/search", {"wait": True}, id="search"),
]


@pytest.mark.parametrize(("effort", "runs_vlm"), [(None, False), ("low", False), ("high", True)])
@pytest.mark.parametrize(("path", "body"), BODIES_BY_ROUTE)
def test_request_effort_overrides_server_effort(low_client, vlm_prompts, path, body, effort, runs_vlm):
    read_json(low_client.post(path, json={"query": "owls", "effort": effort, **body}))

    assert bool(vlm_prompts) == runs_vlm


@pytest.mark.parametrize("effort", ["extreme", "", "LOW", 1])
@pytest.mark.parametrize(("path", "body"), BODIES_BY_ROUTE)
def test_invalid_effort_is_rejected_with_valid_values(low_client, path, body, effort):
    response = low_client.post(path, json={"query": "owls", "effort": effort, **body})

    assert response.status_code == 422
    assert response.json()["message"] == "effort: Input should be 'low', 'medium' or 'high'."


@pytest.mark.parametrize(("effort", "runs_vlm"), [("low", False), ("high", True)])
def test_remote_ranker_forwards_effort(low_client, effort, runs_vlm):
    with Reranker(server=str(low_client.base_url), encoders="none") as remote_reranker:
        result = remote_reranker.rank("owls", TEXTS, effort=effort)

    assert result.readout == "served"
    assert bool(result.forward_passes) == runs_vlm


def test_serve_at_low_effort_never_opens_vlm(run_cli, pdf_path, tmp_path):
    options = ["--effort", "low", "--model", tmp_path, "--cache-dir", tmp_path / "cache"]  # no model is there

    with run_serve_command(run_cli, pdf_path, *options) as client:
        responses = [
            client.get("/v1/models"),
            client.post("/v1/prepare", json={"documents": TEXTS}),
            client.post("/rerank", json={"query": "owls", "texts": TEXTS, "truncation_direction": "left"}),
            post_rerank(client, [*TEXTS, *IMAGE_DOCUMENTS], max_tokens_per_doc=2),
            post_rerank(client, []),
            post_search(client, "harbour"),
        ]

    assert [response.text for response in responses if response.status_code != 200] == []


def test_serve_runs_vlm_before_first_health_check(run_cli, vlm_prompts):
    with run_serve_command(run_cli) as client:
        prompt_count = len(vlm_prompts)
        health = read_json(client.get("/health"))

    assert prompt_count > 0
    assert health == {"status": "ok"}


def test_failed_warm_up_exits_without_opening_port(run_cli, monkeypatch):
    port = find_free_port()

    def fail_to_fetch(_):
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((HOST, port))
        raise ModelError("The text encoder can't be downloaded.")

    monkeypatch.setattr(Reranker, "fetch", fail_to_fetch)

    result = run_cli("serve", "--port", port)

    assert result.exit_code == 1
    assert result.stderr == "error: The text encoder can't be downloaded.\n"


def test_port_in_use_fails_before_model_loads(run_cli, tmp_path):
    with socket.create_server((HOST, 0)) as listener:
        result = run_cli("serve", "--port", listener.getsockname()[1], "--model", tmp_path)

    assert result.exit_code == 2
    assert "Can't listen" in result.stderr
