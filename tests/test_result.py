"""`RerankResult`: thresholds, diagnostics and display."""

import pytest

from sightrank import DiagnosticCode, Hit, InputError, RerankResult


@pytest.fixture(scope="module")
def uncalibrated_reranker(make_reranker):
    return make_reranker(encoders="none")


@pytest.fixture(scope="module")
def uncalibrated_result(uncalibrated_reranker):
    return uncalibrated_reranker.rank("owls", ["owls hunt", " ", "bats"])


def test_top_returns_input_order_after_failure(uncalibrated_reranker, tmp_path):
    candidates = ["owls", tmp_path / "missing.png", "bats"]

    result = uncalibrated_reranker.rank("owls", candidates, on_error="keep_first_stage")

    assert result.failure_type == "InputError"
    assert [hit.index for hit in result.top(2, min_relevance=0.05)] == [0, 1]


def test_blank_has_no_relevance_in_uncalibrated_ranking(uncalibrated_result):
    assert uncalibrated_result.relevance == [None, None, None]
    assert uncalibrated_result.likely is None


def test_blank_has_zero_relevance_in_calibrated_ranking(reranker):
    assert reranker.rank("owls", ["owls hunt", " "]).relevance[1] == 0


def test_min_relevance_rejects_uncalibrated_ranking(uncalibrated_result):
    with pytest.raises(InputError, match="min_relevance needs relevance"):
        uncalibrated_result.top(3, 0.05)


def test_min_relevance_rejects_single_uncalibrated_hit():
    result = RerankResult([Hit("text", 0, 0.9, None), Hit("photo", 1, 0.01, 0.01)], "pointwise")

    assert result.likely is None
    with pytest.raises(InputError, match="candidate text lacks"):
        result.top(2, 0.05)


def test_notes_render_diagnostics(uncalibrated_result):
    diagnostics = uncalibrated_result.diagnostics

    assert [diagnostic.code for diagnostic in diagnostics] == [
        DiagnosticCode.BLANK_CANDIDATE,
        DiagnosticCode.UNCALIBRATED,
    ]
    assert uncalibrated_result.notes == [diagnostic.message for diagnostic in diagnostics]


def test_repr_escapes_control_characters():
    result = RerankResult([Hit("<b>\x1b[2J", 0)], "pointwise")

    assert "<b>\\x1b[2J" in repr(result)


def test_html_repr_escapes_markup():
    result = RerankResult([Hit("<b>\x1b[2J", 0)], "pointwise")

    assert "&lt;b&gt;" in result._repr_html_()
