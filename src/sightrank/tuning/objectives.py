"""How each readout is trained: the adapted layers, the sampling of lists, and the loss."""

import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from sightrank.documents.inputs import Content
from sightrank.errors import InputError
from sightrank.ranking.batch import CandidateBatch, CandidateRecord
from sightrank.ranking.prefilter import Prefilter
from sightrank.readouts.base import YES_NO_LABELS, Readout, ReadoutRequest
from sightrank.readouts.pair_types import classify_pair
from sightrank.readouts.paper import CHOICE_LABELS, ChoiceReadout
from sightrank.readouts.pointwise import PointwiseReadout
from sightrank.tuning.example import Example
from sightrank.tuning.lora_model import ForwardOutput, LoraModel
from sightrank.tuning.state import Curriculum

_MAX_HARD_NEGATIVES = 8

# Pointwise
_MAX_CONTENDER_NEGATIVES = 5  # about as many wrong candidates as the cascade passes to the VLM
_MIN_EXAMPLE_WEIGHT = 0.05
_PREFILTER_WEIGHT = 0.5  # the prefilter is more confident on training queries than on users' queries
_LIKELIHOOD_WEIGHT = 0.5  # about its weight in a calibration

# Choice
_MAX_CANDIDATE_CHARACTERS = 1000
_MAX_VALIDATION_CANDIDATES = 8
_ACCURACY_SMOOTHING = 0.1
_ACCURACY_TO_GROW = 0.6
_MAX_TOKENS_TO_GROW_ON_SCHEDULE = 450
_MAX_TOKENS_TO_GROW = 1200


@dataclass(frozen=True)
class TrainingSample:
    """A list with one answer. `prefilter_logits` has one value for each candidate, or none for `choice`."""

    request: ReadoutRequest
    answer_index: int
    prefilter_logits: Sequence[float] = ()


class Objective(ABC):
    """The training recipe of one readout.

    Attributes:
        readout: The readout under the new adapter.
        examples_per_sample: The number of examples that each list is chosen from.
        pair_types: The pair types that the adapter will score.
        answer_words: The decision head has a row for each.
        adapts_mlp: Whether the MLPs are adapted, or only attention.
        metric: The metric that decides the verdict.
    """

    readout: Readout
    examples_per_sample = 1
    pair_types: tuple[str, ...]
    answer_words: Sequence[str]
    adapts_mlp: bool
    metric: str

    def build_validation_lists(self, examples: Sequence[Example]) -> list[Example]:
        """Build the list that validation ranks for each example."""
        return list(examples)

    @abstractmethod
    def sample_list(self, examples: Sequence[Example], list_length: int, rng: random.Random) -> TrainingSample:
        """Sample a list of up to `list_length` candidates from one of `examples`."""

    @abstractmethod
    def accumulate_gradients(
        self, model: LoraModel, samples: Sequence[TrainingSample], curriculum: Curriculum, progress: float
    ) -> None:
        """Backpropagate the loss of `samples`. `progress` is the completed fraction of the run."""


