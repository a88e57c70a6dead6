"""Per-query retrieval metrics, and the significance of a difference in them."""

import math

import numpy as np
from scipy import stats

from sightrank.errors import InputError
from sightrank.evaluation.dataset import Orders, Qrels

type MetricValues = dict[str, np.ndarray]  # by metric name, one value for each query

# With fewer changed queries, all of them improve or all worsen by chance more than 5% of the time.
_MIN_CHANGED_QUERIES = 6
_UPPER_QUANTILE = 0.975  # of a two-sided 95% interval


def list_metric_names(depth: int) -> list[str]:
    return list(dict.fromkeys(["nDCG@5", "nDCG@10", "hit@1", "recall@5", f"recall@{depth}"]))


def check_metric(name: str, depth: int) -> None:
    metric_names = list_metric_names(depth)
    if name not in metric_names:
        raise InputError(f"The metric must be one of {', '.join(metric_names)}, not {name!r}.")


def compute_per_query_metrics(orders: Orders, qrels: Qrels, depth: int) -> MetricValues:
    """Compute every metric for each query, in the order of `orders`. A query without candidates scores zero."""
    metric_values = {}
    for name in list_metric_names(depth):
        values = [_compute_metric(name, order, qrels[query_id]) for query_id, order in orders.items()]
        metric_values[name] = np.array(values)
    return metric_values


def compute_paired_interval(gains: np.ndarray) -> tuple[float, float]:
    """Compute Student's 95% interval for the mean of per-query `gains`, clipped to [-1, 1]."""
    if len(gains) < 2:
        return -1.0, 1.0
    margin = stats.t.ppf(_UPPER_QUANTILE, len(gains) - 1) * gains.std(ddof=1) / len(gains) ** 0.5
    lower_bound = max(-1.0, float(gains.mean() - margin))
    upper_bound = min(1.0, float(gains.mean() + margin))
    return lower_bound, upper_bound


def decide_verdict(gains: np.ndarray) -> str:
    """Return "better", "worse" or "no clear difference" for per-query `gains`."""
    lower_bound, upper_bound = compute_paired_interval(gains)
    if np.count_nonzero(gains) < _MIN_CHANGED_QUERIES or lower_bound <= 0 <= upper_bound:
        return "no clear difference"
    return "better" if lower_bound > 0 else "worse"


def _compute_metric(name: str, order: list[str], grades: dict[str, int]) -> float:
    """Compute a metric as trec_eval does, which lacks wheels for some platforms. nDCG's gains are linear."""
    family, cutoff_text = name.split("@")
    cutoff = int(cutoff_text)
    gains = [max(grades.get(candidate_id, 0), 0) for candidate_id in order[:cutoff]]
    if not any(gains):
        return 0.0
    if family == "hit":
        return 1.0

    ideal_gains = sorted((grade for grade in grades.values() if grade > 0), reverse=True)
    if family == "nDCG":
        return _compute_dcg(gains) / _compute_dcg(ideal_gains[:cutoff])
    return sum(gain > 0 for gain in gains) / len(ideal_gains)


def _compute_dcg(gains: list[int]) -> float:
    return sum(gain / math.log2(rank + 1) for rank, gain in enumerate(gains, 1))
