"""`~` in the paths that the Python API takes."""

from dataclasses import replace

import pytest
from samples import write_dataset

from sightrank import Reranker
from sightrank.components import Components


@pytest.fixture(scope="module")
def vlm_reranker(make_reranker):
    return make_reranker(encoders="none")


@pytest.fixture
def home_directory(tmp_path, monkeypatch):
    """The home directory, with another working directory, so that an unexpanded `~` finds nothing."""
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    (tmp_path / "working").mkdir()
    monkeypatch.chdir(tmp_path / "working")
    return tmp_path


def test_tilde_is_expanded_in_evaluate(vlm_reranker, home_directory):
    write_dataset(home_directory / "set", 10)

    vlm_reranker.evaluate("~/set", "~/report", depth=4, fit="~/weights.json")

    assert (home_directory / "report/report.json").exists()
    assert (home_directory / "weights.json").exists()


def test_tilde_is_expanded_in_calibration(make_reranker, vlm_reranker, home_directory):
    set_directory = write_dataset(home_directory / "set", 10)
    vlm_reranker.evaluate(set_directory, home_directory / "report", depth=4, fit=home_directory / "weights.json")

    result = make_reranker(encoders="none", calibration="~/weights.json").rank("owls", ["owls hunt"])

    assert result.likely is not None


def test_tilde_is_expanded_in_model(tiny_model_directory, home_directory):
    (home_directory / "checkpoint").symlink_to(tiny_model_directory)

    reranker = Reranker("~/checkpoint", dtype="float32", encoders="none")

    assert reranker.model_info.name == tiny_model_directory.name


def test_tilde_is_expanded_in_encoders(vlm_reranker, home_directory):
    (home_directory / "my-encoder").mkdir()
    config = replace(vlm_reranker.components.config, encoders="text=~/my-encoder,picture=none,cross=none")

    assert Components(config).encoders.names == {"text": "my-encoder"}
