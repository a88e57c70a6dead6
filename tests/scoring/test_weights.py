"""The models that apply at each effort, and the refinement of an open order."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sightrank import InputError
from sightrank.readouts.pointwise import PointwiseReadout
from sightrank.scoring.calibration import Calibration, parse_calibration
from sightrank.scoring.effort import Effort
from sightrank.scoring.features import EXPENSIVE_SOURCES, FeatureSource, FeatureVector, get_sources
from sightrank.scoring.fitting import LabelledList, fit_calibration
from sightrank.scoring.fusion import compute_list_logits, fuse
from sightrank.scoring.weights import Weights

WEIGHTS = Weights(
    full={"words": 1.0, "yes_no": 1.0, "bias": -1.0},
    fusion={"own": 1.0},
    prefilter={"words": 2.0, "bias": -2.0},
    lexical={"words": 1.5, "bias": -2.0},
    refinement={FeatureSource.VLM_EXCERPT: {"excerpt_yes_no": 0.5, "bias": 0.0}},
)
CALIBRATION = Calibration("pointwise", "a model", {"page": WEIGHTS})
MEDIUM_CALIBRATION = CALIBRATION.for_effort(Effort.MEDIUM)
BUILTIN_WEIGHTS = PointwiseReadout().calibration.weights_by_pair_type
FEATURE_VALUES = st.floats(-5, 5)


def build_vector(words, excerpt_yes_no=None):
    values = {"words": words}
    if excerpt_yes_no is not None:
        values["excerpt_yes_no"] = excerpt_yes_no
    return FeatureVector("page", values)


@pytest.mark.parametrize("pair_type", BUILTIN_WEIGHTS)
def test_low_effort_needs_no_expensive_feature(pair_type):
    weights = BUILTIN_WEIGHTS[pair_type].for_effort(Effort.LOW)

    assert weights.full
    assert weights.sources.isdisjoint(EXPENSIVE_SOURCES)


def test_weights_without_refinement_are_equal_at_medium_and_high_effort():
    weights = replace(WEIGHTS, refinement={})

    assert weights.for_effort(Effort.MEDIUM) == weights.for_effort(Effort.HIGH)
    assert weights.for_effort(Effort.MEDIUM).full == WEIGHTS.full


def test_model_without_its_vlm_features_gives_no_relevance():
    weights = Weights(WEIGHTS.full, WEIGHTS.fusion).for_effort(Effort.LOW)

    assert get_sources(weights.full) == {FeatureSource.LEXICAL}
    assert not weights.has_relevance


@given(st.lists(st.tuples(FEATURE_VALUES, st.none() | FEATURE_VALUES), min_size=1, max_size=8))
def test_refinement_only_redistributes_probability(rows):
    vectors = [build_vector(*row) for row in rows]
    unrefined_vectors = [build_vector(words) for words, _ in rows]
    is_unread = np.array([excerpt_yes_no is None for _, excerpt_yes_no in rows])

    logits = compute_list_logits(MEDIUM_CALIBRATION, vectors)

    unrefined_logits = compute_list_logits(MEDIUM_CALIBRATION, unrefined_vectors)
    assert logits[is_unread] == pytest.approx(unrefined_logits[is_unread])
    assert np.logaddexp.reduce(logits) == pytest.approx(np.logaddexp.reduce(unrefined_logits))
    assert fuse(MEDIUM_CALIBRATION, vectors).relevance == fuse(MEDIUM_CALIBRATION, unrefined_vectors).relevance


def test_refinement_overturns_close_order():
    vectors = [build_vector(1.1, excerpt_yes_no=-1), build_vector(1.0, excerpt_yes_no=1), build_vector(0)]

    assert fuse(MEDIUM_CALIBRATION, vectors).order == [1, 0, 2]


@pytest.mark.parametrize(("effort", "fitted_field"), [("low", "prefilter"), ("medium", "prefilter"), ("high", "full")])
def test_fit_changes_only_model_of_its_effort(effort, fitted_field):
    effort = Effort(effort)
    fitted_model = {"words": 9.0, "bias": 0.0}

    weights = WEIGHTS.merge_fitted(replace(WEIGHTS.for_effort(effort), full=fitted_model), effort)

    assert weights == replace(WEIGHTS, **{fitted_field: fitted_model})
    assert weights.for_effort(effort).full == fitted_model


@pytest.mark.parametrize("effort", [Effort.LOW, Effort.MEDIUM])
def test_fit_of_prefilter_gives_uncalibrated_weights_its_relevance(effort):
    uncalibrated_weights = replace(WEIGHTS, relevance={})
    fitted_model = {"words": 9.0, "bias": 0.0}
    fitted_weights = replace(uncalibrated_weights.for_effort(effort), full=fitted_model, relevance=None)

    weights = uncalibrated_weights.merge_fitted(fitted_weights, effort)

    assert weights.for_effort(effort).has_relevance
    assert weights.for_effort(Effort.HIGH).relevance == fitted_model


def test_fit_raises_weight_of_predictive_refinement():
    vectors = [build_vector(1.0, excerpt_yes_no=-0.5), build_vector(1.0, excerpt_yes_no=0.5), build_vector(0)]
    labelled_lists = [LabelledList(vectors, [False, True, False], [0, 0, 0])] * 20

    calibration = fit_calibration(labelled_lists, MEDIUM_CALIBRATION, "a model")

    refinement = calibration.weights_by_pair_type["page"].refinement[FeatureSource.VLM_EXCERPT]
    assert refinement["excerpt_yes_no"] > 1


def test_calibration_file_keeps_every_model():
    assert parse_calibration(CALIBRATION.to_json(), "a file") == CALIBRATION


@pytest.mark.parametrize(
    "changes",
    [{"cheap": {}}, {"refinement": {"telepathy": {"bias": 0}}}, {"no_text": "poster"}],
    ids=["no-prefilter", "unknown-source", "unknown-pair-type"],
)
def test_inconsistent_weights_are_rejected(changes):
    record = json.loads(CALIBRATION.to_json())
    record["kinds"]["page"] |= changes

    with pytest.raises(InputError, match="not a calibration"):
        parse_calibration(json.dumps(record), "a file")
