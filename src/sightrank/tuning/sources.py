"""Reads the arguments of `tune`: labelled sets, and files or directories of unlabelled pages."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sightrank._util.digests import hash_values
from sightrank._util.progress import track_progress
from sightrank.diagnostics import Diagnostic, DiagnosticCode, describe_skipped_file
from sightrank.documents.files import read_file
from sightrank.documents.inputs import Content, parse_content
from sightrank.documents.scanning import scan_dataset
from sightrank.errors import InputError
from sightrank.evaluation.dataset import Dataset, get_candidate_ids, get_scores
from sightrank.evaluation.first_stage import FirstStageResult, run_first_stage
from sightrank.evaluation.sources import is_labelled_set, open_dataset
from sightrank.ranking.base import Ranker
from sightrank.ranking.preprocessing import Preprocessor, describe_truncation
from sightrank.scoring.fusion import ScoreScale
from sightrank.tuning.example import LIST_DEPTH, Example


@dataclass
class SourceData:
    """The user's data, before any query is generated."""

    labelled_examples: list[Example] = field(default_factory=list)
    pages: list[Content] = field(default_factory=list)
    diagnostics: list[Diagnostic] = field(default_factory=list)

    @property
    def digest(self) -> str:
        """A digest of the labels and pages, which is independent of how examples are built from them."""
        label_digests = []
        for example in self.labelled_examples:
            label_digests.append([content.digest for content in (example.query, *example.answers)])
        return hash_values(label_digests, [page.digest for page in self.pages])

    def extend(self, other: SourceData) -> None:
        self.labelled_examples += other.labelled_examples
        self.pages += other.pages
        self.diagnostics += other.diagnostics


def read_sources(names: Sequence[str], ranker: Ranker) -> SourceData:
    """Read each of `names` as a labelled set, or as pages if it is a path that holds no labels."""
    source_data = SourceData()
    for name in map(os.path.expanduser, names):
        path = Path(name)
        if path.exists() and not is_labelled_set(path):
            source_data.extend(_read_pages(path))
        else:
            source_data.extend(_read_labelled_set(open_dataset(name), ranker))
    return source_data


def _read_pages(path: Path) -> SourceData:
    scan = scan_dataset(path)
    source_data = SourceData(diagnostics=list(scan.diagnostics))
    for file in scan.files:
        try:
            source_data.extend(_read_file_pages(Path(file.path)))
        except InputError as error:
            source_data.diagnostics.append(describe_skipped_file(error))
    return source_data


def _read_file_pages(path: Path) -> SourceData:
    partial_read_notes: list[str] = []  # the public `read_file` reports them as strings
    contents = [parse_content(candidate.content, str(path)) for candidate in read_file(path, partial_read_notes)]
    return SourceData(
        pages=[content for content in contents if content.images],
        diagnostics=[Diagnostic(DiagnosticCode.PARTIAL_READ, note) for note in partial_read_notes],
    )


def _read_labelled_set(dataset: Dataset, ranker: Ranker) -> SourceData:
    dataset.validate_ids(LIST_DEPTH)
    first_stage = run_first_stage(dataset, ranker, LIST_DEPTH)
    loader = _ExampleLoader(dataset, first_stage, ranker.preprocessor)

    examples = []
    for query_id in track_progress("Reading the set", dataset.judged_query_ids):
        example = loader.load_example(query_id)
        if example.answers and not example.query.is_blank:
            examples.append(example)
    return SourceData(examples, diagnostics=dataset.diagnostics + first_stage.diagnostics + loader.diagnostics)


class _ExampleLoader:
    """A loader of one set's examples, which reads each candidate once. `diagnostics` has the truncations."""

    def __init__(self, dataset: Dataset, first_stage: FirstStageResult, preprocessor: Preprocessor) -> None:
        self._dataset = dataset
        self._first_stage = first_stage
        self._preprocessor = preprocessor
        self._candidates: dict[str, Content] = {}
        self.diagnostics: list[Diagnostic] = []

    def load_example(self, query_id: str) -> Example:
        """Load a query with its answers and candidates, other than blank ones."""
        query_name = f"query {query_id}"
        query = self._preprocessor.load_content(self._dataset.queries[query_id](), query_name)
        query = self._truncate_text(query, query_name)

        answers = []
        for candidate_id, grade in self._first_stage.qrels[query_id].items():
            if grade > 0 and candidate_id in self._dataset.corpus and not self._is_blank(candidate_id):
                answers.append(self._load_candidate(candidate_id))

        head = self._first_stage.run[query_id][:LIST_DEPTH]
        head = [(candidate_id, score) for candidate_id, score in head if not self._is_blank(candidate_id)]
        scores = get_scores(head)
        if self._first_stage.scale is ScoreScale.LOG_ODDS:
            # Fusion weights are fitted for a caller's first stage, which only the order of these priors resembles.
            scores = [-float(rank) for rank in range(len(head))]

        return Example(
            query=query,
            answers=tuple(answers),
            candidates=tuple(map(self._load_candidate, get_candidate_ids(head))),
            first_stage_scores=tuple(scores),
            instruction=self._dataset.instructions.get(query_id),
        )

    def _is_blank(self, candidate_id: str) -> bool:
        return self._load_candidate(candidate_id).is_blank

    def _load_candidate(self, candidate_id: str) -> Content:
        if candidate_id not in self._candidates:
            name = f"candidate {candidate_id}"
            content = self._preprocessor.load_content(self._dataset.corpus[candidate_id](), name)
            content = self._preprocessor.add_image_text(content)
            self._candidates[candidate_id] = self._truncate_text(content, name)
        return self._candidates[candidate_id]

    def _truncate_text(self, content: Content, name: str) -> Content:
        truncated_content = self._preprocessor.truncate_text(content)
        self.diagnostics += describe_truncation(name, content, truncated_content)
        return truncated_content
