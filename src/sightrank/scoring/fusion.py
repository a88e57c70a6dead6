"""Combines each candidate's logit with its first-stage score, and orders the list."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from statistics import NormalDist

import numpy as np

from sightrank.scoring.calibration import Calibration
from sightrank.scoring.features import DEPTH_LIMIT_LOGIT, FeatureVector

# The features that a first stage is likely to duplicate: BM25 repeats the first, and an image encoder the second.
_FIRST_STAGE_PROXIES = ("words", "picture_match")
# From this rank correlation with a proxy, a first stage adds no information. It is typical of BM25.
_REDUNDANT_CORRELATION = 0.7


class ScoreScale(Enum):
    """What the values of a first stage mean."""

    ARBITRARY = auto()  # the caller's: higher is better, and nothing else is known
    LOG_ODDS = auto()  # the priors of `search`'s retriever, which are added to the logits


@dataclass(frozen=True)
class FirstStageScores:
    """One score for each candidate, from the retriever that selected the candidates."""

    values: Sequence[float]
    scale: ScoreScale = ScoreScale.ARBITRARY

    def select(self, indices: Iterable[int]) -> FirstStageScores:
        """Return the scores of the candidates at `indices`."""
        return FirstStageScores([self.values[index] for index in indices], self.scale)


@dataclass(frozen=True)
class FusedRanking:
    """A ranking. `order` has candidate indices, best first, and the other lists are in input order."""

    order: list[int]
    scores: list[float | None]
    unfused_scores: list[float | None]  # without the first stage
    relevance: list[float | None]


def fuse(
    calibration: Calibration, features: Sequence[FeatureVector | None], first_stage: FirstStageScores | None = None
) -> FusedRanking:
    """Order a list of candidates by their features and first-stage scores.

    Scored candidates come first. Those that lack a feature follow without a score, in the prefilter's order,
    and blank ones come last. Ties keep the input order.

    Args:
        calibration: The weights of the features and of the first stage.
        features: One vector for each candidate, or None for a blank one.
        first_stage: One score for each candidate, if the first stage is to be fused in.
    """
    vectors_by_index = {index: vector for index, vector in enumerate(features) if vector is not None}
    logits = np.full(len(features), -np.inf)
    is_unscored = np.zeros(len(features), bool)
    indices = list(vectors_by_index)
    vectors = list(vectors_by_index.values())
    logits[indices] = compute_list_logits(calibration, vectors)
    is_unscored[indices] = [calibration.compute_logit(vector) is None for vector in vectors]

    fused_logits = logits.copy()
    is_fused = first_stage is not None and bool(vectors_by_index)
    if first_stage is not None and vectors_by_index:
        fused_logits[indices] = fuse_logits(calibration, vectors, logits[indices], first_stage.select(indices))
    for index, vector in vectors_by_index.items():
        if is_unscored[index]:
            fused_logits[index] = vector.values.get(DEPTH_LIMIT_LOGIT, fused_logits[index])

    # Sorted by logit, because probabilities near 1 would tie.
    is_blank = np.isinf(fused_logits)
    order = np.lexsort((-fused_logits, is_unscored, is_blank)).tolist()
    if calibration.is_listwise and is_fused:  # so that the probabilities sum to 1 again
        fused_logits = fused_logits - np.logaddexp.reduce(fused_logits[~is_unscored])
    return FusedRanking(
        order=order,
        scores=_to_scores(calibration, fused_logits, is_unscored),
        unfused_scores=_to_scores(calibration, logits, is_unscored),
        relevance=_compute_relevance(calibration, features),
    )


def compute_list_logits(calibration: Calibration, features: Sequence[FeatureVector]) -> np.ndarray:
    """Return each candidate's logit from the best model that its features allow, with the VLM's refinements.

    A refinement only redistributes probability among the candidates that the VLM has read. The level of its features
    varies by query, so it says nothing about the other candidates.
    """
    logits = np.array([_compute_best_logit(calibration, vector) for vector in features], float)
    refinements = [calibration.get_weights(vector).compute_refinement(vector) for vector in features]
    indices = [index for index, refinement in enumerate(refinements) if refinement is not None]
    if indices:
        refined_logits = logits[indices] + [refinements[index] for index in indices]
        logits[indices] = refined_logits - np.logaddexp.reduce(refined_logits) + np.logaddexp.reduce(logits[indices])
    return logits


def fuse_logits(
    calibration: Calibration,
    features: Sequence[FeatureVector],
    logits: np.ndarray,
    first_stage: FirstStageScores | None,
) -> np.ndarray:
    """Return `logits` combined with `first_stage`, by the mean fusion weights of the list's pair types."""
    if first_stage is None:
        return logits
    if first_stage.scale is ScoreScale.LOG_ODDS:
        return np.asarray(logits + np.asarray(first_stage.values, dtype=float))

    fused_logits = np.zeros(len(logits))
    for name, column in build_fusion_inputs(features, logits, first_stage.values).items():
        weight = np.mean([calibration.get_weights(vector).fusion.get(name, 0) for vector in features])
        if weight:
            fused_logits += weight * column
    return fused_logits


