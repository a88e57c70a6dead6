"""Ranks the held-out lists as `rank` would, and fits a calibration on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sightrank._util.progress import track_progress
from sightrank.components import Components
from sightrank.documents.inputs import wrap_candidates
from sightrank.evaluation import metrics
from sightrank.ranking.batch import RankingRequest
from sightrank.ranking.cascade import CascadeRanker
from sightrank.ranking.defaults import has_format1_calibration
from sightrank.readouts.base import ReadoutConfig
from sightrank.readouts.registry import build_readout
from sightrank.scoring.calibration import Calibration
from sightrank.scoring.fitting import DEFAULT_L2_WEIGHT, LabelledList, cross_fit, fit_calibration
from sightrank.scoring.fusion import fuse
from sightrank.scoring.weights import LinearModel
from sightrank.text.language import is_english
from sightrank.tuning.example import Example
from sightrank.tuning.objectives import Objective
from sightrank.tuning.state import ValidationMetrics
from sightrank.tuning.training_data import TrainingData
from sightrank.vlm.adapter import Adapter

_METRIC_NAMES = ("nDCG@5", "hit@1")
_METRIC_DEPTH = 5
# Synthetic queries repeat their page's words, so an ordinary fit would overweight the lexical features.
_SYNTHETIC_L2_WEIGHT = 100.0
_MIN_TUNED_YES_NO_WEIGHT = 0.5  # before calibration
_LANGUAGE_SAMPLE_SIZE = 100
_MIN_ENGLISH_FRACTION = 0.8


@dataclass(frozen=True)
class ValidationResult:
    """A calibration, and the metrics under it."""

    calibration: Calibration
    metrics: ValidationMetrics


@dataclass(frozen=True)
class Validator:
    """A validator of the model in training.

    Attributes:
        ranker: Its backend is the `LoraModel`.
        model_name: The name of the checkpoint.
        components: They supply the default calibrations.
        objective: The readout and pair types that are trained.
        data: The examples.
        initial_adapter: The adapter that training started from.
    """

    ranker: CascadeRanker
    model_name: str
    components: Components
    objective: Objective
    data: TrainingData
    initial_adapter: Adapter | None

    def measure_baseline(self) -> ValidationResult:
        """Measure what the user has without this run. The model must still hold the weights of `initial_adapter`."""
        readout_config = ReadoutConfig(
            self.model_name,
            adapter=self.initial_adapter,
            uses_format1_pair_types=has_format1_calibration(self.initial_adapter),
        )
        readout = build_readout(self.objective.readout.name, readout_config)
        calibration = self.components.build_default_calibration(readout, self.initial_adapter)
        labelled_lists = extract_features(
            replace(self.ranker, readout=readout, calibration=calibration), self._examples
        )
        calibrations = dict.fromkeys(labelled_lists, calibration)
        return ValidationResult(calibration, _compute_metrics(labelled_lists, calibrations))

    def validate_checkpoint(self) -> ValidationResult:
        """Fit a calibration for the current weights. The metrics are cross-validated."""
        prior = self._build_prior()
        ranker = replace(self.ranker, readout=self.objective.readout, calibration=prior)
        labelled_lists = extract_features(ranker, self._examples)

        has_synthetic_queries = any(example.is_synthetic for example in self._examples)
        l2_weight = _SYNTHETIC_L2_WEIGHT if has_synthetic_queries else DEFAULT_L2_WEIGHT
        calibration = fit_calibration(list(labelled_lists.values()), prior, self.model_name, l2_weight)
        held_out_calibrations = cross_fit(labelled_lists, prior, self.model_name, l2_weight)
        return ValidationResult(calibration, _compute_metrics(labelled_lists, held_out_calibrations))

    @cached_property
    def _examples(self) -> list[Example]:
        return self.objective.build_validation_lists(self.data.validation)

    def _build_prior(self) -> Calibration:
        """Build the weights that fitting starts from. A pair type that isn't trained keeps the built-in ones."""
        adapter = None if has_format1_calibration(self.initial_adapter) else self.initial_adapter
        prior = self.components.build_default_calibration(self.objective.readout, adapter)
        previously_tuned_pair_types = adapter.pair_types if adapter else ()

        weights_by_pair_type = dict(prior.weights_by_pair_type)
        for pair_type in self.objective.pair_types:
            # The adapter is trained on every image of this pair type, so medium effort must show them to it.
            weights = replace(weights_by_pair_type[pair_type], refinement={}, textless_pair_type=None)
            if pair_type not in previously_tuned_pair_types and not prior.is_listwise:
                weights = replace(weights, full=_enable_yes_no_feature(weights.full))
            if self._is_multilingual:
                weights = replace(weights, non_english_pair_type=None)
            weights_by_pair_type[pair_type] = weights
        return replace(prior, weights_by_pair_type=weights_by_pair_type)

    @cached_property
    def _is_multilingual(self) -> bool:
        """Whether the adapter is trained on languages other than English, so that such pages must reach the VLM."""
        stride = len(self.data.training) // _LANGUAGE_SAMPLE_SIZE + 1
        examples = self.data.training[::stride]
        english_count = sum(
            is_english(example.query.text) and is_english(example.answers[0].all_text) for example in examples
        )
        return english_count < _MIN_ENGLISH_FRACTION * len(examples)


def extract_features(ranker: CascadeRanker, examples: Sequence[Example]) -> dict[str, LabelledList]:
    """Rank each example, and return its features and labels under its index."""
    labelled_lists = {}
    for index, example in enumerate(track_progress("Validating", examples)):
        result = ranker.rank(RankingRequest(example.query, wrap_candidates(example.candidates), example.instruction))
        features = [vector for vector in result.features if vector]
        labelled_lists[str(index)] = LabelledList(features, example.labels, example.first_stage_scores)
    return labelled_lists


def _enable_yes_no_feature(weights: LinearModel) -> LinearModel:
    return {**weights, "yes_no": max(weights.get("yes_no", 0), _MIN_TUNED_YES_NO_WEIGHT)}


def _compute_metrics(
    labelled_lists: Mapping[str, LabelledList], calibrations: Mapping[str, Calibration]
) -> ValidationMetrics:
    """Rank each list under its own calibration. The first stage isn't fused in, so the metrics are the model's."""
    losses = []
    orders = {}
    qrels = {}
    for query_id, labelled_list in labelled_lists.items():
        calibration = calibrations[query_id]
        logits = np.array([calibration.compute_logit(vector) for vector in labelled_list.features], float)
        answer_logits = logits[np.array(labelled_list.labels)]
        losses.append(np.logaddexp.reduce(logits) - np.logaddexp.reduce(answer_logits))
        orders[query_id] = [str(index) for index in fuse(calibration, labelled_list.features).order]
        qrels[query_id] = {str(index): int(label) for index, label in enumerate(labelled_list.labels)}

    metric_values = metrics.compute_per_query_metrics(orders, qrels, _METRIC_DEPTH)
    return ValidationMetrics(float(np.mean(losses)), {name: metric_values[name].tolist() for name in _METRIC_NAMES})
