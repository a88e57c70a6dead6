"""Ranking prepared candidates, on the tiny model. A new reranker on the same cache stands for a later process."""

import shutil

import pytest
from samples import build_noise_image, build_page_text, write_pdf

from sightrank import Handle, HandleError, RerankCandidate, pdf_pages


@pytest.fixture
def candidates(tmp_path):
    build_noise_image(0).save(tmp_path / "a.png")
    return [RerankCandidate("photo", tmp_path / "a.png", {"k": 1}), "some text", build_noise_image(1)]


@pytest.fixture
def page_candidates(tmp_path):
    build_noise_image(0).save(tmp_path / "a.png")
    return [
        tmp_path / "a.png",
        *pdf_pages(write_pdf(tmp_path / "a.pdf", [build_page_text("moon"), build_page_text("sea")])),
    ]


def delete_source_files(directory):
    for path in directory.glob("a.*"):
        path.unlink()


def test_handles_rank_like_candidates(make_reranker, candidates, tmp_path, readout):
    expected = make_reranker(readout=readout).rank("red", candidates)
    first_reranker = make_reranker(readout=readout, cache_dir=tmp_path)
    handles = first_reranker.prepare(candidates)
    delete_source_files(tmp_path)

    for reranker in (first_reranker, make_reranker(readout=readout, cache_dir=tmp_path)):
        result = reranker.rank("red", handles)
        assert result.scores == pytest.approx(expected.scores, abs=1e-4)
        assert [(hit.id, hit.metadata) for hit in result] == [(hit.id, hit.metadata) for hit in expected]


def test_handle_requires_same_cache_settings(make_reranker, candidates, tmp_path, readout):
    handles = make_reranker(readout=readout, cache_dir=tmp_path).prepare(candidates)
    delete_source_files(tmp_path)

    for reranker in (make_reranker(), make_reranker(cache_dir=tmp_path, detail=64)):
        with pytest.raises(HandleError, match="candidate photo is no longer stored"):
            reranker.rank("red", handles)


def test_handle_key_is_never_used_as_path(reranker):
    with pytest.raises(HandleError, match="not one that prepare"):
        reranker.rank("red", [Handle("../../elsewhere")])


def test_handle_keeps_prefilter_inputs(make_reranker, page_candidates, tmp_path, cache_directory):
    expected = make_reranker().rank("the sea on page 2", page_candidates)
    handles = make_reranker(cache_dir=cache_directory).prepare(page_candidates)
    delete_source_files(tmp_path)

    result = make_reranker(cache_dir=cache_directory).rank("the sea on page 2", handles)

    assert result.relevance == pytest.approx(expected.relevance)
    assert result.features[2].values["named_page"] == 1


def test_handle_is_scored_without_stored_embeddings(make_reranker, page_candidates, tmp_path, cache_directory):
    handles = make_reranker(cache_dir=cache_directory).prepare(page_candidates)
    delete_source_files(tmp_path)
    shutil.rmtree(cache_directory / "store-v1/vectors")

    result = make_reranker(cache_dir=cache_directory).rank("the sea", handles)

    assert result[0].score is not None
