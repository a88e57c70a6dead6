"""The readout for small models: one prompt for each candidate, which comes first so that its prefix can be cached."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Self

import numpy as np

from sightrank.documents.inputs import Content
from sightrank.documents.lazy_image import TilesOnlyImage
from sightrank.errors import UnreadableError
from sightrank.readouts.base import (
    YES_NO_LABELS,
    Readout,
    ReadoutConfig,
    ReadoutOutput,
    ReadoutRequest,
    compute_yes_no_logit,
)
from sightrank.readouts.calibration_format1 import FORMAT1_CALIBRATION_FILE, classify_pair_by_wording, compute_contrast
from sightrank.readouts.excerpts import truncate_to_excerpt
from sightrank.readouts.likelihood import compute_likelihood_features, compute_pmi
from sightrank.readouts.pair_types import PairType, classify_pair
from sightrank.scoring.calibration import Calibration, load_calibration
from sightrank.scoring.features import FeatureValues, FeatureVector
from sightrank.text.normalization import TextForm
from sightrank.text.terms import extract_words
from sightrank.vlm.base import Backend, LogprobOutput, Prompt, PromptPart, UserText

PROMPT_VERSION = 1  # increment it when a prompt or a feature changes
FORMAT3_VERSION = 3  # the last calibration format without efforts

_CALIBRATION_FILE = "pointwise.json"
_FORMAT3_CALIBRATION_FILE = "pointwise-3.json"
_EXCERPT_BYTES = 780  # about 200 tokens
_QUESTION_HEADING = "Question"
_CAPTION_HEADING = "Caption"
_TAG_QUESTIONS = (
    "What is the main object in this image? Answer with one word.",
    "What else is in this image? Answer with one word.",
    "What is happening in this image? Answer with one verb.",
    "What kind of place is this? Answer with one word.",
)
_TAG_TOKEN_COUNT = 20  # the most probable answers to each tag question
_MIN_TAG_OVERLAP = 0.01  # keeps the logarithm finite for images with no common tag


@dataclass
class PointwiseReadout(Readout):
    """Scores each candidate by the likelihood of the query after it, and by a yes/no question.

    Attributes:
        tuned_pair_types: The pair types to which the adapter applies.
        uses_format1_pair_types: Whether the calibration has format 1.
    """

    tuned_pair_types: Collection[str] = ()
    uses_format1_pair_types: bool = False

    name = "pointwise"
    uses_image_text = True
    text_form = TextForm.PARAGRAPHS

    @classmethod
    def from_config(cls, config: ReadoutConfig) -> Self:
        tuned_pair_types = config.adapter.pair_types if config.adapter else ()
        return cls(tuned_pair_types, config.uses_format1_pair_types)

    @property
    def prompt_name(self) -> str:
        return f"pointwise-{PROMPT_VERSION}"

    @property
    def calibration(self) -> Calibration:
        file_name = FORMAT1_CALIBRATION_FILE if self.uses_format1_pair_types else _CALIBRATION_FILE
        return _load_builtin_calibration(file_name)

    def get_pair_type(self, query: Content, candidate: Content) -> str:
        if self.uses_format1_pair_types:
            return classify_pair_by_wording(query, candidate)
        return classify_pair(query, candidate).value

    def has_same_features(self, pair_type: str, other_pair_type: str) -> bool:
        return (pair_type in self.tuned_pair_types) == (other_pair_type in self.tuned_pair_types)

    def build_reusable_prompt(self, candidate: Content) -> Prompt:
        return _build_match_prompt(candidate, _QUESTION_HEADING, "?", instruction=None, is_tuned=False)

    def build_prompts(self, request: ReadoutRequest, candidate: Content) -> list[Prompt]:
        """Build the prompts that are specific to `candidate`. The first one asks yes or no."""
        query = request.query
        instruction = request.instruction
        pair_type = request.pair_types.get(candidate.digest) or self.get_pair_type(query, candidate)
        is_tuned = pair_type in self.tuned_pair_types

        if not query.images:
            return [_build_match_prompt(candidate, _QUESTION_HEADING, query.text, instruction, is_tuned)]

        if not candidate.images:  # small models match an image only with text that comes after it
            return [
                _build_match_prompt(query, _CAPTION_HEADING, candidate.text, instruction, is_tuned),
                _build_baseline_prompt(_CAPTION_HEADING, candidate.text, is_tuned),
            ]

        candidate_prompts = [_build_image_pair_prompt(request, candidate, is_tuned), *_build_tag_prompts(candidate)]
        if query.text:
            text_prompt = _build_match_prompt(candidate, _QUESTION_HEADING, query.text, instruction, is_tuned=False)
            candidate_prompts.append(text_prompt)
        return candidate_prompts

    def compute_features(self, backend: Backend, request: ReadoutRequest) -> ReadoutOutput:
        if not backend.capabilities.scores_spans:
            raise UnreadableError("pointwise needs the prompt's log-probabilities, which this server doesn't return.")

        prompt_groups = [self.build_prompts(request, candidate) for candidate in request.candidates]
        query_prompts = _build_query_prompts(request, prompt_groups)
        outputs = backend.compute_logprobs([*query_prompts, *chain.from_iterable(prompt_groups)])
        query_outputs, *output_groups = _group_outputs(outputs, [query_prompts, *prompt_groups])

        if request.query.images:
            values_by_candidate = _compute_image_query_features(request, query_outputs, output_groups)
        else:
            values_by_candidate = _compute_text_query_features(prompt_groups, query_outputs, output_groups)

        features = []
        for candidate, values in zip(request.candidates, values_by_candidate, strict=True):
            features.append(FeatureVector(self.get_pair_type(request.query, candidate), values))
        return ReadoutOutput(features, outputs, requires_labels=False)


def compute_excerpt_features(backend: Backend, request: ReadoutRequest) -> ReadoutOutput:
    """Score each page by the excerpt of its text that best matches the query, without the adapter.

    The features have the names of `PointwiseReadout`'s, with the prefix "excerpt_".
    """
    query_text = request.query.text
    prompts = []
    for candidate in request.candidates:
        excerpt = Content(truncate_to_excerpt(query_text, candidate.all_text, _EXCERPT_BYTES))
        prompts.append(_build_match_prompt(excerpt, _QUESTION_HEADING, query_text, request.instruction, is_tuned=False))
    prompts.append(_build_baseline_prompt(_QUESTION_HEADING, query_text, is_tuned=False))

    # An excerpt serves one query, so it has no prefix to cache.
    uncached_prompts = [replace(prompt, prefix=(), suffix=prompt.prefix + prompt.suffix) for prompt in prompts]
    *outputs, baseline = backend.compute_logprobs(uncached_prompts)

    features = []
    for output in outputs:
        values = compute_likelihood_features(compute_pmi(output, baseline)) | {"yes_no": compute_yes_no_logit(output)}
        features.append(FeatureVector(PairType.PAGE, {f"excerpt_{name}": value for name, value in values.items()}))
    return ReadoutOutput(features, [*outputs, baseline], requires_labels=False)


def load_format3_calibration() -> Calibration:
    """Load release 0.3.0's built-in weights. An older adapter keeps them for the pair types that it wasn't tuned on."""
    return _load_builtin_calibration(_FORMAT3_CALIBRATION_FILE)


@cache
def _load_builtin_calibration(file_name: str) -> Calibration:
    return load_calibration(Path(__file__).with_name(file_name))


def _build_parts(content: Content) -> tuple[PromptPart, ...]:
    images = tuple(map(TilesOnlyImage, content.views))
    if not content.text:
        return images
    return (*images, UserText(content.text), "\n")


def _build_yes_no_question(question: str, instruction: str | None) -> tuple[PromptPart, ...]:
    instruction_parts = (UserText(instruction), "\n") if instruction else ()
    return ("\n", *instruction_parts, f"{question} Yes or no.")


def _build_match_prompt(context: Content, heading: str, text: str, instruction: str | None, is_tuned: bool) -> Prompt:
    """Build a prompt that scores the tokens of `text` after `context`, and then asks whether the two match."""
    modality = "image" if context.images else "text"
    question = _build_yes_no_question(f"Does the {modality} match it?", instruction)
    prefix = (*_build_parts(context), heading)
    return Prompt(prefix, (": ", UserText(text, is_scored=True), *question), YES_NO_LABELS, uses_adapter=is_tuned)


def _build_baseline_prompt(heading: str, text: str, is_tuned: bool) -> Prompt:
    """Build a prompt that scores the tokens of `text` without any context."""
    return Prompt((heading,), (": ", UserText(text, is_scored=True)), uses_adapter=is_tuned)


def _build_image_pair_prompt(request: ReadoutRequest, candidate: Content, is_tuned: bool) -> Prompt:
    question = _build_yes_no_question("Do the images show the same thing?", request.instruction)
    return Prompt(
        _build_parts(request.query), (*_build_parts(candidate), *question), YES_NO_LABELS, uses_adapter=is_tuned
    )


def _build_tag_prompts(content: Content) -> list[Prompt]:
    """Build the prompts for an image's tags, its most probable one-word descriptions. They reuse its cached prefix."""
    prefix = (*_build_parts(content), _QUESTION_HEADING)
    return [Prompt(prefix, (f": {question}",), top_token_count=_TAG_TOKEN_COUNT) for question in _TAG_QUESTIONS]


