"""Finds the lines of text in an image with a DBNet detector, and crops them for the recognizer."""

from dataclasses import dataclass

import cv2
import numpy as np

from sightrank.documents.extracted_text import Box
from sightrank.documents.ocr_model import OcrModel

# The detector's input, in pixels
_MAX_INPUT_SIDE = 960
# The kernels for a new shape cost half as much as a page does, so the sides are rounded up. The network needs 32.
_INPUT_SIDE_STEP = 96
_CONTENT_MARGIN = 16
_MIN_CONTENT_CONTRAST = 12  # in levels of any color channel

# The postprocessing that the detector was trained for
_MIN_TEXT_LOGIT = -0.85  # a probability of 0.3
_MIN_MEAN_PROBABILITY = 0.5
_MIN_CORE_THICKNESS = 3  # in the detector's pixels
_EXPANSION_RATIO = 1.6  # the detector marks a line's core, which is shrunk by this times its area over its perimeter
_MAX_LINE_COUNT = 1000

_MIN_CROP_SIDE = 4  # in pixels
_MIN_VERTICAL_ASPECT_RATIO = 1.5
_MIN_ROW_DISTANCE = 10  # in pixels; lines whose tops are closer are read from left to right
_MAX_EXCLUDED_FRACTION = 0.7  # a line that overlaps the excluded boxes by this much is skipped


@dataclass(frozen=True)
class DetectedLine:
    """The box and the pixels of a line. The crop of a vertical line is rotated counterclockwise."""

    box: Box
    crop: np.ndarray

    @property
    def length(self) -> float:
        """The crop's width, in line heights."""
        height, width = self.crop.shape[:2]
        return float(width / height)


def detect_lines(model: OcrModel, pixels: np.ndarray, exclusion_mask: np.ndarray) -> list[DetectedLine]:
    """Return the lines of the BGR image `pixels` in reading order, without those that `exclusion_mask` covers."""
    height, width = pixels.shape[:2]
    lines = []
    for corners in _sort_in_reading_order(_detect_corners(model, pixels, exclusion_mask)):
        left, top = corners.min(axis=0).astype(int).tolist()
        right, bottom = corners.max(axis=0).astype(int).tolist()
        # The detector pads each line, so only the middle third of its box contains the glyphs.
        padding = min(right - left, bottom - top) // 3
        line_mask = exclusion_mask[top + padding : bottom - padding + 1, left + padding : right - padding + 1]
        if min(_measure_sides(corners)) >= _MIN_CROP_SIDE and line_mask.mean() < _MAX_EXCLUDED_FRACTION:
            box = (left / width, top / height, right / width, bottom / height)
            lines.append(DetectedLine(box, _crop_line(pixels, corners)))
    return lines


def _detect_corners(model: OcrModel, pixels: np.ndarray, exclusion_mask: np.ndarray) -> list[np.ndarray]:
    """Return each line's four corners in `pixels`, clockwise from the top left."""
    size = np.array(pixels.shape[1::-1])
    scaled_size = np.maximum(1, np.round(size * min(1, _MAX_INPUT_SIDE / size.max()))).astype(int)
    scaled_pixels = cv2.resize(pixels, scaled_size.tolist())
    scaled_mask = cv2.resize(exclusion_mask.astype(np.uint8), scaled_size.tolist(), interpolation=cv2.INTER_NEAREST)

    left, top, width, height = _find_content_rectangle(scaled_pixels, scaled_mask)
    if not width:
        return []

    content = scaled_pixels[top : top + height, left : left + width]
    logits = model.compute_text_logits(_pad_to_input_shape(content))[:height, :width]
    return [
        np.clip(np.round((corners + np.array([left, top])) * size / scaled_size), 0, size - 1).astype(np.float32)
        for corners in _trace_lines(logits)
    ]


