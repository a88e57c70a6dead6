"""The self-check, on the default VLM's weights."""

import pytest

from sightrank.readouts.paper import ChoiceReadout
from sightrank.readouts.pointwise import PointwiseReadout
from sightrank.readouts.self_check import run_self_check


@pytest.mark.parametrize(("readout_class", "expected"), [(PointwiseReadout, True), (ChoiceReadout, False)])
def test_default_model_passes_only_pointwise(default_reranker, readout_class, expected):
    assert run_self_check(default_reranker.components.ranker.backend, readout_class()).works == expected
