"""A ranking request, and its working state, which each stage fills in for the next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from sightrank.diagnostics import Diagnostic
from sightrank.documents.inputs import Content, Handle, Input, RerankCandidate
from sightrank.encoders.models import PrecomputedEmbeddings
from sightrank.scoring.features import FeatureSource, FeatureVector
from sightrank.scoring.fusion import FirstStageScores


@dataclass(frozen=True)
class RankingRequest:
    """One list to rank. `Reranker.rank` describes the fields that it shares.

    Attributes:
        embeddings: Embeddings that the caller already has, such as those in an index.
        cached_features: By candidate index, features of the same query and content that need not be computed again.
    """

    query: Input | Handle
    candidates: Sequence[RerankCandidate]
    instruction: str | None = None
    depth: int | None = None
    first_stage: FirstStageScores | None = None
    top_k: int | None = None
    embeddings: PrecomputedEmbeddings = field(default_factory=PrecomputedEmbeddings)
    cached_features: Mapping[int, FeatureVector] = field(default_factory=dict)


@dataclass(eq=False)
class CandidateRecord:
    """One distinct candidate. Duplicates in the input share a record.

    Attributes:
        content: The preprocessed content.
        input_index: The index of its first occurrence in the input.
        cached_features: Features that the request supplied.
        features: The features so far. The prefilter sets their pair type.
        is_contender: Whether it can still reach the top, and so gets further features. The prefilter clears this.
        refinement_source: At medium effort, what the VLM reads if the candidate's order is open.
        passage: The part of its text that the cross-encoder read, if it ran in this request.
    """

    content: Content
    input_index: int
    cached_features: FeatureVector | None = None
    features: FeatureVector = field(default_factory=lambda: FeatureVector("", {}))
    is_contender: bool = True
    refinement_source: FeatureSource | None = None
    passage: str | None = None


@dataclass
class CandidateBatch:
    """A preprocessed query with its candidates.

    Attributes:
        query: The preprocessed query.
        records: The distinct candidates that aren't blank, in input order.
        records_by_input: For each input within the depth, its record, or None if it is blank.
        instruction: What makes a candidate relevant.
        embeddings: Embeddings that need not be computed.
        first_stage: The first stage's scores, by input index.
        diagnostics: What preprocessing changed or left out.
    """

    query: Content
    records: list[CandidateRecord]
    records_by_input: list[CandidateRecord | None] = field(default_factory=list)
    instruction: str | None = None
    embeddings: PrecomputedEmbeddings = field(default_factory=PrecomputedEmbeddings)
    first_stage: FirstStageScores | None = None
    diagnostics: list[Diagnostic] = field(default_factory=list)

    @property
    def features_by_input(self) -> list[FeatureVector | None]:
        """For each input within the depth, its features, or None if it is blank."""
        return [None if record is None else record.features for record in self.records_by_input]

    def select_first_stage(self, records: list[CandidateRecord]) -> FirstStageScores | None:
        """Return the first-stage scores of `records`, if the request has any."""
        if self.first_stage is None:
            return None
        return self.first_stage.select(record.input_index for record in records)
