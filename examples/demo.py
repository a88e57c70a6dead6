"""Rank the pages of a sample PDF for two questions, at the default effort. The first also loads the models."""

import tempfile
import time
from pathlib import Path

from sample_report import write_report

from sightrank import Reranker, on_progress, pdf_pages

QUESTIONS = ["How many visitors came to the garden in July?", "What does a family ticket cost?"]
HIT_COUNT = 3
PROGRESS_LINE_WIDTH = 60
MAX_SNIPPET_CHARACTERS = 90


def print_progress(task, completed_count, total_count):
    """Overwrite the current terminal line with the task's progress, and erase it when the task ends."""
    line = f"{task}: {completed_count}/{total_count}" if completed_count < total_count else ""
    print(f"\r{line:<{PROGRESS_LINE_WIDTH}}", end="\r", flush=True)


def main():
    with tempfile.TemporaryDirectory() as directory, on_progress(print_progress):
        pdf_path = write_report(Path(directory, "garden.pdf"))
        pages = pdf_pages(pdf_path)
        reranker = Reranker()

        for question in QUESTIONS:
            start_time = time.perf_counter()
            result = reranker.rank(question, pages, top_k=HIT_COUNT)
            elapsed_seconds = time.perf_counter() - start_time

            print(f"{question}  ({len(pages)} pages, {elapsed_seconds:.1f} s, {result.forward_passes} VLM passes)")
            for hit in result.top(HIT_COUNT):
                snippet = hit.snippet[:MAX_SNIPPET_CHARACTERS]
                print(f"  page {hit.metadata['page']}  relevance {hit.relevance:.2f}  {snippet}")


if __name__ == "__main__":
    main()
