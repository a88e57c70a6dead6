"""One query with its answers and its first-stage list."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sightrank.documents.inputs import Content

LIST_DEPTH = 16  # the maximum number of candidates in an example


@dataclass(frozen=True)
class Example:
    """A query to train or validate on.

    Attributes:
        query: The query.
        answers: The relevant contents, whether or not the first stage retrieved them.
        candidates: The first stage's list.
        first_stage_scores: One for each of `candidates`.
        instruction: What makes a candidate relevant.
        is_synthetic: Whether the query was generated from its answer's text.
    """

    query: Content
    answers: tuple[Content, ...]
    candidates: tuple[Content, ...]
    first_stage_scores: tuple[float, ...]
    instruction: str | None = None
    is_synthetic: bool = False

    @property
    def labels(self) -> list[bool]:
        """For each candidate, whether it is an answer."""
        answer_digests = {answer.digest for answer in self.answers}
        return [candidate.digest in answer_digests for candidate in self.candidates]

    @property
    def negatives(self) -> list[Content]:
        """The candidates that aren't answers, in the first stage's order."""
        return [candidate for candidate, label in zip(self.candidates, self.labels, strict=True) if not label]

    def select_candidates(self, indices: Sequence[int]) -> Example:
        return replace(
            self,
            candidates=tuple(self.candidates[index] for index in indices),
            first_stage_scores=tuple(self.first_stage_scores[index] for index in indices),
        )


def get_document_id(content: Content) -> str:
    """Return the id of the document that `content` is a page of, or else its own digest."""
    if content.images and content.images[0].document_digest:
        return content.images[0].document_digest
    return content.digest
