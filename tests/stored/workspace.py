"""The working directory and the settings that write_release.py and the tests of its output share."""

import os
import shutil
from pathlib import Path

from sightrank import Reranker, pdf_pages

STORED_DIRECTORY = Path(__file__).resolve().parent
QUERY = "the harbour in red"
ENCODERS = "text=encoders/text,picture=encoders/picture,cross=encoders/cross"
PINNED_TIME_NS = 10**18


def pin_modification_times(model_directory):
    """Set fixed times, because a model directory's revision hashes them and a checkout does not preserve them."""
    for path in model_directory.iterdir():
        os.utime(path, ns=(PINNED_TIME_NS, PINNED_TIME_NS))


def copy_inputs(directory):
    """Copy the models, the documents and the labelled set into `directory`, and return the names of the copies."""
    source_paths = [
        STORED_DIRECTORY / "inputs/documents",
        STORED_DIRECTORY / "inputs/encoders",
        STORED_DIRECTORY / "0.2.0/model",
        STORED_DIRECTORY / "0.2.0/set",
        STORED_DIRECTORY / "0.2.0/docs",
    ]
    for source_path in source_paths:
        shutil.copytree(source_path, directory / source_path.name)
    for model_directory in [directory / "model", *(directory / "encoders").iterdir()]:
        pin_modification_times(model_directory)
    return [source_path.name for source_path in source_paths]


def open_reranker(**options):
    """Open the tiny model and the tiny encoders of the current directory."""
    return Reranker("model", dtype="float32", detail=128, encoders=ENCODERS, **options)


def list_candidates():
    """Return a candidate of each type: PDF pages, a scan, a photo and a text."""
    pages = pdf_pages("documents/pages.pdf")
    return [*pages, Path("documents/scan.png"), Path("documents/photo.png"), "a text on the harbour"]
