"""The layers of a transformer as OpenVINO operations. A sequence is a matrix with a row for each token."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sightrank._util.openvino import ov
from sightrank.encoders.native.weights import Affine
from sightrank.runtime.quantization import (
    ACTIVATION_EPSILON,
    MIN_WEIGHT_MAGNITUDE,
    build_hadamard_matrix,
    create_fake_quantize,
)

type Node = Any  # an operation of a graph

ops = ov.opset13
MASKED_SCORE = -1e4
_MIN_SQUARED_NORM = 1e-24


@dataclass(frozen=True)
class QuantizedRows:
    """The input of int8 layers.

    Attributes:
        values: The rows on the int8 grid in [-1, 1]. For convolutions, they are the pixels of a feature map.
        scales: Each row's factor.
        rotation: The block of the block-diagonal rotation that was applied to the rows.
    """

    values: Node
    scales: Node
    rotation: np.ndarray


@dataclass(frozen=True)
class Int8Layers:
    """Linear layers with the quantization of `runtime.export.Int8Linear`, of which several can share one input.

    Attributes:
        weight_levels: The largest magnitude of a quantized weight.
        uses_convolutions: Whether a layer is a 1×1 convolution, or else a matrix product.
    """

    weight_levels: int
    uses_convolutions: bool

    def quantize_rows(self, rows: Node) -> QuantizedRows:
        """Rotate `rows` in blocks, which spreads outlier channels, and quantize them."""
        width = get_width(rows)
        rotation = build_hadamard_matrix(width)
        blocks = reshape(rows, -1, len(rotation))
        rotated_rows = reshape(ops.matmul(blocks, create_constant(rotation), False, False), -1, width)
        return self.quantize_rotated_rows(rotated_rows, rotation)

    def quantize_rotated_rows(self, rows: Node, rotation: np.ndarray) -> QuantizedRows:
        """Quantize `rows`, to which `rotation` was applied already."""
        # Two reductions only read the rows, while an absolute value would write them again.
        maxima = ops.reduce_max(rows, create_indices(1), True)
        minima = ops.reduce_min(rows, create_indices(1), True)
        scales = ops.add(ops.maximum(maxima, ops.negative(minima)), create_constant(ACTIVATION_EPSILON))
        values = ops.multiply(rows, ops.divide(create_constant(1), scales))
        if self.uses_convolutions:
            values = transpose(reshape(values, 1, -1, 1, get_width(rows)), 0, 3, 1, 2)
        return QuantizedRows(create_fake_quantize(values), scales, rotation)

    def apply_linear(self, rows: QuantizedRows, layer: Affine) -> Node:
        return _add_bias(ops.multiply(self.multiply_unscaled(rows, layer.weight), rows.scales), layer.bias)

    def multiply_unscaled(self, rows: QuantizedRows, weight: np.ndarray) -> Node:
        """Apply `weight` to `rows.values`. The caller must multiply the result by `rows.scales`."""
        weight = rotate_blocks(weight, rows.rotation)
        if self.uses_convolutions:
            weight = weight[..., None, None]
        weight_scales = np.abs(weight).max(1, keepdims=True).clip(min=MIN_WEIGHT_MAGNITUDE) / self.weight_levels
        codes = ops.constant(np.rint(weight / weight_scales).astype(np.int8))
        dequantized_weight = ops.multiply(ops.convert(codes, "f32"), create_constant(weight_scales))

        if self.uses_convolutions:
            feature_map = ops.convolution(rows.values, dequantized_weight, [1, 1], [0, 0], [0, 0], [1, 1])
            return reshape(transpose(feature_map, 0, 2, 3, 1), -1, len(weight))
        return ops.matmul(rows.values, dequantized_weight, False, True)


def create_constant(values: Any) -> Node:
    return ops.constant(np.array(values, np.float32, order="C"))


def create_indices(values: Any) -> Node:
    return ops.constant(np.array(values, np.int64))


def get_width(rows: Node) -> int:
    """Return the size of the last axis, which is static."""
    return int(rows.get_output_partial_shape(0)[-1].get_length())


def count_rows(rows: Node) -> Node:
    return ops.gather(ops.shape_of(rows), create_indices(0), create_indices(0))


def reshape(values: Node, *shape: int) -> Node:
    return ops.reshape(values, create_indices(shape), False)


def transpose(values: Node, *axes: int) -> Node:
    return ops.transpose(values, create_indices(axes))


def slice_rows(rows: Node, selection: slice) -> Node:
    """Select rows as Python does, so the result may have fewer than `selection` spans."""
    if selection == slice(None):
        return rows
    start = selection.start or 0
    stop = np.iinfo(np.int32).max if selection.stop is None else selection.stop
    return ops.slice(rows, create_indices([start]), create_indices([stop]), create_indices([1]), create_indices([0]))


def take_table_rows(table: np.ndarray, row_count: Node) -> Node:
    """Return the first `row_count` rows of a constant."""
    first_axis = create_indices([0])
    stop = ops.unsqueeze(row_count, first_axis)
    return ops.slice(create_constant(table), create_indices([0]), stop, create_indices([1]), first_axis)


def rotate_blocks(matrix: np.ndarray, rotation: np.ndarray) -> np.ndarray:
    """Multiply the rows of `matrix` by the block-diagonal matrix whose blocks are `rotation`."""
    rotated_blocks: np.ndarray = matrix.reshape(-1, len(rotation)) @ rotation
    return rotated_blocks.reshape(matrix.shape)


def apply_float_linear(rows: Node, layer: Affine) -> Node:
    return _add_bias(ops.matmul(rows, create_constant(layer.weight), False, True), layer.bias)


def apply_layer_norm(rows: Node, layer: Affine, epsilon: float) -> Node:
    normalized_rows = ops.mvn(rows, create_indices([1]), True, epsilon, "inside_sqrt")
    return _add_bias(ops.multiply(normalized_rows, create_constant(layer.weight[None])), layer.bias)


def apply_activation(values: Node, name: str) -> Node:
    """Apply the activation function with transformers' `name`. Raise `ValueError` if it is not supported."""
    match name:
        case "silu":
            return ops.swish(values)
        case "gelu":
            return ops.gelu(values, "erf")
        case "gelu_pytorch_tanh":
            return ops.gelu(values, "tanh")
    raise ValueError(f"the activation {name!r} is not supported")


def normalize_rows(rows: Node) -> Node:
    """Scale each row to unit length."""
    return ops.normalize_l2(rows, create_indices([1]), _MIN_SQUARED_NORM, "max")


def _add_bias(rows: Node, bias: np.ndarray | None) -> Node:
    return rows if bias is None else ops.add(rows, create_constant(bias[None]))
