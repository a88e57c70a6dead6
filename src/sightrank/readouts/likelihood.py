"""Query-likelihood features, from the log-probabilities of a text with and without its context."""

import math

import numpy as np

from sightrank.scoring.features import FeatureValues
from sightrank.vlm.base import LogprobOutput

_SMOOTHED_CONTEXT_WEIGHT = 0.5


def compute_pmi(output: LogprobOutput, baseline: LogprobOutput) -> np.ndarray:
    """Return each scored token's pointwise mutual information (PMI): its gain in log-probability over `baseline`."""
    # The text that follows may merge into the last scored token, so the two spans can differ in length.
    token_count = min(len(output.span_logprobs), len(baseline.span_logprobs))
    pmi: np.ndarray = output.span_logprobs[:token_count] - baseline.span_logprobs[:token_count]
    return pmi


def compute_likelihood_features(pmi: np.ndarray) -> FeatureValues:
    """Aggregate `pmi` without and with smoothing, which limits the penalty for one improbable word."""
    return {"likelihood": _sum_pmi(pmi), "smoothed": sum_smoothed_pmi(pmi, _SMOOTHED_CONTEXT_WEIGHT)}


def sum_smoothed_pmi(pmi: np.ndarray, context_weight: float) -> float:
    """Aggregate `pmi` with Jelinek-Mercer smoothing, in which the baseline has the weight 1 - `context_weight`."""
    smoothed_pmi = np.logaddexp(pmi + math.log(context_weight), math.log(1 - context_weight))
    return _sum_pmi(smoothed_pmi)


def _sum_pmi(pmi: np.ndarray) -> float:
    """Divide the sum by the square root of the token count, which is how its noise grows."""
    return float(pmi.sum(dtype=float)) / math.sqrt(max(len(pmi), 1))
