"""The graphs of SigLIP's text and vision encoders."""

from functools import partial
from typing import Any

import numpy as np

from sightrank._util.openvino import ov
from sightrank.encoders.native.attention import AttentionWeights, apply_attention, apply_feed_forward, attend_globally
from sightrank.encoders.native.layers import (
    Int8Layers,
    Node,
    apply_activation,
    apply_float_linear,
    apply_layer_norm,
    create_constant,
    get_width,
    normalize_rows,
    ops,
    reshape,
    slice_rows,
    transpose,
)
from sightrank.encoders.native.text_models import ModelConfig, create_text_inputs
from sightrank.encoders.native.weights import Weights

# transformers' defaults for both encoders. A config.json omits the values that equal them.
_DEFAULT_CONFIG = {
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
_MAX_PIXEL_VALUE = 255


def build_siglip_text_graph(weights: Weights, config: ModelConfig, layers: Int8Layers) -> Any:
    """Build the graph from token embeddings to a unit-length embedding. SigLIP attends to its padding too."""
    config = _DEFAULT_CONFIG | config["text_config"]
    weights = weights.select_module("text_model")
    position_table = weights.read_tensor("embeddings.position_embedding.weight")
    token_count, width = position_table.shape
    inputs = create_text_inputs(token_count, width)

    rows = ops.add(reshape(inputs[0], token_count, width), create_constant(position_table))
    last_row = _apply_encoder(weights, config, layers, rows, output_rows=slice(-1, None))
    last_row = apply_layer_norm(last_row, weights.read_affine("final_layer_norm"), config["layer_norm_eps"])
    return ov.Model([normalize_rows(apply_float_linear(last_row, weights.read_affine("head")))], inputs)


def build_siglip_vision_graph(
    weights: Weights, config: ModelConfig, layers: Int8Layers, image_size: int, processor_settings: ModelConfig
) -> Any:
    """Build the graph from a square uint8 image, in NHWC layout, to a unit-length embedding."""
    config = _DEFAULT_CONFIG | config["vision_config"]
    weights = weights.select_module("vision_model")
    image = ops.parameter([1, image_size, image_size, 3], np.uint8)
    pixel_mean = _MAX_PIXEL_VALUE * np.array(processor_settings["image_mean"])
    pixel_std = _MAX_PIXEL_VALUE * np.array(processor_settings["image_std"])
    pixels = ops.subtract(ops.convert(image, "f32"), create_constant(pixel_mean))
    pixels = ops.multiply(pixels, create_constant(1 / pixel_std))

    kernel = weights.read_tensor("embeddings.patch_embedding.weight")
    width, _, *patch_shape = kernel.shape
    channels = transpose(pixels, 0, 3, 1, 2)
    patches = ops.convolution(channels, create_constant(kernel), patch_shape, [0, 0], [0, 0], [1, 1])
    patch_bias = weights.read_tensor("embeddings.patch_embedding.bias")
    position_table = weights.read_tensor("embeddings.position_embedding.weight")
    rows = ops.add(reshape(transpose(patches, 0, 2, 3, 1), -1, width), create_constant(position_table + patch_bias))

    rows = _apply_encoder(weights, config, layers, rows, output_rows=slice(None))
    rows = apply_layer_norm(rows, weights.read_affine("post_layernorm"), config["layer_norm_eps"])
    return ov.Model([normalize_rows(_apply_pooling_head(weights.select_module("head"), config, rows))], [image])


def _apply_encoder(weights: Weights, config: ModelConfig, layers: Int8Layers, rows: Node, output_rows: slice) -> Node:
    head_count = config["num_attention_heads"]
    attend = partial(attend_globally, head_count=head_count, score_offsets=None)
    normalize = partial(apply_layer_norm, epsilon=config["layer_norm_eps"])

    layer_count = config["num_hidden_layers"]
    for index in range(layer_count):
        layer = weights.select_module(f"encoder.layers.{index}")
        layer_rows = output_rows if index == layer_count - 1 else slice(None)
        query, key, value, output = (layer.read_affine(f"self_attn.{name}_proj") for name in ("q", "k", "v", "out"))
        attention_weights = AttentionWeights(query, key, value, output, head_count)
        block_input = normalize(rows, layer.read_affine("layer_norm1"))
        block_output = apply_attention(layers, block_input, attention_weights, attend, layer_rows)
        rows = ops.add(slice_rows(rows, layer_rows), block_output)

        block_input = normalize(rows, layer.read_affine("layer_norm2"))
        up = layer.read_affine("mlp.fc1")
        down = layer.read_affine("mlp.fc2")
        rows = ops.add(rows, apply_feed_forward(layers, block_input, up, down, config["hidden_act"]))
    return rows


def _apply_pooling_head(head: Weights, config: ModelConfig, rows: Node) -> Node:
    """Pool by attention with a learned query, in float32, because its error would reach the output directly.

    The query is constant, so the rows need no key or value projection: the keys' weights are multiplied by the query,
    and the values' weights are applied after pooling. The keys' bias adds the same to every score.
    """
    width = get_width(rows)
    head_count = config["num_attention_heads"]
    head_size = width // head_count
    query_weight, key_weight, value_weight = np.split(head.read_tensor("attention.in_proj_weight"), 3)
    query_bias, _, value_bias = np.split(head.read_tensor("attention.in_proj_bias"), 3)
    query = (query_weight @ head.read_tensor("probe").ravel() + query_bias) * head_size**-0.5
    score_weight = (query[:, None] * key_weight).reshape(head_count, head_size, width).sum(1)

    probabilities = ops.softmax(ops.matmul(create_constant(score_weight), rows, False, True), 1)
    pooled_rows = reshape(ops.matmul(probabilities, rows, False, False), head_count, 1, width)
    head_outputs = ops.matmul(pooled_rows, create_constant(value_weight.reshape(head_count, -1, width)), False, True)
    row = ops.add(reshape(head_outputs, 1, width), create_constant(value_bias))
    row = apply_float_linear(row, head.read_affine("attention.out_proj"))

    block_input = apply_layer_norm(row, head.read_affine("layernorm"), config["layer_norm_eps"])
    activations = apply_activation(apply_float_linear(block_input, head.read_affine("mlp.fc1")), config["hidden_act"])
    return ops.add(row, apply_float_linear(activations, head.read_affine("mlp.fc2")))
