"""Merging the choice readout's windows, with a simulated model."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from simulation import BIAS_CASES, compare_strategies, measure_winner_change_rate

from sightrank import InputError
from sightrank.readouts.windows import compute_windowed_logits


class SimulatedModel:
    """Returns each candidate's true score plus a bias for the first position, and records the windows."""

    def __init__(self, true_scores, first_position_bias=0.0):
        self.true_scores = true_scores
        self.first_position_bias = first_position_bias
        self.windows = []
        self.round_count = 0

    def score_windows(self, windows):
        self.round_count += 1
        self.windows += windows
        return [self.score_window(window) for window in windows]

    def score_window(self, window):
        logits = self.true_scores[window]
        logits[0] += self.first_position_bias
        return logits


class OffsetModel(SimulatedModel):
    """Shifts each window's maximum to 0, so that logits aren't comparable between windows."""

    def score_window(self, window):
        logits = super().score_window(window)
        return logits - logits.max()


def rank_random_list(candidate_count, window_size, seed):
    """Return the model and the merged scores, for a list whose best index is `seed % candidate_count`."""
    true_scores = np.random.default_rng(seed).normal(size=candidate_count)
    true_scores[seed % candidate_count] = 12
    model = OffsetModel(true_scores)
    return model, compute_windowed_logits(candidate_count, window_size, None, model.score_windows)


for_random_lists = given(candidate_count=st.integers(1, 150), window_size=st.integers(2, 16), seed=st.integers(0, 9))


@for_random_lists
def test_windows_cover_list_in_three_rounds(candidate_count, window_size, seed):
    model, _ = rank_random_list(candidate_count, window_size, seed)

    assert model.round_count <= 3
    assert all(len(set(window)) == len(window) <= window_size for window in model.windows)
    assert set().union(*model.windows) == set(range(candidate_count))


@for_random_lists
def test_best_candidate_ranks_first(candidate_count, window_size, seed):
    _, scores = rank_random_list(candidate_count, window_size, seed)

    assert scores.argmax() == seed % candidate_count


def test_single_window_returns_raw_logits():
    model = SimulatedModel(np.random.default_rng(0).normal(size=16))

    scores = compute_windowed_logits(16, 16, None, model.score_windows)

    np.testing.assert_array_equal(scores, model.true_scores)


@pytest.fixture
def biased_model():
    return SimulatedModel(np.linspace(0, 3, 16), first_position_bias=6)


def test_single_pass_retains_position_bias(biased_model):
    scores = compute_windowed_logits(16, 16, 1, biased_model.score_windows)

    assert scores.argmax() == 0


def test_rotations_remove_position_bias(biased_model):
    scores = compute_windowed_logits(16, 16, 16, biased_model.score_windows)

    assert np.argsort(-scores)[:3].tolist() == [15, 14, 13]


def test_rotations_stop_early(biased_model):
    compute_windowed_logits(16, 16, 16, biased_model.score_windows)

    assert len(biased_model.windows) < 9


def test_insufficient_passes_are_rejected():
    with pytest.raises(InputError, match="at least 8 passes"):
        compute_windowed_logits(100, 16, 7, None)


def test_best_of_1000_candidates_ranks_first():
    model = SimulatedModel(np.random.default_rng(0).normal(size=1000))

    scores = compute_windowed_logits(1000, 16, None, model.score_windows)

    assert scores.argmax() == model.true_scores.argmax()


@pytest.mark.parametrize("case", BIAS_CASES)
def test_merged_windows_outperform_sliding_window(case):
    metrics = compare_strategies(case, list_count=30, seed=1)

    assert metrics["merged"]["nDCG@10"] > metrics["sliding"]["nDCG@10"]


@pytest.mark.parametrize("case", BIAS_CASES)
def test_rotations_reduce_sensitivity_to_input_order(case):
    rate_with_rotations = measure_winner_change_rate(case, max_passes=4, list_count=60, seed=1)
    rate_without_rotations = measure_winner_change_rate(case, max_passes=1, list_count=60, seed=1)

    assert rate_with_rotations < rate_without_rotations
