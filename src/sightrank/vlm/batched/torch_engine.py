"""The base class of the engines that run on torch."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sightrank.runtime import tensors
from sightrank.vlm import lora


class BaseTorchEngine:
    """A model on a torch device. It is frozen, so autograd tracks only layers that tuning adds to `text_model`."""

    xp: Any = torch

    def __init__(self, processor: Any, model: Any) -> None:
        self.processor = processor
        self.model = model
        self.device = str(model.device)
        self.dtype = str(model.dtype).removeprefix("torch.")
        # A copy, because subclasses replace its attention, and the transformers backend may still run `model`.
        self.text_model: Any = lora.copy_with_shared_weights(model.get_decoder())

    def use_device(self) -> AbstractContextManager[None]:
        return tensors.use_device(self.device)

    def to_host(self, array: Tensor) -> np.ndarray:
        return tensors.to_host(array)

    def from_host(self, array: np.ndarray) -> Tensor:
        return tensors.from_host(array, self.device)
