"""The optimizer's steps."""

import random
import time
from collections.abc import Sequence
from functools import lru_cache
from itertools import batched

import torch

from sightrank.errors import ModelError
from sightrank.tuning.example import Example
from sightrank.tuning.lora_model import LoraModel
from sightrank.tuning.objectives import Objective
from sightrank.tuning.state import CURRENT_WEIGHTS_GROUP, MOMENT_GROUPS, TrainingState

_LEARNING_RATE = 3e-4
_WARMUP_STEPS = 10
_LISTS_PER_STEP = 2
_MAX_GRADIENT_NORM = 1


class Trainer:
    """An AdamW loop. Each step's randomness depends only on `seed` and its number, so a resumed run is identical."""

    def __init__(self, model: LoraModel, objective: Objective, examples: Sequence[Example], seed: int) -> None:
        self._model = model
        self._objective = objective
        self._examples = examples
        self._seed = seed
        self._optimizer = torch.optim.AdamW(model.parameters.values(), _LEARNING_RATE, weight_decay=0, fused=True)
        self._get_epoch_order = lru_cache(maxsize=1)(self._shuffle_examples)

    def run_step(self, state: TrainingState, progress: float) -> None:
        """Update the model and advance `state`. `progress` is the completed fraction of the run."""
        start_time = time.monotonic()
        rng = random.Random(f"{self._seed} step {state.step}")
        samples = []
        for examples in batched(self._select_examples(state.step), self._objective.examples_per_sample, strict=True):
            samples.append(self._objective.sample_list(examples, state.curriculum.list_length, rng))

        self._objective.accumulate_gradients(self._model, samples, state.curriculum, progress)
        gradient_norm = torch.nn.utils.clip_grad_norm_(self._model.parameters.values(), _MAX_GRADIENT_NORM)
        if not gradient_norm.isfinite():
            raise ModelError("The gradient is not finite. Try --dtype float32.")

        self._optimizer.param_groups[0]["lr"] = _compute_learning_rate(state.step, progress)
        self._optimizer.step()
        self._optimizer.zero_grad()
        state.step += 1
        state.seconds += time.monotonic() - start_time

    def store_tensors(self, state: TrainingState) -> None:
        """Put the model's parameters and the optimizer's moments into `state`."""
        parameters = self._model.parameters
        state.array_groups[CURRENT_WEIGHTS_GROUP] = {
            name: parameter.detach().cpu().numpy() for name, parameter in parameters.items()
        }
        for group in MOMENT_GROUPS:
            moments = {}
            for name, parameter in parameters.items():
                if parameter in self._optimizer.state:  # it is, from its first gradient on
                    moments[name] = self._optimizer.state[parameter][group].cpu().numpy()
            state.array_groups[group] = moments

    def restore_tensors(self, state: TrainingState) -> None:
        """Invert `store_tensors`, if `state` has any."""
        groups = state.array_groups
        if CURRENT_WEIGHTS_GROUP not in groups:
            return
        for name, parameter in self._model.parameters.items():
            parameter.data.copy_(torch.from_numpy(groups[CURRENT_WEIGHTS_GROUP][name]))
            if name in groups.get(MOMENT_GROUPS[0], ()):
                moments = {group: torch.tensor(groups[group][name]).to(parameter) for group in MOMENT_GROUPS}
                self._optimizer.state[parameter] = {"step": parameter.new_tensor(state.step), **moments}

    def _select_examples(self, step: int) -> list[Example]:
        """Return the slice for `step` of the endless sequence of shuffled epochs."""
        example_count = self._objective.examples_per_sample * _LISTS_PER_STEP
        examples = []
        for position in range(step * example_count, (step + 1) * example_count):
            epoch, index = divmod(position, len(self._examples))
            examples.append(self._get_epoch_order(epoch)[index])
        return examples

    def _shuffle_examples(self, epoch: int) -> list[Example]:
        return random.Random(f"{self._seed} epoch {epoch}").sample(self._examples, len(self._examples))


def _compute_learning_rate(step: int, progress: float) -> float:
    """Warm up linearly, and decay linearly to zero over the second half of the run."""
    warmup_factor = (step + 1) / _WARMUP_STEPS
    decay_factor = 2 * (1 - progress)
    return _LEARNING_RATE * min(1, warmup_factor, decay_factor)
