"""The graphs of ModernBERT with CLS pooling, and of XLM-RoBERTa with a classifier.

Both read only the first token's output, so their last layers skip the rows that can't affect it.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from sightrank._util.openvino import ov
from sightrank.encoders.native.attention import (
    Attend,
    AttentionWeights,
    SlidingWindow,
    apply_attention,
    apply_feed_forward,
    attend_globally,
    build_padding_offsets,
)
from sightrank.encoders.native.layers import (
    Int8Layers,
    Node,
    apply_float_linear,
    apply_layer_norm,
    count_rows,
    create_constant,
    get_width,
    normalize_rows,
    ops,
    reshape,
    slice_rows,
    take_table_rows,
)
from sightrank.encoders.native.weights import Weights

type ModelConfig = Mapping[str, Any]  # the content of config.json

_DYNAMIC = -1
_ALL_ROWS = slice(None)
_FIRST_ROW = slice(1)


def create_text_inputs(token_count: int, embedding_size: int) -> list[Node]:
    """Create the parameters that `build_text_graph_inputs` fills: token embeddings, token type ids and the mask."""
    return [
        ops.parameter([1, token_count, embedding_size], np.float32),
        ops.parameter([1, token_count], np.int64),
        ops.parameter([1, token_count], np.int64),
    ]


def build_modernbert_graph(weights: Weights, config: ModelConfig, layers: Int8Layers, max_tokens: int) -> Any:
    """Build the graph from a sequence's token embeddings to its unit-length embedding."""
    inputs = create_text_inputs(_DYNAMIC, config["hidden_size"])
    token_embeddings, _, attention_mask = inputs
    head_count = config["num_attention_heads"]
    head_size = config["hidden_size"] // head_count
    radius = config["local_attention"] // 2
    normalize = partial(apply_layer_norm, epsilon=config["norm_eps"])

    padding_offsets = build_padding_offsets(attention_mask)
    window = SlidingWindow(padding_offsets, radius, head_count)
    attend_to_all = partial(attend_globally, head_count=head_count, score_offsets=reshape(padding_offsets, 1, 1, 1, -1))
    global_rotary = _RotaryEmbedding(config["global_rope_theta"], head_size, max_tokens)
    local_rotary = _RotaryEmbedding(config["local_rope_theta"], head_size, max_tokens)
    is_global = [index % config["global_attn_every_n_layers"] == 0 for index in range(config["num_hidden_layers"])]

    rows = normalize(reshape(token_embeddings, -1, config["hidden_size"]), weights.read_affine("embeddings.norm"))
    for index, output_rows in enumerate(_list_needed_rows(is_global, radius)):
        layer = weights.select_module(f"layers.{index}")
        if is_global[index]:
            attend = global_rotary.wrap_attention(attend_to_all)
        elif output_rows == _ALL_ROWS:
            attend = local_rotary.wrap_attention(window.attend_in_blocks)
        else:
            attend = local_rotary.wrap_attention(window.attend_from_start)

        query, key, value = layer.read_affine("attn.Wqkv").split_outputs(3)
        attention_weights = AttentionWeights(query, key, value, layer.read_affine("attn.Wo"), head_count)
        block_input = normalize(rows, layer.read_affine("attn_norm")) if index else rows
        block_output = apply_attention(layers, block_input, attention_weights, attend, output_rows)
        rows = ops.add(slice_rows(rows, output_rows), block_output)

        up, gate = layer.read_affine("mlp.Wi").split_outputs(2)
        block_input = normalize(rows, layer.read_affine("mlp_norm"))
        down = layer.read_affine("mlp.Wo")
        block_output = apply_feed_forward(layers, block_input, up, down, config["hidden_activation"], gate.weight)
        rows = ops.add(rows, block_output)
    return ov.Model([normalize_rows(normalize(rows, weights.read_affine("final_norm")))], inputs)