class PointwiseObjective(Objective):
    """An objective in which yes/no and the query likelihood each learn the prefilter's residual, as in boosting."""

    readout: PointwiseReadout
    answer_words = YES_NO_LABELS
    adapts_mlp = False
    metric = "nDCG@5"

    def __init__(self, examples: Sequence[Example], prefilter: Prefilter) -> None:
        self._prefilter = prefilter
        self._logits_by_example: dict[int, dict[str, float]] = {}  # by id(example)

        pair_types: set[str] = set()
        for example in examples:
            pair_types.update(
                classify_pair(example.query, content) for content in (*example.answers, *example.negatives)
            )
        self.pair_types = tuple(sorted(pair_types))
        self.readout = PointwiseReadout(self.pair_types)

        weights_by_pair_type = prefilter.calibration.weights_by_pair_type
        if any(weights_by_pair_type[pair_type].prefilter for pair_type in pair_types):
            self.examples_per_sample = 2

    def sample_list(self, examples: Sequence[Example], list_length: int, rng: random.Random) -> TrainingSample:
        """Prefer the example, and the negatives, that the prefilter is most likely to rank wrongly."""
        example = examples[0]
        if len(examples) > 1:
            weights = [_MIN_EXAMPLE_WEIGHT + self._compute_error_probability(example) for example in examples]
            (example,) = rng.choices(examples, weights)

        logits = self._get_prefilter_logits(example)
        negatives = sorted(example.negatives[:_MAX_HARD_NEGATIVES], key=lambda content: -logits[content.digest])
        if any(logits.values()):
            negatives = negatives[:_MAX_CONTENDER_NEGATIVES]
        sample = _sample_candidates(example, negatives, list_length, rng)
        return replace(sample, prefilter_logits=[logits[content.digest] for content in sample.request.candidates])

    def accumulate_gradients(
        self, model: LoraModel, samples: Sequence[TrainingSample], curriculum: Curriculum, progress: float
    ) -> None:
        prompts = []
        for sample in samples:
            prompts += [self.readout.build_prompts(sample.request, content)[0] for content in sample.request.candidates]
        outputs = iter(model.forward(prompts))

        losses = []
        for sample in samples:
            sample_outputs = [next(outputs) for _ in sample.request.candidates]
            losses += _compute_pointwise_losses(sample, sample_outputs)
        torch.stack(losses).sum().backward()

    def _get_prefilter_logits(self, example: Example) -> dict[str, float]:
        """Return the logits of the answers and then the hard negatives, by digest. They are 0 without encoders."""
        if id(example) not in self._logits_by_example:
            contents = [*example.answers, *example.negatives[:_MAX_HARD_NEGATIVES]]
            records = [CandidateRecord(content, index) for index, content in enumerate(contents)]
            self._prefilter.extract_features(CandidateBatch(example.query, records))
            logits = {}
            for content, record in zip(contents, records, strict=True):
                logits[content.digest] = self._prefilter.calibration.compute_prefilter_logit(record.features) or 0
            self._logits_by_example[id(example)] = logits
        return self._logits_by_example[id(example)]

    def _compute_error_probability(self, example: Example) -> float:
        """Compute the softmax probability that the prefilter ranks a negative first."""
        logits = np.array(list(self._get_prefilter_logits(example).values()))
        answer_log_probability = np.logaddexp.reduce(logits[: len(example.answers)]) - np.logaddexp.reduce(logits)
        return float(1 - np.exp(answer_log_probability))


class ChoiceObjective(Objective):
    """The paper's recipe: cross-entropy on the answer's letter, with a curriculum of growing lists."""

    readout: ChoiceReadout
    pair_types = ("any",)
    answer_words = CHOICE_LABELS
    adapts_mlp = True
    metric = "hit@1"

    def __init__(self, candidates_first: bool) -> None:
        self.readout = ChoiceReadout(candidates_first=candidates_first, is_tuned=True)

    def build_validation_lists(self, examples: Sequence[Example]) -> list[Example]:
        """Truncate each list to _MAX_VALIDATION_CANDIDATES, relevant ones first, and shuffle it.

        Examples with the same query share one generator. With equal seeds they would all have the answer at the same
        index, and validation would select a checkpoint for its position bias.
        """
        generators = {example.query.digest: random.Random(example.query.digest) for example in examples}
        validation_lists = []
        for example in examples:
            labels = example.labels
            indices = sorted(range(len(labels)), key=labels.__getitem__, reverse=True)[:_MAX_VALIDATION_CANDIDATES]
            shuffled_indices = generators[example.query.digest].sample(indices, len(indices))
            validation_lists.append(example.select_candidates(shuffled_indices))
        return validation_lists

    def sample_list(self, examples: Sequence[Example], list_length: int, rng: random.Random) -> TrainingSample:
        example = examples[0]
        negatives = example.negatives[: max(_MAX_HARD_NEGATIVES, list_length)]
        return _sample_candidates(example, negatives, list_length, rng)

    def accumulate_gradients(
        self, model: LoraModel, samples: Sequence[TrainingSample], curriculum: Curriculum, progress: float
    ) -> None:
        for sample in samples:  # one at a time, to bound the memory of the autograd graph
            candidates = [
                replace(candidate, text=candidate.text[:_MAX_CANDIDATE_CHARACTERS])
                for candidate in sample.request.candidates
            ]
            (output,) = model.forward([self.readout.build_prompt(sample.request, candidates)])
            _compute_cross_entropy(output.logits, sample.answer_index).backward()

            is_correct = int(output.logits.argmax()) == sample.answer_index
            _advance_curriculum(curriculum, is_correct, output.token_count, progress)


