"""Searching served directories, and opening their hits."""

import io
import os
import threading

import pytest
from PIL import Image
from samples import build_page_text, write_pdf
from serving import post_search, read_json, run_server, search_snippets, wait_until, write_served_directory

from sightrank.search.corpus import DirectoryCorpus
from sightrank.search.service import SearchRequest
from sightrank.search.watcher import Watcher

SERVABLE_FILE_COUNT = 2


def wait_for_servable_files(client):
    def is_indexed():
        status = client.get("/v1/status").json()
        return status["files"] == SERVABLE_FILE_COUNT and not status["waiting"]

    wait_until(is_indexed)


def search_hits(client, query, **fields):
    return read_json(post_search(client, query, **fields))["results"]


def post_page(client, unit_id):
    return client.post("/v1/page", json={"unit": unit_id})


@pytest.fixture(scope="module")
def docs_directory(tmp_path_factory):
    return write_served_directory(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def search_reranker(make_reranker):
    return make_reranker()


@pytest.fixture(scope="module")
def search_client(search_reranker, docs_directory):
    with run_server(search_reranker, paths=[docs_directory]) as client:
        wait_for_servable_files(client)
        yield client


@pytest.fixture(scope="module")
def search_reply(search_client):
    return read_json(post_search(search_client, "harbour", top_n=1, include="*.pdf"))


@pytest.fixture(scope="module")
def hit(search_reply):
    """The second and last page of a.pdf."""
    (hit,) = search_reply["results"]
    return hit


def test_status_reports_skipped_links(search_client):
    assert "1 links that lead out" in search_client.get("/v1/status").json()["notes"][0]


def test_hit_equals_library_hit(hit, search_reranker, docs_directory):
    expected_hit = search_reranker.search("harbour", docs_directory, top_k=1, include="*.pdf")[0]

    assert hit["id"] == expected_hit.id
    assert hit["relevance"] == pytest.approx(expected_hit.relevance)
    assert hit["snippet"] == expected_hit.snippet


def test_hit_marks_query_terms(hit):
    assert [hit["snippet"][start:end] for start, end in hit["marks"]] == ["harbour"]


def test_hit_has_regions(hit):
    assert hit["regions"]


@pytest.mark.parametrize("stage", ["index", "retrieve", "prefilter", "highlight"])
def test_reply_has_seconds_by_stage(search_reply, stage):
    assert search_reply["timings"][stage] > 0


def test_image_has_requested_max_side(search_client, hit):
    response = search_client.get(hit["picture"], params={"edge": 900})
    assert max(Image.open(io.BytesIO(response.content)).size) == 900


def test_image_cannot_be_embedded_by_another_site(search_client, hit):
    assert search_client.get(hit["picture"], headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403


def test_last_page_has_no_next_unit(search_client, hit):
    assert post_page(search_client, hit["unit"]).json()["next"] is None


def test_previous_unit_opens_previous_page(search_client, hit):
    previous_unit_id = post_page(search_client, hit["unit"]).json()["previous"]
    assert "moon" in post_page(search_client, previous_unit_id).json()["text"]


def test_quick_search_orders_without_scores(search_client, hit):
    quick_hit = search_hits(search_client, "harbour", quick=True)[0]

    assert quick_hit["id"] == hit["id"]
    assert quick_hit["score"] is None


def test_search_without_directory_is_rejected(client):
    assert "no directory to search" in post_search(client, "moon").json()["message"]


def test_search_follows_changes_on_disk(make_reranker, tmp_path):
    def has_current_files():
        return sorted(hit["label"] for hit in search_hits(client, "coffee")) == ["a.pdf", "caf?.txt:1"]

    directory = write_served_directory(tmp_path)
    with run_server(make_reranker(encoders="none"), paths=[directory]) as client:
        wait_for_servable_files(client)
        stale_hit = search_hits(client, "harbour", include="*.pdf")[0]

        write_pdf(directory / "a.pdf", [build_page_text("desert")])
        (directory / os.fsdecode(b"caf\xe9.txt")).write_text("Espresso is strong coffee.")
        (directory / "owls.txt").unlink()

        wait_until(has_current_files)
        assert client.get(stale_hit["picture"]).status_code == 404


def test_incomplete_index_is_reported_until_search_waits(search_reranker, tmp_path, monkeypatch):
    file_count = 40
    for index in range(file_count):
        (tmp_path / f"{index}.txt").write_text(f"Note {index}.")
    paused_event = threading.Event()
    resume_event = threading.Event()
    run_pending_stages = Watcher._run_pending_stages

    def pause_pending_stages(*arguments):
        paused_event.set()
        resume_event.wait()
        return run_pending_stages(*arguments)

    monkeypatch.setattr(Watcher, "_run_pending_stages", pause_pending_stages)

    with run_server(search_reranker, paths=[tmp_path]) as client:
        try:
            wait_until(paused_event.is_set)
            partial_status = read_json(client.get("/v1/status"))
            partial_reply = read_json(post_search(client, "note", quick=True))
        finally:
            resume_event.set()
        final_reply = read_json(post_search(client, "note", quick=True, wait=True))
        final_status = read_json(client.get("/v1/status"))

    assert partial_status["files"] == file_count
    assert partial_status["waiting"] == partial_status["coverage"]["pending_text_embedding_count"] > 0
    assert partial_status["percent"] < 100
    assert partial_reply["coverage"] == partial_status["coverage"]
    assert partial_reply["notes"][0].startswith("Indexing is")
    assert final_reply["coverage"]["is_complete"]
    assert (final_status["waiting"], final_status["percent"]) == (0, 100)


# An index that also contains files outside the served directory


@pytest.fixture(scope="module")
def shared_index_reranker(make_reranker, tmp_path_factory):
    return make_reranker(cache_dir=tmp_path_factory.mktemp("cache"), encoders="none")


@pytest.fixture(scope="module")
def private_unit_ids(shared_index_reranker, docs_directory):
    """Index two files beside the served directory, and return their unit ids."""
    private_pdf = write_pdf(docs_directory.parent / "private.pdf", [build_page_text("password")])
    paths = [docs_directory.parent / "outside.txt", private_pdf]
    shared_index_reranker.index(paths)

    components = shared_index_reranker.components
    request = SearchRequest("password", DirectoryCorpus(components.index_manager, paths), is_quick=True)
    units = components.search_service.search(request).units
    assert len(units) == len(paths)
    return [f"{unit.document_id}-{unit.unit_number}" for unit in units]


@pytest.fixture(scope="module")
def shared_index_client(shared_index_reranker, docs_directory, private_unit_ids):
    with run_server(shared_index_reranker, paths=[docs_directory], api_key="k") as client:
        client.headers["Authorization"] = "Bearer k"
        wait_for_servable_files(client)
        yield client


def test_include_pattern_cannot_reach_private_files(shared_index_client):
    snippets = search_snippets(shared_index_client, "password", include=["../*", "*"])
    assert "password" not in " ".join(snippets)


def test_page_of_private_file_is_not_found(shared_index_client, private_unit_ids):
    assert {post_page(shared_index_client, unit_id).status_code for unit_id in private_unit_ids} == {404}


def test_image_of_private_file_is_not_found(shared_index_client, private_unit_ids):
    status_codes = {shared_index_client.get(f"/v1/pictures/{unit_id}").status_code for unit_id in private_unit_ids}
    assert status_codes == {404}


def test_page_of_unknown_document_is_not_found(shared_index_client):
    assert post_page(shared_index_client, "99-1").status_code == 404


def test_path_is_not_accepted_as_unit_id(shared_index_client):
    assert shared_index_client.get("/v1/pictures/..%2Fprivate.pdf").status_code in (404, 422)
