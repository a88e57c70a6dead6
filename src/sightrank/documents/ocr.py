"""Recognizes the lines of text in an image with RapidOCR's models, in any of the four orientations."""

import logging
import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
from PIL import Image

from sightrank._util.forks import PerProcess
from sightrank._util.memory import trim_heap
from sightrank._util.openvino import claim_threads
from sightrank._util.threads import get_thread_count
from sightrank.documents import tesseract, text_detection
from sightrank.documents.extracted_text import Box, OcrResult, TextSpan, measure_box, unrotate_box
from sightrank.documents.line_detection import DetectedLine, detect_lines
from sightrank.documents.ocr_model import OcrModel, Recognition
from sightrank.errors import translate_model_errors

logger = logging.getLogger(__name__)

MAX_SIDE = 1600  # in pixels, of the images that callers should pass

_WARM_UP_SHAPE = (96, 96, 3)

# The recognizer's confidence in a line, from 0 to 1
_MIN_CONFIDENCE = 0.6  # a line below it is dropped
_MIN_RELIABLE_CONFIDENCE = 0.9
_CONFIDENCE_TOLERANCE = 0.05  # in an unreadable image, a line this close to reliable is kept

# A line's length is measured in line heights, so it equals the line's aspect ratio.
_MIN_CHARACTERS_PER_LENGTH = 0.5
_MAX_UNRELIABLE_LENGTH = 8  # a few words
_MAX_UNRELIABLE_FRACTION = 0.3  # of the total length; above both maximums, the image is unreadable
_MAX_UNRELIABLE_FRACTION_FOR_ROTATION = 0.7

_MIN_ORIENTED_LENGTH = 1.5  # a shorter line is neither horizontal nor vertical
_ORIENTATION_PROBE_COUNT = 3
_CONFIDENCE_EXPONENT = 4
_MIN_FLIP_SCORE_RATIO = 1.2


class _OcrEngine:
    """The owner of the model, which is loaded on demand and shared by all threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._model: OcrModel | None = None

    def get_model(self) -> OcrModel:
        """Return the model. It is loaded again when the process's thread count has changed."""
        thread_count = get_thread_count()
        with self._lock:
            model = self._model
            if model is None or model.thread_count != thread_count:
                model = OcrModel(thread_count)
                self._model = model
            return model

    def release_model(self) -> None:
        """Free the model's memory. No lock is needed: a thread that is using the model holds a reference."""
        if self._model is not None:
            self._model = None
            trim_heap()


# Process-wide, because the model uses every core, and a copy for each reranker would multiply its memory.
_engine = PerProcess(_OcrEngine)

type _RecognizedLine = tuple[DetectedLine, Recognition]


def recognize_lines(image: Image.Image, excluded_boxes: Sequence[Box] = ()) -> OcrResult:
    """Recognize the lines outside `excluded_boxes`. Fall back to Tesseract for a script that RapidOCR can't read.

    Raises:
        ModelError: If the model fails, or ran before this process was forked.
    """
    claim_threads()
    with translate_model_errors():
        model = _engine().get_model()
        start_time = time.perf_counter()
        lines, rotation = _recognize_upright_lines(model, image, excluded_boxes)
        logger.debug("OCR recognized %d lines in %.3f s.", len(lines), time.perf_counter() - start_time)

    result = _build_result(lines, rotation)
    if result.is_unreadable:
        return tesseract.recognize_lines(image) or result
    return result


def load_model() -> None:
    """Compile the model if that is needed, load it, and run both of its networks once."""
    claim_threads()
    with translate_model_errors():
        model = _engine().get_model()
        pixels = np.zeros(_WARM_UP_SHAPE, np.uint8)
        model.compute_text_logits(pixels)
        model.recognize_line(pixels)


def release_model() -> None:
    """Free the model's memory. The next image loads it again."""
    _engine().release_model()