def resolve_readout_name(readout: str, candidates_first: bool) -> Literal["pointwise", "choice"]:
    """Return the readout to train, or raise `InputError` if `readout` has no objective."""
    if readout == ChoiceReadout.name:
        return "choice"
    if readout not in ("auto", PointwiseReadout.name) or candidates_first:
        raise InputError("tune trains --readout pointwise, or --readout choice, which alone takes --candidates-first.")
    return "pointwise"


def build_objective(
    readout_name: str, examples: Sequence[Example], prefilter: Prefilter, *, candidates_first: bool
) -> Objective:
    if readout_name == ChoiceReadout.name:
        return ChoiceObjective(candidates_first)
    return PointwiseObjective(examples, prefilter)


def _sample_candidates(
    example: Example, negatives: Sequence[Content], list_length: int, rng: random.Random
) -> TrainingSample:
    """Insert one answer at a random index among a random sample of `negatives`."""
    candidates = rng.sample(negatives, min(list_length - 1, len(negatives)))
    answer_index = rng.randint(0, len(candidates))
    candidates.insert(answer_index, rng.choice(example.answers))
    return TrainingSample(ReadoutRequest(example.query, candidates, example.instruction), answer_index)


def _compute_pointwise_losses(sample: TrainingSample, outputs: Sequence[ForwardOutput]) -> list[Tensor]:
    # The head has two spellings of "yes", and then two of "no".
    word_logits = torch.stack([output.logits for output in outputs]).view(-1, 2, 2)
    yes_logits, no_logits = word_logits.logsumexp(2).T
    log_odds = yes_logits - no_logits
    labels = torch.eye(len(outputs), device=log_odds.device)[sample.answer_index]
    prefilter_logits = _PREFILTER_WEIGHT * log_odds.new_tensor(sample.prefilter_logits)

    # The softmax loss (InfoNCE) orders a list. The logistic loss fixes the offset of the odds, which thresholds need.
    losses = [
        _compute_cross_entropy(prefilter_logits + log_odds, sample.answer_index),
        binary_cross_entropy_with_logits(log_odds, labels),
    ]
    if not sample.request.query.images:  # then the same tokens follow every candidate, so likelihoods are comparable
        spans = [output.span_logprobs for output in outputs]
        likelihoods = torch.stack([span.sum() / len(span) ** 0.5 for span in spans])
        losses.append(_compute_cross_entropy(prefilter_logits + _LIKELIHOOD_WEIGHT * likelihoods, sample.answer_index))
    return losses


def _compute_cross_entropy(logits: Tensor, answer_index: int) -> Tensor:
    return -logits.log_softmax(0)[answer_index]


def _advance_curriculum(curriculum: Curriculum, is_correct: bool, token_count: int, progress: float) -> None:
    """Lengthen the lists once accuracy is high. Short prompts also grow on a schedule, so every letter is trained."""
    curriculum.accuracy += _ACCURACY_SMOOTHING * (is_correct - curriculum.accuracy)
    if curriculum.list_length >= len(CHOICE_LABELS) or token_count >= _MAX_TOKENS_TO_GROW:
        return

    scheduled_length = 2 * progress * len(CHOICE_LABELS)  # every letter by the middle of the run
    is_behind_schedule = token_count < _MAX_TOKENS_TO_GROW_ON_SCHEDULE and curriculum.list_length < scheduled_length
    if is_behind_schedule or curriculum.accuracy > _ACCURACY_TO_GROW:
        curriculum.list_length += 1
        curriculum.accuracy = 0
