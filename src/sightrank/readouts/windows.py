"""Extends the choice readout beyond one pass: overlapping and rotated windows, merged without the position bias."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from sightrank.errors import InputError

type Window = list[int]  # the index of the candidate at each position of a prompt
# Runs one round, and returns each window's logits, followed by those of any extra options.
type WindowScorer = Callable[[list[Window]], list[np.ndarray]]

_OVERLAP_FRACTION = 1 / 8  # of a window, in the round that covers the whole list
_FINAL_ROUND_FRACTION = 0.4  # of the passes that remain after that round

# Near the golden section, so that any number of rotations is spread evenly.
_ROTATION_STRIDE_FRACTION = 0.4
# Rotations stop when this many consecutive passes leave this many top ranks unchanged.
_STABLE_PASS_COUNT = 2
_STABLE_RANK_COUNT = 3
_CONTENDER_COUNT = 4  # the top candidates whose positions are optimized
_WIN_PROBABILITY_SHARPNESS = 2  # the softmax's scale, per standard deviation of the scores
_EPSILON = 1e-9

_L2_WEIGHT = 0.1  # the weight of the priors, where one observation has 1
_INPUT_ORDER_PRIOR_SCALE = 0.5  # in standard deviations of a window's logits
_HALF_WEIGHT_RANK = 8  # a logit at this rank in its window has half the weight of the best


@dataclass
class _Observations:
    """The windows that have been scored, and their logits."""

    candidate_count: int
    score_windows: WindowScorer
    windows: list[Window] = field(default_factory=list)
    logits: list[np.ndarray] = field(default_factory=list)

    def run_round(self, windows: list[Window]) -> np.ndarray:
        """Score `windows`, and return the scores that all rounds so far imply."""
        self.windows.extend(windows)
        self.logits.extend(self.score_windows(windows))
        if len(self.logits) == 1:
            return self.logits[0]
        return _fit_scores(self.candidate_count, self.windows, self.logits)


def compute_windowed_logits(
    candidate_count: int, window_size: int, passes: int | None, score_windows: WindowScorer
) -> np.ndarray:
    """Score a list with a model that compares at most `window_size` candidates at once.

    Args:
        candidate_count: The length of the list, which is in first-stage order, best first.
        window_size: The maximum number of candidates in one pass.
        passes: The maximum number of passes, or None for the default.
        score_windows: Runs the model.

    Returns:
        One logit for each candidate, followed by one for each extra option.

    Raises:
        InputError: `passes` is too few to cover the list.
    """
    observations = _Observations(candidate_count, score_windows)
    if candidate_count <= window_size:
        return _run_rotations(observations, min(passes or 1, candidate_count))
    return _run_tournament(observations, window_size, passes)


def _run_tournament(observations: _Observations, window_size: int, passes: int | None) -> np.ndarray:
    """Cover the whole list in one round, and then narrow it down in up to two more."""
    candidate_count = observations.candidate_count
    stride = window_size - math.ceil(window_size * _OVERLAP_FRACTION)
    first_round_passes = math.ceil(candidate_count / stride)
    passes = passes or 2 * first_round_passes + 2
    if passes < first_round_passes:
        raise InputError(
            f"{candidate_count} candidates in windows of {window_size} need at least {first_round_passes} passes, "
            f"not {passes}."
        )

    remaining_passes = passes - first_round_passes
    final_round_passes = min(math.ceil(remaining_passes * _FINAL_ROUND_FRACTION), window_size)
    second_round_passes = remaining_passes - final_round_passes
    # The second round scores each of its candidates about twice. The final one scores one window's worth repeatedly.
    second_pool_size = min(candidate_count, max(window_size, second_round_passes * window_size // 2))

    rng = np.random.default_rng(0)
    pool = rng.permutation(candidate_count)
    scores = observations.run_round(_build_circular_windows(pool, first_round_passes, window_size))
    for round_passes, pool_size in ((second_round_passes, second_pool_size), (final_round_passes, window_size)):
        if round_passes:
            pool = rng.permutation(_sort_descending(scores[:candidate_count])[:pool_size])
            scores = observations.run_round(_build_circular_windows(pool, round_passes, window_size))
    return scores


def _sort_descending(scores: np.ndarray) -> np.ndarray:
    """Return the indices of `scores`, best first."""
    return np.argsort(-scores, kind="stable")


def _build_circular_windows(pool: np.ndarray, window_count: int, window_size: int) -> list[Window]:
    """Build evenly spaced windows over `pool`, wrapping around its end."""
    offsets = [len(pool) * index // window_count for index in range(window_count)]
    return [np.roll(pool, -offset)[:window_size].tolist() for offset in offsets]


def _run_rotations(observations: _Observations, max_passes: int) -> np.ndarray:
    """Score a list that fits in one window in several orders, until its top ranks are stable."""
    candidate_count = observations.candidate_count
    stride = _select_rotation_stride(candidate_count)
    scores = observations.run_round([list(range(candidate_count))])

    stable_passes = 0
    for pass_index in range(1, max_passes):
        rotated_window = np.roll(np.arange(candidate_count), -stride * pass_index)
        window = _reorder_contenders(rotated_window, scores[:candidate_count], observations.windows)
        previous_top_indices = _sort_descending(scores)[:_STABLE_RANK_COUNT]
        scores = observations.run_round([window])

        is_stable = np.array_equal(previous_top_indices, _sort_descending(scores)[:_STABLE_RANK_COUNT])
        stable_passes = stable_passes + 1 if is_stable else 0
        if stable_passes == _STABLE_PASS_COUNT:
            break
    return scores


def _select_rotation_stride(candidate_count: int) -> int:
    """Return a stride that is coprime with `candidate_count`, so that no rotation repeats."""
    coprime_strides = [stride for stride in range(1, candidate_count + 1) if math.gcd(stride, candidate_count) == 1]
    target_stride = _ROTATION_STRIDE_FRACTION * candidate_count
    return min(coprime_strides, key=lambda stride: abs(stride - target_stride))


def _reorder_contenders(window: np.ndarray, scores: np.ndarray, previous_windows: list[Window]) -> Window:
    """Move each top candidate to the position that minimizes the variance of the contenders' score differences.

    This is greedy optimal design for the model of `_fit_scores`, so it holds for any position bias.
    """
    window_size = len(window)
    positions = np.arange(window_size)
    precision = _compute_information(np.array(previous_windows)).sum(axis=0) + _L2_WEIGHT * np.eye(2 * window_size)

    # Each pair's difference is weighted by the probability that it decides the winner.
    win_probabilities = np.exp(_WIN_PROBABILITY_SHARPNESS * (scores - scores.max()) / (scores.std() + _EPSILON))
    win_probabilities /= win_probabilities.sum()
    pair_weights = np.diag(win_probabilities) - np.outer(win_probabilities, win_probabilities)

    for contender in _sort_descending(scores)[:_CONTENDER_COUNT]:
        # In row i, the contender is swapped with the candidate at position i.
        swapped_windows = np.tile(window, (window_size, 1))
        swapped_windows[positions, window.tolist().index(contender)] = window
        swapped_windows[positions, positions] = contender

        covariances = np.linalg.inv(precision + _compute_information(swapped_windows))
        score_covariances = covariances[:, :window_size, :window_size]
        weighted_variances = (score_covariances * pair_weights).sum(axis=(1, 2))
        window = swapped_windows[np.argmin(weighted_variances)]

    optimized_window: Window = window.tolist()
    return optimized_window


def _compute_information(windows: np.ndarray) -> np.ndarray:
    """Return each window's Fisher information matrix, over the candidates' scores and then the positions' biases."""
    window_size = windows.shape[1]
    identity = np.eye(window_size)
    candidate_design = identity[windows]
    position_design = np.broadcast_to(identity, candidate_design.shape)
    design = np.concatenate([candidate_design, position_design], axis=-1)
    centering = identity - 1 / window_size
    information: np.ndarray = design.swapaxes(1, 2) @ centering @ design
    return information


