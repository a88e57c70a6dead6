"""The interface of a readout, and its input and output types."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np

from sightrank.diagnostics import Diagnostic
from sightrank.documents.inputs import Content
from sightrank.errors import UnreadableError
from sightrank.scoring.calibration import ANY_PAIR_TYPE, Calibration, build_single_model_calibration
from sightrank.scoring.features import BIAS, FeatureVector
from sightrank.text.normalization import TextForm
from sightrank.vlm.adapter import Adapter
from sightrank.vlm.base import Backend, LogprobOutput, Prompt

YES_NO_LABELS = ("yes", "Yes", "no", "No")
_MIN_LABEL_MASS = 0.05


@dataclass(frozen=True)
class ReadoutRequest:
    """A query and its candidates: validated, truncated to the model's context, and without blanks or duplicates.

    Attributes:
        pair_types: By candidate digest, the pair types that the cascade has assigned in place of the readout's own.
    """

    query: Content
    candidates: Sequence[Content]
    instruction: str | None = None
    pair_types: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ReadoutOutput:
    """The result of one readout on one request.

    Attributes:
        features: One vector for each candidate.
        logprob_outputs: One output for each forward pass.
        diagnostics: Conditions that affected the features.
        none_probability: The probability that no candidate matches, if the prompt had that option.
        requires_labels: Whether the features are meaningless if the model wouldn't answer with a label.
    """

    features: list[FeatureVector]
    logprob_outputs: list[LogprobOutput]
    diagnostics: list[Diagnostic] = field(default_factory=list)
    none_probability: float | None = None
    requires_labels: bool = True

    @property
    def forward_passes(self) -> int:
        """The number of prompts that the model evaluated."""
        return len(self.logprob_outputs)

    @property
    def prompt_tokens(self) -> int:
        """The total length of those prompts."""
        return sum(output.token_count for output in self.logprob_outputs)

    @property
    def label_mass(self) -> float | None:
        """The labels' mean share of the probability over the whole vocabulary, or None if no output shows it."""
        masses = []
        for output in self.logprob_outputs:
            if len(output.label_logprobs) and not output.is_renormalized and not output.top_tokens:
                masses.append(np.nansum(np.exp(output.label_logprobs)))
        if not masses:
            return None
        return min(1.0, float(np.mean(masses)))

    @property
    def has_low_label_mass(self) -> bool:
        """Whether the labels are too improbable for the features to be trusted."""
        if not self.requires_labels:
            return False
        label_mass = self.label_mass
        return label_mass is not None and label_mass < _MIN_LABEL_MASS


@dataclass(frozen=True)
class ReadoutConfig:
    """The settings from which a readout is built.

    Attributes:
        model_name: The VLM's name.
        passes: The maximum number of forward passes of a windowed readout.
        none_option: Whether a windowed readout offers "none of these".
        adapter: The adapter in use.
        uses_format1_pair_types: Whether the calibration has format 1, whose pair types depend on the query's wording.
        max_side: The user's `max_side`, or None for the model's default.
    """

    model_name: str = ""
    passes: int | None = None
    none_option: bool = False
    adapter: Adapter | None = None
    uses_format1_pair_types: bool = False
    max_side: int | None = None


class Readout(ABC):
    """A method of obtaining features from a VLM. Other packages rely only on what this class declares.

    Attributes:
        name: The value of `Reranker(readout=...)`.
        supports_windows: Whether it accepts `passes` and `none_option`.
        uses_image_text: Whether candidates need their text layer or OCR.
        text_form: The normalization that its prompts expect.
        version: Increment it when the features change, to invalidate evaluation journals.
    """

    name: ClassVar[str]
    supports_windows: ClassVar[bool] = False
    uses_image_text: ClassVar[bool] = False
    text_form: ClassVar[TextForm] = TextForm.SINGLE_LINE
    version: ClassVar[int] = 0

    @classmethod
    def from_config(cls, config: ReadoutConfig) -> Self:
        """Build the readout from the settings that apply to it."""
        return cls()

    @property
    def prompt_name(self) -> str:
        """The identifier of its prompt, which an adapter records when it is tuned."""
        return self.name

    @property
    def calibration(self) -> Calibration:
        """The built-in weights of its features."""
        return build_single_model_calibration(self.name, {"yes_no": 1.0, BIAS: 0.0})

    @abstractmethod
    def compute_features(self, backend: Backend, request: ReadoutRequest) -> ReadoutOutput:
        """Prompt the model, and convert its log-probabilities to features.

        Args:
            backend: Runs the prompts.
            request: The query and at least one candidate.

        Returns:
            The features, in the order of `request.candidates`.

        Raises:
            ContextError: A prompt exceeds the model's context.
            UnreadableError: The backend doesn't return the log-probabilities that the readout needs.
        """

    @abstractmethod
    def build_reusable_prompt(self, candidate: Content) -> Prompt:
        """Build a prompt whose prefix and images are independent of the query, so that the backend can cache them."""

    def get_pair_type(self, query: Content, candidate: Content) -> str:
        """Return the key of the calibration's weights for this pair."""
        return ANY_PAIR_TYPE

    def has_same_features(self, pair_type: str, other_pair_type: str) -> bool:
        """Return whether features that were cached under `pair_type` are valid under `other_pair_type`."""
        return True

    def build_result_fields(
        self, request: ReadoutRequest, output: ReadoutOutput, features: Sequence[FeatureVector | None]
    ) -> dict[str, Any]:
        """Build the readout-specific fields of `RerankResult`. `features` are in input order, with None for a blank."""
        return {}


def compute_yes_no_logit(output: LogprobOutput) -> float:
    """Return the log-odds of the first half of the labels against the second half.

    A spelling that a server didn't list has probability 0. Raise `UnreadableError` if it listed none of one half.
    """
    logprobs = output.label_logprobs.astype(float).reshape(2, -1)
    if output.missing_label_count:
        if np.isnan(logprobs).all(axis=1).any():
            raise UnreadableError("The server's log-probabilities lack yes or no, so the candidate can't be scored.")
        logprobs = np.nan_to_num(logprobs, nan=-np.inf)

    yes_logprob, no_logprob = np.logaddexp.reduce(logprobs, axis=1)
    return float(yes_logprob - no_logprob)


def build_yes_no_features(outputs: Sequence[LogprobOutput]) -> list[FeatureVector]:
    """Build the features of a readout that has one yes/no prompt for each candidate."""
    return [FeatureVector(ANY_PAIR_TYPE, {"yes_no": compute_yes_no_logit(output)}) for output in outputs]
