"""Applies an adapter's LoRA deltas to a text model. They never apply to a prefix, so cached prefixes stay valid."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

import torch
from torch import Tensor, nn

from sightrank.vlm.adapter import Adapter

# A context variable, because hooks get no arguments from the caller, and several threads run one model.
_start_position: ContextVar[int | None] = ContextVar("sightrank_adapter_start", default=None)


def copy_with_shared_weights(module: nn.Module) -> nn.Module:
    """Copy the layers and the configuration of `module`, but not its parameters."""
    shared_parameters = {id(parameter): parameter for parameter in module.parameters()}
    return copy.deepcopy(module, shared_parameters)


def merge_adapter(text_model: nn.Module, adapter: Adapter) -> nn.Module:
    """Return a copy of `text_model` with the deltas merged in. It runs as fast, and shares every other weight."""
    merged_model = copy_with_shared_weights(text_model)
    for layer_name, factors in adapter.lora_factors.items():
        layer = merged_model.get_submodule(layer_name)
        assert isinstance(layer, nn.Linear)
        up = torch.from_numpy(factors.up).to(layer.weight.device, torch.float32)
        down = torch.from_numpy(factors.down).to(layer.weight.device, torch.float32)
        merged_weight = (layer.weight + up @ down).to(layer.weight.dtype)
        layer.weight = nn.Parameter(merged_weight, requires_grad=False)
    return merged_model


def attach_adapter(text_model: nn.Module, adapter: Adapter) -> None:
    """Register hooks that add the deltas to the layers' outputs inside `enable_adapter`.

    This is for models that are too large for `merge_adapter`.
    """
    for layer_name, factors in adapter.lora_factors.items():
        layer = text_model.get_submodule(layer_name)
        weight = next(layer.parameters())
        up = torch.from_numpy(factors.up).to(weight)
        down = torch.from_numpy(factors.down).to(weight)
        layer.register_forward_hook(partial(_add_delta, up, down))


def _add_delta(up: Tensor, down: Tensor, _layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output + mask_delta(inputs[0] @ down.T @ up.T)


@contextmanager
def enable_adapter(start_position: int | None) -> Iterator[None]:
    """Apply the deltas to the tokens of each forward pass from `start_position` on, or to no token if it is None."""
    reset_token = _start_position.set(start_position)
    try:
        yield
    finally:
        _start_position.reset(reset_token)


def mask_delta(delta: Tensor) -> Tensor:
    """Zero `delta`, of shape (batch, tokens, features), at the tokens that `enable_adapter` excludes."""
    start_position = _start_position.get()
    if start_position is None:
        return torch.zeros_like(delta)
    if start_position == 0:
        return delta
    return nn.functional.pad(delta[:, start_position:], (0, 0, start_position, 0))
