"""The documents that one search covers, and the way from their units back to files."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from sightrank.documents.files import build_unit_candidate
from sightrank.documents.inputs import Content, RerankCandidate
from sightrank.documents.scanning import DiscoveredFile
from sightrank.scoring.features import FeatureVector
from sightrank.search import entries
from sightrank.search.indexer import IndexedFile
from sightrank.search.units import restore_unit
from sightrank.storage.index import Index
from sightrank.storage.index_rows import StoredUnit
from sightrank.storage.schema import UNIT_BITS
from sightrank.storage.store import Store
from sightrank.text.terms import extract_terms


@dataclass(eq=False)
class RetrievedCandidate:
    """A page, image or passage that the retriever selected.

    Attributes:
        document_index: The index of its document in `Scope.document_ids`.
        unit_id: Its id in the index.
        row: Its row in the index.
        content: Its text and images.
        retrieval_score: What the retriever orders by.
        prior: The log-odds from what its content alone doesn't show, such as its file's name.
        features: The prefilter's features of exactly this content, if they were computed.
        duplicates: The same page in other documents.
    """

    document_index: int
    unit_id: int
    row: StoredUnit
    content: Content
    retrieval_score: float
    prior: float
    features: FeatureVector | None = None
    duplicates: list[RetrievedCandidate] = field(default_factory=list)

    @property
    def unit_number(self) -> int:
        """Its number in its document, from 1."""
        return self.unit_id % (1 << UNIT_BITS)


class Scope(Protocol):
    """Some documents of one index. `names` has each one's paths, separated by null characters."""

    index: Index
    document_ids: Sequence[int]
    names: Sequence[str]

    def load_content(self, document_index: int, unit_number: int, row: StoredUnit) -> Content:
        """Return a unit's content, without decoding its images."""


class FileScope:
    """The documents of `files`. Identical files share a document, and a hit names the one that best matches `query`."""

    def __init__(self, index: Index, files: Sequence[IndexedFile], query: Content, store: Store) -> None:
        files_by_document: dict[int, list[DiscoveredFile]] = {}
        for indexed_file in files:
            files_by_document.setdefault(indexed_file.document_id, []).append(indexed_file.file)
        query_terms = set(extract_terms(query.text))
        for identical_files in files_by_document.values():
            if len(identical_files) > 1:
                identical_files.sort(key=lambda file: -_count_name_matches(file, query_terms))

        self._files = list(files_by_document.values())
        self._store = store
        self.index = index
        self.document_ids: Sequence[int] = list(files_by_document)
        self.names: Sequence[str] = ["\0".join(file.name for file in group) for group in self._files]

    def load_content(self, document_index: int, unit_number: int, row: StoredUnit) -> Content:
        unit = restore_unit(self._files[document_index][0], unit_number, row)
        return entries.load_unit_content(unit, self._store)

    def get_file(self, candidate: RetrievedCandidate) -> DiscoveredFile:
        """Return the file that a hit on `candidate` names."""
        return self._files[candidate.document_index][0]

    def collect_document_ids(self, candidates: Sequence[RetrievedCandidate]) -> set[int]:
        """Return the ids of the documents of `candidates` and of their duplicates."""
        document_ids = set()
        for candidate in candidates:
            for occurrence in (candidate, *candidate.duplicates):
                document_ids.add(self.document_ids[occurrence.document_index])
        return document_ids

    def to_rerank_candidate(self, candidate: RetrievedCandidate) -> RerankCandidate:
        """Return `candidate` with its id and location. `metadata["copies"]` has the ids of any other occurrences."""
        occurrences = []
        for occurrence in (candidate, *candidate.duplicates):
            occurrences += [_build_candidate(occurrence, file) for file in self._files[occurrence.document_index]]

        primary, *copies = occurrences
        if not copies:
            return primary
        return replace(primary, metadata={**(primary.metadata or {}), "copies": [copy.identifier for copy in copies]})


def _count_name_matches(file: DiscoveredFile, query_terms: set[str]) -> int:
    return len(query_terms.intersection(extract_terms(file.name.replace("_", " "))))


def _build_candidate(retrieved: RetrievedCandidate, file: DiscoveredFile) -> RerankCandidate:
    unit = restore_unit(file, retrieved.unit_number, retrieved.row)
    candidate = build_unit_candidate(file.path, unit, retrieved.unit_number, retrieved.row.unit_count)
    if file.ordinal == 1:
        return candidate
    return replace(candidate, identifier=f"{candidate.identifier} ({file.ordinal})")
