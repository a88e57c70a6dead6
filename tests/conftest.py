import os
import sys
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import inference_cache
import pytest
import tiny
import transformers
from hypothesis import settings

from sightrank import Reranker
from sightrank.cli import main
from sightrank.encoders import selection
from sightrank.vlm.processors import load_processor

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    """Workers share only the compiled models and their outputs. SIGHTRANK_TEST_CACHE keeps the models between runs."""
    worker_cache = tmp_path_factory.mktemp("cache")
    run_directory = worker_cache.parents[1] if "PYTEST_XDIST_WORKER" in os.environ else worker_cache.parent
    engines_directory = Path(os.environ.get("SIGHTRANK_TEST_CACHE") or run_directory).resolve() / "engines"
    engines_directory.mkdir(parents=True, exist_ok=True)
    (worker_cache / "engines").symlink_to(engines_directory)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SIGHTRANK_CACHE", str(worker_cache))
        inference_cache.InferenceCache(run_directory / "memo").install(patch)
        yield


@pytest.fixture
def disable_inference_cache(monkeypatch):
    """Run the real models on every call, for a test of how they run and not only of their outputs."""
    monkeypatch.setattr(inference_cache.Graph, "run", inference_cache.run_graph_uncached)
    monkeypatch.setattr(inference_cache.ocr, "recognize_lines", inference_cache.recognize_lines_uncached)


@pytest.fixture(scope="session", autouse=True)
def _share_default_encoders(_isolate_cache):
    """Open each default encoder once, on its default engine, even beside a tiny model in float32."""
    open_engine = selection._open_engine
    open_default_engine = cache(partial(open_engine, None, "auto"))

    def open_shared_engine(device, dtype, checkpoint, role):
        if checkpoint.name in selection.DEFAULT_ENCODERS.values():
            return open_default_engine(checkpoint, role)
        return open_engine(device, dtype, checkpoint, role)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(selection, "_open_engine", open_shared_engine)
        yield


@pytest.fixture(scope="session")
def tiny_model_directory(tmp_path_factory):
    return tiny.save_smolvlm(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def tiny_processor_model_pair(tiny_model_directory):
    return load_processor(tiny_model_directory), transformers.AutoModelForImageTextToText.from_pretrained(
        tiny_model_directory
    )


@pytest.fixture(scope="session")
def make_reranker(tiny_model_directory):
    """A factory of rerankers on the tiny model."""
    return partial(Reranker, tiny_model_directory, dtype="float32", detail=128)


@pytest.fixture(scope="session")
def reranker(make_reranker):
    return make_reranker()


@pytest.fixture
def cache_directory(tmp_path):
    return tmp_path / "my cache"


@pytest.fixture
def make_indexing_reranker(make_reranker, cache_directory):
    """Rerankers that share an index on disk. They are quick, since they have no encoders by default."""
    return partial(make_reranker, cache_dir=cache_directory, encoders="none")


@pytest.fixture(scope="session")
def default_reranker(_isolate_cache):
    return Reranker()


@dataclass
class CliResult:
    exit_code: int
    stdout: str
    stderr: str


@pytest.fixture
def run_cli(tiny_model_directory, capsys, monkeypatch):
    """A function that runs the command line in this process, on the tiny model."""

    def run_command(command, *arguments):
        if command not in ("cache", "forget"):
            arguments = ("--model", tiny_model_directory, "--dtype", "float32", "--detail", "128", *arguments)
        monkeypatch.setattr(sys, "argv", ["sightrank", command, *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = capsys.readouterr()
        return CliResult(exit_info.value.code, output.out, output.err)

    return run_command