def _fit_scores(candidate_count: int, windows: list[Window], logits: list[np.ndarray]) -> np.ndarray:
    """Fit logit = option's score + position's bias + window's offset by ridge regression, and return the scores."""
    window_size = len(windows[0])
    option_count = candidate_count + len(logits[0]) - window_size  # the candidates, and any extra options
    parameter_count = option_count + window_size

    normal_matrix = np.zeros((parameter_count, parameter_count))
    normal_target = np.zeros(parameter_count)
    for window, window_logits in zip(windows, logits, strict=True):
        columns = np.array([*window, *range(candidate_count, parameter_count)])
        label_count = len(window_logits)
        # An extra option never moves, so it has no separate position bias.
        design = np.hstack([np.eye(label_count), np.eye(label_count, window_size)])

        # A model is trained to pick the best candidate, so its lowest logits are the least informative.
        ranks = np.argsort(_sort_descending(window_logits))
        weights = 1 / (1 + ranks / _HALF_WEIGHT_RANK)
        centering = np.diag(weights) - np.outer(weights, weights) / weights.sum()  # eliminates the window's offset

        normal_matrix[np.ix_(columns, columns)] += design.T @ centering @ design
        normal_target[columns] += design.T @ centering @ window_logits

    # The input order is a prior for candidates that never shared a window. Rotations must be independent of it.
    if candidate_count > window_size:
        prior = -np.log(np.arange(1, candidate_count + 1))
        logit_spread = np.mean([window_logits.std() for window_logits in logits])
        prior_weight = _L2_WEIGHT * _INPUT_ORDER_PRIOR_SCALE * logit_spread
        normal_target[:candidate_count] += prior_weight * (prior - prior.mean())

    parameters: np.ndarray = np.linalg.solve(normal_matrix + _L2_WEIGHT * np.eye(parameter_count), normal_target)
    return parameters[:option_count]
