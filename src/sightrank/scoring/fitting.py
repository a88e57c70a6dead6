"""Fits a calibration to labelled lists."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize

from sightrank._util.digests import hash_values
from sightrank.scoring.calibration import Calibration
from sightrank.scoring.features import BIAS, FeatureSource, FeatureVector
from sightrank.scoring.fusion import ScoreScale, build_fusion_inputs, compute_list_logits, sigmoid
from sightrank.scoring.weights import LinearModel, compute_logit

FOLD_COUNT = 5
DEFAULT_L2_WEIGHT = 3.0

# At 1, the logistic loss suppresses features whose scale varies by query, which costs the ranking two points.
_LOGISTIC_LOSS_WEIGHT = 0.1
# The nonzero values of a binary feature have no variance, so without this one example could give it any weight.
_BINARY_FEATURE_VARIANCE = 0.03
_MIN_L2_PENALTY = 0.01
_WEIGHT_DECIMALS = 4


@dataclass(frozen=True)
class LabelledList:
    """One query's candidates: their features, labels and first-stage scores, and the scale of those scores."""

    features: Sequence[FeatureVector]
    labels: Sequence[bool]
    first_stage_scores: Sequence[float]
    scale: ScoreScale = ScoreScale.ARBITRARY

    def select(self, indices: Sequence[int]) -> LabelledList:
        """Return a list of only the candidates at `indices`."""
        return LabelledList(
            features=[self.features[index] for index in indices],
            labels=[self.labels[index] for index in indices],
            first_stage_scores=[self.first_stage_scores[index] for index in indices],
            scale=self.scale,
        )


def fit_calibration(
    labelled_lists: Sequence[LabelledList], prior: Calibration, model_name: str, l2_weight: float = DEFAULT_L2_WEIGHT
) -> Calibration:
    """Fit the feature weights, then any refinements, and then the fusion weights.

    Args:
        labelled_lists: The training data. If its first-stage scores are log-odds, fusion adds them without a
            weight, so the fusion weights stay unchanged.
        prior: The weights are regularized towards these, so few labels change little. Pair types that don't occur
            keep theirs.
        model_name: The VLM that the result is for.
        l2_weight: The strength of the regularization.

    Returns:
        The fitted calibration, or `prior` if no list has a candidate.
    """
    labelled_lists = [labelled_list for labelled_list in labelled_lists if labelled_list.features]
    if not labelled_lists:
        return prior

    calibration = replace(prior, model=model_name)
    if not prior.is_listwise:
        calibration = _fit_feature_weights(labelled_lists, calibration, l2_weight)
        calibration = fit_refinements(labelled_lists, calibration, l2_weight)
    if all(labelled_list.scale is ScoreScale.ARBITRARY for labelled_list in labelled_lists):
        calibration = _fit_fusion_weights(labelled_lists, calibration, l2_weight)
    return calibration


def cross_fit(
    labelled_lists: Mapping[str, LabelledList],
    prior: Calibration,
    model_name: str,
    l2_weight: float = DEFAULT_L2_WEIGHT,
) -> dict[str, Calibration]:
    """Return, for each query id, a calibration that was fitted without that query's fold."""
    query_ids = sorted(labelled_lists, key=hash_values)
    calibrations: dict[str, Calibration] = {}
    for fold_index in range(FOLD_COUNT):
        held_out_ids = set(query_ids[fold_index::FOLD_COUNT])
        training_lists = [labelled_lists[query_id] for query_id in labelled_lists if query_id not in held_out_ids]
        calibrations |= dict.fromkeys(held_out_ids, fit_calibration(training_lists, prior, model_name, l2_weight))
    return calibrations


def fit_linear_models(
    labelled_lists: Sequence[LabelledList],
    prior_weights: Mapping[str, LinearModel],
    l2_weight: float,
    fixed_logits: Sequence[float | None] = (),
) -> dict[str, dict[str, float]]:
    """Fit one linear model for each pair type.

    Args:
        labelled_lists: The training data.
        prior_weights: By pair type, the features to use and the values that their weights are regularized towards.
        l2_weight: The strength of the L2 regularization.
        fixed_logits: For each candidate of all lists, its logit if the models don't score it, and otherwise None.

    Returns:
        The weights, under the keys of `prior_weights`.
    """
    vectors = _concatenate_features(labelled_lists)
    fixed_logits = fixed_logits or [None] * len(vectors)
    columns = [(pair_type, name) for pair_type, weights in prior_weights.items() for name in weights]

    design_matrix = np.zeros((len(vectors), len(columns)))
    offsets = np.zeros(len(vectors))
    for row_index, (vector, fixed_logit) in enumerate(zip(vectors, fixed_logits, strict=True)):
        if fixed_logit is not None:
            offsets[row_index] = fixed_logit
            continue
        values = {**vector.values, BIAS: 1}
        design_matrix[row_index] = [values[name] if pair_type == vector.pair_type else 0 for pair_type, name in columns]

    initial_weights = np.array([prior_weights[pair_type][name] for pair_type, name in columns])
    bias_mask = [name == BIAS for _, name in columns]
    solution = _minimize_loss(design_matrix, labelled_lists, initial_weights, l2_weight, bias_mask, offsets)

    fitted_weights: dict[str, dict[str, float]] = {pair_type: {} for pair_type in prior_weights}
    for (pair_type, name), weight in zip(columns, solution, strict=True):
        fitted_weights[pair_type][name] = weight
    return fitted_weights


