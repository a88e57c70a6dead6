"""How fusion treats the two scales of first-stage scores."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sightrank.readouts.pointwise import PointwiseReadout
from sightrank.scoring.features import FeatureVector
from sightrank.scoring.fusion import FirstStageScores, ScoreScale, fuse, sigmoid

CALIBRATION = PointwiseReadout().calibration
score_lists = st.lists(st.integers(-50, 50), min_size=2, max_size=16)


def build_features(count):
    names = CALIBRATION.weights_by_pair_type["text"].full
    return [FeatureVector("text", dict.fromkeys(names, index / 20)) for index in range(count)]


@given(score_lists, st.floats(1e-3, 1e6))
def test_fusion_is_invariant_to_monotonic_transform(scores, scale):
    features = build_features(len(scores))
    transformed_scores = [scale * score**3 + 7 for score in scores]

    ranking = fuse(CALIBRATION, features, FirstStageScores(transformed_scores))

    assert ranking == fuse(CALIBRATION, features, FirstStageScores(scores))


@given(score_lists)
def test_log_odds_priors_are_added_to_logits(priors):
    features = build_features(len(priors))
    logits = np.array([CALIBRATION.compute_logit(vector) for vector in features])

    ranking = fuse(CALIBRATION, features, FirstStageScores(priors, ScoreScale.LOG_ODDS))

    assert ranking.scores == pytest.approx(sigmoid(logits + priors))
