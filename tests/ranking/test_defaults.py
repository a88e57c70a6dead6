"""Which adapter and weights apply to the default models, and to other ones."""

import json
from pathlib import Path

import pytest
from drawings import DRAWINGS, TEXTS
from samples import write_dataset

from sightrank import InputError, Reranker
from sightrank.readouts.pointwise import PointwiseReadout

TICKET_QUERY = "What does a family ticket cost?"
OWL_QUERY = "When do owls hunt?"
OTHER_ENCODERS = {"text": "sentence-transformers/all-MiniLM-L6-v2"}


@pytest.fixture(scope="module")
def untuned_reranker(tmp_path_factory):
    """The default models, with a calibration that was fitted without an adapter."""
    calibration = json.loads(PointwiseReadout().calibration.to_json())
    del calibration["adapter"]
    path = tmp_path_factory.mktemp("calibration") / "fitted.json"
    path.write_text(json.dumps(calibration))
    return Reranker(calibration=path)


@pytest.fixture(scope="module")
def other_encoder_calibration(make_reranker, tmp_path_factory):
    directory = tmp_path_factory.mktemp("fitted")
    path = directory / "calibration.json"
    make_reranker(encoders=OTHER_ENCODERS).evaluate(write_dataset(directory / "set"), directory / "report", fit=path)
    return path


def test_calibration_without_adapter_disables_default_adapter(default_reranker, untuned_reranker):
    assert "adapter" in default_reranker.components.ranker.identity
    assert "adapter" not in untuned_reranker.components.ranker.identity


def test_default_adapter_does_not_affect_photos(default_reranker, untuned_reranker):
    expected = untuned_reranker.rank("a red circle", DRAWINGS[:1])

    result = default_reranker.rank("a red circle", DRAWINGS[:1])

    # The default reranker may have cached this prefix from another batch.
    assert result.scores == pytest.approx(expected.scores, abs=0.002)


def test_default_adapter_raises_logit_of_answer_page(default_reranker, untuned_reranker, report_pages):
    (untuned_features,) = untuned_reranker.rank(TICKET_QUERY, [report_pages[4]], effort="high").features

    (tuned_features,) = default_reranker.rank(TICKET_QUERY, [report_pages[4]], effort="high").features

    assert tuned_features.values["yes_no"] > untuned_features.values["yes_no"] + 1


def test_format1_calibration_keeps_its_features(report_pages, tmp_path):
    manifest = json.loads((Path(__file__).parents[1] / "stored/0.2.0/default-adapter.json").read_text())
    path = tmp_path / "calibration.json"
    path.write_text(json.dumps(manifest["calibration"] | {"adapter": manifest["sha256"]}))
    reranker = Reranker(calibration=path)

    result = reranker.rank(TICKET_QUERY, [report_pages[4], TEXTS[0]], top_k=1)

    assert reranker.components.ranker.identity["adapter"] == manifest["sha256"]
    assert list(reranker.components.adapter.pair_types) == manifest["kinds"]
    assert [features.pair_type for features in result.features] == ["page", "passage"]
    assert all("yes_no" in features.values for features in result.features)
    assert not any("chunk_similarity" in features.values for features in result.features)


def test_vlm_scores_every_candidate_without_encoders():
    result = Reranker(encoders="none").rank("a red circle", [*DRAWINGS, TEXTS[0]], top_k=1)

    assert result[0].index == 0
    assert None not in result.relevance
    assert all("yes_no" in features.values for features in result.features)
    assert not any("picture_match" in features.values for features in result.features)


def test_instruction_ignored_by_encoders_adds_note(default_reranker):
    assert "take no instruction" in default_reranker.rank("owls", TEXTS, instruction="Prefer birds.").notes[0]


def test_uncalibrated_vlm_affects_scores_but_not_relevance(default_reranker, reranker):
    result = reranker.rank(OWL_QUERY, TEXTS)

    assert result.relevance == default_reranker.rank(OWL_QUERY, TEXTS).relevance
    assert result.scores != result.relevance


def test_uncalibrated_vlm_alone_gives_no_relevance(make_reranker):
    result = make_reranker(encoders="none").rank(OWL_QUERY, TEXTS)

    assert result.relevance == [None] * 4
    assert None not in result.scores
    assert "eval --fit" in result.notes[0]
    with pytest.raises(InputError, match="min_relevance needs relevance"):
        result.top(1, 0.05)


def test_other_encoder_gives_no_relevance(make_reranker):
    assert make_reranker(encoders=OTHER_ENCODERS).rank("night birds", TEXTS).relevance == [None] * 4


def test_other_encoder_gives_relevance_once_fitted(make_reranker, other_encoder_calibration):
    reranker = make_reranker(encoders=OTHER_ENCODERS, calibration=other_encoder_calibration)

    assert None not in reranker.rank("night birds", TEXTS).relevance


def test_calibration_requires_its_encoders(make_reranker, other_encoder_calibration):
    with pytest.raises(InputError, match="fitted with the text encoder sentence-transformers/all"):
        make_reranker(calibration=other_encoder_calibration)
