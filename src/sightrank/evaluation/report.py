"""Computes the sections of report.json."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from sightrank._util.digests import hash_values
from sightrank.evaluation import metrics
from sightrank.evaluation.dataset import Dataset, Orders, Qrels
from sightrank.evaluation.evidence import build_evidence_record, describe_ranker_model, to_public_name
from sightrank.evaluation.journal import JournalEntry
from sightrank.evaluation.metrics import MetricValues
from sightrank.evaluation.reranking import Reranking
from sightrank.ranking.base import Ranker
from sightrank.ranking.cascade import CascadeRanker


@dataclass(frozen=True)
class Comparison:
    """The per-query metrics of the first stage, of the reranker, and of an oracle that reranks to the same depth."""

    first_stage: MetricValues
    reranked: MetricValues
    best_possible: MetricValues

    def summarize_metrics(self, verdict_metric: str) -> dict[str, Any]:
        gains = {name: self.reranked[name] - self.first_stage[name] for name in self.reranked}
        return {
            "metric": verdict_metric,
            "verdict": metrics.decide_verdict(gains[verdict_metric]),
            "first_stage": _average_metrics(self.first_stage),
            "reranked": _average_metrics(self.reranked),
            "best_possible": _average_metrics(self.best_possible),
            "gain": _average_metrics(gains),
            "interval": {name: metrics.compute_paired_interval(values) for name, values in gains.items()},
        }

    def list_queries(self, metric: str, entries: Mapping[str, JournalEntry]) -> dict[str, dict[str, Any]]:
        """Return each query's value of `metric` before and after reranking, and its failure."""
        rows = {}
        for index, (query_id, entry) in enumerate(entries.items()):
            rows[query_id] = {
                "first_stage": float(self.first_stage[metric][index]),
                "reranked": float(self.reranked[metric][index]),
                "failure": entry.failure,
            }
        return rows


def compare_with_first_stage(reranking: Reranking, depth: int) -> Comparison:
    qrels = reranking.first_stage.qrels
    first_stage_orders = reranking.first_stage.orders
    return Comparison(
        first_stage=metrics.compute_per_query_metrics(first_stage_orders, qrels, depth),
        reranked=metrics.compute_per_query_metrics(reranking.orders, qrels, depth),
        best_possible=metrics.compute_per_query_metrics(
            _build_oracle_orders(first_stage_orders, qrels, depth), qrels, depth
        ),
    )


def compute_mean_metrics(reranking: Reranking, depth: int) -> dict[str, float]:
    return _average_metrics(metrics.compute_per_query_metrics(reranking.orders, reranking.first_stage.qrels, depth))


def summarize_costs(entries: Mapping[str, JournalEntry]) -> dict[str, Any]:
    """Return the mean time and token count over all queries, and the mean token count of each model that ran."""
    token_counts: Counter[tuple[str, str]] = Counter()
    for entry in entries.values():
        for usage in entry.usage:
            token_counts[usage.model, usage.role] += usage.tokens

    mean_token_counts = {key: token_count / len(entries) for key, token_count in token_counts.items()}
    return {
        "seconds_per_query": float(np.mean([entry.seconds for entry in entries.values()])),
        "tokens_per_query": float(sum(mean_token_counts.values())),
        "models": [
            {"model": to_public_name(model), "role": role, "tokens_per_query": token_count}
            for (model, role), token_count in mean_token_counts.items()
        ],
    }


def summarize_failures(entries: Mapping[str, JournalEntry]) -> dict[str, Any]:
    failure_counts = _count_failures(entries)
    return {"failures": failure_counts.total(), "failure_types": dict(failure_counts)}


def summarize_shuffle(reranking: Reranking, shuffled_reranking: Reranking, depth: int) -> dict[str, Any]:
    """Compare the results for the first stage's order with those for a random input order."""
    shuffled_orders = shuffled_reranking.orders
    winner_changes = [shuffled_orders[query_id][:1] != order[:1] for query_id, order in reranking.orders.items()]
    return {
        "winner_changed": float(np.mean(winner_changes)),
        "failures": _count_failures(shuffled_reranking.entries).total(),
        "metrics": compute_mean_metrics(shuffled_reranking, depth),
    }


def build_evidence(dataset: Dataset, ranker: Ranker, reranking: Reranking) -> dict[str, Any]:
    """Build the evidence record, which identifies the models, settings and inputs of an evaluation."""
    entries = list(reranking.entries.values())
    encoder_names = {}
    for entry in entries:
        for role in entry.encoders:
            encoder_names[role] = ranker.encoders.names[role]

    calibration_digest = None
    if isinstance(ranker, CascadeRanker):
        calibration_digest = hash_values(ranker.calibration.to_json())

    dataset_fields = {"id": to_public_name(dataset.name), "revision": dataset.revision, "split": dataset.split}
    run_fields = {
        "settings": ranker.identity,
        "effort": ranker.effort.value,
        "encoders": encoder_names,
        "first_stage": "given" if dataset.run else "search",
        "first_stage_digest": hash_values(reranking.heads),
        "inputs_digest": hash_values([entry.inputs_digest for entry in entries]),
        "calibration_digest": calibration_digest,
        "forward_passes": sum(entry.forward_passes for entry in entries),
        "prompt_tokens": sum(entry.prompt_tokens for entry in entries),
        "label_ids": max((entry.label_ids for entry in entries), key=len),
    }
    return build_evidence_record(describe_ranker_model(ranker), dataset_fields, run_fields)


def _build_oracle_orders(orders: Orders, qrels: Qrels, depth: int) -> Orders:
    """Sort the first `depth` candidates of each list by their grades."""
    oracle_orders = {}
    for query_id, order in orders.items():
        grades = {candidate_id: qrels[query_id].get(candidate_id, 0) for candidate_id in order[:depth]}
        oracle_orders[query_id] = sorted(order[:depth], key=grades.__getitem__, reverse=True) + order[depth:]
    return oracle_orders


def _average_metrics(metric_values: MetricValues) -> dict[str, float]:
    return {name: float(values.mean()) for name, values in metric_values.items()}


def _count_failures(entries: Mapping[str, JournalEntry]) -> Counter[str]:
    return Counter(entry.failure for entry in entries.values() if entry.failure)
