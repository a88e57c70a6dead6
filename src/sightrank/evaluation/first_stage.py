"""Provides a set's first-stage run: its own, or else one from the retriever of `search`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from sightrank._util.digests import hash_values
from sightrank._util.progress import track_progress
from sightrank.diagnostics import Diagnostic, DiagnosticCode
from sightrank.documents.inputs import Content
from sightrank.documents.scanning import scan_dataset
from sightrank.documents.text_extraction import release_ocr_model
from sightrank.errors import InputError
from sightrank.evaluation.dataset import Dataset, Orders, Qrels, Run, get_candidate_ids
from sightrank.ranking.base import Ranker
from sightrank.scoring.fusion import ScoreScale
from sightrank.search.entries import IndexEntryBuilder, open_index
from sightrank.search.index_manager import IndexManager
from sightrank.search.scope import FileScope
from sightrank.search.selection import CandidateSelector
from sightrank.storage.database import Database
from sightrank.storage.index import Index
from sightrank.storage.index_rows import IndexDocument, StoredUnit

_EMBEDDING_BATCH_SIZE = 64


@dataclass(frozen=True)
class FirstStageResult:
    """The lists to rerank.

    Attributes:
        run: A list, possibly empty, for each judged query.
        qrels: The labels for `run`. The retriever returns one of several duplicates, which gets their highest grade.
        scale: The meaning of the scores in `run`.
        diagnostics: The candidates and queries that couldn't be read.
    """

    run: Run
    qrels: Qrels
    scale: ScoreScale
    diagnostics: list[Diagnostic] = field(default_factory=list)

    @property
    def orders(self) -> Orders:
        return {query_id: get_candidate_ids(scored_list) for query_id, scored_list in self.run.items()}


@dataclass(frozen=True)
class _Match:
    """A retrieved candidate, under the set's ids. `prior` is in log-odds."""

    candidate_id: str
    prior: float
    duplicate_ids: list[str]


class _Retriever(Protocol):
    def retrieve(self, query_id: str, query: Content, min_count: int) -> list[_Match]:
        """Return at least `min_count` matches, if the corpus has so many."""


def run_first_stage(dataset: Dataset, ranker: Ranker, depth: int) -> FirstStageResult:
    """Return the set's run, or else retrieve at least `depth` candidates for each judged query."""
    if dataset.run:
        run = {query_id: dataset.run.get(query_id, []) for query_id in dataset.judged_query_ids}
        return FirstStageResult(run, dataset.qrels, ScoreScale.ARBITRARY)

    retriever: _Retriever
    if dataset.questions_path:
        retriever = _DirectoryRetriever(dataset, dataset.questions_path, ranker)
        diagnostics = []
    else:
        retriever = _CorpusRetriever(dataset, ranker)
        diagnostics = retriever.index_corpus()

    run = {}
    qrels = dict(dataset.qrels)
    for query_id in track_progress("First stage", dataset.judged_query_ids):
        try:
            query = ranker.preprocessor.load_content(dataset.queries[query_id](), f"query {query_id}")
            matches = retriever.retrieve(query_id, query, depth)
        except InputError as error:
            message = f"The first stage has no list for query {query_id}: {error}"
            diagnostics.append(Diagnostic(DiagnosticCode.DATASET, message))
            matches = []
        run[query_id] = [(match.candidate_id, match.prior) for match in matches]
        qrels[query_id] = _merge_duplicate_grades(qrels[query_id], matches)
    release_ocr_model()
    return FirstStageResult(run, qrels, ScoreScale.LOG_ODDS, diagnostics)


def _merge_duplicate_grades(grades: dict[str, int], matches: Sequence[_Match]) -> dict[str, int]:
    """Move the highest grade of each match's duplicates to the match."""
    merged_grades = dict(grades)
    for match in matches:
        duplicate_grade = max((merged_grades.pop(duplicate_id, 0) for duplicate_id in match.duplicate_ids), default=0)
        if duplicate_grade > 0:
            merged_grades[match.candidate_id] = max(duplicate_grade, merged_grades.get(match.candidate_id, 0))
    return merged_grades