def fit_refinements(labelled_lists: Sequence[LabelledList], prior: Calibration, l2_weight: float) -> Calibration:
    """Fit the refinements to the order among the candidates that the VLM has read, given their prefilter logits.

    A constant doesn't change that order, so each model's bias only keeps the mean of its output at 0.
    """
    refined_lists = []
    for labelled_list in labelled_lists:
        vectors = labelled_list.features
        indices = [index for index, vector in enumerate(vectors) if _find_refinement_source(prior, vector)]
        if indices:
            refined_lists.append(labelled_list.select(indices))
    vectors = _concatenate_features(refined_lists)
    if not vectors:
        return prior

    row_keys = [(vector.pair_type, _find_refinement_source(prior, vector)) for vector in vectors]
    models = {}
    for pair_type, source in row_keys:
        assert source is not None
        models[pair_type, source] = dict(prior.weights_by_pair_type[pair_type].refinement[source])
    columns = [(key, name) for key, model in models.items() for name in model if name != BIAS]

    design_matrix = np.zeros((len(vectors), len(columns)))
    means = []
    for column_index, (key, name) in enumerate(columns):
        row_indices = [row_index for row_index, row_key in enumerate(row_keys) if row_key == key]
        values = np.array([vectors[row_index].values[name] for row_index in row_indices])
        design_matrix[row_indices, column_index] = values - values.mean()
        means.append(float(values.mean()))

    offsets = _compute_refinement_offsets(refined_lists, prior)
    initial_weights = np.array([models[key][name] for key, name in columns])
    solution = _minimize_loss(design_matrix, refined_lists, initial_weights, l2_weight, [False] * len(columns), offsets)

    for model in models.values():
        model[BIAS] = 0.0
    for (key, name), weight, mean in zip(columns, solution, means, strict=True):
        models[key][name] = weight
        models[key][BIAS] = round(models[key][BIAS] - weight * mean, _WEIGHT_DECIMALS)

    weights_by_pair_type = dict(prior.weights_by_pair_type)
    for (pair_type, source), model in models.items():
        weights = weights_by_pair_type[pair_type]
        weights_by_pair_type[pair_type] = replace(weights, refinement={**weights.refinement, source: model})
    return replace(prior, weights_by_pair_type=weights_by_pair_type)


def compute_calibration_error(probabilities: Sequence[float], labels: Sequence[bool], bin_count: int = 10) -> float:
    """Compute the expected calibration error (ECE), over `bin_count` bins of equal width."""
    bin_indices = np.minimum((np.asarray(probabilities) * bin_count).astype(int), bin_count - 1)
    residuals = np.subtract(probabilities, np.array(labels, float))
    residuals_by_bin = np.bincount(bin_indices, residuals)
    return float(np.abs(residuals_by_bin).sum() / len(bin_indices))


def _fit_feature_weights(labelled_lists: Sequence[LabelledList], prior: Calibration, l2_weight: float) -> Calibration:
    vectors = _concatenate_features(labelled_lists)
    weights_by_pair_type = dict(prior.weights_by_pair_type)

    # A candidate that exited early keeps its logit, and still counts in its list's softmax.
    fixed_logits = []
    for vector in vectors:
        weights = weights_by_pair_type[vector.pair_type]
        uses_full_weights = weights.select_weights(vector) is weights.full
        fixed_logits.append(None if uses_full_weights else prior.compute_logit(vector))

    prior_weights = {pair_type: weights_by_pair_type[pair_type].full for pair_type in _list_pair_types(vectors)}
    for pair_type, fitted_weights in fit_linear_models(labelled_lists, prior_weights, l2_weight, fixed_logits).items():
        weights_by_pair_type[pair_type] = replace(weights_by_pair_type[pair_type], full=fitted_weights, relevance=None)
    return replace(prior, weights_by_pair_type=weights_by_pair_type)


