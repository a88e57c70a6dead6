"""Fitting a calibration to synthetic labels."""

import numpy as np
import pytest

from sightrank.readouts.paper import YesNoReadout
from sightrank.scoring.calibration import ANY_PAIR_TYPE
from sightrank.scoring.features import FeatureVector
from sightrank.scoring.fitting import LabelledList, compute_calibration_error, fit_calibration
from sightrank.scoring.fusion import fuse, sigmoid


class SyntheticFit:
    """A fit on lists whose true logit is 2 * yes_no - 3, and whose first-stage scores are noise."""

    def __init__(self):
        rng = np.random.default_rng(0)
        self.logits = rng.normal(size=(400, 8))
        self.labels = rng.random(self.logits.shape) < sigmoid(2 * self.logits - 3)
        self.lists = []
        for list_logits, list_labels in zip(self.logits, self.labels, strict=True):
            features = [FeatureVector(ANY_PAIR_TYPE, {"yes_no": logit}) for logit in list_logits]
            self.lists.append(LabelledList(features, list_labels, rng.normal(size=8)))
        self.calibration = fit_calibration(self.lists, YesNoReadout().calibration, "model")


@pytest.fixture(scope="module")
def synthetic_fit():
    return SyntheticFit()


def test_fit_recovers_true_probabilities(synthetic_fit):
    labels = synthetic_fit.labels.ravel()

    probabilities = []
    for labelled_list in synthetic_fit.lists:
        probabilities += fuse(synthetic_fit.calibration, labelled_list.features).relevance

    assert compute_calibration_error(sigmoid(synthetic_fit.logits.ravel()), labels) > 0.2
    assert compute_calibration_error(probabilities, labels) < 0.02


def test_fit_ignores_uninformative_first_stage(synthetic_fit):
    weights = synthetic_fit.calibration.weights_by_pair_type[ANY_PAIR_TYPE]

    assert abs(weights.fusion["first_stage"]) < 0.2
