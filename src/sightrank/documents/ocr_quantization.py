"""Quantizes the layers of a convolutional OpenVINO graph to int8, with input ranges that are measured on samples.

`runtime` quantizes each token dynamically. A pixel has too few channels to repay that, whereas a static quantization
fuses into the preceding convolution.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sightrank._util.openvino import ov

_MAX_CODE = 255
_SYMMETRIC_ZERO_CODE = 128
# Without VNNI, x86 adds pairs of products in 16 bits, which full-range weights overflow.
_WEIGHT_LEVELS = 63
_MIN_WEIGHT_MAGNITUDE = 1e-12  # avoids a scale of 0 for an all-zero filter
_MIN_RELATIVE_SPAN = 1e-3  # likewise, for a channel that the samples never activate
_GELU_LOWER_BOUND = -0.2  # an input above it is the output of a ReLU or a GELU, and needs no headroom below

_COLOR_CHANNEL_COUNT = 3
_MIN_CONVOLUTION_WEIGHTS = 1000  # a smaller layer gains less than its quantization costs
_MIN_MATRIX_WEIGHTS = 1_000_000

type _Range = tuple[np.ndarray, np.ndarray]  # each channel's minimum and maximum


@dataclass(frozen=True)
class _Layer:
    """A convolution or a matrix product with constant weights.

    Attributes:
        node: The OpenVINO operation.
        channel_axis: The channels' axis in its input and its output.
        weight_input_axis: The input channels' axis in its weights.
        weight_output_axis: The output channels' axis in its weights.
        is_padded: Whether it pads its input with zeros.
    """

    node: Any
    channel_axis: int
    weight_input_axis: int
    weight_output_axis: int
    is_padded: bool

    @property
    def rank(self) -> int:
        """The number of axes of its input and its output."""
        return len(self.node.get_output_partial_shape(0))


def quantize_layers(graph: Any, samples: Iterable[np.ndarray]) -> None:
    """Quantize the expensive layers of `graph` in place, for inputs that resemble `samples`."""
    layers = [layer for layer in map(_describe_expensive_layer, graph.get_ordered_ops()) if layer]
    input_ranges = _measure_input_ranges(graph, layers, samples)
    for layer, input_range in zip(layers, input_ranges, strict=True):
        _quantize_layer(layer, input_range)
    graph.validate_nodes_and_infer_types()


def _describe_expensive_layer(node: Any) -> _Layer | None:
    """Return None unless `node` is a large layer whose input is neither the image nor pooled over the image."""
    if node.get_type_name() not in ("Convolution", "MatMul"):
        return None
    weights = _read_weights(node)
    if weights is None or node.get_output_partial_shape(0).is_static:
        return None

    if node.get_type_name() == "MatMul":
        is_expensive = weights.size >= _MIN_MATRIX_WEIGHTS and not node.get_transpose_b()
        return _Layer(node, -1, weight_input_axis=0, weight_output_axis=1, is_padded=False) if is_expensive else None

    if weights.size < _MIN_CONVOLUTION_WEIGHTS or weights.shape[1] == _COLOR_CHANNEL_COUNT:
        return None
    return _Layer(node, 1, weight_input_axis=1, weight_output_axis=0, is_padded=max(weights.shape[2:]) > 1)


def _read_weights(node: Any) -> np.ndarray | None:
    """Return the second input of `node`, or None if that is not constant."""
    source = node.input_value(1).get_node()
    while source.get_type_name() == "Identity":
        source = source.input_value(0).get_node()
    return np.array(source.data, np.float32) if source.get_type_name() == "Constant" else None


def _measure_input_ranges(graph: Any, layers: Sequence[_Layer], samples: Iterable[np.ndarray]) -> list[_Range]:
    """Return the range of each layer's input over `samples`, extended to include 0."""
    measuring_graph = ov.Model([layer.node.input_value(0) for layer in layers], graph.get_parameters()).clone()
    properties = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}
    request = ov.Core().compile_model(measuring_graph, "CPU", properties).create_infer_request()

    ranges: list[_Range] = [(np.zeros(1, np.float32), np.zeros(1, np.float32))] * len(layers)
    for sample in samples:
        request.infer([sample], share_inputs=True, share_outputs=True)
        for index, layer in enumerate(layers):
            values = request.get_output_tensor(index).data
            other_axes = tuple(np.delete(np.arange(layer.rank), layer.channel_axis))
            low, high = ranges[index]
            ranges[index] = np.minimum(low, values.min(other_axes)), np.maximum(high, values.max(other_axes))
    return ranges


