"""The logic that the frameworks' components share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from sightrank.documents.inputs import Candidate, Content, Handle, MultimodalInput, parse_content, wrap_candidates
from sightrank.reranker import Reranker
from sightrank.result import Hit, RerankResult
from sightrank.scoring.effort import EffortName
from sightrank.text.bm25 import Bm25


@dataclass(frozen=True)
class Chunk:
    """A framework's document or node.

    Attributes:
        candidate: What is ranked for it, such as the page that it was cut from.
        text: Its own text.
        score: The retriever's score, if it has one and that is to be fused in.
    """

    candidate: Candidate
    text: str
    score: float | None = None


@dataclass(frozen=True)
class RetrievedText:
    """A search hit, with its whole text, and metadata that includes its snippet."""

    hit: Hit
    text: str
    metadata: dict[str, Any]


@dataclass
class _ChunkGroup:
    content: Content | Handle
    chunk_indices: list[int] = field(default_factory=list)


def rank_chunks(
    reranker: Reranker,
    query: MultimodalInput,
    chunks: Sequence[Chunk],
    top_n: int,
    min_relevance: float,
    effort: EffortName | None,
) -> list[tuple[int, Hit]]:
    """Return the index and the hit of each of the best `top_n` chunks.

    Of several chunks whose candidate is the same page, only the one that best matches the query is returned. The
    retriever's scores are fused in if every chunk has one.
    """
    groups = _group_by_page(chunks)
    has_scores = all(chunk.score is not None for chunk in chunks)
    retriever_scores = [(chunk.score or 0.0) if has_scores else 0.0 for chunk in chunks]
    first_stage_scores = None
    if has_scores:
        first_stage_scores = [max(retriever_scores[index] for index in group.chunk_indices) for group in groups]

    contents = [group.content for group in groups]
    result = reranker.rank(query, contents, first_stage_scores=first_stage_scores, top_k=top_n or None, effort=effort)

    lexical_scores = [0.0] * len(chunks)
    if len(groups) < len(chunks):
        lexical_scores = Bm25([chunk.text for chunk in chunks]).compute_scores(query.text).tolist()
    best_chunks = []
    for hit in result.top(top_n, min_relevance):
        chunk_indices = groups[hit.index].chunk_indices
        best_index = max(chunk_indices, key=lambda index: (lexical_scores[index], retriever_scores[index]))
        best_chunks.append((best_index, hit))
    return best_chunks


def read_hit_texts(result: RerankResult, top_n: int, min_relevance: float) -> Iterator[RetrievedText]:
    """Yield the best `top_n` hits of a search, each with the text of its page or passage."""
    for hit in result.top(top_n, min_relevance):
        content = parse_content(result.candidates[hit.index].content, hit.id)
        image_texts = [image.extracted_text.text for image in content.images if image.extracted_text]
        text = content.text or "\n\n".join(image_texts)
        yield RetrievedText(hit, text, {**(hit.metadata or {}), "snippet": hit.snippet})


def _group_by_page(chunks: Sequence[Chunk]) -> list[_ChunkGroup]:
    """Group the chunks whose candidates are the same image or handle. A text is always a group of its own."""
    groups: dict[str | int, _ChunkGroup] = {}
    for index, candidate in enumerate(wrap_candidates([chunk.candidate for chunk in chunks])):
        content: Content | Handle
        key: str | int
        if isinstance(candidate.content, Handle):
            content = candidate.content
            key = content.key
        else:
            content = parse_content(candidate.content, f"candidate {index}")
            key = content.digest if content.images else index
        groups.setdefault(key, _ChunkGroup(content)).chunk_indices.append(index)
    return list(groups.values())
