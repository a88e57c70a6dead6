"""Ranking in a child process that was forked before or after the parent's first inference."""

import subprocess
import sys

from samples import build_page_text, write_pdf

FORK_SCRIPT = """
import os, signal, sys, sightrank
model_directory, dtype, pdf_path = sys.argv[1:]
reranker = sightrank.Reranker(model_directory, dtype=dtype, detail=512)

def print_score():
    candidates = [*sightrank.pdf_pages(pdf_path), "moon" * 100]
    score = reranker.rank("moon", candidates).scores[0]
    print(round(score, 3), flush=True)

def print_score_in_child():
    if os.fork() == 0:
        signal.alarm(60)
        try:
            print_score()
        except sightrank.ModelError as error:
            print(error, flush=True)
        os._exit(0)
    _, status = os.wait()
    assert status == 0

print_score_in_child()
print_score()
print_score_in_child()
print_score()
"""


def run_fork_script(model_directory, dtype, tmp_path):
    pdf_path = write_pdf(tmp_path / "a.pdf", [build_page_text("moon")])
    command = [sys.executable, "-c", FORK_SCRIPT, model_directory, dtype, pdf_path]
    return subprocess.check_output(command, text=True, timeout=300).splitlines()


def test_torch_engine_ranks_in_any_forked_child(tiny_model_directory, tmp_path):
    early_child, parent, late_child, parent_after_fork = run_fork_script(tiny_model_directory, "float32", tmp_path)

    assert early_child == parent
    assert late_child == parent
    assert parent_after_fork == parent


def test_int8_engine_rejects_only_child_forked_after_inference(tiny_model_directory, tmp_path):
    early_child, parent, late_child, parent_after_fork = run_fork_script(tiny_model_directory, "int8", tmp_path)

    assert early_child == parent
    assert "--preload" in late_child
    assert parent_after_fork == parent