def _add_headroom(measured_range: _Range) -> _Range:
    """Widen each channel's span to its geometric mean with the widest span.

    This shares the channels' imbalance between activations and weights (SmoothQuant), and avoids clipping a channel
    that another script activates more than the samples do.
    """
    low, high = measured_range
    spans = high - low
    widened_spans = np.sqrt(np.maximum(spans, _MIN_RELATIVE_SPAN * spans.max()) * spans.max())
    if low.min() < _GELU_LOWER_BOUND:
        low = low - (widened_spans - spans) / 2
    return low, low + widened_spans


def _quantize_layer(layer: _Layer, measured_range: _Range) -> None:
    """Map each input channel's range to 256 codes, and fold that map's inverse into the weights and a bias."""
    low, high = _add_headroom(measured_range)
    min_code = 0
    if layer.is_padded and low.any():  # the padding is the code 0, which must stand for the value 0
        high = np.maximum(high, -low)
        low = -high * (_SYMMETRIC_ZERO_CODE / (_MAX_CODE - _SYMMETRIC_ZERO_CODE))
        min_code = -_SYMMETRIC_ZERO_CODE
    steps = (high - low) / _MAX_CODE
    low_in_steps = np.round(low / steps)

    _quantize_input(layer, steps, low_in_steps, min_code)
    quantized_weights = _quantize_weights(layer, steps)

    code_offsets = low_in_steps - min_code
    if code_offsets.any():
        products = quantized_weights * _align_to_axis(code_offsets, layer.weight_input_axis, quantized_weights.ndim)
        _add_bias(layer, products.sum(axis=layer.weight_input_axis).ravel())


def _quantize_input(layer: _Layer, steps: np.ndarray, low_in_steps: np.ndarray, min_code: int) -> None:
    """Round the input to codes, where `min_code` stands for `low_in_steps * steps`."""
    values = layer.node.input_value(0)
    aligned_steps = _align_to_axis(steps, layer.channel_axis, layer.rank)
    low = _align_to_axis(low_in_steps * steps, layer.channel_axis, layer.rank)
    high = low + _MAX_CODE * aligned_steps
    if layer.channel_axis != 1:  # the CPU's FakeQuantize has a range for each channel only along that axis
        values = ov.opset13.divide(ov.opset13.subtract(values, low), aligned_steps)
        low, high = np.array([0, _MAX_CODE], np.float32)

    min_output, max_output = np.array([min_code, min_code + _MAX_CODE], np.float32)
    codes = ov.opset13.fake_quantize(values, low, high, min_output, max_output, _MAX_CODE + 1)
    layer.node.input(0).replace_source_output(codes.output(0))


def _quantize_weights(layer: _Layer, input_steps: np.ndarray) -> np.ndarray:
    """Replace the weights by int8 ones for inputs in units of `input_steps`, and return their dequantized values."""
    weights = _read_weights(layer.node)
    assert weights is not None
    weights *= _align_to_axis(input_steps, layer.weight_input_axis, weights.ndim)

    filter_axes = tuple(axis for axis in range(weights.ndim) if axis != layer.weight_output_axis)
    max_magnitudes = np.abs(weights).max(axis=filter_axes, keepdims=True)
    scales = np.maximum(max_magnitudes, _MIN_WEIGHT_MAGNITUDE) / _WEIGHT_LEVELS
    codes = np.round(weights / scales).astype(np.int8)

    float_codes = ov.opset13.convert(ov.opset13.constant(codes), "f32")
    layer.node.input(1).replace_source_output(ov.opset13.multiply(float_codes, scales).output(0))
    quantized_weights: np.ndarray = codes * scales
    return quantized_weights


def _add_bias(layer: _Layer, bias: np.ndarray) -> None:
    consumers = layer.node.output(0).get_target_inputs()
    biased_output = ov.opset13.add(layer.node, _align_to_axis(bias, layer.channel_axis, layer.rank)).output(0)
    for consumer in consumers:
        consumer.replace_source_output(biased_output)


def _align_to_axis(vector: np.ndarray, axis: int, rank: int) -> np.ndarray:
    """Reshape `vector` so that it broadcasts along `axis` of an array with `rank` axes."""
    shape = [1] * rank
    shape[axis] = -1
    return vector.reshape(shape)
