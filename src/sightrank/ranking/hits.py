"""The last step of a ranking: from an order to the hits that users get."""

from sightrank.ranking.batch import CandidateBatch, RankingRequest
from sightrank.result import Hit, build_unscored_hits
from sightrank.scoring.fusion import FusedRanking
from sightrank.text import snippets


def build_hits(request: RankingRequest, batch: CandidateBatch, ranking: FusedRanking) -> list[Hit]:
    """Return a hit for each candidate, best first. Those beyond the depth follow unscored, in input order."""
    snippets_by_record = {
        record: snippets.select_snippet(batch.query.text, record.content.all_text) for record in batch.records
    }

    hits = []
    for index in ranking.order:
        candidate = request.candidates[index]
        record = batch.records_by_input[index]
        hit = Hit(
            id=candidate.identifier,
            index=index,
            score=ranking.scores[index],
            relevance=ranking.relevance[index],
            metadata=candidate.metadata,
            snippet="" if record is None else snippets_by_record[record],
        )
        hits.append(hit)
    return hits + build_unscored_hits(request.candidates, start=len(hits))
