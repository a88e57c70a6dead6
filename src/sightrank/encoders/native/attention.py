"""Self-attention and the feed-forward block as OpenVINO operations."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sightrank.encoders.native.layers import (
    MASKED_SCORE,
    Int8Layers,
    Node,
    apply_activation,
    count_rows,
    create_constant,
    create_indices,
    get_width,
    ops,
    reshape,
    rotate_blocks,
    slice_rows,
    transpose,
)
from sightrank.encoders.native.weights import Affine
from sightrank.runtime.quantization import build_hadamard_matrix

_BLOCK_COUNT = 4  # sliding-window attention needs a token count that is a multiple of it

type Attend = Callable[[Node, Node, Node], Node]  # from the queries, keys and values to the heads' outputs


@dataclass(frozen=True)
class AttentionWeights:
    """The projections of one self-attention block."""

    query: Affine
    key: Affine
    value: Affine
    output: Affine
    head_count: int


def apply_attention(
    layers: Int8Layers, rows: Node, weights: AttentionWeights, attend: Attend, output_rows: slice
) -> Node:
    """Apply a self-attention block, and compute only `output_rows` of its result."""
    head_size = get_width(rows) // weights.head_count
    # Attention averages each head's values, so the rotation for the output projection can be part of their weights.
    rotation = build_hadamard_matrix(head_size)
    value_bias = None if weights.value.bias is None else rotate_blocks(weights.value.bias, rotation)
    value_layer = Affine(rotate_blocks(weights.value.weight.T, rotation).T, value_bias)

    quantized_rows = layers.quantize_rows(rows)
    query_rows = quantized_rows if output_rows == slice(None) else layers.quantize_rows(slice_rows(rows, output_rows))
    queries = layers.apply_linear(query_rows, weights.query.scale_outputs(head_size**-0.5))
    keys = layers.apply_linear(quantized_rows, weights.key)
    values = layers.apply_linear(quantized_rows, value_layer)

    head_outputs = attend(queries, keys, values)
    return layers.apply_linear(layers.quantize_rotated_rows(head_outputs, rotation), weights.output)


def apply_feed_forward(
    layers: Int8Layers, rows: Node, up: Affine, down: Affine, activation: str, gate_weight: np.ndarray | None = None
) -> Node:
    """Apply a feed-forward block. The output of a layer with `gate_weight` and no bias multiplies the activations."""
    quantized_rows = layers.quantize_rows(rows)
    activations = apply_activation(layers.apply_linear(quantized_rows, up), activation)
    if gate_weight is not None:
        # In this order the operations form one chain, which OpenVINO runs in one pass.
        activations = ops.multiply(activations, layers.multiply_unscaled(quantized_rows, gate_weight))
        activations = ops.multiply(activations, quantized_rows.scales)
    return layers.apply_linear(layers.quantize_rows(activations), down)


def attend_globally(queries: Node, keys: Node, values: Node, *, head_count: int, score_offsets: Node | None) -> Node:
    """Attend to all keys. `score_offsets` is added to the scores, whose shape is (1, heads, queries, keys)."""
    head_size = get_width(queries) // head_count
    heads = [reshape(rows, 1, -1, head_count, head_size) for rows in (queries, keys, values)]
    return _attend_heads(*heads, score_offsets=score_offsets)


def build_padding_offsets(attention_mask: Node) -> Node:
    """Convert a mask with 1 for each token and 0 for padding to a vector of score offsets."""
    is_padding = ops.subtract(create_constant(1), ops.convert(reshape(attention_mask, -1), "f32"))
    return ops.multiply(is_padding, create_constant(MASKED_SCORE))


class SlidingWindow:
    """Attention to the keys within `radius` positions. Each block of queries is scored against its nearby keys only.

    Args:
        padding_offsets: The result of `build_padding_offsets`.
        radius: The largest distance between a query and a key.
        head_count: The number of heads.
    """

    def __init__(self, padding_offsets: Node, radius: int, head_count: int) -> None:
        self._padding_offsets = padding_offsets
        self._radius = radius
        self._head_count = head_count

        token_count = count_rows(padding_offsets)
        query_positions = reshape(_create_range(token_count), _BLOCK_COUNT, -1)
        block_length = ops.gather(ops.shape_of(query_positions), create_indices(1), create_indices(0))
        key_count = ops.minimum(ops.add(block_length, create_indices(2 * radius)), token_count)
        # The first and the last blocks' keys are shifted inward, so that every block has equally many.
        block_starts = ops.reduce_min(query_positions, create_indices(1), True)
        key_starts = ops.maximum(ops.subtract(block_starts, create_indices(radius)), create_indices(0))
        key_starts = ops.minimum(key_starts, ops.subtract(token_count, key_count))
        self._key_positions = ops.add(key_starts, _create_range(key_count))
        self._block_offsets = self._build_offsets(query_positions, self._key_positions)

    def attend_in_blocks(self, queries: Node, keys: Node, values: Node) -> Node:
        """Attend with a query for every token."""
        head_shape = (self._head_count, get_width(queries) // self._head_count)
        query_blocks = reshape(queries, _BLOCK_COUNT, -1, *head_shape)
        key_blocks = ops.gather(reshape(keys, -1, *head_shape), self._key_positions, create_indices(0))
        value_blocks = ops.gather(reshape(values, -1, *head_shape), self._key_positions, create_indices(0))
        return _attend_heads(query_blocks, key_blocks, value_blocks, score_offsets=self._block_offsets)

    def attend_from_start(self, queries: Node, keys: Node, values: Node) -> Node:
        """Attend with queries and keys that are each the first rows of the sequence."""
        query_positions = reshape(_create_range(count_rows(queries)), 1, -1)
        key_positions = reshape(_create_range(count_rows(keys)), 1, -1)
        score_offsets = self._build_offsets(query_positions, key_positions)
        return attend_globally(queries, keys, values, head_count=self._head_count, score_offsets=score_offsets)

    def _build_offsets(self, query_positions: Node, key_positions: Node) -> Node:
        """Build offsets of shape (blocks, 1, queries, keys) from positions that have a row for each block."""
        query_positions = ops.unsqueeze(query_positions, create_indices([1, 3]))
        key_positions = ops.unsqueeze(key_positions, create_indices([1, 2]))
        distances = ops.absolute(ops.convert(ops.subtract(query_positions, key_positions), "i32"))
        is_in_window = ops.less_equal(distances, ops.constant(np.int32(self._radius)))
        padding_offsets = ops.gather(self._padding_offsets, key_positions, create_indices(0))
        return ops.select(is_in_window, padding_offsets, create_constant(MASKED_SCORE))


def _create_range(stop: Node) -> Node:
    return ops.range(create_indices(0), stop, create_indices(1), "i64")


def _attend_heads(queries: Node, keys: Node, values: Node, *, score_offsets: Node | None) -> Node:
    """Attend with inputs of shape (blocks, tokens, heads, head size), in the form that OpenVINO fuses."""
    _, _, head_count, head_size = queries.get_output_partial_shape(0)
    scores = ops.matmul(transpose(queries, 0, 2, 1, 3), transpose(keys, 0, 2, 3, 1), False, False)
    if score_offsets is not None:
        scores = ops.add(scores, score_offsets)
    outputs = ops.matmul(ops.softmax(scores, 3), transpose(values, 0, 2, 1, 3), False, False)
    return reshape(transpose(outputs, 0, 2, 1, 3), -1, head_count.get_length() * head_size.get_length())
