"""`sightrank rank`."""

import json

import pytest
from samples import build_noise_image, write_jsonl, write_pdf

from sightrank import read_file

IMAGE_NAME = "[red] photo.png"  # brackets are markup in Rich


@pytest.fixture
def files(tmp_path):
    build_noise_image(0).save(tmp_path / IMAGE_NAME)
    (tmp_path / "note.txt").write_text("a note")
    return [write_pdf(tmp_path / "a.pdf", ["one", "two"]), tmp_path / IMAGE_NAME, tmp_path / "note.txt"]


@pytest.fixture
def expected_result(reranker, files):
    return reranker.rank("red", [candidate for file in files for candidate in read_file(file)])


def test_json_has_fields_of_python_result(run_cli, files, expected_result):
    output = json.loads(run_cli("rank", "red", *files, "--json").stdout)

    assert output["scores"] == pytest.approx(expected_result.scores, abs=1e-4)
    for name in ("ranked_ids", "ranked_indices", "probabilities", "readout", "forward_passes", "prompt_tokens"):
        assert output[name] == getattr(expected_result, name)
    assert output["timings"].keys() == expected_result.timings.keys()


def test_table_lists_files_in_ranked_order(run_cli, files, expected_result):
    cli_result = run_cli("rank", "red", *files)

    assert cli_result.exit_code == 0
    for line, hit in zip(cli_result.stdout.splitlines()[1:], expected_result, strict=True):
        assert line.endswith(hit.metadata["file"])


def test_request_line_overrides_effort_flag(run_cli, tmp_path):
    request = {"query": "red", "candidates": ["a red bicycle", "the sea"]}
    path = write_jsonl(tmp_path / "requests.jsonl", [request, request | {"effort": "high"}])

    cli_result = run_cli("rank", "--requests", path, "--effort", "low", "--encoders", "none")

    assert [json.loads(line)["forward_passes"] > 0 for line in cli_result.stdout.splitlines()] == [False, True]


def test_invalid_request_line_fails_alone(run_cli, files, tmp_path):
    valid = {"id": "a", "query": {"image": IMAGE_NAME}, "candidates": ["x", {"id": "p", "pdf": "a.pdf", "page": 2.0}]}
    missing_file = {"id": "b", "query": "red", "candidates": [{"image": "gone.png"}]}
    requests = [valid, missing_file, valid | {"dept": 1}, [], valid | {"depth": 1}]
    path = write_jsonl(tmp_path / "requests.jsonl", requests)
    path.write_bytes(path.read_text().replace("\n", "\r\n\r\n").encode("utf-16"))

    cli_result = run_cli("rank", "--requests", path)

    rows = [json.loads(line) for line in cli_result.stdout.splitlines()]
    assert cli_result.exit_code == 3
    assert [bool(row["failure_type"]) for row in rows] == [False, True, True, True, False]
    assert sorted(rows[0]["ranked_ids"]) == ["0", "p"]
    assert "line 3" in rows[1]["error"]
    assert "gone.png" in rows[1]["error"]
    assert "'dept'" in rows[2]["error"]
    assert rows[4]["scores"][1] is None


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        pytest.param(["gone.png"], 2, "gone.png can't be read", id="missing file"),
        pytest.param(["."], 2, "sightrank search", id="directory"),
        pytest.param([], 2, "at least one FILE", id="no file"),
        pytest.param(["a.pdf", "--detail", "high"], 2, "detail must be", id="invalid option"),
        pytest.param(["a.pdf", "--effort", "max"], 2, "effort must be one of low, medium, high", id="invalid effort"),
        pytest.param(["a.pdf", "--threads", "0"], 2, "threads must be", id="invalid threads"),
        pytest.param(["a.pdf", "--model", "."], 1, "not a transformers model", id="invalid model"),
    ],
)
def test_exit_code_separates_bad_input_from_failure(run_cli, files, monkeypatch, arguments, exit_code, message):
    monkeypatch.chdir(files[0].parent)

    cli_result = run_cli("rank", "red", *arguments)

    assert cli_result.exit_code == exit_code
    assert cli_result.stdout == ""
    assert message in cli_result.stderr
