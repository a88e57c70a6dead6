"""Retrieval metrics and verdicts."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sightrank.evaluation import metrics


@pytest.fixture(scope="module")
def ir_measures():
    return pytest.importorskip("ir_measures", reason="trec_eval has no wheel for Linux on Arm")


@pytest.mark.parametrize(
    ("gains", "expected_verdict"),
    [
        pytest.param([0.3, 0.2] * 5, "better", id="gains"),
        pytest.param([-0.3, -0.2] * 5, "worse", id="losses"),
        pytest.param([0.3, -0.2] * 5, "no clear difference", id="mixed"),
        pytest.param([0.5] * 3, "no clear difference", id="too-few-queries"),
        pytest.param([0] * 9, "no clear difference", id="unchanged"),
    ],
)
def test_verdict_requires_significant_difference(gains, expected_verdict):
    assert metrics.decide_verdict(np.array(gains)) == expected_verdict


@given(order=st.permutations("abcdefghijkl"), grades=st.dictionaries(st.sampled_from("abcdefxy"), st.integers(-1, 3)))
def test_metrics_match_trec_eval(ir_measures, order, grades):
    qrels = {"q": grades | {"z": 1}}
    run = {"q": {candidate_id: float(-rank) for rank, candidate_id in enumerate(order)}}

    metric_values = metrics.compute_per_query_metrics({"q": order}, qrels, 7)

    for name, (value,) in metric_values.items():
        family, cutoff = name.replace("hit", "Success").replace("recall", "R").split("@")
        measure = getattr(ir_measures, family) @ int(cutoff)  # ir_measures.parse_measure fails from Python 3.14
        assert value == pytest.approx(measure.calc_aggregate(qrels, run))
