"""Compiles RapidOCR's two ONNX models for this CPU: the detector of lines, and the recognizer of a line's text."""

import io
import json
import string
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from sightrank._util.openvino import ov
from sightrank.documents.ocr_quantization import quantize_layers

_PIXEL_MIDPOINT = 127.5  # both models take values from -1 to 1

# The calibration samples
_LINE_COUNT = 24
_LINE_SIZE = (448, 32)
_PAGE_COUNT = 4
_PAGE_SIZE = (384, 384)
_COLOR_PAIRS = (("black", "white"), ("white", "navy"), ("black", "white"), ("darkred", "khaki"))  # text, background
_CHARACTERS = list(3 * string.ascii_lowercase + string.ascii_uppercase + string.digits + ".,-%()$:/" + 20 * " ")


def export_models(detector_path: Path, recognizer_path: Path, *, use_int8: bool) -> dict[str, bytes]:
    """Return the contents of detector.blob, recognizer.blob and alphabet.json, by file name.

    Both graphs take one BGR image of uint8, shaped (1, height, width, 3), and return logits. The detector has one for
    each pixel's being text. The recognizer's are shaped (1, frames, alphabet), where class 0 is CTC's blank.
    """
    core = ov.Core()
    detector = _adapt_input_and_output(core.read_model(detector_path))
    recognizer = core.read_model(recognizer_path)
    characters = recognizer.get_rt_info()["framework"]["character"].value.splitlines()
    _pool_over_any_height(recognizer)
    recognizer = _adapt_input_and_output(recognizer)

    if use_int8:
        quantize_layers(detector, _draw_page_samples())
        quantize_layers(recognizer, _draw_line_samples())
    return {
        "detector.blob": _compile_graph(core, detector),
        "recognizer.blob": _compile_graph(core, recognizer),
        "alphabet.json": json.dumps(["", *characters, " "]).encode(),
    }


def _adapt_input_and_output(graph: Any) -> Any:
    """Normalize the pixels inside `graph`, and drop its final sigmoid or softmax, which few of the outputs need."""
    pixels = ov.opset13.parameter([1, -1, -1, 3], np.uint8)
    values = ov.opset13.multiply(ov.opset13.convert(pixels, "f32"), np.array(1 / _PIXEL_MIDPOINT, np.float32))
    values = ov.opset13.subtract(values, np.array(1, np.float32))
    (parameter,) = graph.get_parameters()
    parameter.output(0).replace(ov.opset13.transpose(values, np.array([0, 3, 1, 2])).output(0))

    (result,) = graph.get_results()
    activation = result.input_value(0).get_node()
    adapted_graph = ov.Model([activation.input_value(0)], [pixels])
    adapted_graph.validate_nodes_and_infer_types()
    return adapted_graph


def _pool_over_any_height(recognizer: Any) -> None:
    """Make the pooling that turns the feature map into frames average all rows. It assumes a line of 48 pixels."""
    (pooling,) = [node for node in recognizer.get_ordered_ops() if node.get_type_name() == "AvgPool"]
    _, kernel_width = pooling.get_kernel()
    column_means = ov.opset13.reduce_mean(pooling.input_value(0), np.array([2]), keep_dims=True)
    frames = ov.opset13.avg_pool(column_means, [1, kernel_width], [0, 0], [0, 0], [1, kernel_width], exclude_pad=True)
    pooling.output(0).replace(frames.output(0))


def _compile_graph(core: Any, graph: Any) -> bytes:
    # OpenVINO's default precision is float16 on ARM and bfloat16 on some x86 CPUs, which may lose text.
    compiled_graph = core.compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    blob: io.BytesIO = compiled_graph.export_model()
    return blob.getvalue()


def _draw_line_samples() -> Iterator[np.ndarray]:
    generator = np.random.default_rng(0)
    _, height = _LINE_SIZE
    for index in range(_LINE_COUNT):
        font_size = int(generator.integers(int(height * 0.65), height))
        yield _draw_sample(_LINE_SIZE, [font_size], index, generator)


def _draw_page_samples() -> Iterator[np.ndarray]:
    generator = np.random.default_rng(0)
    for index in range(_PAGE_COUNT):
        yield _draw_sample(_PAGE_SIZE, [8, 9, 10, 12, 12, 16, 24, 40, 72], index, generator)


def _draw_sample(
    size: tuple[int, int], font_sizes: list[int], index: int, generator: np.random.Generator
) -> np.ndarray:
    """Draw a line of random characters in each font size. `index` selects the colors, the weight and the blur."""
    text_color, background_color = _COLOR_PAIRS[index % len(_COLOR_PAIRS)]
    image = Image.new("RGB", size, background_color)
    top = 0.0
    for font_size in font_sizes:
        text = "".join(generator.choice(_CHARACTERS, size[0] // font_size * 2))
        font = ImageFont.load_default(font_size)
        stroke_width = font_size // 24 if index % 3 == 1 else 0
        ImageDraw.Draw(image).text((4, top), text, text_color, font, stroke_width=stroke_width)
        top += 1.6 * font_size

    if index % 3 == 2:
        image = image.filter(ImageFilter.GaussianBlur(font_sizes[0] / 24))
    return np.array(image)[None]
