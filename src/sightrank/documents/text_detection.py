"""Estimates how much text an image shows, and whether its colors are flat like a document's.

The estimates take a few milliseconds, so that OCR, which is far slower, runs only where it will find text.
"""

from collections.abc import Iterable, Sequence

import cv2
import numpy as np
from PIL import Image

from sightrank._util.threads import get_thread_count
from sightrank.documents.extracted_text import Box

MAX_SIDE = 1024  # of the images that the sizes below, which are in pixels, assume

_MASK_PADDING = 2

_FLATNESS_SAMPLE_SIDE = 256
_COLOR_LEVELS = 16  # in each channel, after quantization
_DOMINANT_COLOR_COUNT = 6
_MIN_DOMINANT_COLOR_FRACTION = 0.6

_MIN_LINE_HEIGHT = 5
_MAX_LINE_HEIGHT = 48
_LARGE_TEXT_SCALE = 0.25  # a second pass at this scale finds taller lines
_MIN_SIDE_FOR_SECOND_PASS = 32
_MIN_EDGE_CONTRAST = 24  # in gray levels
_MIN_RULE_LENGTH = _MAX_LINE_HEIGHT + 12

_SMOOTHING_WIDTH = 7
_MIN_WORD_ASPECT_RATIO = 1.5
_MIN_WORD_FILL_FRACTION = 0.3
_MIN_WORD_CONTRAST = 2 * _MIN_EDGE_CONTRAST
_MAX_BACKGROUND_DEVIATION = 0.1  # as a fraction of the word's contrast
_MIN_WORD_STROKES = 4
_STROKES_PER_LETTER = 1.5
_MAX_LETTERS_PER_LINE_HEIGHT = 2.2


def limit_opencv_threads() -> None:
    """Shrink OpenCV's process-wide thread pool to the process's thread count. An application's lower setting stays."""
    thread_count = get_thread_count()
    if cv2.getNumThreads() > thread_count:
        cv2.setNumThreads(thread_count)


def build_box_mask(shape: tuple[int, ...], boxes: Iterable[Box]) -> np.ndarray:
    """Return a boolean array that is true inside `boxes`, each padded by `_MASK_PADDING` pixels."""
    height, width = shape[:2]
    mask = np.zeros((height, width), bool)
    for left, top, right, bottom in boxes:
        rows = slice(max(0, int(top * height) - _MASK_PADDING), int(bottom * height) + _MASK_PADDING + 1)
        columns = slice(max(0, int(left * width) - _MASK_PADDING), int(right * width) + _MASK_PADDING + 1)
        mask[rows, columns] = True
    return mask


def has_flat_colors(image: Image.Image) -> bool:
    """Return whether a few colors cover most of `image`, as on a document, a screenshot or a chart."""
    reduction_factor = max(1, max(image.size) // _FLATNESS_SAMPLE_SIDE)
    sample = np.asarray(image.reduce(reduction_factor))
    height, width = sample.shape[:2]

    quantized_colors = (sample // (256 // _COLOR_LEVELS)).reshape(-1, 3).astype(np.intp)
    color_indices = quantized_colors @ [_COLOR_LEVELS**2, _COLOR_LEVELS, 1]
    histogram = np.bincount(color_indices, minlength=_COLOR_LEVELS**3)
    dominant_pixel_count = np.sort(histogram)[-_DOMINANT_COLOR_COUNT:].sum()
    return bool(dominant_pixel_count >= _MIN_DOMINANT_COLOR_FRACTION * height * width)


def estimate_letter_count(image: Image.Image, excluded_boxes: Sequence[Box] = ()) -> float:
    """Estimate the number of letters outside `excluded_boxes`, in horizontal or vertical lines."""
    limit_opencv_threads()
    grayscale = np.asarray(image.convert("L"))
    pyramid = [grayscale]
    if min(grayscale.shape) >= _MIN_SIDE_FOR_SECOND_PASS:
        scale = _LARGE_TEXT_SCALE
        pyramid.append(cv2.resize(grayscale, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA))

    letter_count = 0.0
    for level in pyramid:
        edge_mask = _detect_edges(level, excluded_boxes)
        horizontal_count = _count_letters_in_rows(level, edge_mask)
        vertical_count = _count_letters_in_rows(level.T, np.ascontiguousarray(edge_mask.T))
        letter_count = max(letter_count, horizontal_count, vertical_count)
    return letter_count


def _detect_edges(grayscale: np.ndarray, excluded_boxes: Sequence[Box]) -> np.ndarray:
    """Return a mask of the high-contrast edges outside `excluded_boxes`, without long straight lines."""
    gradient = np.asarray(cv2.morphologyEx(grayscale, cv2.MORPH_GRADIENT, np.ones((2, 2), np.uint8)))
    is_excluded = build_box_mask(grayscale.shape, excluded_boxes)
    edge_mask: np.ndarray = ((gradient > _MIN_EDGE_CONTRAST) & ~is_excluded).astype(np.uint8)

    # A table's rules would join all its cells into one connected component.
    for kernel_shape in ((1, _MIN_RULE_LENGTH), (_MIN_RULE_LENGTH, 1)):
        rule_mask = cv2.morphologyEx(edge_mask, cv2.MORPH_OPEN, np.ones(kernel_shape, np.uint8))
        edge_mask &= ~rule_mask
    return edge_mask


def _count_letters_in_rows(grayscale: np.ndarray, edge_mask: np.ndarray) -> float:
    """Join edges into words by run-length smoothing, and add up the letters of the word-shaped components."""
    word_mask = cv2.morphologyEx(edge_mask, cv2.MORPH_CLOSE, np.ones((1, _SMOOTHING_WIDTH), np.uint8))
    _, _, statistics, _ = cv2.connectedComponentsWithStatsWithAlgorithm(word_mask, 8, cv2.CV_32S, cv2.CCL_BBDT)
    components = statistics[1:]  # the first one is the background

    _, _, widths, heights, areas = components.T
    has_line_height = (heights >= _MIN_LINE_HEIGHT) & (heights <= _MAX_LINE_HEIGHT)
    is_wide = widths >= _MIN_WORD_ASPECT_RATIO * heights
    is_filled = areas >= _MIN_WORD_FILL_FRACTION * widths * heights

    letter_count = 0.0
    for left, top, width, height, _ in components[has_line_height & is_wide & is_filled].tolist():
        crop = grayscale[max(0, top - 1) : top + height + 1, left : left + width].astype(np.int16)
        letter_count += _count_letters_in_word(crop, width, height)
    return letter_count


def _count_letters_in_word(crop: np.ndarray, width: int, height: int) -> float:
    """Estimate the letters in `crop`, which has a margin row above and below the word's `width` by `height` pixels.

    The result is 0 unless it shows many strokes on a uniform background.
    """
    margins = np.sort(crop[[0, -1]], axis=None)
    background = (int(margins[width - 1]) + int(margins[width])) / 2  # np.median takes longer than all the rest
    contrast = max(int(crop.max()) - background, background - int(crop.min()))
    if contrast < _MIN_WORD_CONTRAST:
        return 0.0
    if np.abs(margins - background).mean() > _MAX_BACKGROUND_DEVIATION * contrast:
        return 0.0

    deviation = np.abs(crop - background)
    transitions_per_row = np.count_nonzero(np.diff(deviation > contrast / 2, axis=1), axis=1)
    stroke_count = float(transitions_per_row.max()) / 2
    if stroke_count < max(_MIN_WORD_STROKES, width / height):
        return 0.0
    return min(stroke_count / _STROKES_PER_LETTER, _MAX_LETTERS_PER_LINE_HEIGHT * width / height)
