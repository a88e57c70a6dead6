"""The weights of every pair type, their adaptation to other models, and the file that stores them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sightrank.documents.source import read_text
from sightrank.errors import InputError
from sightrank.scoring.effort import Effort
from sightrank.scoring.features import (
    CHEAP_SOURCES,
    ENCODER_SOURCES,
    FEATURE_NAMES,
    FeatureSource,
    FeatureVector,
    get_sources,
)
from sightrank.scoring.weights import LinearModel, Weights, compute_logit

FORMAT = "sightrank-calibration"
VERSION = 4
ANY_PAIR_TYPE = "any"  # of a readout that has one set of weights
_REFIT_ADVICE = "Fit it again with `sightrank eval --fit`."


@dataclass(frozen=True)
class Calibration:
    """The weights of one readout's features.

    Attributes:
        readout: The readout's name.
        model: The VLM that it was fitted on, or None if it holds for any.
        weights_by_pair_type: The linear models.
        adapter: The digest of the adapter that it was fitted with.
        is_listwise: Whether the features are relative to the list. The readout determines this, so it isn't stored.
        version: The file format. In version 1, the query's wording can also make a pair a "scan" or a "passage".
        encoders: By role, the names of the encoders that it was fitted with.
    """

    readout: str
    model: str | None
    weights_by_pair_type: Mapping[str, Weights]
    adapter: str | None = None
    is_listwise: bool = False
    version: int = VERSION
    encoders: Mapping[str, str] = field(default_factory=dict)

    def get_weights(self, features: FeatureVector) -> Weights:
        """Return the weights of the pair type of `features`."""
        return self.weights_by_pair_type[features.pair_type]

    def compute_logit(self, features: FeatureVector) -> float | None:
        """Return the candidate's logit, or None if it lacks an expensive feature."""
        return compute_logit(self.get_weights(features).select_weights(features), features)

    def compute_prefilter_logit(self, features: FeatureVector) -> float | None:
        """Return the logit from the cheap features, or None if the pair type has no such model."""
        weights = self.get_weights(features)
        return compute_logit(weights.prefilter or weights.full, features.select_sources(CHEAP_SOURCES))

    def compute_lexical_logit(self, features: FeatureVector) -> float | None:
        """Return the logit from the features that need no model, or None if the pair type has no such weights."""
        return compute_logit(self.get_weights(features).lexical, features)

    def compute_relevance_logit(self, features: FeatureVector) -> float | None:
        """Return the logit of `relevance`, or None if the candidate is unscored or the weights are uncalibrated."""
        logit = self.compute_logit(features)
        if self.is_listwise or logit is None:
            return None
        relevance_model = self.get_weights(features).relevance
        return logit if relevance_model is None else compute_logit(relevance_model, features)

    def for_effort(self, effort: Effort) -> Calibration:
        """Return the weights that a ranking at `effort` uses."""
        weights_by_pair_type = {
            pair_type: weights.for_effort(effort) for pair_type, weights in self.weights_by_pair_type.items()
        }
        return replace(self, weights_by_pair_type=weights_by_pair_type)

    def merge_fitted(self, fitted: Calibration, effort: Effort) -> Calibration:
        """Return `fitted`, which was fitted from `for_effort(effort)`, with the other efforts' models restored."""
        weights_by_pair_type = {
            pair_type: weights.merge_fitted(fitted.weights_by_pair_type[pair_type], effort)
            for pair_type, weights in self.weights_by_pair_type.items()
        }
        return replace(fitted, weights_by_pair_type=weights_by_pair_type)

    def adapt_to_models(self, encoders: Mapping[str, str], *, is_same_vlm: bool) -> Calibration:
        """Adapt the weights to other models than they were fitted on. Those affect the order, but never relevance.

        Args:
            encoders: By role, the names of the encoders in use.
            is_same_vlm: Whether the VLM is the one that the weights were fitted on.
        """
        can_rank_other_languages = {FeatureSource.TEXT_ENCODER, FeatureSource.CROSS_ENCODER} <= encoders.keys()
        weights_by_pair_type = {}
        for pair_type, weights in self.weights_by_pair_type.items():
            adapted_weights = self._adapt_weights(weights, encoders, is_same_vlm)
            if not can_rank_other_languages:
                adapted_weights = replace(adapted_weights, non_english_pair_type=None)
            if FeatureSource.IMAGE_ENCODER not in encoders:
                adapted_weights = replace(adapted_weights, textless_pair_type=None)
            weights_by_pair_type[pair_type] = adapted_weights
        return replace(self, weights_by_pair_type=weights_by_pair_type, encoders=encoders)

    def _adapt_weights(self, weights: Weights, encoders: Mapping[str, str], is_same_vlm: bool) -> Weights:
        roles = get_sources(weights.full) & ENCODER_SOURCES
        if not roles or not roles <= encoders.keys():
            relevance_model = weights.relevance if is_same_vlm else {}
            return Weights(weights.without_encoders or weights.full, weights.fusion, relevance=relevance_model)
        if not is_same_vlm:
            weights = _blend_uncalibrated_vlm(weights)
        if any(encoders[role] != self.encoders.get(role) for role in roles):
            return replace(weights, early_exit_threshold=None, relevance={})
        return weights

    def bind_to_readout(self, builtin: Calibration, model: str | None) -> Calibration:
        """Return these weights as a replacement for a readout's `builtin` calibration.

        Raises:
            InputError: They were fitted for another readout, or on another model than `model`, unless that is None.
        """
        self.check_readout(builtin.readout, model)
        for pair_type, builtin_weights in builtin.weights_by_pair_type.items():
            available_names = {*builtin_weights.full, *builtin_weights.without_encoders}
            if builtin_weights.without_encoders:  # the readout runs in the cascade, so it has every extractor
                available_names.update(*FEATURE_NAMES.values())
            weights = self.weights_by_pair_type.get(pair_type)
            if weights is None or not weights.full or not weights.full.keys() <= available_names:
                raise InputError(
                    f"The calibration's {pair_type} weights are not for the {self.readout} readout's features."
                )
        return replace(self, is_listwise=builtin.is_listwise)

    def check_readout(self, readout: str, model: str | None) -> None:
        """Raise `InputError` unless the weights were fitted for `readout`, and on `model` if that is given."""
        if self.readout != readout or model not in (None, self.model):
            raise InputError(
                f"The calibration was fitted for {self.readout} on {self.model}, not for {readout} on {model}. "
                + _REFIT_ADVICE
            )

    def check_encoders(self, encoders: Mapping[str, str]) -> None:
        """Raise `InputError` unless `encoders` has, by role, each encoder that the weights were fitted with."""
        full_models = [weights.full for weights in self.weights_by_pair_type.values()]
        for role in sorted(get_sources(*full_models) & ENCODER_SOURCES):
            if role not in encoders or encoders[role] != self.encoders.get(role):
                raise InputError(
                    f"The calibration was fitted with the {role} encoder {self.encoders.get(role)}, not with "
                    f"{encoders.get(role, 'none')}. {_REFIT_ADVICE}"
                )

    def to_json(self) -> str:
        """Serialize as a calibration file."""
        record = {
            "format": FORMAT,
            "version": self.version,
            "readout": self.readout,
            "model": self.model,
            "kinds": {pair_type: weights.to_dict() for pair_type, weights in self.weights_by_pair_type.items()},
            "adapter": self.adapter,
            "encoders": dict(self.encoders),
        }
        return json.dumps(record, indent=2) + "\n"


