"""Simulates choice readouts: merged windows against a sliding window, and rotations against one pass.

python benchmarks/simulation.py
"""

import json
from collections.abc import Sequence
from functools import partial

import numpy as np
from harness import create_parser

from sightrank.readouts.windows import compute_windowed_logits

# In the "unmodelled" case, the slot bias depends on the candidate, and only a window's best logits are informative.
BIAS_CASES = ("additive", "unmodelled")
LIST_COUNT = 1000
SEED = 0

WINDOW_SIZE = 16
LONG_LIST_LENGTH = 100
LOGIT_NOISE = 0.3
FIRST_STAGE_NOISE = 1.5
INFORMATIVE_LOGIT_COUNT = 4
MIN_RELEVANT_SCORE = 0.5
NDCG_CUTOFF = 10


class SimulatedModel:
    """A model's logits for one list. The true scores and the slot biases have a standard deviation of 1."""

    def __init__(self, rng: np.random.Generator, candidate_count: int, bias_case: str) -> None:
        self.rng = rng
        self.candidate_count = candidate_count
        self.round_count = 0
        self.pass_count = 0
        self._is_unmodelled = bias_case == "unmodelled"

        true_scores = rng.normal(size=candidate_count)
        first_stage_scores = true_scores + rng.normal(scale=FIRST_STAGE_NOISE, size=candidate_count)
        self._true_scores = true_scores[np.argsort(-first_stage_scores)]
        self._slot_biases = rng.normal(size=WINDOW_SIZE)
        self._bias_sensitivities = rng.uniform(0, 2, size=candidate_count)

    def score_windows(self, windows: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return each window's log-probabilities. A call is one round, and a window one forward pass."""
        self.round_count += 1
        self.pass_count += len(windows)
        return [self._score_window(window) for window in windows]

    def compute_ndcg(self, order: np.ndarray) -> float:
        gains = np.maximum(self._true_scores - MIN_RELEVANT_SCORE, 0)
        discounts = 1 / np.log2(np.arange(NDCG_CUTOFF) + 2)
        ideal_gains = np.sort(gains)[::-1]
        return gains[order[:NDCG_CUTOFF]] @ discounts / (ideal_gains[:NDCG_CUTOFF] @ discounts)

    def _score_window(self, window: np.ndarray) -> np.ndarray:
        biases = self._slot_biases[: len(window)]
        if self._is_unmodelled:
            biases = biases * self._bias_sensitivities[window]
        logits = self._true_scores[window] + biases + self.rng.normal(scale=LOGIT_NOISE, size=len(window))

        if self._is_unmodelled:
            min_informative_logit = np.sort(logits)[-INFORMATIVE_LOGIT_COUNT]
            random_logits = min_informative_logit - self.rng.exponential(size=len(window))
            logits = np.where(logits >= min_informative_logit, logits, random_logits)
        return logits - np.logaddexp.reduce(logits)


def build_models(candidate_count: int, bias_case: str, list_count: int, seed: int) -> list[SimulatedModel]:
    generators = [np.random.default_rng([seed, list_index]) for list_index in range(list_count)]
    return [SimulatedModel(rng, candidate_count, bias_case) for rng in generators]


def rank_with_merged_windows(model: SimulatedModel, max_passes: int | None = None) -> np.ndarray:
    logits = compute_windowed_logits(model.candidate_count, WINDOW_SIZE, max_passes, model.score_windows)
    return np.argsort(-logits)


def rank_with_sliding_window(model: SimulatedModel) -> np.ndarray:
    """Sort one window at a time, from the end of the list to its start, with a stride of half a window."""
    order = np.arange(model.candidate_count)
    for start in [*range(len(order) - WINDOW_SIZE, 0, -WINDOW_SIZE // 2), 0]:
        window = order[start : start + WINDOW_SIZE]
        (logits,) = model.score_windows([window])
        order[start : start + WINDOW_SIZE] = window[np.argsort(-logits)]
    return order


def compare_strategies(bias_case: str, list_count: int, seed: int) -> dict[str, dict[str, float]]:
    """Return each strategy's mean nDCG@10, rounds and passes, on lists of `LONG_LIST_LENGTH`."""
    strategies = {
        "sliding": rank_with_sliding_window,
        "merged": rank_with_merged_windows,
        "merged, 12 passes": partial(rank_with_merged_windows, max_passes=12),
    }
    metrics_by_strategy = {}
    for strategy_name, rank_list in strategies.items():
        rows = []
        for model in build_models(LONG_LIST_LENGTH, bias_case, list_count, seed):
            ndcg = model.compute_ndcg(rank_list(model))
            rows.append((ndcg, model.round_count, model.pass_count))
        means = np.mean(rows, axis=0).round(3).tolist()
        metrics_by_strategy[strategy_name] = dict(zip(("nDCG@10", "rounds", "passes"), means, strict=True))
    return metrics_by_strategy


def find_winner_after_shuffle(model: SimulatedModel, max_passes: int) -> int:
    permutation = model.rng.permutation(WINDOW_SIZE)

    def score_shuffled_windows(windows: Sequence[np.ndarray]) -> list[np.ndarray]:
        return model.score_windows([permutation[window] for window in windows])

    logits = compute_windowed_logits(WINDOW_SIZE, WINDOW_SIZE, max_passes, score_shuffled_windows)
    return permutation[logits.argmax()]


def measure_winner_change_rate(bias_case: str, max_passes: int, list_count: int, seed: int) -> float:
    """Return the share of lists whose best candidate differs between two shuffles."""
    change_count = 0
    for model in build_models(WINDOW_SIZE, bias_case, list_count, seed):
        first_winner = find_winner_after_shuffle(model, max_passes)
        second_winner = find_winner_after_shuffle(model, max_passes)
        if first_winner != second_winner:
            change_count += 1
    return change_count / list_count


def main() -> None:
    create_parser(__doc__).parse_args()
    for bias_case in BIAS_CASES:
        change_rates = {
            max_passes: measure_winner_change_rate(bias_case, max_passes, LIST_COUNT, SEED) for max_passes in (1, 4, 8)
        }
        metrics = compare_strategies(bias_case, LIST_COUNT, SEED)
        print(json.dumps({"case": bias_case, f"depth {LONG_LIST_LENGTH}": metrics, "winner changes": change_rates}))


if __name__ == "__main__":
    main()