def _build_query_prompts(request: ReadoutRequest, prompt_groups: list[list[Prompt]]) -> list[Prompt]:
    """Build the prompts that all candidates share: the query's tags, then its untuned and its tuned baseline."""
    query = request.query
    if query.images and not any(candidate.images for candidate in request.candidates):
        return []

    query_prompts = _build_tag_prompts(query) if query.images else []
    if query.text:
        tuned_flags = {group[-1].uses_adapter for group in prompt_groups}
        for is_tuned in sorted(tuned_flags):
            query_prompts.append(_build_baseline_prompt(_QUESTION_HEADING, query.text, is_tuned))
    return query_prompts


def _group_outputs(outputs: list[LogprobOutput], prompt_groups: list[list[Prompt]]) -> list[list[LogprobOutput]]:
    remaining_outputs = iter(outputs)
    return [list(islice(remaining_outputs, len(group))) for group in prompt_groups]


def _compute_text_query_features(
    prompt_groups: list[list[Prompt]], baselines: list[LogprobOutput], output_groups: list[list[LogprobOutput]]
) -> list[FeatureValues]:
    pmi_by_candidate = []
    values_by_candidate = []
    for (prompt,), (output,) in zip(prompt_groups, output_groups, strict=True):
        baseline = baselines[-1] if prompt.uses_adapter else baselines[0]
        pmi = compute_pmi(output, baseline)
        pmi_by_candidate.append(pmi)
        values_by_candidate.append(compute_likelihood_features(pmi) | {"yes_no": compute_yes_no_logit(output)})

    for values, contrast in zip(values_by_candidate, compute_contrast(pmi_by_candidate), strict=True):
        values["contrast"] = contrast
    return values_by_candidate


