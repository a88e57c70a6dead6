"""Decodes image files and PIL images as a viewer displays them, within a memory budget."""

import hashlib
import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, ImageSequence, UnidentifiedImageError
from pillow_heif import register_heif_opener

from sightrank._util import limits
from sightrank._util.digests import hash_values
from sightrank._util.forks import PerProcess
from sightrank.documents.lazy_image import LazyImage, downscale_image
from sightrank.documents.source import Source
from sightrank.errors import InputError, LimitError, SightrankError

register_heif_opener()

# Pillow supports more formats, but some of their decoders start external programs.
_ALLOWED_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "HEIF", "AVIF", "JPEG2000", "PPM")
_MAX_RETAINED_PIXELS = 4096 * 4096  # bounds the copy of a caller's PIL image; no model takes a larger input
_MAX_CACHED_PIXELS = 30_000_000  # bounds the total of the decoded images that await a second use

_MAX_8_BIT_VALUE = 255
_MAX_16_BIT_VALUE = 65535
_JPEG_END_MARKER = b"\xff\xd9"
_JPEG_FILLER = b"\xaa" * 256
_AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)  # values of the EXIF orientation tag


class _PixelBudget:
    """A weighted semaphore on the pixels being decoded. It admits the largest image alone, or a few photos together."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._available_pixels = limits.MAX_IMAGE_PIXELS

    @contextmanager
    def reserve_pixels(self, pixel_count: int) -> Iterator[None]:
        with self._condition:
            self._condition.wait_for(lambda: self._available_pixels >= pixel_count)
            self._available_pixels -= pixel_count
        try:
            yield
        finally:
            with self._condition:
                self._available_pixels += pixel_count
                self._condition.notify_all()


class _ReducedImage(NamedTuple):
    pixels: Image.Image
    reduction_factor: int


class _DecoderCache:
    """The decoding work that is kept for reuse: recently decoded images, and one open multi-page TIFF."""

    def __init__(self) -> None:
        self._images_lock = threading.Lock()
        self._images: WeakKeyDictionary[LazyImage, _ReducedImage] = WeakKeyDictionary()
        self._tiff_lock = threading.Lock()
        self._open_tiffs: WeakKeyDictionary[Source, Image.Image] = WeakKeyDictionary()  # at most one entry

    def put_image(self, image: LazyImage, reduced_image: _ReducedImage) -> None:
        """Cache `reduced_image`, unless the total would exceed `_MAX_CACHED_PIXELS`."""
        with self._images_lock:
            entries = [*self._images.values(), reduced_image]
            if sum(_count_pixels(entry.pixels) for entry in entries) <= _MAX_CACHED_PIXELS:
                self._images[image] = reduced_image

    def pop_image(self, image: LazyImage) -> _ReducedImage | None:
        with self._images_lock:
            return self._images.pop(image, None)

    @contextmanager
    def open_tiff(self, source: Source) -> Iterator[Image.Image]:
        """Give exclusive access to the TIFF in `source`, which stays open until another is opened or `source` is freed.

        Reopening it for each page would read the whole file, and seek past all earlier pages.
        """
        with self._tiff_lock:
            if source not in self._open_tiffs:
                self._open_tiffs.clear()
                self._open_tiffs[source] = _open_image(source.read())
            yield self._open_tiffs[source]


# Process-wide, because they bound the memory of all rerankers and threads together.
_pixel_budget = PerProcess(_PixelBudget)
_decoder_cache = PerProcess(_DecoderCache)


class DecodedImage(LazyImage):
    """A copy of the caller's PIL image."""

    def __init__(self, image: Image.Image, name: str) -> None:
        _validate_size(image, name)
        self.name = name
        pixel_count = _count_pixels(image)
        with _pixel_budget().reserve_pixels(pixel_count), _translate_decoder_errors(name):
            # exif_transpose returns a copy, which leaves the caller's image unmodified.
            rgb_image = _convert_to_upright_rgb(ImageOps.exif_transpose(image))
            self.size = rgb_image.size
            self.digest = hash_values(self.size, hashlib.sha256(rgb_image.tobytes()).hexdigest())

            max_scale = (_MAX_RETAINED_PIXELS / pixel_count) ** 0.5
            self._pixels = downscale_image(rgb_image, int(max(self.size) * max_scale))
            self.retained_data = self._pixels

    def load(self, max_side: int | None = None) -> Image.Image:
        return self._pixels


