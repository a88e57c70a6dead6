"""The linear models of one pair type, and which of them apply at each effort."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sightrank.scoring.effort import Effort
from sightrank.scoring.features import (
    BIAS,
    CHEAP_SOURCES,
    ENCODER_SOURCES,
    FeatureSource,
    FeatureVector,
    get_source,
    get_sources,
)

_STORED_KEYS = frozenset(
    {"own", "fusion", "cheap", "gate", "plain", "level", "not_english", "lexical", "refinement", "no_text"}
)

type LinearModel = Mapping[str, float]  # weights by feature name, and BIAS


def compute_logit(model: LinearModel, features: FeatureVector) -> float | None:
    """Apply `model` to `features`. Return None if the model is empty, or one of its features is missing."""
    values = {**features.values, BIAS: 1.0}
    if not model or not model.keys() <= values.keys():
        return None
    return sum(weight * values[name] for name, weight in model.items())


@dataclass(frozen=True)
class Weights:
    """The linear models of one pair type.

    Attributes:
        full: Gives the candidate's logit, and so its score and its relevance.
        fusion: Weighs the columns of `fusion.build_fusion_inputs`.
        prefilter: Gives the logit from the cheap features alone.
        early_exit_threshold: A prefilter logit below this is final, and no expensive feature is computed.
        without_encoders: Replaces `full` if the encoders are off.
        relevance: Replaces `full` for relevance, if that wasn't fitted on these models. Empty if nothing was.
        non_english_pair_type: The pair type whose weights apply if the text is not English, which the VLM requires.
        lexical: Gives a logit without any model, which selects the candidates that are embedded.
        refinement: By the VLM's input, the model that reorders the candidates whose order is open at medium effort.
        textless_pair_type: The pair type whose weights apply to a page with almost no text.
    """

    full: LinearModel
    fusion: Mapping[str, float]
    prefilter: LinearModel = field(default_factory=dict)
    early_exit_threshold: float | None = None
    without_encoders: LinearModel = field(default_factory=dict)
    relevance: LinearModel | None = None
    non_english_pair_type: str | None = None
    lexical: LinearModel = field(default_factory=dict)
    refinement: Mapping[FeatureSource, LinearModel] = field(default_factory=dict)
    textless_pair_type: str | None = None

    @property
    def sources(self) -> set[FeatureSource]:
        """The sources of the features that a pair of this type may need."""
        return get_sources(self.full, self.prefilter, self.relevance or {}, self.lexical, *self.refinement.values())

    @property
    def has_relevance(self) -> bool:
        """Whether any model gives a calibrated relevance."""
        return self.relevance is None or bool(self.relevance)

    def select_weights(self, features: FeatureVector) -> LinearModel:
        """Return the model that scores one candidate. Only its own cheap features decide, never the list."""
        cheap_encoder_sources = get_sources(self.full) & ENCODER_SOURCES & CHEAP_SOURCES
        if self.without_encoders and not cheap_encoder_sources <= features.sources:
            return self.without_encoders  # a handle from release 0.2.0 has neither image embeddings nor pixels
        if self.has_early_exit(features):
            return self.prefilter
        return self.full

    def has_early_exit(self, features: FeatureVector) -> bool:
        """Return whether the prefilter's logit is so low that no expensive feature is worth computing."""
        if self.early_exit_threshold is None:
            return False
        prefilter_logit = compute_logit(self.prefilter, features)
        return prefilter_logit is not None and prefilter_logit < self.early_exit_threshold

    def compute_refinement(self, features: FeatureVector) -> float | None:
        """Return what the VLM adds to the candidate's logit, or None if it hasn't read the candidate."""
        for model in self.refinement.values():
            logit = compute_logit(model, features)
            if logit is not None:
                return logit
        return None

    def for_effort(self, effort: Effort) -> Weights:
        """Return the weights that a ranking at `effort` uses. Without a `refinement`, medium equals high."""
        if effort is Effort.LOW:
            return self._without_expensive_features()
        if effort is Effort.MEDIUM and self.refinement:
            # Whether the VLM runs depends on the list, so the relevance must do without it.
            return replace(self, full=self.prefilter)
        return replace(self, lexical={}, refinement={})

    def merge_fitted(self, fitted: Weights, effort: Effort) -> Weights:
        """Invert `for_effort`: return these weights, with the models that `fitted` has for `effort`."""
        if fitted == self.for_effort(effort):
            return self
        is_low_effort_fit = effort is Effort.LOW and self._select_cheap_model() is not self.full
        if is_low_effort_fit or (effort is Effort.MEDIUM and self.refinement):
            return replace(
                self,
                prefilter=fitted.full,
                fusion=fitted.fusion,
                refinement=fitted.refinement or self.refinement,
                relevance=None if self.relevance is None else fitted.full,  # `full` stays uncalibrated
            )
        return replace(self, full=fitted.full, fusion=fitted.fusion, relevance=fitted.relevance)

    def to_dict(self) -> dict[str, Any]:
        """Serialize for a calibration file, without unset values. An empty "level" differs from an absent one."""
        record = {
            "own": self.full,
            "fusion": self.fusion,
            "cheap": self.prefilter or None,
            "gate": self.early_exit_threshold,
            "plain": self.without_encoders or None,
            "level": self.relevance,
            "not_english": self.non_english_pair_type,
            "lexical": self.lexical or None,
            "refinement": {source.value: model for source, model in self.refinement.items()} or None,
            "no_text": self.textless_pair_type,
        }
        return {key: value for key, value in record.items() if value is not None}

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Weights:
        """Deserialize the output of `to_dict`. Raise `ValueError` or `KeyError` if it is invalid."""
        unknown_keys = set(record) - _STORED_KEYS
        if unknown_keys:
            raise ValueError(f"the weights have unknown keys: {', '.join(sorted(unknown_keys))}")
        weights = cls(
            full=record["own"],
            fusion=record["fusion"],
            prefilter=record.get("cheap", {}),
            early_exit_threshold=record.get("gate"),
            without_encoders=record.get("plain", {}),
            relevance=record.get("level"),
            non_english_pair_type=record.get("not_english"),
            lexical=record.get("lexical", {}),
            refinement={FeatureSource(source): model for source, model in record.get("refinement", {}).items()},
            textless_pair_type=record.get("no_text"),
        )
        weights._check_finite()
        if weights.refinement and not weights.prefilter:
            raise ValueError('"refinement" adjusts the logits of "cheap", which is missing')
        return weights

    def _without_expensive_features(self) -> Weights:
        model = self._select_cheap_model()
        is_fitted_model = model is self.prefilter or model is self.full
        return replace(
            self,
            full=model,
            without_encoders={},
            relevance=None if self.has_relevance and is_fitted_model else {},
            refinement={},
        )

    def _select_cheap_model(self) -> LinearModel:
        """Return the best model that needs only cheap features. It is empty if those can't order the candidates."""
        if get_sources(self.full) <= CHEAP_SOURCES:
            return self.full
        if self.prefilter:
            return self.prefilter
        cheap_model = {name: weight for name, weight in self.full.items() if get_source(name) in CHEAP_SOURCES}
        return cheap_model | {BIAS: self.full.get(BIAS, 0.0)} if cheap_model else {}

    def _check_finite(self) -> None:
        numbers = [self.fusion["own"], self.early_exit_threshold or 0]
        models = [self.full, self.fusion, self.prefilter, self.without_encoders, self.relevance or {}, self.lexical]
        for model in (*models, *self.refinement.values()):
            numbers += model.values()
        if not all(map(math.isfinite, numbers)):
            raise ValueError("a weight is not finite")
