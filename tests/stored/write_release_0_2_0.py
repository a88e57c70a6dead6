"""Write what release 0.2.0 stores, including the tiny model. Later releases use write_release.py.

Run it with that release's code. OUTPUT_DIRECTORY must not exist:

    PYTHONPATH=RELEASE/src python tests/stored/write_release_0_2_0.py OUTPUT_DIRECTORY
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from safetensors.numpy import load_file
from workspace import QUERY, pin_modification_times

from sightrank import Reranker, pdf_pages

sys.path.insert(0, str(Path(__file__).parents[1]))

import tiny
from samples import build_noise_image, build_page_text, write_dataset, write_pdf

MODEL_FLAGS = ["--model", "model", "--dtype", "float32", "--detail", "128"]
TOPICS = ("moon", "harbour", "hill", "owl", "tide", "kiln")
OPTIONS_BY_NAME = {
    "plain": {},
    "calibration": {"calibration": "calibration.json"},
    "adapter": {"adapter": "adapter"},
    "pages-adapter": {"adapter": "pages-adapter"},
}


def run_command(*arguments):
    command = [sys.executable, "-m", "sightrank", *arguments, *MODEL_FLAGS]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def open_reranker(**options):
    return Reranker("model", dtype="float32", detail=128, **options)


def write_release(output_directory):
    output_directory.mkdir()
    os.chdir(output_directory)
    pin_modification_times(tiny.save_smolvlm(Path("model")))
    write_dataset(Path("set"))
    Path("docs").mkdir()
    pdf_path = write_pdf(Path("docs/a.pdf"), [build_page_text(f"{topic} and its {topic}s") for topic in TOPICS])
    build_noise_image(0).save("photo.png")
    candidates = [*pdf_pages(pdf_path, [1, 2]), Path("photo.png"), "a text on the harbour"]

    run_command("eval", "set", "--out", "report", "--fit", "calibration.json")
    run_command("tune", "set", "--out", "adapter", "--steps", "3", "--cache-dir", "scratch")
    run_command("tune", "docs", "--out", "pages-adapter", "--steps", "2", "--cache-dir", "scratch")

    handles = open_reranker(cache_dir="cache").prepare(candidates)
    expected = {"handles": [handle.key for handle in handles]}
    for name, options in OPTIONS_BY_NAME.items():
        expected[name] = open_reranker(**options).rank(QUERY, candidates).scores

    shutil.copytree("adapter", "scratch/resumed")
    run_command("tune", "set", "--out", "scratch/resumed", "--steps", "5", "--cache-dir", "scratch")
    expected["head"] = load_file("scratch/resumed/training.safetensors")["weights/head.bias"].tolist()

    Path("expected.json").write_text(json.dumps(expected, indent=2) + "\n")
    shutil.rmtree("scratch")
    Path("report/report.html").unlink()


if __name__ == "__main__":
    write_release(Path(sys.argv[1]).absolute())
