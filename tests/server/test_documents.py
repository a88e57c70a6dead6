"""Invalid documents, and documents that are fetched from URLs."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from samples import build_noise_image, encode_image
from serving import encode_base64, post_rerank, read_scores, run_server

PNG = encode_image(build_noise_image(0))
TRUNCATED_JPEG = encode_image(build_noise_image(0, (400, 400)), "JPEG")[:1500]


@pytest.fixture(scope="module")
def file_server_port(tmp_path_factory):
    """The port of a server with /a.png, and /directory, which redirects to /directory/."""
    root = tmp_path_factory.mktemp("files")
    (root / "directory").mkdir()
    (root / "a.png").write_bytes(PNG)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=root)) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server.server_port
        server.shutdown()


@pytest.fixture(scope="module")
def fetching_client(reranker, file_server_port):
    with run_server(reranker, allowed_hosts=[f"127.0.0.1:{file_server_port}"]) as client:
        yield client


def assert_document_is_rejected(client, document, expected_status, expected_message):
    response = post_rerank(client, ["fine", document])

    assert response.status_code == expected_status
    assert "document 1" in response.json()["message"]
    assert expected_message in response.json()["message"]


@pytest.mark.parametrize(
    ("document", "expected_status", "expected_message"),
    [
        pytest.param({"image": encode_base64(b"junk")}, 400, "corrupt", id="not-an-image"),
        pytest.param({"image": encode_base64(TRUNCATED_JPEG)}, 400, "corrupt", id="truncated-image"),
        pytest.param({"image": __file__}, 400, "opens no path", id="local-path"),
        pytest.param({"pdf": encode_base64(b"junk")}, 400, "not a readable PDF", id="not-a-pdf"),
        pytest.param({"picture": "x"}, 400, "has none of", id="unknown-field"),
        pytest.param({"handle": "0" * 64}, 410, "no longer stored", id="unknown-handle"),
        pytest.param({"text": 3}, 422, "text", id="wrong-type"),
        pytest.param("x" * 1_000_001, 413, "characters", id="long-text"),
    ],
)
def test_invalid_document_is_named_in_client_error(client, document, expected_status, expected_message):
    assert_document_is_rejected(client, document, expected_status, expected_message)


def test_url_is_rejected_by_default(client, file_server_port):
    document = {"image": f"http://127.0.0.1:{file_server_port}/a.png"}
    assert_document_is_rejected(client, document, 400, "hasn't allowed")


def test_url_on_allowed_host_is_fetched(fetching_client, file_server_port):
    response = post_rerank(fetching_client, [{"image": f"http://127.0.0.1:{file_server_port}/a.png"}])

    data_url = f"data:image/png;base64,{encode_base64(PNG)}"
    assert read_scores(response) == read_scores(post_rerank(fetching_client, [{"image": data_url}]))


def test_redirect_is_not_followed(fetching_client, file_server_port):
    response = post_rerank(fetching_client, [{"image": f"http://127.0.0.1:{file_server_port}/directory"}])
    assert "responded with status 301" in response.text


def test_other_name_of_allowed_host_is_rejected(fetching_client, file_server_port):
    response = post_rerank(fetching_client, [{"image": f"http://localhost:{file_server_port}/a.png"}])
    assert "hasn't allowed" in response.text
