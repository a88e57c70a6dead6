"""The files of a labelled set, in which each question is about one PDF."""

import json
from collections import defaultdict

from sightrank.text.bm25 import Bm25, select_top_k

FIRST_STAGE_DEPTH = 5  # training takes a second to preprocess each page in the run


class LabelledSetWriter:
    """The lines of a set's corpus, queries, qrels and BM25 run, collected one document at a time."""

    def __init__(self):
        self._lines_by_file = defaultdict(list)

    def add_document(self, name, page_texts, answer_pages):
        """Add docs/`name`.pdf. `answer_pages` maps each question to the 1-based numbers of its relevant pages."""
        page_ids = [f"{name}-p{page_number}" for page_number in range(1, len(page_texts) + 1)]
        for page_number, page_id in enumerate(page_ids, 1):
            self._add_line("corpus.jsonl", json.dumps({"id": page_id, "pdf": f"docs/{name}.pdf", "page": page_number}))

        bm25 = Bm25(page_texts)
        for question_index, (question, page_numbers) in enumerate(answer_pages.items()):
            query_id = f"{name}-q{question_index}"
            self._add_line("queries.jsonl", json.dumps({"id": query_id, "text": question}))

            for page_number in sorted(set(page_numbers)):
                self._add_line("qrels.txt", f"{query_id} 0 {page_ids[page_number - 1]} 1")

            scores = bm25.compute_scores(question)
            for rank, index in enumerate(select_top_k(scores, FIRST_STAGE_DEPTH), 1):
                self._add_line("first_stage.run", f"{query_id} Q0 {page_ids[index]} {rank} {scores[index]:.4f} bm25")

    def write_files(self, output_directory):
        for file_name, lines in self._lines_by_file.items():
            (output_directory / file_name).write_text("\n".join(lines) + "\n")

    def _add_line(self, file_name, line):
        self._lines_by_file[file_name].append(line)
