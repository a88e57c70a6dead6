"""`RemoteRanker`, against a real `sightrank serve` on the tiny model."""

import json
import subprocess
import sys

import numpy as np
import pytest
from samples import build_noise_image, build_page_text, write_dataset, write_pdf
from serving import run_server

from sightrank import Handle, HandleError, InputError, MultimodalInput, Reranker, pdf_pages
from sightrank.ranking import remote_client
from sightrank.scoring.fusion import sigmoid, to_logit
from sightrank.vlm.remote.connection import Connection

FIRST_STAGE_SCORES = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3]


@pytest.fixture(scope="module")
def documents_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("documents")
    write_pdf(directory / "a.pdf", [build_page_text(word) for word in ("moon", "sea", "owls", "bread", "rain")])
    build_noise_image(1).save(directory / "photo.jpg")
    return directory


@pytest.fixture(scope="module")
def candidates(documents_directory):
    pages = pdf_pages(documents_directory / "a.pdf", [4, 1, 2, 5])
    images = [build_noise_image(0), documents_directory / "photo.jpg"]
    return [*pages, *images, "owls", "", "owls", MultimodalInput("the sea", [pages[0].content])]


@pytest.fixture(scope="module")
def server_reranker(make_reranker):
    return make_reranker()


@pytest.fixture(scope="module")
def server_url(server_reranker):
    with run_server(server_reranker) as http_client:
        yield str(http_client.base_url)


@pytest.fixture
def client(server_url):
    return Reranker(server=server_url)


@pytest.fixture
def prepare_bodies(monkeypatch):
    """The bodies of the requests to /v1/prepare so far."""
    bodies = []
    call = Connection.request_json

    def record_body(connection, path, body=None):
        if path == "/v1/prepare":
            bodies.append(body)
        return call(connection, path, body)

    monkeypatch.setattr(Connection, "request_json", record_body)
    return bodies


def list_uploads(prepare_bodies):
    return [document for body in prepare_bodies for document in body["documents"]]


@pytest.mark.parametrize(
    ("query", "options"),
    [
        pytest.param("the sea", {}, id="text"),
        pytest.param("owls", {"first_stage_scores": FIRST_STAGE_SCORES}, id="first stage"),
        pytest.param(build_noise_image(3), {}, id="image"),
    ],
)
def test_remote_result_equals_local_result(client, reranker, candidates, query, options):
    expected = reranker.rank(query, candidates, **options)

    result = client.rank(query, candidates, **options)

    assert result.ranked_ids == expected.ranked_ids
    assert result.scores == pytest.approx(expected.scores, rel=1e-3)
    assert result.relevance == pytest.approx(expected.relevance, rel=1e-3)
    assert result.prompt_tokens == expected.prompt_tokens
    assert result.forward_passes == expected.forward_passes


def test_each_file_is_uploaded_once(client, candidates, prepare_bodies):
    client.rank("the sea", candidates)
    client.rank("owls", candidates, first_stage_scores=FIRST_STAGE_SCORES)
    client.rank(build_noise_image(3), candidates)

    assert [document.get("pages") for document in list_uploads(prepare_bodies)] == [[4, 1, 2, 5], None, None, None]


def test_top_k_is_applied_by_server(client, reranker, candidates):
    expected = reranker.rank("the sea", candidates, top_k=2)

    result = client.rank("the sea", candidates, top_k=2)

    assert result.ranked_ids[:2] == expected.ranked_ids[:2]
    assert result.forward_passes == expected.forward_passes
    assert [hit.score is None for hit in result.hits[:3]] == [False, False, True]


def test_vlm_depth_limits_candidates_sent(server_url):
    texts = ["Bread needs flour.", "The train leaves at noon.", "Owls hunt mice at night.", "Owls sleep by day."]

    result = Reranker(server=server_url, vlm_depth=1).rank("What do owls hunt?", texts)

    assert result.ranked_indices[:2] == [2, 3]
    assert [hit.score is None for hit in result] == [False, True, True, True]


