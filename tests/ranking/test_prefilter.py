"""The selection of contenders by `top_k`, by early exit and by `vlm_depth`."""

import pytest
from drawings import DRAWINGS, TEXTS
from samples import build_noise_image

from sightrank.documents.extracted_text import ExtractedText
from sightrank.documents.inputs import Content
from sightrank.ranking.batch import CandidateBatch, CandidateRecord

TICKET_QUERY = "What does a family ticket cost?"
OWL_QUERY = "How do owls hunt?"
OWL_TEXTS = {11: "An owl's feathers let it hunt in silence.", 17: "Owls hunt mice at night, and sleep by day."}
SHELF_TEXTS = [OWL_TEXTS.get(index, f"The {index}th shelf holds jars of beans and rice.") for index in range(20)]


@pytest.fixture(scope="module")
def top_k_result(default_reranker, report_pages):
    return default_reranker.rank(TICKET_QUERY, report_pages, top_k=2, effort="high")


@pytest.fixture(scope="module")
def full_result(default_reranker, report_pages):
    return default_reranker.rank(TICKET_QUERY, report_pages, effort="high")


def test_top_k_saves_forward_passes(top_k_result, full_result):
    assert top_k_result.forward_passes < full_result.forward_passes - 2


def test_top_k_keeps_answer_first(top_k_result):
    assert top_k_result[0].metadata["page"] == 5
    assert "amily" in top_k_result[0].snippet


def test_top_k_puts_unscored_hits_last(top_k_result, report_pages):
    scored_hits = [hit for hit in top_k_result if hit.score is not None]

    assert top_k_result.hits[: len(scored_hits)] == scored_hits
    assert 2 <= len(scored_hits) < len(top_k_result) == len(report_pages)


def test_top_k_does_not_change_relevance(top_k_result, full_result):
    scored_hits = [hit for hit in top_k_result if hit.score is not None]

    expected_relevance = [full_result.relevance[hit.index] for hit in scored_hits]
    assert [hit.relevance for hit in scored_hits] == pytest.approx(expected_relevance, abs=0.01)


def test_unrelated_photo_exits_before_vlm(default_reranker):
    result = default_reranker.rank(
        "a red circle", [DRAWINGS[0], build_noise_image(1), build_noise_image(2)], effort="high"
    )

    assert ["yes_no" in features.values for features in result.features] == [True, False, False]
    assert result.relevance[0] > 0.05 > max(result.relevance[1:])


def test_sliced_image_is_matched_by_best_passage(default_reranker, report_pages):
    text = "\n\n".join([*[TEXTS[2]] * 18, f"{TEXTS[1]}\n{TEXTS[1]}"])
    image = report_pages[0].content
    page = CandidateRecord(Content("", (image,), (ExtractedText(text, True, slice_count=1),)), 0)
    long_image = CandidateRecord(Content("", (image,), (ExtractedText(text, True, slice_count=8),)), 1)
    batch = CandidateBatch(Content("refunds to the card"), [page, long_image])

    default_reranker.components.ranker.prefilter.extract_features(batch)

    assert long_image.features.values["words"] > page.features.values["words"]
    assert long_image.features.values["opening_similarity"] > page.features.values["opening_similarity"]


def test_vlm_depth_scores_only_best_candidates(make_reranker, readout):
    expected = make_reranker(readout=readout).rank(OWL_QUERY, list(OWL_TEXTS.values()))

    result = make_reranker(readout=readout, vlm_depth=2).rank(OWL_QUERY, SHELF_TEXTS)

    assert [result.scores[index] for index in OWL_TEXTS] == pytest.approx(expected.scores)
    assert result.forward_passes == expected.forward_passes
    assert sorted(result.ranked_indices) == list(range(20))
    assert [hit.score is not None for hit in result] == [True] * 2 + [False] * 18


def test_candidates_beyond_vlm_depth_follow_in_prefilter_order(make_reranker, readout):
    result = make_reranker(readout=readout, vlm_depth=2).rank(OWL_QUERY, SHELF_TEXTS)

    deeper_result = make_reranker(readout=readout, vlm_depth=3).rank(OWL_QUERY, SHELF_TEXTS)

    assert result.ranked_indices[2] in deeper_result.ranked_indices[:3]


def test_vlm_depth_accepts_first_stage_scores(make_reranker, readout):
    result = make_reranker(readout=readout, vlm_depth=2).rank(OWL_QUERY, SHELF_TEXTS, first_stage_scores=range(20))

    scores = [score for score in result.scores if score is not None]
    assert len(scores) == 2
    if readout == "choice":
        assert sum(scores) == pytest.approx(1)


def test_vlm_depth_selects_among_handles(make_reranker, tmp_path):
    options = {"readout": "yes-no", "vlm_depth": 1, "cache_dir": tmp_path}
    handles = make_reranker(**options).prepare(DRAWINGS)

    result = make_reranker(**options).rank("a green triangle", handles)

    assert result[0].index == 2
    assert result.forward_passes == 1
