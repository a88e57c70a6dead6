"""The paper's two readouts. Their prompt strings are the paper's protocol, and must not change by a byte."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from sightrank._util import limits
from sightrank.diagnostics import Diagnostic, DiagnosticCode
from sightrank.documents.inputs import Content
from sightrank.documents.lazy_image import PaperProtocolImage
from sightrank.errors import ContextError, UnreadableError
from sightrank.readouts.base import (
    YES_NO_LABELS,
    Readout,
    ReadoutConfig,
    ReadoutOutput,
    ReadoutRequest,
    build_yes_no_features,
)
from sightrank.readouts.windows import Window, compute_windowed_logits
from sightrank.scoring.calibration import ANY_PAIR_TYPE, Calibration, build_single_model_calibration
from sightrank.scoring.features import FeatureVector
from sightrank.vlm.base import Backend, Decision, LogprobOutput, Prompt, PromptPart, UserText

CHOICE_LABELS = "ABCDEFGHIJKLMNOP"
DEFAULT_INSTRUCTION = "Given a search query, retrieve relevant candidates that answer the query."
PAGE_INSTRUCTION = "Find a document image that matches the given query."

_CHOICE_QUESTION = "Which candidate best matches the query, following the instruction?"
_YES_NO_QUESTION = "Does this candidate match the query, following the instruction?"
_NONE_OPTION = Content("None of the other candidates matches the query.")
_MIN_WINDOW_SIZE = 2
_WINDOW_SHRINK_FACTOR = 0.75


class _PaperReadout(Readout):
    """What the two readouts share: the query comes first, and images are resized as in the paper."""

    def build_reusable_prompt(self, candidate: Content) -> Prompt:
        # The query precedes the candidate, so only the image embeddings can be cached.
        return Prompt((), tuple(map(PaperProtocolImage, candidate.images)))

    def build_result_fields(
        self, request: ReadoutRequest, output: ReadoutOutput, features: Sequence[FeatureVector | None]
    ) -> dict[str, Any]:
        image_records = []
        for content in (request.query, *request.candidates):
            for image in content.images:
                resized_size = list(PaperProtocolImage(image).size)
                image_records.append({"digest": image.digest, "original_size": list(image.size), "size": resized_size})
        return {"images": image_records}


@dataclass
class ChoiceReadout(_PaperReadout):
    """Lists the candidates under letters, and scores each by the probability of its letter.

    Attributes:
        passes: The maximum number of forward passes, or None for the default.
        none_option: Whether each window ends with a "none of these" option.
        can_shrink_windows: Whether to retry with smaller windows if one exceeds the context.
        candidates_first: Whether the candidates precede the query. The paper doesn't, but an adapter may require it.
        is_tuned: Whether the adapter applies.
    """

    passes: int | None = None
    none_option: bool = False
    can_shrink_windows: bool = True
    candidates_first: bool = False
    is_tuned: bool = False

    name = "choice"
    supports_windows = True

    @classmethod
    def from_config(cls, config: ReadoutConfig) -> Self:
        readout = cls(config.passes, config.none_option, is_tuned=config.adapter is not None)
        if config.adapter and config.adapter.prompt != readout.prompt_name:
            return replace(readout, candidates_first=True)
        return readout

    @property
    def calibration(self) -> Calibration:
        return build_single_model_calibration(self.name, {"choice": 1.0}, is_listwise=True)

    @property
    def prompt_name(self) -> str:
        return "choice-candidates-first-1" if self.candidates_first else "choice-1"

    def build_prompt(self, request: ReadoutRequest, candidates: Sequence[Content]) -> Prompt:
        """Build the prompt for one window of at most 16 `candidates`."""
        letters = CHOICE_LABELS[: len(candidates)]
        candidate_parts: list[PromptPart] = ["Candidates:"]
        for letter, candidate in zip(letters, candidates, strict=True):
            candidate_parts += [f"\nCandidate {letter}:", *_build_parts(candidate)]

        query_parts = _build_query_parts(request)
        question = f"\n{_CHOICE_QUESTION} Answer with the letter of the best candidate only (A-{letters[-1]})."
        if self.candidates_first:
            parts = (*candidate_parts, "\n", *query_parts, question)
        else:
            parts = (*query_parts, "\n", *candidate_parts, question)

        decision = Decision(_CHOICE_QUESTION, tuple(f"Candidate {letter}" for letter in letters))
        return Prompt((), parts, tuple(letters), uses_adapter=self.is_tuned, decision=decision)

    def compute_features(self, backend: Backend, request: ReadoutRequest) -> ReadoutOutput:
        candidate_count = len(request.candidates)
        limits.check_limit("The list", candidate_count, limits.MAX_CHOICE_DEPTH, "candidates for the choice readout")
        outputs: list[LogprobOutput] = []

        def score_windows(windows: list[Window]) -> list[np.ndarray]:
            prompts = [self._build_window_prompt(request, window) for window in windows]
            window_outputs = backend.compute_logprobs(prompts)
            outputs.extend(window_outputs)
            return [_get_label_logprobs(output) for output in window_outputs]

        max_window_size = min(candidate_count, len(CHOICE_LABELS) - int(self.none_option))
        window_size = max_window_size
        while True:
            try:
                logits = compute_windowed_logits(candidate_count, window_size, self.passes, score_windows)
                break
            except ContextError:
                if window_size <= _MIN_WINDOW_SIZE or not self.can_shrink_windows:
                    raise
                window_size = max(_MIN_WINDOW_SIZE, int(window_size * _WINDOW_SHRINK_FACTOR))

        diagnostics = []
        if window_size < max_window_size:
            message = f"Windows were shrunk to {window_size} candidates to fit the model's context."
            diagnostics.append(Diagnostic(DiagnosticCode.REDUCED_WINDOW, message))

        logprobs = (logits - np.logaddexp.reduce(logits)).tolist()
        features = [FeatureVector(ANY_PAIR_TYPE, {"choice": logprob}) for logprob in logprobs[:candidate_count]]
        none_probability = float(np.exp(logprobs[-1])) if self.none_option else None
        return ReadoutOutput(features, outputs, diagnostics, none_probability)

    def _build_window_prompt(self, request: ReadoutRequest, window: Window) -> Prompt:
        options = [request.candidates[index] for index in window]
        if self.none_option:
            options.append(_NONE_OPTION)
        return self.build_prompt(request, options)

    def build_result_fields(
        self, request: ReadoutRequest, output: ReadoutOutput, features: Sequence[FeatureVector | None]
    ) -> dict[str, Any]:
        logprobs = [vector.values.get("choice", -np.inf) if vector else -np.inf for vector in features]
        fields = super().build_result_fields(request, output, features)
        fields["probabilities"] = np.exp(logprobs).tolist()
        fields["label_mass"] = output.label_mass
        fields["none_probability"] = output.none_probability

        if output.forward_passes == 1:
            (window_output,) = output.logprob_outputs
            fields["label_ids"] = list(window_output.label_ids)
            fields["label_logits"] = (
                window_output.label_logprobs.astype(float) + window_output.log_normalizer
            ).tolist()
        return fields


class YesNoReadout(_PaperReadout):
    """Asks whether each candidate matches the query, and scores it by the log-odds of yes."""

    name = "yes-no"

    def compute_features(self, backend: Backend, request: ReadoutRequest) -> ReadoutOutput:
        # The prefix ends before the colon, which may share a token with a candidate's text.
        prefix = (*_build_query_parts(request), "\nCandidate")
        question = f"\n{_YES_NO_QUESTION} Answer only yes or no."
        decision = Decision(_YES_NO_QUESTION)

        prompts = []
        for candidate in request.candidates:
            suffix = (":", *_build_parts(candidate), question)
            prompts.append(Prompt(prefix, suffix, YES_NO_LABELS, is_query_first=True, decision=decision))

        outputs = backend.compute_logprobs(prompts)
        return ReadoutOutput(build_yes_no_features(outputs), outputs)


def _build_parts(content: Content) -> list[PromptPart]:
    return [*map(PaperProtocolImage, content.images), UserText(content.text)]


def _build_query_parts(request: ReadoutRequest) -> list[PromptPart]:
    instruction = UserText(request.instruction or DEFAULT_INSTRUCTION)
    return ["Instruction: ", instruction, "\nQuery:", *_build_parts(request.query)]


def _get_label_logprobs(output: LogprobOutput) -> np.ndarray:
    """Return the log-probability of each letter. Raise `UnreadableError` if a server omitted one."""
    if output.missing_label_count:
        label_count = len(output.label_logprobs)
        raise UnreadableError(
            f"The server returned only {label_count - output.missing_label_count} of the {label_count} labels."
        )
    return output.label_logprobs.astype(float)
