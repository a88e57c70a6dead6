"""Converts torch modules to int8 graphs, with layers in the form that OpenVINO runs on its integer kernels.

Activations are quantized dynamically, per token, so no calibration set is needed.
"""

import gc
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from sightrank._util.openvino import ov
from sightrank.runtime.compilation import compile_graph, should_use_convolutions
from sightrank.runtime.quantization import (
    ACTIVATION_EPSILON,
    MAX_INT8,
    MIN_INT8,
    MIN_WEIGHT_MAGNITUDE,
    build_hadamard_matrix,
    create_fake_quantize,
)


@torch.library.custom_op("sightrank::to_int8_grid", mutates_args=())
def _round_to_int8_grid(values: Tensor) -> Tensor:
    """Round in a single operator, which converts to FakeQuantize. torch's can't be exported with dynamic shapes."""
    return (values * MAX_INT8).round().clamp(MIN_INT8, MAX_INT8) / MAX_INT8


_round_to_int8_grid.register_fake(lambda values: torch.empty_like(values))


def _convert_to_fake_quantize(node: Any) -> Any:
    return create_fake_quantize(node.get_input(0)).outputs()


class Int8Linear(nn.Module):
    """A linear layer with int8 weights, scaled per output channel, and int8 activations, scaled per token."""

    codes: Tensor
    scales: Tensor
    rotation: Tensor | None

    def __init__(self, linear: nn.Linear, weight_levels: int, rotate: bool) -> None:
        super().__init__()
        # Language models have a few outlier channels. A Hadamard rotation (QuaRot) cuts their error to a third.
        rotation = torch.from_numpy(build_hadamard_matrix(linear.in_features)) if rotate else None
        self.register_buffer("rotation", rotation)

        weight = self._apply_rotation(linear.weight.detach().float())
        if should_use_convolutions():
            weight = weight[..., None, None]
        max_magnitudes = weight.abs().amax(1, keepdim=True).clamp(min=MIN_WEIGHT_MAGNITUDE)
        self.register_buffer("scales", max_magnitudes / weight_levels)
        self.register_buffer("codes", (weight / self.scales).round().to(torch.int8))
        self.bias = linear.bias

    def forward(self, values: Tensor) -> Tensor:
        values = self._apply_rotation(values)
        token_scales = values.abs().amax(-1, keepdim=True) + ACTIVATION_EPSILON
        normalized_values = values * (1 / token_scales)
        weight = self.codes.float() * self.scales
        output = _multiply_quantized(normalized_values, weight) * token_scales
        if self.bias is None:
            return output
        return output + self.bias

    def _apply_rotation(self, values: Tensor) -> Tensor:
        if self.rotation is None:
            return values
        blocks = values.reshape(-1, len(self.rotation))
        return (blocks @ self.rotation).reshape(values.shape)


def _multiply_quantized(values: Tensor, weight: Tensor) -> Tensor:
    """Quantize `values`, which are in [-1, 1], and apply `weight`: a matrix or a 1×1 convolution kernel."""
    if weight.ndim == 2:
        return nn.functional.linear(_round_to_int8_grid(values), weight)

    feature_map = values.reshape(1, -1, 1, values.shape[-1]).permute(0, 3, 1, 2)  # NCHW, with a pixel per token
    output = nn.functional.conv2d(_round_to_int8_grid(feature_map), weight)
    return output.permute(0, 2, 3, 1).reshape(*values.shape[:-1], len(weight))


def quantize_linear_layers(module: nn.Module, weight_levels: int, *, rotate: bool) -> None:
    """Replace every nn.Linear under `module` with an Int8Linear, in place.

    Args:
        module: The root of the layers to quantize.
        weight_levels: The largest magnitude of a quantized weight.
        rotate: Whether to apply a Hadamard rotation to weights and activations before quantizing them.
    """
    for parent in list(module.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.Linear):
                setattr(parent, name, Int8Linear(child, weight_levels, rotate))


def write_graph(
    path: Path,
    module: nn.Module,
    example_inputs: Sequence[Tensor],
    input_shapes: list[list[int]],
    properties: Mapping[str, str],
) -> None:
    """Export `module`, compile it for this CPU and save it.

    Args:
        path: The output file.
        module: A module whose inputs and outputs are tensors.
        example_inputs: The inputs to trace it with.
        input_shapes: The shape of each input. -1 marks a dynamic dimension, which must exceed 1 in `example_inputs`.
        properties: OpenVINO's compilation properties.
    """
    dynamic_shapes = torch.export.ShapesCollection()
    for tensor, shape in zip(example_inputs, input_shapes, strict=True):
        # Unlike AUTO, DYNAMIC fails if the model's code would specialize the graph to the example's size.
        dynamic_shapes[tensor] = [Dim.DYNAMIC if size == -1 else Dim.STATIC for size in shape]
    program = torch.export.export(module.eval(), tuple(example_inputs), dynamic_shapes=dynamic_shapes)

    extension = ov.frontend.ConversionExtension("sightrank.to_int8_grid.default", _convert_to_fake_quantize)
    graph = ov.convert_model(program, input=input_shapes, extension=extension)
    del program, module  # lowers the peak memory of compilation

    compile_graph(graph, path, properties)
    del graph
    gc.collect()
