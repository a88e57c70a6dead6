"""Write everything that a commit stores: index, cache, handles, journal, calibration, adapters and training state.

Run it with that commit's code. The index holds the absolute path of OUTPUT_DIRECTORY, so choose a neutral one:

    mkdir /tmp/release && git archive COMMIT src | tar -x -C /tmp/release
    PYTHONPATH=/tmp/release/src python tests/stored/write_release.py /tmp/stored [--skip-tuning]
    mv /tmp/stored tests/stored/NAME

NAME 0.3.0 is from commit d704b06. NAME index-2 is from commit a7e5068, with --skip-tuning.
"""

import argparse
import json
import os
import shutil
import sys
from pathlib import Path

from safetensors.numpy import load_file
from workspace import ENCODERS, QUERY, copy_inputs, list_candidates, open_reranker

import sightrank
from sightrank.cli import main as run_main

MODEL_FLAGS = ["--model", "model", "--dtype", "float32", "--detail", "128"]


def run_command(*arguments):
    sys.argv = ["sightrank", *arguments, *MODEL_FLAGS]
    try:
        run_main()
    except SystemExit as exit_request:
        if exit_request.code:
            raise


def write_evaluation():
    run_command("eval", "set", "--out", "report", "--fit", "calibration.json", "--encoders", ENCODERS)
    Path("report/report.html").unlink()
    return {"plain": open_reranker().rank(QUERY, list_candidates()).scores}


def write_index_and_cache():
    """Use a new reranker for each step, so that no entry is only in memory."""
    with open_reranker(cache_dir="cache", calibration="calibration.json") as reranker:
        handles = reranker.prepare(list_candidates())
        scores = reranker.rank(QUERY, list_candidates()).scores
    with open_reranker(cache_dir="cache") as reranker:
        index_report = reranker.index("documents", prepare=False)

    # A search caches a prefix for every hit, which would triple the size of the output.
    with open_reranker(cache_dir=shutil.copytree("cache", "scratch")) as reranker:
        hits = reranker.search(QUERY, "documents", depth=32)
    shutil.rmtree("scratch")

    return {
        "candidate_count": index_report.candidates,
        "handles": [handle.key for handle in handles],
        "calibration": scores,
        "hits": {hit.id: {"snippet": hit.snippet, "metadata": hit.metadata} for hit in hits},
    }


def write_adapter(name, source, encoders):
    """Train for 2 steps. Return the adapter's scores, and the head's bias after a copy resumes to step 3."""
    tune_arguments = ["tune", source, "--cache-dir", "scratch", "--encoders", encoders]
    run_command(*tune_arguments, "--out", name, "--steps", "2")
    scores = open_reranker(adapter=name).rank(QUERY, list_candidates()).scores

    resumed_directory = shutil.copytree(name, f"scratch/{name}")
    run_command(*tune_arguments, "--out", resumed_directory, "--steps", "3")
    head_bias = load_file(f"{resumed_directory}/training.safetensors")["weights/head.bias"].tolist()
    shutil.rmtree("scratch")
    return {"scores": scores, "resumed_head_bias": head_bias}


def write_release(output_directory, *, skip_tuning):
    output_directory.mkdir()
    input_names = copy_inputs(output_directory)
    os.chdir(output_directory)

    expected = {"directory": str(output_directory)}
    expected |= write_evaluation()
    expected |= write_index_and_cache()
    if not skip_tuning:
        expected["adapter"] = write_adapter("adapter", "set", ENCODERS)
        expected["pages-adapter"] = write_adapter("pages-adapter", "docs", "none")
    Path("expected.json").write_text(json.dumps(expected, indent=2) + "\n")

    for name in input_names:
        shutil.rmtree(name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--skip-tuning", action="store_true")
    arguments = parser.parse_args()
    print(f"Writing with the code in {Path(sightrank.__file__).parent}")
    write_release(arguments.output_directory.resolve(), skip_tuning=arguments.skip_tuning)
