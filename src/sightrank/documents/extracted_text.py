"""Defines the text that is extracted from an image, and the boxes that locate it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

# The left, top, right and bottom coordinates, as fractions of the image's width and height.
# A `type` statement would give it a schema of its own in the HTTP API.
Box = tuple[float, float, float, float]


class TextSpan(NamedTuple):
    """A word or a line of text, with its bounding box."""

    text: str
    box: Box


@dataclass(frozen=True)
class OcrResult:
    """The output of OCR for one image.

    Attributes:
        lines: The lines in reading order, with their boxes on the unrotated image.
        rotation: The counterclockwise rotation in degrees that makes the image upright.
        is_unreadable: Whether much of the text is in a script that no installed engine supports.
    """

    lines: Sequence[TextSpan] = ()
    rotation: int = 0
    is_unreadable: bool = False

    @property
    def text(self) -> str:
        return "\n".join(line.text for line in self.lines)


@dataclass(frozen=True)
class ExtractedText:
    """The text that an image shows, and the image's layout.

    Attributes:
        text: The normalized text of the text layer, the annotations and OCR.
        is_page: Whether the image is a page, not a photo. It is None for a handle from 0.2.0 that has no text.
        rotation: The counterclockwise rotation in degrees that makes the image upright.
        slice_count: The number of slices that a model receives the image in.
        lines: The lines from form fields, comments and OCR.
        includes_text_layer: Whether the PDF's text layer is part of `text`.
        read_warning: The cause, if some text was omitted or can't be rendered.
        is_blank: Whether the image is a white page.
    """

    text: str = ""
    is_page: bool | None = False
    rotation: int = 0
    slice_count: int = 1
    lines: Sequence[TextSpan] = ()
    includes_text_layer: bool = False
    read_warning: str = ""
    is_blank: bool = False

    def to_dict(self) -> dict[str, Any]:
        """Serialize for store records, handles and index rows. The keys are a stored format."""
        return {
            "text": self.text,
            "is_page": self.is_page,
            "turn": self.rotation,
            "slices": self.slice_count,
            "lines": [[line.text, line.box] for line in self.lines],
            "has_layer": self.includes_text_layer,
            "unread": self.read_warning,
            "is_blank": self.is_blank,
        }

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> ExtractedText:
        return cls(
            text=record.get("text", ""),
            is_page=record.get("is_page", False),
            rotation=record.get("turn", 0),
            slice_count=record.get("slices", 1),
            lines=[TextSpan(text, tuple(box)) for text, box in record["lines"]],
            includes_text_layer=record.get("has_layer", False),
            read_warning=record.get("unread", ""),
            is_blank=record.get("is_blank", False),
        )


def unrotate_box(box: Box, rotation: int) -> Box:
    """Map `box` from an image that was rotated counterclockwise by `rotation` degrees to the original image."""
    for _ in range(rotation // 90):
        left, top, right, bottom = box
        box = (1 - bottom, left, 1 - top, right)
    return _round_box(box, digits=4)


def map_box_to_parent(box: Box, region: Box) -> Box:
    """Map `box` from coordinates relative to `region` to the coordinates that `region` itself is in."""
    left, top, right, bottom = box
    region_left, region_top, region_right, region_bottom = region
    region_width = region_right - region_left
    region_height = region_bottom - region_top
    parent_box = (
        region_left + left * region_width,
        region_top + top * region_height,
        region_left + right * region_width,
        region_top + bottom * region_height,
    )
    return _round_box(parent_box, digits=5)


def map_box_to_region(box: Box, region: Box) -> Box:
    """Map `box` to coordinates relative to `region`. This is the inverse of `map_box_to_parent`."""
    left, top, right, bottom = region
    width = right - left
    height = bottom - top
    parent_in_region = (-left / width, -top / height, (1 - left) / width, (1 - top) / height)
    return map_box_to_parent(box, parent_in_region)


def measure_box(box: Box) -> tuple[float, float]:
    """Return the width and the height of `box`."""
    left, top, right, bottom = box
    return right - left, bottom - top


def _round_box(box: Box, digits: int) -> Box:
    left, top, right, bottom = box
    return round(left, digits), round(top, digits), round(right, digits), round(bottom, digits)
