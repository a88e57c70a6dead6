"""Runs the docs' examples unchanged, on the default models."""

import glob
import json
import logging
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import visual_rag
from PIL import Image
from sample_report import write_report
from samples import write_dataset
from serving import run_server, wait_until_indexed

from sightrank.cli import main

ROOT = Path(__file__).parents[1]
DOCUMENTED_URL = "http://127.0.0.1:8765"
# The other pages need a GPU server, or the benchmarks' data.
PAGES = [
    "README.md",
    "docs/python.md",
    "docs/cli.md",
    "docs/readouts.md",
    "docs/search.md",
    "docs/evaluation.md",
    "docs/tuning.md",
    "docs/http.md",
    "docs/integrations.md",
]


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def read_commands(page, server_url):
    """Return the arguments of each shell command on `page`, with `server_url` in place of the documented one."""
    script = "".join(read_code_blocks(page, "sh")).replace("\\\n", "").replace(DOCUMENTED_URL, server_url)
    commands = [shlex.split(line, comments=True) for line in script.splitlines()]
    return [command for command in commands if command]


def write_example_files(directory):
    for name in ("docs", "manuals", "reports"):
        (directory / name).mkdir()
        write_report(directory / name / "garden.pdf")
    write_report(directory / "garden.pdf")
    Image.new("RGB", (64, 64), "red").save(directory / "a.jpg")
    (directory / "caption.txt").write_text("a red square")
    (directory / "docs/questions.csv").write_text(read_code_blocks("docs/evaluation.md", "csv")[0])
    (directory / "requests.jsonl").write_text(read_code_blocks("docs/cli.md", "json")[0])
    write_dataset(directory / "my-set")


@pytest.fixture(scope="module")
def server_url(tmp_path_factory, default_reranker):
    """The URL of a running server. The working directory has the files that the examples name."""
    directory = tmp_path_factory.mktemp("docs")
    write_example_files(directory)
    with pytest.MonkeyPatch.context() as patch, run_server(default_reranker, paths=[directory / "docs"]) as client:
        patch.chdir(directory)
        patch.setenv("HAYSTACK_TELEMETRY_ENABLED", "False")
        wait_until_indexed(client)
        yield str(client.base_url).rstrip("/")


def run_sightrank(command, monkeypatch):
    arguments = []
    for argument in command:
        arguments += glob.glob(argument) if "*" in argument else [argument]
    arguments += ["--cache-dir", "cache"]  # one for all examples, so that each page is prepared once
    if command[1] == "tune":
        arguments += ["--steps", "1"]
    monkeypatch.setattr(sys, "argv", arguments)
    with pytest.raises(SystemExit) as exit_info:
        main()
    assert exit_info.value.code == 0, arguments


def check_curl_command(command):
    reply = json.loads(subprocess.check_output([*command, "--noproxy", "*", "-s"]))
    best_result = reply["results"][0]
    assert best_result.get("index") == 1 or best_result["page"] == 5


def remove_scores(output):
    return re.sub(r"0\.\d+", "", output)


@pytest.fixture
def restore_log_level():
    """One example sets the level of the package's logger, which would affect later tests."""
    yield
    logging.getLogger("sightrank").setLevel(logging.NOTSET)


@pytest.mark.usefixtures("restore_log_level")
@pytest.mark.parametrize("page", PAGES)
def test_documented_examples_run(page, server_url, monkeypatch, capsys):
    monkeypatch.setattr("sightrank.tuning.training_data._MAX_VALIDATION_EXAMPLES", 3)
    example_count = 0
    for command in read_commands(page, server_url):
        if command[0] == "curl":
            check_curl_command(command)
        elif command[0] == "sightrank" and command[1] != "serve":
            run_sightrank(command, monkeypatch)
            output = capsys.readouterr().out
            assert output
            if "reports/" in command:  # the README shows this output, whose scores depend on the CPU
                assert remove_scores(output) == remove_scores(read_code_blocks(page, "text")[0])
            example_count += 1
    for code in read_code_blocks(page, "python"):
        exec(code.replace(DOCUMENTED_URL, server_url), {})
        example_count += 1
    assert example_count


def test_rag_example_cites_answer_page(server_url, default_reranker):
    message = visual_rag.build_message_content(default_reranker, "What does a family ticket cost?", "docs")

    assert "page 5" in json.dumps(message)
