"""A scan has the same features through every entry point, and OCR runs on it only once."""

import json

import pytest
from scans import build_photo, build_text_image, forbid_ocr, open_first_page, write_scanned_pdf
from serving import encode_base64, run_server

from sightrank import pdf_pages

QUERY = "boiler warranty"


class TestMixedCandidates:
    @pytest.fixture(scope="class", params=[QUERY, "Find boiler warranty?"], ids=["keywords", "question"])
    @staticmethod
    def features(request, reranker, tmp_path_factory):
        directory = tmp_path_factory.mktemp("mixed")
        scan = build_text_image()
        unstamped_pdf = write_scanned_pdf(directory / "unstamped.pdf", scan)
        stamped_pdf = write_scanned_pdf(directory / "stamped.pdf", scan, "Scanned by the copier, page 1")
        candidates = [open_first_page(unstamped_pdf), open_first_page(stamped_pdf), scan, build_photo(0), "a text"]
        return reranker.rank(request.param, candidates).features

    def test_pair_type_depends_only_on_candidate(self, features):
        assert [vector.pair_type for vector in features] == ["page", "page", "page", "photo", "text"]

    def test_stamp_does_not_change_word_match(self, features):
        unstamped_features, stamped_features = features[:2]

        assert unstamped_features.values["words"] == pytest.approx(stamped_features.values["words"], abs=0.05)


@pytest.fixture(scope="module")
def pdf_path(tmp_path_factory):
    """An upside-down scan, in a directory that is also a dataset with one question."""
    directory = tmp_path_factory.mktemp("documents")
    (directory / "questions.csv").write_text(f"question,file,page\n{QUERY},scan.pdf,1\n")
    return write_scanned_pdf(directory / "scan.pdf", build_text_image().rotate(180))


@pytest.fixture(scope="module")
def shared_cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("shared_cache")


@pytest.fixture(scope="module")
def reference_result(make_reranker, shared_cache_directory, pdf_path):
    """The result of `rank`, which also caches the scan's OCR text."""
    return make_reranker(cache_dir=shared_cache_directory).rank(QUERY, pdf_pages(pdf_path))


def test_rank_matches_words_in_scan(reference_result):
    assert reference_result.features[0].values["words"] > 0.9


def test_server_relevance_matches_rank(make_reranker, pdf_path, reference_result):
    body = {"query": QUERY, "documents": [{"pdf": encode_base64(pdf_path.read_bytes())}]}

    with run_server(make_reranker()) as client:
        response = client.post("/rerank", json=body).json()

    assert response["results"][0]["relevance"] == pytest.approx(reference_result[0].relevance)


class TestWithCachedOcr:
    @pytest.fixture(autouse=True)
    def _forbid_ocr(self, monkeypatch, reference_result):
        forbid_ocr(monkeypatch)

    @pytest.fixture(scope="class")
    @staticmethod
    def second_reranker(make_reranker, shared_cache_directory, reference_result):
        return make_reranker(cache_dir=shared_cache_directory)

    def test_evaluation_features_match_rank(self, second_reranker, pdf_path, reference_result, tmp_path):
        output_directory = tmp_path / "report"

        second_reranker.evaluate(pdf_path.parent, output_directory)

        journal_path = next(output_directory.glob("journal*"))
        (features,) = json.loads(journal_path.read_text())["signals"]
        assert features["values"] == pytest.approx(reference_result.features[0].values)

    def test_search_relevance_matches_rank(self, second_reranker, pdf_path, reference_result):
        result = second_reranker.search(QUERY, pdf_path)

        assert result[0].relevance == pytest.approx(reference_result[0].relevance)

    def test_handle_relevance_matches_rank(
        self, make_reranker, second_reranker, shared_cache_directory, pdf_path, reference_result
    ):
        handles = second_reranker.prepare(pdf_pages(pdf_path))

        result = make_reranker(cache_dir=shared_cache_directory).rank(QUERY, handles)

        assert result[0].relevance == pytest.approx(reference_result[0].relevance)

    def test_other_model_configuration_reuses_ocr(self, make_reranker, shared_cache_directory, pdf_path):
        reranker = make_reranker(cache_dir=shared_cache_directory, dtype="bfloat16", detail=64)

        result = reranker.rank(QUERY, pdf_pages(pdf_path))

        assert result.features[0].pair_type == "page"