def _find_content_rectangle(pixels: np.ndarray, exclusion_mask: np.ndarray) -> tuple[int, int, int, int]:
    """Return the left, top, width and height of the area with edges outside `exclusion_mask`, with a margin."""
    gradient = cv2.morphologyEx(pixels, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    is_smooth = cv2.inRange(gradient, (0, 0, 0), (_MIN_CONTENT_CONTRAST,) * 3)
    is_content = (is_smooth == 0) & (exclusion_mask == 0)
    left, top, width, height = cv2.boundingRect(is_content.astype(np.uint8))
    if not width:
        return 0, 0, 0, 0

    right = min(pixels.shape[1], left + width + _CONTENT_MARGIN)
    bottom = min(pixels.shape[0], top + height + _CONTENT_MARGIN)
    left = max(0, left - _CONTENT_MARGIN)
    top = max(0, top - _CONTENT_MARGIN)
    return left, top, right - left, bottom - top


def _pad_to_input_shape(pixels: np.ndarray) -> np.ndarray:
    """Extend `pixels` to the right and below, in the median color of those two edges."""
    height, width = pixels.shape[:2]
    color = np.median(np.concatenate([pixels[-1], pixels[:, -1]]), axis=0).tolist()
    padded_pixels: np.ndarray = cv2.copyMakeBorder(
        pixels, 0, -height % _INPUT_SIDE_STEP, 0, -width % _INPUT_SIDE_STEP, cv2.BORDER_CONSTANT, value=color
    )
    return padded_pixels


def _trace_lines(logits: np.ndarray) -> list[np.ndarray]:
    """Fit a rotated rectangle to each confident region of `logits`, and expand it from the line's core to the line."""
    is_text = cv2.dilate((logits > _MIN_TEXT_LOGIT).astype(np.uint8), np.ones((2, 2), np.uint8))
    contours, _ = cv2.findContours(is_text, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    probabilities = (1 + np.tanh(logits / 2)) / 2  # the sigmoid, without overflow

    lines = []
    for contour in contours[:_MAX_LINE_COUNT]:
        center, (width, height), angle = core = cv2.minAreaRect(contour)
        if min(width, height) < _MIN_CORE_THICKNESS:
            continue
        if _compute_mean_inside(probabilities, cv2.boxPoints(core)) >= _MIN_MEAN_PROBABILITY:
            growth = _EXPANSION_RATIO * width * height / (width + height)
            lines.append(_order_clockwise(cv2.boxPoints((center, (width + growth, height + growth), angle))))
    return lines


def _compute_mean_inside(values: np.ndarray, corners: np.ndarray) -> float:
    polygon = corners.astype(np.int32)
    left, top = np.maximum(0, polygon.min(axis=0)).tolist()
    right, bottom = polygon.max(axis=0).tolist()
    window = values[top : bottom + 1, left : right + 1]
    mask = cv2.fillPoly(np.zeros(window.shape, np.uint8), [polygon], 1, offset=(-left, -top))
    return float(cv2.mean(window, mask)[0])


def _order_clockwise(corners: np.ndarray) -> np.ndarray:
    points = sorted(corners.tolist())
    top_left, bottom_left = sorted(points[:2], key=lambda point: point[1])
    top_right, bottom_right = sorted(points[2:], key=lambda point: point[1])
    return np.array([top_left, top_right, bottom_right, bottom_left])


def _sort_in_reading_order(lines: list[np.ndarray]) -> list[np.ndarray]:
    """Group `lines` into rows by their top left corners, and sort each row from left to right."""
    lines = sorted(lines, key=lambda corners: corners[0, 1])
    lefts, tops = np.array([corners[0] for corners in lines]).reshape(-1, 2).T
    row_indices = np.cumsum(np.diff(tops, prepend=tops[:1]) >= _MIN_ROW_DISTANCE)
    return [lines[index] for index in np.lexsort((lefts, row_indices))]


def _measure_sides(corners: np.ndarray) -> tuple[int, int]:
    """Return the width and the height of a quadrilateral, each by the longer of its two sides."""
    top, right, bottom, left = np.linalg.norm(corners - np.roll(corners, -1, axis=0), axis=1)
    return int(max(top, bottom)), int(max(left, right))


def _crop_line(pixels: np.ndarray, corners: np.ndarray) -> np.ndarray:
    width, height = _measure_sides(corners)
    upright_corners = np.array([[0, 0], [width, 0], [width, height], [0, height]], np.float32)
    transform = cv2.getPerspectiveTransform(corners, upright_corners)
    crop: np.ndarray = cv2.warpPerspective(
        pixels, transform, (width, height), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE
    )
    return np.rot90(crop) if height >= _MIN_VERTICAL_ASPECT_RATIO * width else crop