def load_calibration(path: Path) -> Calibration:
    """Read a calibration file. Raise `InputError` if it is missing or invalid."""
    return parse_calibration(read_text(path), str(path))


def parse_calibration(text: str, name: str) -> Calibration:
    """Parse the output of `Calibration.to_json`. Raise `InputError`, which mentions `name`, if it is invalid."""
    try:
        return _deserialize_calibration(json.loads(text))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{name} is not a calibration that `sightrank eval --fit` wrote: {error!r}.") from error


def build_single_model_calibration(readout: str, model: LinearModel, *, is_listwise: bool = False) -> Calibration:
    """Build the calibration of a readout that has one pair type, and whose feature is a logit already."""
    weights = Weights(model, fusion={"own": 1.0, "first_stage": 0.5})
    return Calibration(readout, None, {ANY_PAIR_TYPE: weights}, is_listwise=is_listwise)


def _deserialize_calibration(record: Mapping[str, Any]) -> Calibration:
    if record["format"] != FORMAT or record["version"] not in range(1, VERSION + 1):
        raise ValueError(f"this release reads {FORMAT} up to version {VERSION}")
    weights_by_pair_type = {pair_type: Weights.from_dict(weights) for pair_type, weights in record["kinds"].items()}
    for weights in weights_by_pair_type.values():
        for pair_type in (weights.non_english_pair_type, weights.textless_pair_type):
            if pair_type not in (None, *weights_by_pair_type):
                raise ValueError(f"there is no pair type {pair_type!r}")
    return Calibration(
        readout=record["readout"],
        model=record["model"],
        weights_by_pair_type=weights_by_pair_type,
        adapter=record.get("adapter"),
        version=record["version"],
        encoders=dict(record.get("encoders", {})),
    )


def _blend_uncalibrated_vlm(weights: Weights) -> Weights:
    """Average the VLM-only weights with the encoder-only weights, which alone give the relevance.

    It is unknown how often this VLM overturns the prefilter, so no list counts as settled without it.
    """
    uses_vlm = FeatureSource.VLM in get_sources(weights.full)
    encoder_model = weights.prefilter if uses_vlm else weights.full
    vlm_model = weights.without_encoders
    blended_model = {}
    for name in {**encoder_model, **vlm_model}:
        blended_model[name] = (encoder_model.get(name, 0) + vlm_model.get(name, 0)) / 2
    return replace(
        weights,
        full=blended_model,
        early_exit_threshold=None,
        relevance=encoder_model,
        non_english_pair_type=None,
        refinement={},
        textless_pair_type=None,
    )
