"""Renders report.html."""

from typing import Any

from sightrank.evaluation.dataset import Dataset, Orders
from sightrank.web import build_card, render_template

_MAX_CASES_PER_SECTION = 5
_THUMBNAIL_MAX_SIDE = 800


def render_report_page(
    report: dict[str, Any], dataset: Dataset, first_stage_orders: Orders, reranked_orders: Orders
) -> str:
    """Render the metrics in `report`, and the queries with the largest gains and losses."""
    rows = report["per_query"]
    gains = {query_id: row["reranked"] - row["first_stage"] for query_id, row in rows.items()}
    ascending_ids = sorted(gains, key=gains.__getitem__)
    win_ids = [query_id for query_id in reversed(ascending_ids) if gains[query_id] > 0]
    loss_ids = [query_id for query_id in ascending_ids if gains[query_id] < 0]

    def build_case(query_id: str) -> dict[str, Any]:
        candidate_cards = _build_candidate_cards(
            dataset, query_id, first_stage_orders[query_id], reranked_orders[query_id], is_win=gains[query_id] > 0
        )
        return {**rows[query_id], "query": build_card(query_id, dataset.queries[query_id]), "cards": candidate_cards}

    sections = {
        "Largest wins": [build_case(query_id) for query_id in win_ids[:_MAX_CASES_PER_SECTION]],
        "Largest losses": [build_case(query_id) for query_id in loss_ids[:_MAX_CASES_PER_SECTION]],
    }
    counts = {"better": len(win_ids), "worse": len(loss_ids), "same": len(gains) - len(win_ids) - len(loss_ids)}
    return render_template("report.html", report=report, counts=counts, sections=sections)


def _build_candidate_cards(
    dataset: Dataset, query_id: str, first_stage_order: list[str], reranked_order: list[str], *, is_win: bool
) -> list[dict[str, Any]]:
    """Build cards for the answer that moved most, and for the top candidate after and before reranking."""
    grades = dataset.qrels[query_id]
    old_ranks = _build_ranks(first_stage_order)
    new_ranks = _build_ranks(reranked_order)

    def compute_contribution(candidate_id: str) -> float:
        """Weight a move by reciprocal rank, since the metrics also count moves near the top most."""
        if candidate_id not in old_ranks:
            return 0
        gain = grades[candidate_id] * (1 / new_ranks[candidate_id] - 1 / old_ranks[candidate_id])
        return gain if is_win else -gain

    answer_id = max(grades, key=compute_contribution)
    roles = {answer_id: "The answer that rose" if is_win else "The answer that fell"}
    roles.setdefault(reranked_order[0], "First after reranking")
    roles.setdefault(first_stage_order[0], "First before")

    cards = []
    for candidate_id, role in roles.items():
        load_candidate = dataset.corpus.get(candidate_id, str)  # an id that the corpus lacks gets empty text
        annotations = {
            "role": role,
            "is_relevant": grades.get(candidate_id, 0) > 0,
            "rank_before": _format_rank(old_ranks.get(candidate_id)),
            "rank_after": _format_rank(new_ranks.get(candidate_id)),
        }
        cards.append(build_card(candidate_id, load_candidate, _THUMBNAIL_MAX_SIDE) | annotations)
    return cards


def _build_ranks(order: list[str]) -> dict[str, int]:
    return {candidate_id: rank for rank, candidate_id in enumerate(order, 1)}


def _format_rank(rank: int | None) -> str:
    return "not listed" if rank is None else f"#{rank}"
