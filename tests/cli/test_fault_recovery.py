"""Long commands in their own processes: killed, interrupted, and out of disk space."""

import json
import signal
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import pytest
from fork_server import start_fork_server
from samples import build_page_text, write_dataset, write_pdf

from sightrank.vlm.adapter import load_adapter

SIGNALS = {"kill": signal.SIGKILL, "interrupt": signal.SIGINT}
EXPECTED_EXIT_CODES = {"kill": -9, "interrupt": 130, "full-disk": 1}
FULL_DISK_MAX_FILE_BYTES = 2000
POLL_INTERVAL_SECONDS = 0.005
PAGE_COUNT = 64  # several batches remain when the first one is stored


@dataclass(frozen=True)
class Job:
    """A long command. Its functions take the output directory."""

    build_arguments: Callable
    first_output_pattern: str  # matches once the command has stored some of its work
    read_result: Callable
    reference_directory: Path  # for a run without a fault


@dataclass(frozen=True)
class FaultedRun:
    job: Job
    fault: str
    output_directory: Path
    exit_code: int
    stderr: str


def list_cache_files(output_directory):
    return sorted(path.name for path in output_directory.rglob("*.safetensors"))


def read_reranked_run(output_directory):
    return (output_directory / "reranked.run").read_text()


def read_tuning_result(output_directory):
    record = json.loads((output_directory / "tuning.json").read_text())
    return load_adapter(output_directory).digest, record["after"]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("jobs")
    set_directory = write_dataset(directory / "set")
    document_directory = directory / "docs"
    document_directory.mkdir()
    pages = [build_page_text(f"topic{index}") for index in range(PAGE_COUNT)]
    write_pdf(document_directory / "a.pdf", pages, (640, 360))

    def build_index_arguments(output_directory):
        return ["index", document_directory, "--cache-dir", output_directory, "--effort", "high"]

    def build_eval_arguments(output_directory):
        return ["eval", set_directory, "--out", output_directory, "--shuffle", "--readout", "choice", "--passes", 4]

    def build_tune_arguments(output_directory):
        cache_directory = output_directory.with_name("cache")
        return ["tune", set_directory, "--out", output_directory, "--steps", 30, "--cache-dir", cache_directory]

    return {
        "index": Job(build_index_arguments, "store-v1/prefixes/*.safetensors", list_cache_files, directory / "index"),
        "eval": Job(build_eval_arguments, "journal-*", read_reranked_run, directory / "eval"),
        "tune": Job(build_tune_arguments, "adapter.json", read_tuning_result, directory / "tune"),
    }


@pytest.fixture(scope="module")
def fork_client():
    with start_fork_server() as client:
        yield client


@pytest.fixture(scope="module", params=list(product(["index", "eval", "tune"], EXPECTED_EXIT_CODES)), ids="-".join)
def faulted_run(request, jobs, fork_client, tiny_model_directory, tmp_path_factory):
    command, fault = request.param
    job = jobs[command]
    output_directory = tmp_path_factory.mktemp("faulted") / "output"
    model_flags = ["--model", tiny_model_directory, "--dtype", "float32", "--detail", 128, "--encoders", "none"]
    arguments = [*job.build_arguments(output_directory), *model_flags]

    if fault in SIGNALS:
        fork_client.start_command(arguments)
        while not any(output_directory.glob(job.first_output_pattern)):
            if fork_client.has_exited(POLL_INTERVAL_SECONDS):
                break
        fork_client.send_signal(SIGNALS[fault])
    else:
        fork_client.start_command(arguments, FULL_DISK_MAX_FILE_BYTES)

    exit_code, stderr = fork_client.wait_for_exit()
    return FaultedRun(job, fault, output_directory, exit_code, stderr)


def test_fault_ends_command_cleanly(faulted_run):
    assert faulted_run.exit_code == EXPECTED_EXIT_CODES[faulted_run.fault], faulted_run.stderr
    assert "Traceback" not in faulted_run.stderr
    if faulted_run.fault == "full-disk":
        assert "can't be written" in faulted_run.stderr


def test_rerun_after_fault_gives_result_of_uninterrupted_run(run_cli, faulted_run):
    job = faulted_run.job
    if not job.reference_directory.exists():
        reference_result = run_cli(*job.build_arguments(job.reference_directory), "--encoders", "none")
        assert reference_result.exit_code == 0

    result = run_cli(*job.build_arguments(faulted_run.output_directory), "--encoders", "none")

    assert result.exit_code == 0
    assert job.read_result(faulted_run.output_directory) == job.read_result(job.reference_directory)
