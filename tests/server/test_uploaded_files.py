"""Uploads are isolated from each other, and nothing that a client sends reaches the disk."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from disks import is_stored, write_files
from samples import build_noise_image, build_page_text, encode_image, write_pdf
from serving import (
    encode_base64,
    post_rerank,
    post_search,
    prepare_handles,
    read_json,
    read_scores,
    run_serve_command,
    run_server,
    search_snippets,
)

from sightrank.storage.tiers import Tier


@pytest.fixture(scope="module")
def server_cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def client(make_reranker, server_cache_directory):
    with run_server(make_reranker(encoders="none", cache_dir=server_cache_directory)) as client:
        yield client


@pytest.fixture(scope="module")
def pdf_bytes(tmp_path_factory):
    return write_pdf(
        tmp_path_factory.mktemp("pdf") / "a.pdf", [build_page_text("moon"), build_page_text("harbour")]
    ).read_bytes()


def post_file(client, name, content):
    return client.post("/v1/files", params={"name": name}, content=content)


def upload_file(client, name, content):
    return read_json(post_file(client, name, content))["id"]


def search_uploads(client, upload_ids, query="tides"):
    return read_json(post_search(client, query, files=upload_ids))["results"]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


# One upload


@pytest.fixture(scope="module")
def pdf_upload(client, pdf_bytes):
    return read_json(post_file(client, "../report", pdf_bytes))


@pytest.fixture(scope="module")
def pdf_hit(client, pdf_upload):
    return search_uploads(client, [pdf_upload["id"]], "harbour")[0]


def test_pdf_without_extension_is_detected(pdf_upload):
    assert pdf_upload["pages"] == 2


def test_hit_label_omits_directory_of_upload_name(pdf_hit):
    assert pdf_hit["label"] == "report"


def test_search_finds_matching_page_of_upload(pdf_hit):
    assert pdf_hit["page"] == 2


def test_image_of_uploaded_page_is_served(client, pdf_hit):
    assert client.get(pdf_hit["picture"]).is_success


def test_text_of_upload_is_not_written_to_disk(pdf_hit, server_cache_directory):
    assert not is_stored(server_cache_directory, "harbour")


def test_unsupported_format_is_rejected(client):
    assert "not in a file format" in post_file(client, "a.exe", b"MZ\0").json()["message"]


# Removal


def test_removed_upload_gives_410(client):
    upload_id = upload_file(client, "notes.txt", b"Tides rise.")

    response = client.delete(f"/v1/files/{upload_id}")

    assert response.status_code == 204
    assert post_search(client, "tides", files=[upload_id]).status_code == 410


def test_removed_upload_leaves_no_features_on_disk(client, pdf_bytes, server_cache_directory):
    upload_id = upload_file(client, "a.pdf", pdf_bytes)
    search_uploads(client, [upload_id], "harbour")

    client.delete(f"/v1/files/{upload_id}")

    assert not list(server_cache_directory.glob("store-v1/features/*"))


def test_removal_keeps_another_upload_of_same_bytes(client):
    first_id = upload_file(client, "notes.txt", b"Tides rise.")
    second_id = upload_file(client, "notes.txt", b"Tides rise.")

    client.delete(f"/v1/files/{second_id}")

    assert search_snippets(client, "tides", files=[first_id]) == ["Tides rise."]
    assert post_search(client, "tides", files=[second_id]).status_code == 410


def test_removal_keeps_handle_of_same_content(client):
    handles = prepare_handles(client, ["Tides fall."])
    upload_id = upload_file(client, "notes.txt", b"Tides fall.")

    client.delete(f"/v1/files/{upload_id}")

    assert post_rerank(client, handles, "tides").status_code == 200


def test_removal_frees_cached_features(make_reranker):
    reranker = make_reranker(encoders="none")
    with run_server(reranker) as client:
        upload_id = upload_file(client, "photo.png", encode_image(build_noise_image(0)))
        search_uploads(client, [upload_id])
        assert reranker.components.store.memory_cache.measure_usage()[Tier.FEATURES] > 0

        client.delete(f"/v1/files/{upload_id}")

        assert reranker.components.store.memory_cache.measure_usage()[Tier.FEATURES] == 0


# Several uploads


def test_uploads_of_same_bytes_keep_their_names(client):
    names = ["layoffs.txt", "notes.txt"]
    upload_ids = [upload_file(client, name, b"Tides rise.") for name in names]

    assert [search_uploads(client, [upload_id])[0]["file"] for upload_id in upload_ids] == names


def test_concurrent_first_uploads_are_isolated(make_reranker):
    texts = ["Tides of the first client.", "Tides of the second client."]
    barrier = threading.Barrier(len(texts))

    def upload_text(text):
        barrier.wait()
        return upload_file(client, "notes.txt", text.encode())

    with run_server(make_reranker(encoders="none")) as client, ThreadPoolExecutor(len(texts)) as pool:
        upload_ids = list(pool.map(upload_text, texts))
        snippets = [search_snippets(client, "tides", files=[upload_id])[0] for upload_id in upload_ids]

    assert snippets == texts


def test_uploads_with_same_name_are_both_searched(client):
    texts_by_id = {upload_file(client, "notes.txt", text.encode()): text for text in ("Tides rise.", "Tides fall.")}

    hits = search_uploads(client, list(texts_by_id))

    assert {hit["file_id"]: hit["snippet"] for hit in hits} == texts_by_id
    assert [hit["file"] for hit in hits] == ["notes.txt", "notes.txt"]


@pytest.mark.parametrize("patterns", [{"exclude": ["*.md"]}, {"include": ["*.txt"]}], ids=["exclude", "include"])
def test_patterns_apply_to_uploads(client, patterns):
    upload_ids = [upload_file(client, "a.txt", b"Tides rise."), upload_file(client, "b.md", b"Tides fall.")]
    assert search_snippets(client, "tides", files=upload_ids, **patterns) == ["Tides rise."]


# What `sightrank serve` writes to disk


@pytest.fixture
def user_cache_directory(tmp_path, monkeypatch):
    """The user's cache directory, which `serve PATH` uses by default."""
    monkeypatch.setenv("SIGHTRANK_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def docs_directory(tmp_path):
    return write_files(tmp_path / "docs", {"open.txt": "The museum opens."})


def build_image_document(seed):
    return {"image": encode_base64(encode_image(build_noise_image(seed)))}


def test_client_content_does_not_change_default_cache(run_cli, docs_directory, user_cache_directory, tmp_path):
    pdf = write_pdf(tmp_path / "a.pdf", [build_page_text("harbour")]).read_bytes()
    with run_serve_command(run_cli, docs_directory) as client:
        expected_files = read_files(user_cache_directory)

        upload_ids = [
            upload_file(client, "a.pdf", pdf),
            upload_file(client, "b.png", encode_image(build_noise_image(2))),
        ]
        search_uploads(client, upload_ids)
        handles = prepare_handles(client, ["A prepared passage.", {"pdf": encode_base64(pdf)}, build_image_document(1)])
        scores = read_scores(post_rerank(client, [*handles, build_image_document(3)], "tides"))
        snippets = search_snippets(client, build_image_document(4))

        assert len(scores) == 4
        assert snippets == ["The museum opens."]
        assert read_files(user_cache_directory) == expected_files


def test_cache_dir_does_not_store_uploads(run_cli, docs_directory, user_cache_directory):
    with run_serve_command(run_cli, docs_directory, "--cache-dir", user_cache_directory) as client:
        search_uploads(client, [upload_file(client, "photo.png", encode_image(build_noise_image(0)))])
        assert not list(user_cache_directory.glob("store-v1/*/*"))


def test_cache_dir_stores_handles_across_restart(run_cli, docs_directory, user_cache_directory):
    image = encode_image(build_noise_image(0))
    with run_serve_command(run_cli, docs_directory, "--cache-dir", user_cache_directory) as client:
        # An upload of the same image has already put its features in memory only.
        search_uploads(client, [upload_file(client, "photo.png", image)])
        handles = prepare_handles(client, ["A prepared passage.", {"image": encode_base64(image)}])
    assert is_stored(user_cache_directory, "A prepared passage.")

    with run_serve_command(run_cli, docs_directory, "--cache-dir", user_cache_directory) as client:
        assert post_rerank(client, handles, "tides").status_code == 200