def _compute_image_query_features(
    request: ReadoutRequest, query_outputs: list[LogprobOutput], output_groups: list[list[LogprobOutput]]
) -> list[FeatureValues]:
    tag_count = len(_TAG_QUESTIONS)
    values_by_candidate = []
    for candidate, (match_output, *other_outputs) in zip(request.candidates, output_groups, strict=True):
        values = {"yes_no": compute_yes_no_logit(match_output)}
        if candidate.images:
            values["likeness"] = _compute_tag_similarity(query_outputs[:tag_count], other_outputs[:tag_count])
            if request.query.text:  # on each side, the output for the query's text follows the tags
                pmi = compute_pmi(other_outputs[tag_count], baseline=query_outputs[tag_count])
                values |= compute_likelihood_features(pmi)
        else:
            (caption_baseline,) = other_outputs
            values |= compute_likelihood_features(compute_pmi(match_output, caption_baseline))
        values_by_candidate.append(values)
    return values_by_candidate


def _compute_tag_similarity(query_outputs: list[LogprobOutput], candidate_outputs: list[LogprobOutput]) -> float:
    """Return the log Bhattacharyya coefficient of two images' tags. A small model can't compare them in one prompt."""
    query_tags = _compute_tag_probabilities(query_outputs)
    candidate_tags = _compute_tag_probabilities(candidate_outputs)
    overlap = sum(math.sqrt(probability * candidate_tags.get(tag, 0.0)) for tag, probability in query_tags.items())
    return math.log(_MIN_TAG_OVERLAP + overlap)


def _compute_tag_probabilities(outputs: Sequence[LogprobOutput]) -> dict[str, float]:
    """Return each stemmed word's probability, averaged over the tag questions."""
    probabilities: dict[str, float] = defaultdict(float)
    for output in outputs:
        for token, probability in zip(output.top_tokens, np.exp(output.label_logprobs).tolist(), strict=True):
            for word in extract_words(token):
                probabilities[word] += probability / len(outputs)
    return probabilities
