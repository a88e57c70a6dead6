"""A labelled set, independent of its layout on disk."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from sightrank.diagnostics import Diagnostic
from sightrank.documents.inputs import Input
from sightrank.errors import InputError

type ScoredList = list[tuple[str, float]]  # (candidate id, score), best first
type Run = dict[str, ScoredList]  # by query id
type Orders = dict[str, list[str]]  # by query id, candidate ids, best first
type Qrels = dict[str, dict[str, int]]  # by query id and candidate id, the relevance grade
type InputLoader = Callable[[], Input]  # so that only the retrieved part of a large corpus is opened


@dataclass
class Dataset:
    """Queries, a corpus and relevance judgments.

    Attributes:
        name: The name in reports.
        revision: A digest of the files that define the set.
        queries: By id.
        corpus: By id.
        qrels: The relevance judgments.
        run: The first stage's run, if the set has one.
        metric: The metric that decides the verdict.
        split: "train", "dev" or "test", if known.
        instructions: By query id.
        pools: By query id, the candidates to rank, if they aren't the whole corpus.
        diagnostics: What was skipped or assumed in reading the set.
        questions_path: The CSV of questions, if the corpus is that file's directory.
    """

    name: str
    revision: str
    queries: Mapping[str, InputLoader]
    corpus: Mapping[str, InputLoader]
    qrels: Qrels
    run: Run | None = None
    metric: str = "nDCG@5"
    split: str | None = None
    instructions: Mapping[str, str] = field(default_factory=dict)
    pools: Mapping[str, list[str]] = field(default_factory=dict)
    diagnostics: list[Diagnostic] = field(default_factory=list)
    questions_path: Path | None = None

    @property
    def judged_query_ids(self) -> list[str]:
        """The ids of the queries that have a relevant candidate, in the set's order."""
        return [query_id for query_id in self.queries if self._has_relevant_candidate(query_id)]

    def validate_ids(self, depth: int) -> None:
        """Raise `InputError` unless the qrels, and the run down to `depth`, agree with the queries and the corpus."""
        for query_id in self.qrels:
            if query_id not in self.queries:
                raise InputError(f"{self.name}: the qrels name the query {query_id!r}, which is not among the queries.")
        if not self.judged_query_ids:
            raise InputError(f"{self.name}: no query has a relevant candidate in the qrels.")
        if self.run is None:
            return

        if not any(query_id in self.run for query_id in self.judged_query_ids):
            raise InputError(f"{self.name}: the first stage's run has none of the set's query ids.")
        for query_id in self.judged_query_ids:
            for candidate_id, _ in self.run.get(query_id, [])[:depth]:
                if candidate_id not in self.corpus:
                    raise InputError(f"{self.name}: the run names {candidate_id!r}, which is not in the corpus.")

    def _has_relevant_candidate(self, query_id: str) -> bool:
        return any(grade > 0 for grade in self.qrels.get(query_id, {}).values())


def build_constant_loader(value: Input) -> InputLoader:
    """Build the loader of an input that is already in memory."""
    return lambda: value


def get_candidate_ids(scored_list: ScoredList) -> list[str]:
    return [candidate_id for candidate_id, _ in scored_list]


def get_scores(scored_list: ScoredList) -> list[float]:
    return [score for _, score in scored_list]
