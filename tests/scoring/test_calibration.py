"""Loading calibration files."""

import json
from dataclasses import replace

import pytest
from stored.workspace import STORED_DIRECTORY
from stored.write_calibration import compute_scores

from sightrank import InputError
from sightrank.readouts.paper import YesNoReadout
from sightrank.readouts.pointwise import PointwiseReadout
from sightrank.scoring.calibration import ANY_PAIR_TYPE, load_calibration
from sightrank.scoring.features import FeatureVector
from sightrank.scoring.fusion import fuse

VERSION_1_RECORD = {
    "format": "sightrank-calibration",
    "version": 1,
    "readout": "yes-no",
    "model": "m",
    "kinds": {"any": {"own": {"yes_no": 2, "bias": -1}, "fusion": {"own": 1, "contrast": 0, "first_stage": 0.5}}},
}


@pytest.fixture
def calibration_path(tmp_path):
    return tmp_path / "calibration.json"


def test_version_1_file_loads(calibration_path):
    calibration_path.write_text(json.dumps(VERSION_1_RECORD))

    calibration = load_calibration(calibration_path)

    assert fuse(calibration, [FeatureVector(ANY_PAIR_TYPE, {"yes_no": 0.5})]).relevance == [0.5]


def test_version_4_file_gives_recorded_scores_at_each_effort():
    directory = STORED_DIRECTORY / "calibration-4"
    expected = json.loads((directory / "expected.json").read_text())

    scores = compute_scores(load_calibration(directory / "calibration.json"), expected["features"])

    assert scores == {name: pytest.approx(values) for name, values in expected["scores"].items()}


@pytest.mark.parametrize(
    "text",
    ["[]", "{", json.dumps(VERSION_1_RECORD | {"version": 5}), json.dumps(VERSION_1_RECORD).replace("0.5", "NaN")],
    ids=["list", "invalid-json", "future-version", "nan-weight"],
)
def test_invalid_file_is_rejected(calibration_path, text):
    calibration_path.write_text(text)

    with pytest.raises(InputError, match="not a calibration"):
        load_calibration(calibration_path)


def test_calibration_of_other_readout_is_rejected(make_reranker, tiny_model_directory, calibration_path):
    calibration_path.write_text(replace(YesNoReadout().calibration, model=tiny_model_directory.name).to_json())

    with pytest.raises(InputError, match="was fitted for"):
        make_reranker(calibration=calibration_path)


def test_calibration_of_other_model_is_rejected(make_reranker, calibration_path):
    calibration_path.write_text(PointwiseReadout().calibration.to_json())

    with pytest.raises(InputError, match="was fitted for"):
        make_reranker(calibration=calibration_path)