def build_roberta_classifier_graph(weights: Weights, config: ModelConfig, layers: Int8Layers, max_tokens: int) -> Any:
    """Build the graph from a sequence's token embeddings to its logit. The model must have one token type."""
    inputs = create_text_inputs(_DYNAMIC, config["hidden_size"])
    token_embeddings, _, attention_mask = inputs
    head_count = config["num_attention_heads"]
    normalize = partial(apply_layer_norm, epsilon=config["layer_norm_eps"])
    score_offsets = reshape(build_padding_offsets(attention_mask), 1, 1, 1, -1)
    attend = partial(attend_globally, head_count=head_count, score_offsets=score_offsets)

    embeddings = weights.select_module("roberta.embeddings")
    first_position = config["pad_token_id"] + 1
    position_table = embeddings.read_tensor("position_embeddings.weight")[first_position:][:max_tokens]
    (type_embedding,) = embeddings.read_tensor("token_type_embeddings.weight")
    rows = reshape(token_embeddings, -1, config["hidden_size"])
    rows = ops.add(rows, take_table_rows(position_table + type_embedding, count_rows(rows)))
    rows = normalize(rows, embeddings.read_affine("LayerNorm"))

    layer_count = config["num_hidden_layers"]
    for index in range(layer_count):
        layer = weights.select_module(f"roberta.encoder.layer.{index}")
        output_rows = _FIRST_ROW if index == layer_count - 1 else _ALL_ROWS
        query, key, value = (layer.read_affine(f"attention.self.{name}") for name in ("query", "key", "value"))
        attention_weights = AttentionWeights(query, key, value, layer.read_affine("attention.output.dense"), head_count)
        block_output = apply_attention(layers, rows, attention_weights, attend, output_rows)
        rows = ops.add(slice_rows(rows, output_rows), block_output)
        rows = normalize(rows, layer.read_affine("attention.output.LayerNorm"))

        up = layer.read_affine("intermediate.dense")
        block_output = apply_feed_forward(layers, rows, up, layer.read_affine("output.dense"), config["hidden_act"])
        rows = normalize(ops.add(rows, block_output), layer.read_affine("output.LayerNorm"))

    pooled_row = ops.tanh(apply_float_linear(rows, weights.read_affine("classifier.dense")))
    return ov.Model([apply_float_linear(pooled_row, weights.read_affine("classifier.out_proj"))], inputs)


class _RotaryEmbedding:
    """Rotary position embeddings for up to `max_tokens` positions, with the base frequency `theta`."""

    def __init__(self, theta: float, head_size: int, max_tokens: int) -> None:
        frequencies = theta ** (-np.arange(0, head_size, 2) / head_size)
        angles = np.tile(np.outer(np.arange(max_tokens), frequencies), 2)[:, None]
        self._cosines = np.cos(angles)
        self._sines = np.sin(angles)
        self._head_size = head_size
        # One small product maps a head's halves (x, y) to (-y, x), and is faster than slicing and concatenating.
        self._quarter_turn = np.kron([[0, 1], [-1, 0]], np.eye(head_size // 2))

    def wrap_attention(self, attend: Attend) -> Attend:
        """Return `attend` with the embeddings applied to its queries and keys."""
        return lambda queries, keys, values: attend(self._rotate_rows(queries), self._rotate_rows(keys), values)

    def _rotate_rows(self, rows: Node) -> Node:
        width = get_width(rows)
        head_shape = (-1, width // self._head_size, self._head_size)
        turned_rows = ops.matmul(reshape(rows, -1, self._head_size), create_constant(self._quarter_turn), False, False)
        row_count = count_rows(rows)
        cosine_terms = ops.multiply(reshape(rows, *head_shape), take_table_rows(self._cosines, row_count))
        sine_terms = ops.multiply(reshape(turned_rows, *head_shape), take_table_rows(self._sines, row_count))
        return reshape(ops.add(cosine_terms, sine_terms), -1, width)


def _list_needed_rows(is_global: list[bool], radius: int) -> list[slice]:
    """Return, for each layer, the rows of its output that can affect the last layer's first row."""
    needed_rows = []
    rows = _FIRST_ROW
    for is_global_layer in reversed(is_global):
        needed_rows.append(rows)
        rows = _ALL_ROWS if is_global_layer or rows == _ALL_ROWS else slice(rows.stop + radius)
    return needed_rows[::-1]