def build_fusion_inputs(
    features: Sequence[FeatureVector], logits: np.ndarray, first_stage_values: Sequence[float]
) -> dict[str, np.ndarray]:
    """Build the columns that fusion weighs, under the keys of `Weights.fusion`.

    The default weights use only the first stage's ranks, because the scale of its scores is unknown. Calibrations of
    format 1 use "first_stage" and "contrast".
    """
    values = np.asarray(first_stage_values, dtype=float)
    ranks = _compute_normal_scores(values)
    novelty = _compute_novelty(features, ranks)
    is_first = values == values.max()
    log_probabilities = logits - np.logaddexp.reduce(logits)
    entropy = -np.exp(log_probabilities) @ log_probabilities
    return {
        "own": logits,
        "rank": novelty * ranks,
        "rank_in_doubt": novelty * entropy * ranks,
        "first": novelty * (is_first / is_first.sum() - 1 / len(values)),
        "first_stage": _standardize(values),
        "contrast": np.array([vector.values.get("contrast", 0) for vector in features]),
    }


def sigmoid(logits: np.ndarray) -> np.ndarray:
    """Convert logits to probabilities, without overflow."""
    probabilities: np.ndarray = np.exp(-np.logaddexp(0, -logits))
    return probabilities


def to_probability(logit: float) -> float:
    """Apply `sigmoid` to one logit."""
    return float(sigmoid(np.array(logit)))


def to_logit(probability: float) -> float:
    """Invert `to_probability`. The result is finite at 0 and 1 too, because JSON has no infinity."""
    return math.log(max(probability, 1e-300)) - math.log(max(1 - probability, 1e-17))


def _compute_best_logit(calibration: Calibration, features: FeatureVector) -> float:
    for compute in (calibration.compute_logit, calibration.compute_prefilter_logit, calibration.compute_lexical_logit):
        logit = compute(features)
        if logit is not None:
            return logit
    return 0.0


def _to_scores(calibration: Calibration, logits: np.ndarray, is_unscored: np.ndarray) -> list[float | None]:
    """Convert logits to scores in [0, 1]. A listwise readout's logits are log-probabilities already."""
    probabilities = np.exp(logits) if calibration.is_listwise else sigmoid(logits)
    return [None if is_unscored[index] else score for index, score in enumerate(probabilities.tolist())]


def _compute_relevance(calibration: Calibration, features: Sequence[FeatureVector | None]) -> list[float | None]:
    relevance: list[float | None] = []
    for vector in features:
        logit = None if vector is None else calibration.compute_relevance_logit(vector)
        relevance.append(None if logit is None else to_probability(logit))

    # A blank has a relevance of 0, unless that would be the only relevance in a list of uncalibrated candidates.
    is_all_blank = all(vector is None for vector in features)
    has_relevance = any(value is not None for value in relevance)
    if calibration.is_listwise or not (is_all_blank or has_relevance):
        return relevance
    return [0.0 if vector is None else value for vector, value in zip(features, relevance, strict=True)]


def _compute_novelty(features: Sequence[FeatureVector], first_stage_ranks: np.ndarray) -> float:
    """Return the share of the first stage's order, from 0 to 1, that the features don't already express."""
    for name in _FIRST_STAGE_PROXIES:
        if all(name in vector.values for vector in features):
            proxy_ranks = _compute_normal_scores(np.array([vector.values[name] for vector in features]))
            correlation = first_stage_ranks @ proxy_ranks / (proxy_ranks @ proxy_ranks + 1e-9)
            return float(np.clip(1 - correlation / _REDUNDANT_CORRELATION, 0, 1))
    return 1.0


def _compute_normal_scores(values: np.ndarray) -> np.ndarray:
    """Map each value's rank to the expected Gaussian order statistic (Blom's approximation). Ties share a rank."""
    _, group_indices, group_sizes = np.unique(values, return_inverse=True, return_counts=True)
    mean_ranks = np.cumsum(group_sizes) - (group_sizes - 1) / 2
    quantiles = (mean_ranks - 3 / 8) / (len(values) + 1 / 4)
    normal_scores = np.array([NormalDist().inv_cdf(quantile) for quantile in quantiles])
    return normal_scores[group_indices]


def _standardize(values: np.ndarray) -> np.ndarray:
    scaled_values = values / (np.abs(values).max() or 1)  # so that the variance can't overflow
    if not np.ptp(scaled_values):
        return np.zeros(len(values))
    z_scores: np.ndarray = (scaled_values - scaled_values.mean()) / scaled_values.std()
    return z_scores
