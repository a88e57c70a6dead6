"""`sightrank check` and `sightrank fetch`."""

import json

import pytest


@pytest.mark.parametrize(("effort", "exit_code"), [("low", 0), ("medium", 1)])
def test_fetch_opens_vlm_only_above_low_effort(run_cli, tmp_path, effort, exit_code):
    cli_result = run_cli("fetch", "--model", tmp_path, "--encoders", "none", "--effort", effort)  # no model is there

    assert cli_result.exit_code == exit_code


def test_check_fails_on_random_weights(run_cli):
    cli_result = run_cli("check", "--json")

    assert cli_result.exit_code == 1
    assert [check["works"] for check in json.loads(cli_result.stdout)["readouts"]] == [False] * 3