class EncodedImage(LazyImage):
    """An image file, or the page at `page_index` of a multi-page TIFF."""

    def __init__(self, source: Source, page_index: int | None, size: tuple[int, int], name: str) -> None:
        self._file_source = source
        self._page_index = page_index
        self.name = name
        self.size = size
        self.retained_data = source.retained_data
        self.document_digest = source.digest
        self.digest = hash_values(source.digest, page_index or 0)
        self.source = source if page_index is None else None
        self.file = source.file

    def load(self, max_side: int | None = None) -> Image.Image:
        with _translate_decoder_errors(self.name):
            if self._page_index is None:
                return _convert_to_upright_rgb(_decode_file(self._file_source))

            with _decoder_cache().open_tiff(self._file_source) as tiff:
                tiff.seek(self._page_index)
                # exif_transpose returns a copy, which a later seek can't overwrite.
                return _convert_to_upright_rgb(ImageOps.exif_transpose(tiff))

    @contextmanager
    def load_within_budget(self, max_side: int | None = None) -> Iterator[Image.Image]:
        """Decode the image, and reduce it by the largest integer factor that leaves a side of `max_side` pixels.

        Until its text has been extracted, the result is cached for one more use. Text extraction and the model then
        share one decoding, which is a third of the time that a phone photo takes.
        """
        reduction_factor = max(1, max(self.size) // max_side) if max_side else 1
        cached_image = _decoder_cache().pop_image(self)
        if cached_image and cached_image.reduction_factor == reduction_factor:
            yield cached_image.pixels
            return
        # Two reductions in a row would give other pixels than one, so only an unreduced image serves any factor.
        if cached_image and cached_image.reduction_factor == 1:
            yield cached_image.pixels.reduce(reduction_factor)
            return

        width, height = self.size
        with _pixel_budget().reserve_pixels(width * height):
            pixels = self.load()
            if reduction_factor > 1:
                pixels = pixels.reduce(reduction_factor)
            if self.extracted_text is None:
                _decoder_cache().put_image(self, _ReducedImage(pixels, reduction_factor))
            yield pixels


def open_images(source: Source) -> list[LazyImage]:
    """Open the image in a file, or every page of a TIFF. Only headers are decoded.

    Raises:
        InputError: If `source` is unreadable or corrupt, or is not an image in an allowed format.
        LimitError: If it has too many bytes, pixels or pages.
    """
    data = source.read()
    if data.startswith(b"%PDF"):
        raise InputError(f"{source.name} is a PDF, not an image. Pass its pages: pdf_pages(path).")

    with _translate_decoder_errors(source.name), _open_image(data) as image:
        if image.format == "TIFF" and getattr(image, "is_animated", False):
            return _open_tiff_pages(source, image)

        _validate_size(image, source.name)
        return [EncodedImage(source, None, _get_upright_size(image), source.name)]


def _open_tiff_pages(source: Source, tiff: Image.Image) -> list[LazyImage]:
    pages: list[LazyImage] = []
    # n_frames would seek to the last page, however far past the limit that is.
    for page_index, page in enumerate(ImageSequence.Iterator(tiff)):
        if page_index == limits.MAX_PAGES_PER_FILE:
            raise LimitError(f"{source.name} has more than {limits.MAX_PAGES_PER_FILE:,} pages, which is the limit.")

        name = f"{source.name}, page {page_index + 1}"
        _validate_size(page, name)
        pages.append(EncodedImage(source, page_index, _get_upright_size(page), name))
    return pages


def _open_image(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data), formats=_ALLOWED_FORMATS)


