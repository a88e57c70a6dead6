"""Fusing features and first-stage scores into an order."""

from hypothesis import given
from hypothesis import strategies as st

from sightrank.readouts.paper import YesNoReadout
from sightrank.scoring.calibration import ANY_PAIR_TYPE
from sightrank.scoring.features import FeatureVector
from sightrank.scoring.fusion import FirstStageScores, fuse

LOGITS = st.floats(-30, 30)


def build_features(logits):
    return [None if logit is None else FeatureVector(ANY_PAIR_TYPE, {"yes_no": logit}) for logit in logits]


def test_saturated_probabilities_are_ordered_by_logit():
    ranking = fuse(YesNoReadout().calibration, build_features([50, 60, None, -900]))

    assert ranking.order == [1, 0, 3, 2]


@given(st.lists(st.tuples(st.none() | LOGITS, LOGITS), min_size=1, max_size=20))
def test_order_sorts_scores_within_unit_interval(rows):
    logits, first_stage_scores = zip(*rows, strict=True)

    ranking = fuse(YesNoReadout().calibration, build_features(logits), FirstStageScores(list(first_stage_scores)))

    ordered_scores = [ranking.scores[index] for index in ranking.order]
    assert sorted(ranking.order) == list(range(len(rows)))
    assert ordered_scores == sorted(ordered_scores, reverse=True)
    assert 0 <= ordered_scores[-1] <= ordered_scores[0] <= 1
