"""Measures fusion on real and simulated first stages, and selects the weights with the smallest worst-case loss.

A simulated first stage gives each candidate of a real list Gaussian noise, and adds its strength to the relevant
ones. Fusion uses only ranks, so the scale and distribution of the scores make no difference.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from lists import ListEvaluator, open_split_dataset

from sightrank.evaluation.dataset import Dataset
from sightrank.scoring.fitting import LabelledList
from sightrank.scoring.fusion import build_fusion_inputs, compute_list_logits

# By set, the cutoff of its nDCG. At 1, that is hit@1.
METRIC_CUTOFFS = {"pages": 5, "slides": 5, "photos": 1, "captions": 1, "passages": 10, "languages": 1}
# By set, the pair type of its candidates.
PAIR_TYPES = {"pages": "page", "photos": "photo", "captions": "caption", "passages": "text", "languages": "text"}

# In a list of 16, the relevant candidate then comes first about 12, 24, 59, 87, 98 and 100% of the time.
_STRENGTHS = (0.5, 1, 2, 3, 4, 5)
_SIMULATED_LIST_COUNT = 1000  # for each strength
_REAL_LOSS_FACTOR = 3  # a loss on a real first stage counts more, since users have those
_MIN_GAIN = 0.01  # a smaller one is noise, and no reason to replace the current weights
_PADDING_LOGIT = -1e6  # finite, so that a weight of 0 doesn't give NaN
_WEIGHT_GRID = {
    "own": [1.0],
    "rank": [step / 10 for step in range(1, 15)],
    "rank_in_doubt": [step / 5 for step in range(7)],
    "first": [step / 2 for step in range(7)],
}


@dataclass(frozen=True)
class _FusionExample:
    """One list, with its unfused logits. `answer_count` includes the relevant candidates that it lacks."""

    labelled_list: LabelledList
    logits: np.ndarray
    first_stage_scores: Sequence[float] | np.ndarray
    answer_count: int


class FusionCase:
    """The lists of one set under one first stage, as matrices with a row for each list."""

    def __init__(self, name: str, examples: Sequence[_FusionExample], cutoff: int, *, is_real: bool) -> None:
        self.name = name
        self.is_real = is_real

        inputs_by_list = [
            build_fusion_inputs(example.labelled_list.features, example.logits, example.first_stage_scores)
            for example in examples
        ]
        self._inputs = {}
        for input_name in _WEIGHT_GRID:
            padding = _PADDING_LOGIT if input_name == "own" else 0
            self._inputs[input_name] = _stack_rows([inputs[input_name] for inputs in inputs_by_list], padding)

        self._labels = _stack_rows([example.labelled_list.labels for example in examples], 0)
        self._discounts = 1 / np.log2(np.arange(cutoff) + 2)
        self._ideal_dcgs = np.array([self._discounts[: example.answer_count].sum() for example in examples])

        first_stage_scores = _stack_rows([example.first_stage_scores for example in examples], -np.inf)
        self._baseline_ndcg = max(self._compute_ndcg(first_stage_scores), self._compute_ndcg(self._inputs["own"]))

    def compute_loss(self, fusion_weights: Mapping[str, float]) -> float:
        """Return the nDCG that fusion loses against the better of the first stage alone and no fusion."""
        fused_scores = sum(weight * self._inputs[input_name] for input_name, weight in fusion_weights.items())
        return self._baseline_ndcg - self._compute_ndcg(np.asarray(fused_scores))

    def _compute_ndcg(self, scores: np.ndarray) -> float:
        top_indices = np.argsort(-scores, axis=1, kind="stable")[:, : len(self._discounts)]
        top_labels = np.take_along_axis(self._labels, top_indices, axis=1)
        dcgs = top_labels @ self._discounts[: top_labels.shape[1]]
        return float((dcgs / self._ideal_dcgs).mean())


def _stack_rows(rows: Sequence[Sequence[float] | np.ndarray], padding: float) -> np.ndarray:
    matrix = np.full((len(rows), max(map(len, rows))), padding, float)
    for row_index, row in enumerate(rows):
        matrix[row_index, : len(row)] = row
    return matrix


def build_fusion_cases(evaluator: ListEvaluator, split_directory: Path, dataset_name: str) -> list[FusionCase]:
    """Build a case for each real and each simulated first stage of a set, under the evaluator's calibration."""
    cutoff = METRIC_CUTOFFS[dataset_name]
    examples = _build_examples(evaluator, dataset_name, open_split_dataset(split_directory, dataset_name))
    cases = [FusionCase("default run", examples, cutoff, is_real=True)]

    if dataset_name == "photos":
        siglip_dataset = open_split_dataset(split_directory, dataset_name, "siglip2.run")
        siglip_examples = _build_examples(evaluator, "siglip2", siglip_dataset)
        cases.append(FusionCase("SigLIP2", siglip_examples, cutoff, is_real=True))

    rng = np.random.default_rng(0)
    for strength in _STRENGTHS:
        cases.append(FusionCase(str(strength), _simulate_first_stage(examples, strength, rng), cutoff, is_real=False))
    return cases


def _build_examples(evaluator: ListEvaluator, journal_name: str, dataset: Dataset) -> list[_FusionExample]:
    calibration = evaluator.ranker.effective_calibration
    examples = []
    for query_id, labelled_list in evaluator.build_labelled_lists(journal_name, dataset, fusion=False).items():
        logits = compute_list_logits(calibration, labelled_list.features)
        answer_count = sum(grade > 0 for grade in dataset.qrels[query_id].values())
        examples.append(_FusionExample(labelled_list, logits, labelled_list.first_stage_scores, answer_count))
    return examples


def _simulate_first_stage(
    examples: Sequence[_FusionExample], strength: float, rng: np.random.Generator
) -> list[_FusionExample]:
    simulated_examples = []
    for example in itertools.islice(itertools.cycle(examples), _SIMULATED_LIST_COUNT):
        scores = strength * np.array(example.labelled_list.labels) + rng.normal(size=len(example.logits))
        simulated_examples.append(replace(example, first_stage_scores=scores))
    return simulated_examples


def format_losses(cases: Sequence[FusionCase], fusion_weights: Mapping[str, float]) -> str:
    return ", ".join(f"{case.name} {case.compute_loss(fusion_weights):+.3f}" for case in cases)


def select_fusion_weights(evaluator: ListEvaluator, split_directory: Path, pair_type: str) -> Mapping[str, float]:
    """Return the minimax fusion weights of `pair_type`, under the evaluator's calibration, and print their losses."""
    cases = []
    for dataset_name, dataset_pair_type in PAIR_TYPES.items():
        if dataset_pair_type == pair_type:
            cases += build_fusion_cases(evaluator, split_directory, dataset_name)
    if not cases:  # no set has a real first stage for image queries
        return evaluator.ranker.calibration.weights_by_pair_type["photo"].fusion

    def compute_worst_loss(fusion_weights: Mapping[str, float]) -> float:
        return max(case.compute_loss(fusion_weights) * (_REAL_LOSS_FACTOR if case.is_real else 1) for case in cases)

    grid = [dict(zip(_WEIGHT_GRID, values, strict=True)) for values in itertools.product(*_WEIGHT_GRID.values())]
    best_weights = min(grid, key=compute_worst_loss)
    current_weights = evaluator.ranker.calibration.weights_by_pair_type[pair_type].fusion
    if compute_worst_loss(current_weights) - compute_worst_loss(best_weights) < _MIN_GAIN:
        best_weights = dict(current_weights)
    print(f"  fusion {best_weights}:", format_losses(cases, best_weights))
    return best_weights
