"""Write an index whose files have been read, and whose OCR and embeddings are all pending.

    PYTHONPATH=RELEASE/src python tests/stored/write_unfinished_index.py /tmp/stored
    mv /tmp/stored tests/stored/NAME

NAME index-3 is from commit 849e502.
"""

import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from workspace import copy_inputs, open_reranker

from sightrank import on_progress


def interrupt_later_stages(task, *_):
    if task == "Indexing pages":
        raise KeyboardInterrupt


def write_unfinished_index(output_directory):
    output_directory.mkdir()
    input_names = copy_inputs(output_directory)
    os.chdir(output_directory)
    with open_reranker(cache_dir="cache") as reranker, suppress(KeyboardInterrupt), on_progress(interrupt_later_stages):
        reranker.index("documents", prepare=False)
    Path("expected.json").write_text(json.dumps({"directory": str(output_directory)}, indent=2) + "\n")

    for name in input_names:
        shutil.rmtree(name)


if __name__ == "__main__":
    write_unfinished_index(Path(sys.argv[1]).resolve())
