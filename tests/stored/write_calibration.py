"""Write the built-in calibration, which has every key of its format, and its scores for seeded features.

    PYTHONPATH=RELEASE/src python tests/stored/write_calibration.py tests/stored/NAME

NAME calibration-4 is from commit 44eec07.
"""

import json
import random
import sys
from pathlib import Path

from sightrank.readouts.pointwise import PointwiseReadout
from sightrank.scoring.effort import Effort
from sightrank.scoring.features import BIAS, FeatureVector
from sightrank.scoring.fusion import FirstStageScores, fuse

FIRST_STAGE = FirstStageScores([3.0, 2.0, 1.0])


def compute_scores(calibration, features_by_pair_type):
    """Return the scores and the relevance of each pair type's list, at each effort."""
    scores = {}
    for effort in Effort:
        for pair_type, candidates in features_by_pair_type.items():
            vectors = [FeatureVector(pair_type, values) for values in candidates]
            ranking = fuse(calibration.for_effort(effort), vectors, FIRST_STAGE)
            scores[f"{effort}, {pair_type}"] = [*ranking.scores, *ranking.relevance]
    return scores


def generate_features(weights, generator):
    """Return the features of one list. Each candidate lacks the features of another refinement."""
    names = sorted({*weights.full, *weights.prefilter}.union(*weights.refinement.values()) - {BIAS})
    candidates = [{name: round(generator.random(), 2) for name in names} for _ in FIRST_STAGE.values]
    for values, model in zip(candidates, weights.refinement.values(), strict=False):
        for name in model.keys() - weights.prefilter.keys():
            del values[name]
    return candidates


def write_calibration(output_directory):
    calibration = PointwiseReadout().calibration
    generator = random.Random(0)
    features = {
        pair_type: generate_features(weights, generator)
        for pair_type, weights in calibration.weights_by_pair_type.items()
    }
    expected = {"features": features, "scores": compute_scores(calibration, features)}
    output_directory.mkdir(exist_ok=True)
    (output_directory / "calibration.json").write_text(calibration.to_json())
    (output_directory / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write_calibration(Path(sys.argv[1]))
