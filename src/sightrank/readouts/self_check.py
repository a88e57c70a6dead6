"""Tests whether a readout works on a model, by ranking four drawn shapes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image, ImageDraw

from sightrank.documents.images import DecodedImage
from sightrank.documents.inputs import Content
from sightrank.errors import UnreadableError
from sightrank.readouts.base import Readout, ReadoutRequest
from sightrank.scoring.fusion import fuse
from sightrank.vlm.base import Backend

_SHAPES = (("red", "circle"), ("blue", "square"), ("green", "triangle"), ("yellow", "circle"))
_SIDE_COUNT_BY_SHAPE = {"circle": 64, "square": 4, "triangle": 3}
_IMAGE_SIZE = (224, 224)
_BOUNDING_CIRCLE = (112, 112, 90)  # x, y and radius, in pixels


@dataclass(frozen=True)
class ReadoutCheck:
    """The outcome of one readout's self-check.

    Attributes:
        readout: The readout's name.
        works: Whether it ranked the right drawing first for every query.
        reason: The outcome, in words.
    """

    readout: str
    works: bool
    reason: str

    def to_dict(self) -> dict[str, Any]:
        """Serialize for `sightrank check --json`."""
        return {
            "readout": self.readout,
            "works": self.works,
            "reason": self.reason,
        }


def run_self_check(backend: Backend, readout: Readout) -> ReadoutCheck:
    """Run the drawing test with `readout` on `backend`."""
    calibration = readout.calibration.adapt_to_models({}, is_same_vlm=True)

    def find_best_index(query: Content, drawings: Sequence[Content]) -> int:
        output = readout.compute_features(backend, ReadoutRequest(query, drawings))
        if output.has_low_label_mass:
            raise UnreadableError(f"its labels hold only {output.label_mass:.2g} of the probability")
        return fuse(calibration, output.features).order[0]

    return run_drawing_test(readout.name, find_best_index)


def run_drawing_test(readout_name: str, find_best_index: Callable[[Content, Sequence[Content]], int]) -> ReadoutCheck:
    """Query for each of four drawings. A model that prefers one position fails, and a random one passes 1 in 256."""
    drawings = [_draw_shape(colour, shape) for colour, shape in _SHAPES]
    for expected_index, (colour, shape) in enumerate(_SHAPES):
        try:
            best_index = find_best_index(Content(f"a {colour} {shape}"), drawings)
        except UnreadableError as error:
            return ReadoutCheck(readout_name, works=False, reason=str(error))
        if best_index != expected_index:
            return ReadoutCheck(
                readout_name, works=False, reason=f"it didn't find the {colour} {shape} among four drawings"
            )
    return ReadoutCheck(readout_name, works=True, reason="it found each of four drawings")


def _draw_shape(colour: str, shape: str) -> Content:
    image = Image.new("RGB", _IMAGE_SIZE, "white")
    ImageDraw.Draw(image).regular_polygon(_BOUNDING_CIRCLE, _SIDE_COUNT_BY_SHAPE[shape], fill=colour)
    return Content(images=(DecodedImage(image, f"a {colour} {shape}"),))