class _DirectoryRetriever:
    """A retriever over the files beside a CSV of questions, through the ranker's index."""

    def __init__(self, dataset: Dataset, questions_path: Path, ranker: Ranker) -> None:
        self._corpus = dataset.corpus
        self._directory = questions_path.parent
        self._store = ranker.store
        self._selector = CandidateSelector(ranker)

        resolved_questions_path = os.path.realpath(questions_path)
        scan = scan_dataset(self._directory)
        scan.files = [file for file in scan.files if file.real_path != resolved_questions_path]
        self._listing = IndexManager(ranker.store.database, ranker.encoders, ranker.store).update(scan)

    def retrieve(self, query_id: str, query: Content, min_count: int) -> list[_Match]:
        scope = FileScope(self._listing.index, self._listing.files, query, self._store)
        matches = []
        for retrieved_candidate in self._selector.select(scope, query, min_count).candidates:
            candidate = scope.to_rerank_candidate(retrieved_candidate)
            metadata = candidate.metadata or {}
            duplicate_ids = [self._to_corpus_id(identifier) for identifier in metadata.get("copies", ())]
            matches.append(_Match(self._to_corpus_id(candidate.identifier), retrieved_candidate.prior, duplicate_ids))
        return matches

    def _to_corpus_id(self, identifier: str) -> str:
        relative_id = Path(identifier).relative_to(self._directory).as_posix()
        if relative_id in self._corpus:
            return relative_id
        return f"{relative_id}#page=1"  # in a set, an image file has one page


class _CorpusRetriever:
    """A retriever over a set's corpus, and its own `Scope`. Each item is a nameless document in an in-memory index."""

    def __init__(self, dataset: Dataset, ranker: Ranker) -> None:
        self._dataset = dataset
        self._ranker = ranker
        self._selector = CandidateSelector(ranker)
        self._candidate_ids: list[str] = []
        self._document_indices: dict[str, int] = {}  # by candidate id

        self.index: Index = open_index(Database(None), ranker.encoders)
        self.document_ids: Sequence[int] = ()
        self.names: Sequence[str] = ()

    def index_corpus(self) -> list[Diagnostic]:
        """Index every readable item, and return a diagnostic for each of the others."""
        entry_builder = IndexEntryBuilder(
            [self.index], self._ranker.encoders, self._ranker.store, caches_embeddings=True
        )
        diagnostics = []
        document_ids = []
        pending_documents = []
        # Ties are broken by a hash of the id, because the set's own order may reveal the answer.
        candidate_ids = sorted(self._dataset.corpus, key=hash_values)
        for candidate_id in track_progress("Reading the corpus", candidate_ids):
            try:
                entry, _ = entry_builder.build_entry(self._load_candidate(candidate_id), 1, {})
            except InputError as error:
                message = f"The first stage leaves out {candidate_id}: {error}"
                diagnostics.append(Diagnostic(DiagnosticCode.DATASET, message))
            else:
                pending_documents.append(IndexDocument(candidate_id, "", {}, 1, [], [entry]))

            if len(pending_documents) == _EMBEDDING_BATCH_SIZE or candidate_id == candidate_ids[-1]:
                entry_builder.encode_pending_texts()
                document_ids += [self._add_document(document) for document in pending_documents]
                pending_documents = []

        self.document_ids = document_ids
        self.names = [""] * len(document_ids)
        return diagnostics

    def retrieve(self, query_id: str, query: Content, min_count: int) -> list[_Match]:
        matches = []
        for candidate in self._selector.select(self, query, min_count, self._get_pool(query_id)).candidates:
            duplicate_ids = [self._candidate_ids[duplicate.document_index] for duplicate in candidate.duplicates]
            matches.append(_Match(self._candidate_ids[candidate.document_index], candidate.prior, duplicate_ids))
        return matches

    def load_content(self, document_index: int, unit_number: int, row: StoredUnit) -> Content:
        return self._load_candidate(self._candidate_ids[document_index])

    def _add_document(self, document: IndexDocument) -> int:
        """Add `document` to the index, and return its id there."""
        self._document_indices[document.key] = len(self._candidate_ids)
        self._candidate_ids.append(document.key)
        return self.index.add_document(document)

    def _get_pool(self, query_id: str) -> list[int] | None:
        if not self._dataset.pools:
            return None
        indices = self._document_indices
        return [indices[candidate_id] for candidate_id in self._dataset.pools[query_id] if candidate_id in indices]

    def _load_candidate(self, candidate_id: str) -> Content:
        preprocessor = self._ranker.preprocessor
        content = preprocessor.load_content(self._dataset.corpus[candidate_id](), candidate_id)
        return preprocessor.add_image_text(content)