def _fit_fusion_weights(labelled_lists: Sequence[LabelledList], prior: Calibration, l2_weight: float) -> Calibration:
    """Fit one set of fusion weights, which all the pair types in `labelled_lists` share."""
    vectors = _concatenate_features(labelled_lists)
    pair_types = _list_pair_types(vectors)
    weights_by_pair_type = dict(prior.weights_by_pair_type)
    names = list(dict.fromkeys(name for pair_type in pair_types for name in weights_by_pair_type[pair_type].fusion))

    matrices = []
    for labelled_list in labelled_lists:
        logits = compute_list_logits(prior, labelled_list.features)
        columns = build_fusion_inputs(labelled_list.features, logits, labelled_list.first_stage_scores)
        matrices.append(np.column_stack([columns[name] for name in names]))

    candidate_priors = []
    for vector in vectors:
        prior_weights = weights_by_pair_type[vector.pair_type].fusion
        candidate_priors.append([prior_weights.get(name, 0) for name in names])

    initial_weights = np.mean(candidate_priors, axis=0)
    bias_mask = [False] * len(names)
    solution = _minimize_loss(np.concatenate(matrices), labelled_lists, initial_weights, l2_weight, bias_mask)

    fusion_weights = dict(zip(names, solution, strict=True))
    for pair_type in pair_types:
        weights_by_pair_type[pair_type] = replace(weights_by_pair_type[pair_type], fusion=fusion_weights)
    return replace(prior, weights_by_pair_type=weights_by_pair_type)


def _find_refinement_source(calibration: Calibration, vector: FeatureVector) -> FeatureSource | None:
    for source, model in calibration.get_weights(vector).refinement.items():
        if compute_logit(model, vector) is not None:
            return source
    return None


def _compute_refinement_offsets(labelled_lists: Sequence[LabelledList], calibration: Calibration) -> np.ndarray:
    """Return each candidate's prefilter logit, with its prior if the first stage's scores are log-odds."""
    offsets = []
    for labelled_list in labelled_lists:
        logits = np.array([calibration.compute_prefilter_logit(vector) or 0 for vector in labelled_list.features])
        if labelled_list.scale is ScoreScale.LOG_ODDS:
            logits = logits + labelled_list.first_stage_scores
        offsets.append(logits)
    return np.concatenate(offsets)


def _concatenate_features(labelled_lists: Sequence[LabelledList]) -> list[FeatureVector]:
    return [vector for labelled_list in labelled_lists for vector in labelled_list.features]


def _list_pair_types(vectors: Sequence[FeatureVector]) -> list[str]:
    return sorted({vector.pair_type for vector in vectors})


def _minimize_loss(
    design_matrix: np.ndarray,
    labelled_lists: Sequence[LabelledList],
    initial_weights: np.ndarray,
    l2_weight: float,
    bias_mask: list[bool],
    offsets: np.ndarray | float = 0,
) -> list[float]:
    """Minimize a softmax loss over each list (ListNet), plus an L2 penalty on the distance from `initial_weights`.

    If a column is a bias, a logistic loss is added, since the softmax is invariant to it.
    """
    labels = np.concatenate([labelled_list.labels for labelled_list in labelled_lists]).astype(float)
    list_lengths = [len(labelled_list.features) for labelled_list in labelled_lists]
    list_indices = np.repeat(np.arange(len(labelled_lists)), list_lengths)
    answer_counts = np.bincount(list_indices, labels)[list_indices]
    target_probabilities = labels / np.maximum(answer_counts, 1)
    list_has_answer = answer_counts > 0
    l2_penalties = _compute_l2_penalties(design_matrix, l2_weight, bias_mask)

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = design_matrix @ weights + offsets
        log_normalizers = np.full(list_indices[-1] + 1, -np.inf)
        np.logaddexp.at(log_normalizers, list_indices, logits)
        log_probabilities = logits - log_normalizers[list_indices]
        loss = -target_probabilities @ log_probabilities
        logit_gradient = np.exp(log_probabilities) * list_has_answer - target_probabilities

        if any(bias_mask):
            loss += _LOGISTIC_LOSS_WEIGHT * (np.logaddexp(0, logits) - labels * logits).sum()
            logit_gradient += _LOGISTIC_LOSS_WEIGHT * (sigmoid(logits) - labels)

        weight_changes = weights - initial_weights
        loss += l2_penalties @ weight_changes**2 / 2
        gradient = logit_gradient @ design_matrix + l2_penalties * weight_changes
        return loss, gradient

    # Every feature increases with relevance, so a negative weight could only be noise.
    bounds = [(None if is_bias else 0, None) for is_bias in bias_mask]
    solution = minimize(compute_loss_and_gradient, initial_weights, jac=True, bounds=bounds, tol=1e-12)
    return [round(weight, _WEIGHT_DECIMALS) for weight in solution.x.tolist()]


def _compute_l2_penalties(design_matrix: np.ndarray, l2_weight: float, bias_mask: list[bool]) -> np.ndarray:
    """Scale `l2_weight` by the variance of each column's nonzero values, which is like standardizing the column."""
    variances = np.array([column[column != 0].var() if column.any() else 1 for column in design_matrix.T])
    is_binary_feature = (variances == 0) & ~np.array(bias_mask)
    variances = np.where(is_binary_feature, _BINARY_FEATURE_VARIANCE, variances)
    penalties: np.ndarray = l2_weight * variances + _MIN_L2_PENALTY
    return penalties
