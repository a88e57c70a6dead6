"""Defines `LazyImage`, the interface to any image that a model receives, and its resized and encoded forms."""

import base64
import io
import math
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext

from PIL import Image

from sightrank._util.digests import hash_values
from sightrank.documents.extracted_text import ExtractedText, TextSpan
from sightrank.documents.source import FileVersion, Source

PAPER_PIXEL_BUDGET = 1800 * 32 * 32  # the paper's protocol allows 1,800 tokens of 32 by 32 pixels
_JPEG_QUALITY = 90
_MAX_JPEG_SIDE = 65_500


class LazyImage(ABC):
    """An image that is decoded only when its pixels are needed.

    Attributes:
        name: Its name in messages.
        digest: Its content hash. Equal digests imply equal pixels.
        size: Its upright width and height in pixels.
        text: The text of its text layer, if it has one.
        extracted_text: The result of `extract_image_text`, once that has run.
        document_digest: The digest of the file that contains it.
        file: The file on disk that contains it.
        source: The containing file, if that is a PDF or has no other image.
        page_number: Its page number in `source`, counted from 1.
        has_pixels: False for a handle's image, of which only the models' outputs are stored.
        has_fixed_size: Whether `load` returns the model's exact input size, so that it must not be resized again.
        has_overview_tile: Whether a model that splits it into tiles also receives the whole image.
        retained_data: The bytes or pixels that it keeps in memory, which other images may share.
    """

    name: str
    digest: str
    size: tuple[int, int]
    text = ""
    extracted_text: ExtractedText | None = None
    document_digest = ""
    file: FileVersion | None = None
    source: Source | None = None
    page_number: int | None = None
    has_pixels = True
    has_fixed_size = False
    has_overview_tile = True
    retained_data: bytes | Image.Image = b""

    _parent: LazyImage | None = None  # the image that it is derived from

    @property
    def owner(self) -> str:
        """The digest of the user's original image, which owns the cache entries of all images derived from it."""
        return self._parent.owner if self._parent else self.digest

    @abstractmethod
    def load(self, max_side: int | None = None) -> Image.Image:
        """Decode or render the image.

        Args:
            max_side: A hint that a longest side of this many pixels suffices. The result may have another size.

        Returns:
            The upright RGB image.

        Raises:
            InputError: If its file is corrupt, or changed after it was opened.
        """

    def load_within_budget(self, max_side: int | None = None) -> AbstractContextManager[Image.Image]:
        """Load the image for a caller that keeps only a smaller copy. It blocks while the pixel budget is exhausted."""
        return nullcontext(self.load(max_side))

    def read_layer_words(self) -> list[TextSpan]:
        """Return the words of its text layer, with their boxes."""
        return []

    def load_downscaled(self, max_side: int) -> Image.Image:
        """Load the image with a longest side of at most `max_side` pixels."""
        with self.load_within_budget(max_side) as pixels:
            return downscale_image(pixels, max_side)


class PaperProtocolImage(LazyImage):
    """An image as the paper's protocol sends it: within `PAPER_PIXEL_BUDGET`, and compressed as JPEG at quality 90."""

    _parent: LazyImage

    def __init__(self, image: LazyImage) -> None:
        self._parent = image
        self.name = image.name
        self.digest = hash_values(image.digest, "paper")

        width, height = image.size
        budget_scale = (PAPER_PIXEL_BUDGET / (width * height)) ** 0.5
        scale = min(1.0, budget_scale, _MAX_JPEG_SIDE / max(width, height))
        self.size = (max(1, int(width * scale)), max(1, int(height * scale)))

    def to_jpeg(self) -> bytes:
        with self._parent.load_within_budget() as pixels:
            return encode_jpeg(pixels.resize(self.size, Image.Resampling.BICUBIC))

    def load(self, max_side: int | None = None) -> Image.Image:
        return Image.open(io.BytesIO(self.to_jpeg())).convert("RGB")