def _decode_file(source: Source) -> Image.Image:
    """Decode a single-page file. Like a viewer, accept a JPEG that lacks only its end marker."""
    image = _open_image(source.read())
    try:
        image.load()
    except OSError:
        if image.format not in ("JPEG", "MPO"):
            raise

        data = source.read().removesuffix(_JPEG_END_MARKER[:1])
        image = _open_image(data + _JPEG_END_MARKER)
        padded_image = _open_image(data + _JPEG_FILLER + _JPEG_END_MARKER)
        # If filler bytes before the marker change any pixel, image data is missing too.
        if image.tobytes() != padded_image.tobytes():
            raise
    return image


@contextmanager
def _translate_decoder_errors(name: str) -> Iterator[None]:
    try:
        yield
    except SightrankError:
        raise
    except Image.DecompressionBombError as error:
        raise LimitError(f"{name} has more than {limits.MAX_IMAGE_PIXELS:,} pixels, which is the limit.") from error
    except UnidentifiedImageError as error:
        raise InputError(f"{name} is corrupt, or is not an image in one of {', '.join(_ALLOWED_FORMATS)}.") from error
    except Exception as error:  # decoders raise many exception types on corrupt data
        raise InputError(f"{name} is a corrupt image: {error}.") from error


def _count_pixels(image: Image.Image) -> int:
    return image.width * image.height


def _validate_size(image: Image.Image, name: str) -> None:
    pixel_count = _count_pixels(image)
    limits.check_limit(name, pixel_count, limits.MAX_IMAGE_PIXELS, "pixels")
    if pixel_count == 0:
        raise InputError(f"{name} has no pixels.")


def _get_upright_size(image: Image.Image) -> tuple[int, int]:
    """Return the size after the EXIF orientation is applied, without decoding any pixel."""
    # Without the check of `info`, getexif would decode a whole PNG to look for trailing EXIF data, and a TIFF's size,
    # which Pillow reports upright, would be swapped twice.
    if "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in _AXIS_SWAPPING_ORIENTATIONS:
        return image.height, image.width
    return image.size


def _convert_to_upright_rgb(image: Image.Image) -> Image.Image:
    """Convert `image` to upright 8-bit RGB on a white background.

    It may be modified in place or returned, because each copy of an image at the pixel limit takes 320 MB.
    """
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        image = _convert_to_8_bits(image)
    if image.mode == "CMYK":
        image = _apply_color_profile(image)
    if image.has_transparency_data:
        return _composite_on_white(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _convert_to_8_bits(image: Image.Image) -> Image.Image:
    """Rescale an integer or floating-point grayscale image to the range from 0 to 255."""
    values = np.nan_to_num(np.array(image, dtype=np.float32), copy=False)
    white_level = _MAX_16_BIT_VALUE if image.mode.startswith("I;16") else _infer_white_level(float(values.max()))
    values *= _MAX_8_BIT_VALUE / white_level
    values.round(out=values)
    values.clip(0, _MAX_8_BIT_VALUE, out=values)
    return Image.fromarray(values.astype(np.uint8))


def _infer_white_level(max_value: float) -> int:
    if max_value <= 1:
        return 1
    if max_value <= _MAX_8_BIT_VALUE:
        return _MAX_8_BIT_VALUE
    return _MAX_16_BIT_VALUE


def _apply_color_profile(image: Image.Image) -> Image.Image:
    """Convert `image` to sRGB if it embeds an ICC profile."""
    profile = image.info.get("icc_profile")
    if not profile:
        return image

    srgb_profile = ImageCms.createProfile("sRGB")
    return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb_profile, outputMode="RGB") or image


def _composite_on_white(image: Image.Image) -> Image.Image:
    if image.mode != "RGBA":
        image = image.convert("RGBA")
    background = Image.new("RGB", image.size, "white")
    background.paste(image, mask=image)
    return background