def test_handles_work_for_any_client(client, server_url, candidates, prepare_bodies):
    handles = client.prepare(candidates[:7])
    expected = client.rank("the sea", candidates[:7])
    upload_count = len(list_uploads(prepare_bodies))

    result = Reranker(server=server_url).rank("the sea", [Handle(handle.key) for handle in handles])

    assert result.scores == pytest.approx(expected.scores)
    assert client.rank("the sea", handles).ranked_ids == expected.ranked_ids
    assert len(list_uploads(prepare_bodies)) == upload_count


def test_evicted_handle_raises_handle_error(client, server_reranker, candidates):
    handles = client.prepare(candidates[:7])
    server_reranker.components.store.memory_cache.clear()

    with pytest.raises(HandleError, match="no longer stored"):
        client.rank("the sea", handles)


def test_evicted_candidates_are_uploaded_again(client, server_reranker, candidates):
    expected = client.rank("the sea", candidates[:7])
    server_reranker.components.store.memory_cache.clear()

    result = client.rank("the sea", candidates[:7])

    assert result.scores == pytest.approx(expected.scores, rel=1e-3)


def test_large_pdf_is_uploaded_as_images_in_several_requests(client, candidates, prepare_bodies, monkeypatch):
    monkeypatch.setattr(remote_client, "_MAX_FILE_BYTES", 1000)
    monkeypatch.setattr(remote_client, "_MAX_BODY_BYTES", 1000)

    result = client.rank("the sea", candidates[:2])

    assert len(set(result.scores)) == 2
    assert [list(document) for document in list_uploads(prepare_bodies)] == [["text", "images"]] * 2
    assert len(prepare_bodies) == 2


def test_remote_search_equals_local_search(client, reranker, documents_directory):
    expected = reranker.search("the sea", documents_directory)

    result = client.search("the sea", documents_directory)

    assert result.ranked_ids == expected.ranked_ids
    assert result.scores == pytest.approx(expected.scores, rel=1e-3)


def test_remote_evaluation_fuses_after_unfused_run(client, reranker, tmp_path):
    dataset = write_dataset(tmp_path / "set", 6)

    runs = {}
    for name, evaluated_reranker in (("local", reranker), ("remote", client)):
        for fusion in (False, True):
            evaluated_reranker.evaluate(dataset, tmp_path / name, fusion=fusion)
            runs[name, fusion] = (tmp_path / name / "reranked.run").read_text()

    assert runs["remote", False] == runs["local", False]
    assert runs["remote", True] == runs["local", True]
    assert runs["local", True] != runs["local", False]


def test_calibration_of_release_0_3_0_rescales_server_logits(client, server_url, tmp_path):
    weights = {"own": {"served": 2.0}, "fusion": {"own": 1.0, "served_fusion": 1.0}}
    calibration = {"format": "sightrank-calibration", "version": 3, "readout": "served", "kinds": {"any": weights}}
    path = tmp_path / "calibration.json"
    path.write_text(json.dumps(calibration | {"model": client.model_info.name}))
    server_logits = [to_logit(score) for score in client.rank("owls", ["owls", "bread"]).scores]

    result = Reranker(server=server_url, calibration=path).rank("owls", ["owls", "bread"])

    assert result.scores == pytest.approx(sigmoid(2 * np.array(server_logits)))
    assert result.relevance == result.scores


def test_client_imports_no_model_library(server_url):
    code = (
        "import sys, sightrank; result = sightrank.Reranker(server=sys.argv[1]).rank('red', ['a', 'b']);"
        "print(len(result), {'torch', 'openvino'} & set(sys.modules))"
    )

    assert subprocess.check_output([sys.executable, "-c", code, server_url], text=True) == "2 set()\n"


def test_client_rejects_readout_option(server_url):
    with pytest.raises(InputError, match="chooses its own readout"):
        Reranker(server=server_url, readout="choice").rank("red", ["a"])


def test_check_tests_server_as_one_readout(server_url):
    report = Reranker(server=server_url, readout="yes-no").check()

    assert [check.readout for check in report.readouts] == ["served"]
