"""Splits elongated images, such as scrolling screenshots, into slices in which the text stays legible."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from PIL import Image

from sightrank.documents.extracted_text import Box, map_box_to_region
from sightrank.documents.lazy_image import LazyImage

_MAX_UNSLICED_ASPECT_RATIO = 3

# The slices that a model receives
_MAX_MODEL_SLICES = 8
_MODEL_SLICE_ASPECT_RATIO = 2
_MIN_MODEL_SLICE_LENGTH = 1024  # in pixels, before the count is rounded up

# The slices that text is detected in
_OCR_SLICE_ASPECT_RATIO = 1.2
_OVERLAP_FRACTION = 0.1  # of a slice's length, at each end
_CORE_FRACTION = 0.8  # of `max_side`; the rest is reserved for the overlaps


@dataclass(frozen=True)
class ImageSlice:
    """A part of an image that overlaps its neighbors.

    Attributes:
        pixels: The cropped image.
        excluded_boxes: The caller's boxes, in the slice's coordinates.
        region: The slice's box in the whole image.
        core_region: `region` without the overlaps. The core regions partition the image.
    """

    pixels: Image.Image
    excluded_boxes: list[Box]
    region: Box
    core_region: Box

    def is_centered_in_core(self, box: Box) -> bool:
        """Return whether the center of `box`, which is in the whole image's coordinates, lies in `core_region`."""
        left, top, right, bottom = box
        core_left, core_top, core_right, core_bottom = self.core_region
        center_x = (left + right) / 2
        center_y = (top + bottom) / 2
        return core_left <= center_x < core_right and core_top <= center_y < core_bottom


def count_model_slices(image: LazyImage) -> int:
    """Return the number of slices that a model should receive `image` in."""
    short_side, long_side = sorted(image.size)
    if long_side <= _MAX_UNSLICED_ASPECT_RATIO * short_side:
        return 1

    count_by_shape = math.ceil(long_side / short_side / _MODEL_SLICE_ASPECT_RATIO)
    count_by_length = math.ceil(long_side / _MIN_MODEL_SLICE_LENGTH)
    return min(count_by_shape, count_by_length, _MAX_MODEL_SLICES)


def slice_image(image: LazyImage, max_side: int, excluded_boxes: Sequence[Box] = ()) -> Iterator[ImageSlice]:
    """Yield overlapping slices of about `max_side` pixels at most. An image of ordinary proportions is one slice."""
    slice_count = _count_ocr_slices(image, max_side)
    if slice_count == 1:
        pixels = image.load_downscaled(max_side)
    else:
        pixels = image.load_downscaled(int(_CORE_FRACTION * max_side * slice_count))

    def build_region(start_index: float, stop_index: float) -> Box:
        start = max(0, start_index / slice_count)
        stop = min(1, stop_index / slice_count)
        if pixels.height > pixels.width:
            return 0, start, 1, stop
        return start, 0, stop, 1

    for index in range(slice_count):
        region = build_region(index - _OVERLAP_FRACTION, index + (1 + _OVERLAP_FRACTION))
        core_region = build_region(index, index + 1)
        left, top, right, bottom = region
        crop_box = (left * pixels.width, top * pixels.height, right * pixels.width, bottom * pixels.height)
        yield ImageSlice(pixels.crop(crop_box), _map_boxes_to_slice(excluded_boxes, region), region, core_region)


def _count_ocr_slices(image: LazyImage, max_side: int) -> int:
    short_side, long_side = sorted(image.size)
    if long_side <= _MAX_UNSLICED_ASPECT_RATIO * short_side:
        return 1

    slice_length = max(_OCR_SLICE_ASPECT_RATIO * short_side, max_side / 2)
    return math.ceil(long_side / slice_length)


def _map_boxes_to_slice(boxes: Sequence[Box], region: Box) -> list[Box]:
    slice_boxes = []
    for box in boxes:
        slice_box = map_box_to_region(box, region)
        _, _, right, bottom = slice_box
        # A box that ends before the slice would give negative array indices.
        if right > 0 and bottom > 0:
            slice_boxes.append(slice_box)
    return slice_boxes