class TokenAlignedImage(LazyImage):
    """An image resized to a whole number of tokens, as Qwen's reference code does.

    Args:
        image: The original image.
        token_side: The side of one token, in pixels.
        token_range: The minimum and the maximum number of tokens.
        max_side: The longest side in pixels that `image` is scaled down to first.
    """

    _parent: LazyImage
    has_fixed_size = True

    def __init__(
        self, image: LazyImage, token_side: int, token_range: tuple[int, int], max_side: int | None = None
    ) -> None:
        self._parent = image
        self._token_side = token_side
        self._token_range = token_range
        self._max_side = max_side
        self.name = image.name
        self.digest = hash_values(image.digest, "sized", token_side, token_range, max_side)

    @property
    def size(self) -> tuple[int, int]:  # type: ignore[override]
        min_tokens, max_tokens = self._token_range
        scale = min(1.0, self._max_side / max(self._parent.size)) if self._max_side else 1.0
        exact_grid = [side * scale / self._token_side for side in self._parent.size]

        grid = [max(1, round(length)) for length in exact_grid]
        if math.prod(grid) > max_tokens:
            grid_scale = (max_tokens / math.prod(exact_grid)) ** 0.5
            grid = [max(1, math.floor(length * grid_scale)) for length in exact_grid]
        elif math.prod(grid) < min_tokens:
            grid_scale = (min_tokens / math.prod(exact_grid)) ** 0.5
            grid = [math.ceil(length * grid_scale) for length in exact_grid]

        column_count, row_count = (min(length, max_tokens) for length in grid)
        return column_count * self._token_side, row_count * self._token_side

    def load(self, max_side: int | None = None) -> Image.Image:
        with self._parent.load_within_budget() as pixels:
            return pixels.resize(self.size, Image.Resampling.BICUBIC)


class TilesOnlyImage(LazyImage):
    """An image without the overview tile, which costs as much as any tile and doesn't help the VLM to read a page."""

    _parent: LazyImage
    has_overview_tile = False

    def __init__(self, image: LazyImage) -> None:
        self._parent = image
        self.name = image.name
        self.digest = hash_values(image.digest, "tiles only")

    @property
    def size(self) -> tuple[int, int]:  # type: ignore[override]
        return self._parent.size

    def load(self, max_side: int | None = None) -> Image.Image:
        return self._parent.load(max_side)

    def load_within_budget(self, max_side: int | None = None) -> AbstractContextManager[Image.Image]:
        return self._parent.load_within_budget(max_side)


class ImageView(LazyImage):
    """One of `slice_count` equal slices along the longer axis of an image, after a counterclockwise rotation."""

    _parent: LazyImage

    def __init__(self, image: LazyImage, rotation: int, slice_index: int, slice_count: int) -> None:
        self._parent = image
        self._rotation = rotation
        self._slice_index = slice_index
        self._slice_count = slice_count
        self.name = image.name
        self.document_digest = image.document_digest
        self.digest = hash_values(image.digest, "view", rotation, slice_index, slice_count)

        width, height = image.size
        rotated_size = (height, width) if rotation % 180 else (width, height)
        left, top, right, bottom = self._compute_crop_box(rotated_size)
        self.size = (right - left, bottom - top)

    def load(self, max_side: int | None = None) -> Image.Image:
        parent_max_side = max_side * self._slice_count if max_side else None
        with self._parent.load_within_budget(parent_max_side) as pixels:
            pixels = pixels.rotate(self._rotation, expand=True)
            return pixels.crop(self._compute_crop_box(pixels.size))

    def _compute_crop_box(self, rotated_size: tuple[int, int]) -> tuple[int, int, int, int]:
        width, height = rotated_size
        start = max(width, height) * self._slice_index // self._slice_count
        stop = max(width, height) * (self._slice_index + 1) // self._slice_count
        if height > width:
            return 0, start, width, stop
        return start, 0, stop, height


def downscale_image(image: Image.Image, max_side: int) -> Image.Image:
    """Resize `image` to a longest side of `max_side` pixels, or return it if it is no larger."""
    scale = max_side / max(image.size)
    if scale >= 1:
        return image

    size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    return image.resize(size, Image.Resampling.LANCZOS, reducing_gap=2)


def encode_jpeg(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=_JPEG_QUALITY)
    return buffer.getvalue()


def encode_png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def build_data_url(data: bytes, image_format: str = "jpeg") -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(data).decode()}"


def build_thumbnail_url(image: LazyImage, max_side: int) -> str:
    """Return a JPEG data URL of `image`, with a longest side of at most `max_side` pixels."""
    return build_data_url(encode_jpeg(image.load_downscaled(max_side)))
