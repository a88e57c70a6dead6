"""Compares the batched backend's logits and latency with those of the reference backend, on this device."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from sightrank.documents.images import DecodedImage
from sightrank.documents.inputs import Content
from sightrank.readouts.base import Readout, ReadoutRequest
from sightrank.vlm.base import Backend

_PAGES = (
    ((1000, 1400), "A family ticket to the museum costs 24 euros."),
    ((1280, 720), "Sales in the north grew by 8% last year."),
    ((1000, 1400), "The last ferry leaves the harbour at nine."),
    ((400, 300), "Owls hunt at night."),
)
_FIRST_QUERY = "What does a family ticket cost?"
_SECOND_QUERY = "When does the last ferry leave?"

# In logits. Rounding to 8 or 16 bits stays well under the second tolerance, and a wrong mask or position exceeds it.
_FLOAT32_TOLERANCE = 0.01
_REDUCED_PRECISION_TOLERANCE = 0.75
_MIN_LISTWISE_LOGPROB = -5  # below this, a log-probability is dominated by rounding
_NAN_DIFFERENCE = 1e9  # exceeds every tolerance, and is valid in JSON


@dataclass(frozen=True)
class ParityCheck:
    """The comparison of the fast path with the plain transformers path, on four pages.

    Attributes:
        agrees: Whether `difference` is within `tolerance`.
        difference: The largest absolute difference in a candidate's logit.
        tolerance: The largest acceptable difference for the two dtypes.
        reference_dtype: The dtype of the plain path.
        reference_seconds: The latency of the plain path.
        cold_seconds: The latency of the fast path with an empty cache.
        cached_seconds: Its latency for a second query on the same pages.
    """

    agrees: bool
    difference: float
    tolerance: float
    reference_dtype: str
    reference_seconds: float
    cold_seconds: float
    cached_seconds: float

    def to_dict(self) -> dict[str, Any]:
        """Serialize for `sightrank check --json`."""
        return {
            "agrees": self.agrees,
            "difference": self.difference,
            "tolerance": self.tolerance,
            "plain_dtype": self.reference_dtype,
            "plain_seconds": self.reference_seconds,
            "unseen_seconds": self.cold_seconds,
            "prepared_seconds": self.cached_seconds,
        }


def check_parity(batched_backend: Backend, reference_backend: Backend, readout: Readout) -> ParityCheck:
    """Rank the same pages on both backends.

    Args:
        batched_backend: The backend under test. Its cache must be empty.
        reference_backend: The same model on plain transformers.
        readout: The readout to run on both.

    Returns:
        The difference in logits, and the latencies after one warm-up request.
    """
    pages = [_draw_page(size, sentence) for size, sentence in _PAGES]
    calibration = readout.calibration.adapt_to_models({}, is_same_vlm=True)

    def measure_ranking(backend: Backend, query: str, candidates: list[Content]) -> tuple[np.ndarray, float]:
        start_time = time.perf_counter()
        output = readout.compute_features(backend, ReadoutRequest(Content(query), candidates))
        elapsed_seconds = time.perf_counter() - start_time
        logits = np.array([calibration.compute_logit(features) for features in output.features])
        return logits, elapsed_seconds

    for backend in (batched_backend, reference_backend):
        measure_ranking(backend, "warm", [_draw_page((400, 300), "Warm up.")])
    batched_logits, cold_seconds = measure_ranking(batched_backend, _FIRST_QUERY, pages)
    reference_logits, reference_seconds = measure_ranking(reference_backend, _FIRST_QUERY, pages)
    _, cached_seconds = measure_ranking(batched_backend, _SECOND_QUERY, pages)

    difference = _compute_max_difference(batched_logits, reference_logits, calibration.is_listwise)
    is_float32 = batched_backend.info.dtype == reference_backend.info.dtype == "float32"
    tolerance = _FLOAT32_TOLERANCE if is_float32 else _REDUCED_PRECISION_TOLERANCE
    return ParityCheck(
        agrees=difference <= tolerance,
        difference=difference,
        tolerance=tolerance,
        reference_dtype=reference_backend.info.dtype,
        reference_seconds=reference_seconds,
        cold_seconds=cold_seconds,
        cached_seconds=cached_seconds,
    )


def _compute_max_difference(logits: np.ndarray, reference_logits: np.ndarray, is_listwise: bool) -> float:
    if is_listwise:
        logits = np.maximum(logits, _MIN_LISTWISE_LOGPROB)
        reference_logits = np.maximum(reference_logits, _MIN_LISTWISE_LOGPROB)
    differences = np.nan_to_num(np.abs(logits - reference_logits), nan=_NAN_DIFFERENCE)
    return float(differences.max())


def _draw_page(size: tuple[int, int], sentence: str) -> Content:
    width, height = size
    image = Image.new("RGB", size, "white")
    font = ImageFont.load_default(size=width // 26)
    text_origin = (width // 20, height // 8)
    ImageDraw.Draw(image).text(text_origin, sentence, "black", font)
    return Content(images=(DecodedImage(image, sentence),))