def _recognize_upright_lines(
    model: OcrModel, image: Image.Image, excluded_boxes: Sequence[Box]
) -> tuple[list[_RecognizedLine], int]:
    """Rotate `image` upright, and return its lines and that rotation."""
    text_detection.limit_opencv_threads()
    pixels = cv2.cvtColor(np.asarray(image), cv2.COLOR_RGB2BGR)
    exclusion_mask = text_detection.build_box_mask(pixels.shape, excluded_boxes)
    lines = detect_lines(model, pixels, exclusion_mask)
    rotation, recognitions = _detect_rotation(model, lines, image.size)
    if rotation:
        upright_pixels = np.ascontiguousarray(np.rot90(pixels, rotation // 90))
        lines = detect_lines(model, upright_pixels, np.rot90(exclusion_mask, rotation // 90))
        recognitions = {}

    remaining_indices = [index for index in range(len(lines)) if index not in recognitions]
    recognitions |= _recognize_by_index(model, lines, remaining_indices)
    return [(line, recognitions[index]) for index, line in enumerate(lines)], rotation


def _recognize_by_index(
    model: OcrModel, lines: Sequence[DetectedLine], indices: Iterable[int]
) -> dict[int, Recognition]:
    """Recognize the lines at `indices` concurrently, longest first, so that consecutive inputs have the same shape."""
    sorted_indices = sorted(indices, key=lambda index: -lines[index].length)
    with ThreadPoolExecutor(model.recognizer_stream_count) as pool:
        recognitions = pool.map(model.recognize_line, [lines[index].crop for index in sorted_indices])
        return dict(zip(sorted_indices, recognitions, strict=True))


def _detect_rotation(
    model: OcrModel, lines: Sequence[DetectedLine], image_size: tuple[int, int]
) -> tuple[int, dict[int, Recognition]]:
    """Return the rotation that makes the image upright, and the recognitions of the probed lines by index.

    The lines' shapes distinguish horizontal from vertical text. The recognizer's confidence in the longest lines
    distinguishes upright from upside-down text.
    """
    line_sizes = np.array([measure_box(line.box) for line in lines]).reshape(-1, 2) * image_size
    widths, heights = line_sizes.T
    is_vertical = heights >= _MIN_ORIENTED_LENGTH * widths
    is_horizontal = widths >= _MIN_ORIENTED_LENGTH * heights
    is_sideways = heights[is_vertical].sum() > widths[is_horizontal].sum()
    rotation = 90 if is_sideways else 0

    aligned_indices = np.flatnonzero(is_vertical if is_sideways else is_horizontal).tolist()
    aligned_indices.sort(key=lambda index: -line_sizes[index].max())
    probe_indices = aligned_indices[:_ORIENTATION_PROBE_COUNT]
    recognitions = _recognize_by_index(model, lines, probe_indices)

    has_unreliable_probe = any(
        _is_unreliable(recognition, line_sizes[index].max() / line_sizes[index].min())
        for index, recognition in recognitions.items()
    )
    if has_unreliable_probe:
        flipped_recognitions = [model.recognize_line(lines[index].crop[::-1, ::-1]) for index in probe_indices]
        min_flipped_score = _MIN_FLIP_SCORE_RATIO * _score_orientation(recognitions.values())
        if _score_orientation(flipped_recognitions) > min_flipped_score:
            rotation += 180
    return rotation, recognitions


def _score_orientation(recognitions: Iterable[Recognition]) -> float:
    """Count the recognized characters, weighted by confidence."""
    return sum(len(recognition.text) * recognition.confidence**_CONFIDENCE_EXPONENT for recognition in recognitions)


def _count_letters(text: str) -> int:
    return sum(map(str.isalnum, text))


def _is_mostly_spaces(text: str) -> bool:
    """Return whether `text` has little but the spaces between words, which is the output for an unsupported script."""
    return text.count(" ") > 1 + _count_letters(text)


def _is_unreliable(recognition: Recognition, line_length: float, tolerance: float = 0.0) -> bool:
    """Return whether the confidence is low, or the text is too short for a line of `line_length`."""
    if recognition.confidence + tolerance < _MIN_RELIABLE_CONFIDENCE:
        return True
    return len(recognition.text.replace(" ", "")) < _MIN_CHARACTERS_PER_LENGTH * line_length


def _build_result(lines: Sequence[_RecognizedLine], rotation: int) -> OcrResult:
    """Drop the low-confidence lines, and decide whether the script is unreadable and whether to trust `rotation`."""
    total_length = sum(line.length for line, _ in lines)
    unreliable_length = sum(line.length for line, recognition in lines if _is_unreliable(recognition, line.length))
    blank_length = sum(line.length for line, recognition in lines if _is_mostly_spaces(recognition.text))
    max_unreliable_length = max(_MAX_UNRELIABLE_LENGTH, _MAX_UNRELIABLE_FRACTION * total_length)
    is_unreadable = unreliable_length > max_unreliable_length or blank_length > _MAX_UNRELIABLE_LENGTH

    accepted_lines = []
    for line, recognition in lines:
        if is_unreadable and _is_unreliable(recognition, line.length, _CONFIDENCE_TOLERANCE):
            continue
        if _count_letters(recognition.text) and recognition.confidence >= _MIN_CONFIDENCE:
            accepted_lines.append(TextSpan(recognition.text, unrotate_box(line.box, rotation)))

    is_rotation_reliable = unreliable_length < _MAX_UNRELIABLE_FRACTION_FOR_ROTATION * total_length
    return OcrResult(accepted_lines, rotation if is_rotation_reliable else 0, is_unreadable)
