"""Fits one linear model: its order on the lists, and then its bias, which places the threshold."""

from collections.abc import Mapping, Sequence

import numpy as np
from groups import Groups, compute_logits
from lists import PHOTO_QUERY_FORMS
from scipy.optimize import minimize
from scipy.special import expit, log_expit

from sightrank.result import RELEVANCE_THRESHOLD
from sightrank.scoring.features import BIAS, get_sources
from sightrank.scoring.fitting import fit_linear_models
from sightrank.scoring.weights import LinearModel, compute_logit

MAX_EARLY_EXIT_MISS_RATE = 0.01  # the share of relevant candidates that may exit early
MIN_EARLY_EXIT_MARGIN = 1  # in logits, below THRESHOLD_LOGIT
THRESHOLD_ONLY_GROUPS = PHOTO_QUERY_FORMS  # their lists, and all groups named "keywords", are too easy to order

THRESHOLD_LOGIT = np.log(RELEVANCE_THRESHOLD / (1 - RELEVANCE_THRESHOLD))
TARGET_RATES = (0.85, 0.75)  # of relevant first candidates that pass the threshold, and of unanswered lists that don't
CUTOFF_GRID = np.arange(-15, 15, 0.02)
CUTOFF_SHARPNESS = 3  # the slope of the sigmoid that replaces a hard cutoff
RATE_TOLERANCE = 0.05
PAGE_L2_WEIGHT = 3
DEFAULT_L2_WEIGHT = 1
THRESHOLD_L2_WEIGHT = 0.01
WEIGHT_DECIMALS = 4
CHEAP_LOGIT = "cheap_logit"


def fit_order_weights(pair_type: str, feature_names: Sequence[str], groups: Groups) -> dict[str, float]:
    """Fit the weights that put each list's relevant candidates first."""
    labelled_lists = []
    for group_name, group in groups.items():
        if group_name not in THRESHOLD_ONLY_GROUPS:
            labelled_lists += [*group.answered_lists, *group.unanswered_lists]

    prior = dict.fromkeys((*feature_names, BIAS), 0.0)
    l2_weight = PAGE_L2_WEIGHT if pair_type == "page" else DEFAULT_L2_WEIGHT
    return fit_linear_models(labelled_lists, {pair_type: prior}, l2_weight)[pair_type]


def fit_threshold_weights(model: LinearModel, feature_names: Sequence[str], groups: Groups) -> dict[str, float]:
    """Fit weights to add to `model`, by a logistic regression on the top candidates. Each group counts the same."""
    rows = []
    labels = []
    sample_weights = []
    for group in groups.values():
        positives, negatives = group.find_top_candidates(model)
        for label, vectors in ((1, positives), (0, negatives)):
            for features in vectors:
                rows.append([compute_logit(model, features), *(features.values[name] for name in feature_names), 1])
                labels.append(label)
                sample_weights.append(1 / len(vectors))
    design_matrix = np.array(rows)

    def compute_loss(coefficients: np.ndarray) -> float:
        logits = design_matrix @ coefficients
        log_losses = np.logaddexp(0, logits) - np.array(labels) * logits
        slopes = coefficients[:-1]  # the intercept is not regularized
        return np.array(sample_weights) @ log_losses + THRESHOLD_L2_WEIGHT * slopes @ slopes

    logit_coefficient, *feature_coefficients, _ = minimize(compute_loss, np.zeros(design_matrix.shape[1])).x
    return {
        name: round(float(coefficient / logit_coefficient), WEIGHT_DECIMALS)
        for name, coefficient in zip(feature_names, feature_coefficients, strict=True)
    }


def select_cutoff(logits_by_group: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> float:
    """Return the logit at which most groups reach `TARGET_RATES`, given their positives' and negatives' logits."""

    def compute_objective(cutoff: float) -> float:
        """Use smooth rates, so that the cutoff lies in the middle of any gap between positives and negatives."""
        rates = []
        for positive_logits, negative_logits in logits_by_group.values():
            pass_rate = expit(CUTOFF_SHARPNESS * (positive_logits - cutoff)).mean()
            rejection_rate = expit(CUTOFF_SHARPNESS * (cutoff - negative_logits)).mean()
            rates.append((pass_rate, rejection_rate))
        return log_expit((np.array(rates) - TARGET_RATES) / RATE_TOLERANCE).sum()

    return max(CUTOFF_GRID, key=compute_objective)


def fit_model(
    pair_type: str, order_features: Sequence[str], threshold_features: Sequence[str], groups: Groups
) -> LinearModel:
    """Fit one linear model, with a bias that moves the best cutoff to `THRESHOLD_LOGIT`. Print each group's rates."""
    groups = {name: group.select_candidates(pair_type, order_features) for name, group in groups.items()}
    model = fit_order_weights(pair_type, order_features, groups)
    model |= fit_threshold_weights(model, threshold_features, groups)

    logits_by_group = {}
    for group_name, group in groups.items():
        positives, negatives = group.find_top_candidates(model)
        logits_by_group[group_name] = (compute_logits(model, positives), compute_logits(model, negatives))
    cutoff = select_cutoff(logits_by_group)

    rates = [
        f"{group_name} {(positive_logits >= cutoff).mean():.2f}/{(negative_logits < cutoff).mean():.2f}"
        for group_name, (positive_logits, negative_logits) in logits_by_group.items()
    ]
    print(f"  {', '.join(sorted(get_sources(order_features)))} keeps/empties: {', '.join(rates)}")
    return model | {BIAS: round(float(model[BIAS] + THRESHOLD_LOGIT - cutoff), WEIGHT_DECIMALS)}


def fit_stacked_model(
    cheap_model: LinearModel, vlm_features: Sequence[str], threshold_features: Sequence[str], groups: Groups
) -> LinearModel:
    """Fit a model of pages that adds `vlm_features` to a multiple of `cheap_model`.

    The VLM's lists are few and short. The proportions of `cheap_model` come from more kinds of document, and are kept.
    """
    order_model = {name: weight for name, weight in cheap_model.items() if name not in (BIAS, *threshold_features)}
    stacked_groups = {name: group.add_logit(CHEAP_LOGIT, order_model) for name, group in groups.items()}
    model = dict(fit_model("page", (CHEAP_LOGIT, *vlm_features), threshold_features, stacked_groups))
    scale = model.pop(CHEAP_LOGIT)
    return {name: round(scale * weight, WEIGHT_DECIMALS) for name, weight in order_model.items()} | model


def fit_early_exit_threshold(prefilter_model: LinearModel, groups: Groups) -> float:
    """Return the prefilter logit that at most `MAX_EARLY_EXIT_MISS_RATE` of the relevant candidates fall below."""
    relevant_vectors = []
    for group in groups.values():
        for labelled_list in group.answered_lists:
            pairs = zip(labelled_list.features, labelled_list.labels, strict=True)
            relevant_vectors += [features for features, is_relevant in pairs if is_relevant]

    quantile = np.quantile(compute_logits(prefilter_model, relevant_vectors), MAX_EARLY_EXIT_MISS_RATE)
    return round(float(min(quantile, THRESHOLD_LOGIT - MIN_EARLY_EXIT_MARGIN)), WEIGHT_DECIMALS)
