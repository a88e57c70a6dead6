import json

import pytest
from samples import write_dataset

from sightrank.readouts.paper import YesNoReadout
from sightrank.readouts.pointwise import PointwiseReadout


@pytest.fixture
def set_directory(tmp_path):
    return write_dataset(tmp_path / "set")


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "output"


@pytest.fixture(scope="session")
def vlm_reranker(make_reranker):
    return make_reranker(encoders="none")


@pytest.fixture
def run_eval(run_cli, output_directory):
    """A function that runs `sightrank eval`, checks its exit code, and returns report.json."""

    def run_command(*arguments, expected_exit_code=0):
        result = run_cli("eval", *arguments, "--out", output_directory)
        assert result.exit_code == expected_exit_code, result.stderr
        return json.loads((output_directory / "report.json").read_text())

    return run_command


@pytest.fixture
def readout_requests(monkeypatch):
    """The requests that reach the pointwise and yes-no readouts."""
    requests = []

    def record_requests(readout_class):
        run_readout = readout_class.compute_features

        def run_recorded(readout, backend, request, *arguments):
            requests.append(request)
            return run_readout(readout, backend, request, *arguments)

        monkeypatch.setattr(readout_class, "compute_features", run_recorded)

    record_requests(PointwiseReadout)
    record_requests(YesNoReadout)
    return requests
