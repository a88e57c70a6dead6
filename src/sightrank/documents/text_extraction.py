"""Extracts the text of an image from its text layer and annotations, and by OCR where those don't cover it.

`ocr` and `text_detection` are imported lazily, because they load OpenCV, which most PDF pages do not need.
"""

import re
import sys
from collections import Counter, deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, Protocol

import numpy as np

from sightrank._util.digests import hash_values
from sightrank._util.scheduling import yield_to_scheduler
from sightrank._util.threads import get_thread_count
from sightrank.documents import tesseract
from sightrank.documents.extracted_text import Box, ExtractedText, OcrResult, TextSpan, map_box_to_parent, measure_box
from sightrank.documents.lazy_image import LazyImage
from sightrank.documents.pdf import PdfPage
from sightrank.documents.slicing import count_model_slices, slice_image
from sightrank.documents.task_pool import TaskPool
from sightrank.errors import InputError
from sightrank.text.language import is_garbled
from sightrank.text.normalization import normalize_text

EXTRACTION_VERSION = 1  # part of the stored keys; increment it when a change would extract different text

# The index stores this message and compares it verbatim.
UNKNOWN_SCRIPT_MESSAGE = "OCR can't read much of it; if that is for its script, install Tesseract with that language"
_MISSING_FONT_MESSAGE = (
    "its CJK font is neither embedded nor installed, so the model sees no such text; install Noto Sans CJK"
)

_MAX_CONCURRENT_IMAGES = 4  # bounds the memory of the decoded pixels
_QUEUED_IMAGES_PER_THREAD = 4  # so that one slow image doesn't leave the other threads idle

# When OCR runs
_MIN_OCR_SIDE = 16  # in pixels; no line of text fits in less
_MIN_DOCUMENT_LETTERS = 8  # a few words
_MIN_PHOTO_LETTERS = 30  # enough that the photo may be of a page
# A page with a shorter text layer is rendered even if it has no artwork, since a font may lack character codes.
_MIN_TRUSTED_LAYER_CHARACTERS = 100
# A thicker box, as a fraction of the page, is not one line. A slanted watermark's would hide the lines under it.
_MAX_LINE_THICKNESS = 0.12

# When an image is a page. A stamp or a watermark has a line or two, and doesn't make a photo or a drawing a page.
_MIN_PAGE_WORDS = 25
_MIN_PAGE_LINES = 3
_WORD_PATTERN = re.compile(r"[\u2e80-\u9fff]{1,2}|\S+")  # two CJK characters count as a word
_MAX_NON_TEXT_FOREGROUND_FRACTION = 0.02

# Gray levels, from 0 to 255, in a thumbnail
_THUMBNAIL_SIDE = 256
_MAX_UNIFORM_GRAY_RANGE = 8
_MIN_WHITE_LEVEL = 240
_MIN_FOREGROUND_CONTRAST = 64

_MAX_STAMP_CHARACTERS = 500  # a longer text layer is the page's content, not a stamp on a scan


class ImageRecordStore(Protocol):
    """The part of the store that caches extracted text."""

    def get_record(self, key: str) -> Any: ...

    def put_image_record(self, key: str, record: object, image: LazyImage) -> None: ...

    def get_legacy_ocr_text(self, image_digest: str) -> str: ...


def extract_image_text(image: LazyImage, records: ImageRecordStore) -> ExtractedText:
    """Extract the text of `image` by the cheapest method that is complete.

    Args:
        image: The image. The result is memoized on it.
        records: The cache, keyed by image digest, for results that needed the image's pixels.

    Raises:
        InputError: If the image can't be decoded or rendered.
        ModelError: If the OCR model fails.
    """
    extracted_text = _find_text(image, records)
    if extracted_text is None:
        extracted_text = _extract_text_from_pixels(image)
        _store_text(image, extracted_text, records)
    return extracted_text


def extract_image_texts(images: Iterable[LazyImage], records: ImageRecordStore) -> Generator[ExtractedText]:
    """Yield what `extract_image_text` returns for each of `images`, in order, while threads work a few images ahead.

    Only the calling thread uses `records` and calls the scheduler. Closing the generator stops the threads. An image's
    error is raised in its turn, and ends the generator.
    """
    thread_count = min(get_thread_count(), _MAX_CONCURRENT_IMAGES)
    remaining_images = iter(images)
    queued_images: deque[LazyImage] = deque()
    futures_by_digest: dict[str, Future[ExtractedText]] = {}

    with TaskPool(thread_count) as pool:
        while True:
            for image in islice(remaining_images, _QUEUED_IMAGES_PER_THREAD * thread_count - len(queued_images)):
                queued_images.append(image)
                with suppress(InputError):  # `extract_image_text` raises it again, in the image's turn
                    if image.digest not in futures_by_digest and _find_text(image, records) is None:
                        futures_by_digest[image.digest] = pool.submit_task(partial(_extract_text_from_pixels, image))
            if not queued_images:
                return

            image = queued_images.popleft()
            future = futures_by_digest.pop(image.digest, None)
            if future is not None:
                _store_text(image, pool.wait_for_result(future), records)
            yield extract_image_text(image, records)


def extract_scene_text(photo: LazyImage, records: ImageRecordStore) -> str:
    """Recognize the few words in a photo, such as a shop's name, for which `extract_image_text` doesn't run OCR."""
    from sightrank.documents import text_detection

    key = hash_values("signs", EXTRACTION_VERSION, photo.digest)
    cached_text = records.get_record(key)
    if cached_text is not None:
        return str(cached_text)
    if min(photo.size) < _MIN_OCR_SIDE or not text_detection.estimate_letter_count(
        photo.load_downscaled(text_detection.MAX_SIDE)
    ):
        return ""

    text = normalize_text(_run_ocr(photo).text)
    records.put_image_record(key, text, photo)
    return text


def load_ocr_model() -> None:
    """Prepare the OCR model, so that the first image doesn't wait for it to compile and load.

    Raises:
        ModelError: If the OCR model fails.
    """
    from sightrank.documents import ocr

    ocr.load_model()


def release_ocr_model() -> None:
    """Free the OCR model's memory, if it was loaded, before a larger model needs it."""
    if "sightrank.documents.ocr" in sys.modules:
        from sightrank.documents import ocr

        ocr.release_model()


def build_extracted_text_key(image_digest: str) -> str:
    """Return the key of an image's `ExtractedText` in the records."""
    return hash_values("transcript", EXTRACTION_VERSION, image_digest)


def get_cached_text(image: LazyImage, records: ImageRecordStore) -> ExtractedText | None:
    """Return the cached text of `image`. An unreadable script's entry expires when Tesseract's languages change."""
    record = records.get_record(build_extracted_text_key(image.digest))
    if not record:
        return None

    fields, tesseract_languages = record
    is_current = tesseract_languages is None or tesseract_languages == tesseract.list_languages()
    return ExtractedText.from_dict(fields) if fields and is_current else None


def extract_layer_text(image: LazyImage) -> ExtractedText | None:
    """Return the text of a PDF page whose text layer and annotations are all that it shows, or else None."""
    if isinstance(image, PdfPage) and image.text_layer.has_artwork:
        return None
    return extract_provisional_text(image)


def extract_provisional_text(image: LazyImage) -> ExtractedText | None:
    """Return the text that a PDF stores for a page, without what its artwork shows. Nothing is rendered or memoized.

    The result is None for any other image, and for a text layer that is too short or too garbled to stand for the page.
    """
    if not isinstance(image, PdfPage):
        return None
    if len(image.text) < _MIN_TRUSTED_LAYER_CHARACTERS or is_garbled(image.text_layer.text):
        return None
    return _merge_page_text(image, image.text, OcrResult())


def _get_legacy_ocr_text(image: LazyImage, records: ImageRecordStore) -> ExtractedText | None:
    """Return the OCR text that was migrated from sightrank 0.2.0, if it is usable."""
    ocr_text = records.get_legacy_ocr_text(image.digest)
    # 0.2.0 didn't detect rotation, so its text for a sideways page is noise.
    if len(ocr_text.split()) < _MIN_PAGE_WORDS or is_garbled(ocr_text):
        return None

    text = normalize_text(f"{image.text}\n\n{ocr_text}")
    return ExtractedText(text, is_page=True, slice_count=count_model_slices(image))


def _find_text(image: LazyImage, records: ImageRecordStore) -> ExtractedText | None:
    """Return and memoize the text of `image`, or return None if extracting it needs the image's pixels."""
    if image.extracted_text is None:
        image.extracted_text = (
            get_cached_text(image, records) or extract_layer_text(image) or _get_legacy_ocr_text(image, records)
        )
    return image.extracted_text


def _store_text(image: LazyImage, extracted_text: ExtractedText, records: ImageRecordStore) -> None:
    tesseract_languages = tesseract.list_languages() if extracted_text.read_warning == UNKNOWN_SCRIPT_MESSAGE else None
    records.put_image_record(
        build_extracted_text_key(image.digest), [extracted_text.to_dict(), tesseract_languages], image
    )
    image.extracted_text = extracted_text


def _extract_text_from_pixels(image: LazyImage) -> ExtractedText:
    yield_to_scheduler()
    if isinstance(image, PdfPage):
        return _extract_pdf_page_text(image)
    return _extract_raster_text(image)


def _extract_pdf_page_text(page: PdfPage) -> ExtractedText:
    """Render `page`, and run OCR if it shows text that its text layer and annotations lack."""
    is_layer_garbled = is_garbled(page.text_layer.text)
    excluded_boxes = _get_text_boxes(page, include_layer=not is_layer_garbled)

    if page.text and not is_layer_garbled:
        if not _has_text_outside_boxes(page, excluded_boxes):
            return _merge_page_text(page, page.text, OcrResult())
    else:
        gray_levels = _load_gray_thumbnail(page)
        if np.ptp(gray_levels) < _MAX_UNIFORM_GRAY_RANGE:
            extracted_text = _merge_page_text(page, page.text, OcrResult())
            is_white = bool(gray_levels.min() > _MIN_WHITE_LEVEL)
            return replace(
                extracted_text, is_blank=is_white and not extracted_text.text and not extracted_text.read_warning
            )

    ocr_result = _run_ocr(page, excluded_boxes)
    if is_layer_garbled and _is_layer_contradicted(page.text, ocr_result):
        layer_text = ""
    else:
        layer_text = page.text
        ocr_result = _drop_duplicate_lines(ocr_result, layer_text)

    # A scan is rotated despite a digital stamp, but a page of digital text is not rotated for a sideways label.
    is_stamped_scan = len(page.text_layer.text) < _MAX_STAMP_CHARACTERS and len(ocr_result.lines) > 1
    if layer_text and not is_stamped_scan:
        ocr_result = replace(ocr_result, rotation=0)

    is_layer_footer = _is_below_first_line(excluded_boxes, ocr_result.lines)
    return _merge_page_text(page, layer_text, ocr_result, is_layer_footer=is_layer_footer)


def _get_text_boxes(page: PdfPage, *, include_layer: bool) -> list[Box]:
    """Return the boxes of the lines and annotations whose text the PDF stores, which OCR can skip."""
    boxes = []
    if include_layer:
        boxes += [box for box in page.read_line_boxes() if min(measure_box(box)) < _MAX_LINE_THICKNESS]
    for annotation in page.text_layer.annotations:
        _, height = measure_box(annotation.box)
        if height < _MAX_LINE_THICKNESS:
            boxes.append(annotation.box)
    return boxes


def _has_text_outside_boxes(page: PdfPage, boxes: Sequence[Box]) -> bool:
    from sightrank.documents import text_detection

    letter_count = sum(
        text_detection.estimate_letter_count(image_slice.pixels, image_slice.excluded_boxes)
        for image_slice in slice_image(page, text_detection.MAX_SIDE, boxes)
    )
    return letter_count >= _MIN_DOCUMENT_LETTERS


def _is_layer_contradicted(layer_text: str, ocr_result: OcrResult) -> bool:
    """Return whether OCR saw text, but fewer than half of the terms in `layer_text`."""
    if not ocr_result.lines and not ocr_result.is_unreadable:
        return False

    layer_terms = _extract_terms(layer_text)
    confirmed_terms = layer_terms & _extract_terms(ocr_result.text)
    return len(confirmed_terms) < len(layer_terms) / 2


def _drop_duplicate_lines(ocr_result: OcrResult, layer_text: str) -> OcrResult:
    """Remove the lines whose terms are all in `layer_text`."""
    layer_terms = _extract_terms(layer_text)
    new_lines = [line for line in ocr_result.lines if not _extract_terms(line.text) <= layer_terms]
    return replace(ocr_result, lines=new_lines)


def _extract_terms(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))


def _is_below_first_line(boxes: Sequence[Box], lines: Sequence[TextSpan]) -> bool:
    """Return whether all `boxes` start below the topmost of `lines`."""
    if not boxes or not lines:
        return False

    box_tops = [top for _, top, _, _ in boxes]
    line_tops = [top for _, (_, top, _, _) in lines]
    return min(box_tops) > min(line_tops)


def _merge_page_text(
    page: PdfPage, layer_text: str, ocr_result: OcrResult, *, is_layer_footer: bool = False
) -> ExtractedText:
    """Combine `layer_text`, the page's annotations and `ocr_result`."""
    annotations = page.text_layer.annotations
    sections = [normalize_text(annotation.text) for annotation in annotations]
    sections.append(normalize_text(ocr_result.text))
    # The encoders weight the start of a text most, so a digital stamp below a scan follows it, in reading order.
    if is_layer_footer:
        sections.append(layer_text)
    else:
        sections.insert(0, layer_text)

    warning = ""
    if ocr_result.is_unreadable:
        warning = UNKNOWN_SCRIPT_MESSAGE
    elif page.text_layer.has_missing_glyphs:
        warning = _MISSING_FONT_MESSAGE

    return ExtractedText(
        text="\n\n".join(filter(None, sections)),
        is_page=True,
        rotation=ocr_result.rotation,
        slice_count=count_model_slices(page),
        lines=[*annotations, *ocr_result.lines],
        includes_text_layer=bool(layer_text),
        read_warning=warning,
    )


def _extract_raster_text(image: LazyImage) -> ExtractedText:
    """Run OCR if `image` appears to show enough text, and classify it as a page or a photo."""
    from sightrank.documents import text_detection

    if min(image.size) < _MIN_OCR_SIDE:
        return ExtractedText()

    slices = [image_slice.pixels for image_slice in slice_image(image, text_detection.MAX_SIDE)]
    letter_count = sum(map(text_detection.estimate_letter_count, slices))
    if letter_count < _MIN_DOCUMENT_LETTERS:
        return ExtractedText()

    has_flat_colors = sum(map(text_detection.has_flat_colors, slices)) > len(slices) / 2
    del slices  # OCR loads its own, larger ones
    if not has_flat_colors and letter_count < _MIN_PHOTO_LETTERS:
        return ExtractedText()

    ocr_result = _run_ocr(image)
    text = normalize_text(ocr_result.text)
    if not _is_page(image, text, ocr_result, has_flat_colors=has_flat_colors):
        return ExtractedText(text, lines=ocr_result.lines)

    return ExtractedText(
        text=text,
        is_page=True,
        rotation=ocr_result.rotation,
        slice_count=count_model_slices(image),
        lines=ocr_result.lines,
        read_warning=UNKNOWN_SCRIPT_MESSAGE if ocr_result.is_unreadable else "",
    )


def _is_page(image: LazyImage, text: str, ocr_result: OcrResult, *, has_flat_colors: bool) -> bool:
    if ocr_result.is_unreadable or len(_WORD_PATTERN.findall(text)) >= _MIN_PAGE_WORDS:
        return True
    if not has_flat_colors or not ocr_result.lines:
        return False
    return len(ocr_result.lines) >= _MIN_PAGE_LINES or _is_text_only(image, ocr_result.lines)


def _is_text_only(image: LazyImage, lines: Sequence[TextSpan]) -> bool:
    """Return whether `lines` cover nearly all pixels that differ from the background."""
    from sightrank.documents import text_detection

    gray_levels = _load_gray_thumbnail(image)
    is_foreground = np.abs(gray_levels - np.median(gray_levels)) > _MIN_FOREGROUND_CONTRAST
    is_text = text_detection.build_box_mask(gray_levels.shape, [line.box for line in lines])
    return bool((is_foreground & ~is_text).mean() < _MAX_NON_TEXT_FOREGROUND_FRACTION)


def _load_gray_thumbnail(image: LazyImage) -> np.ndarray:
    return np.asarray(image.load_downscaled(_THUMBNAIL_SIDE).convert("L"), np.int16)


def _run_ocr(image: LazyImage, excluded_boxes: Sequence[Box] = ()) -> OcrResult:
    """Run OCR on each slice of `image`, and merge the results. The rotation with the most lines wins."""
    from sightrank.documents import ocr

    if min(image.size) < _MIN_OCR_SIDE:
        return OcrResult()

    lines = []
    line_counts_by_rotation: Counter[int] = Counter()
    is_unreadable = False
    for image_slice in slice_image(image, ocr.MAX_SIDE, excluded_boxes):
        yield_to_scheduler()
        slice_result = ocr.recognize_lines(image_slice.pixels, image_slice.excluded_boxes)
        line_counts_by_rotation[slice_result.rotation] += len(slice_result.lines)
        is_unreadable |= slice_result.is_unreadable

        for line in slice_result.lines:
            box = map_box_to_parent(line.box, image_slice.region)
            # A line in an overlap is recognized in both slices.
            if image_slice.is_centered_in_core(box):
                lines.append(TextSpan(line.text, box))

    rotation, _ = line_counts_by_rotation.most_common(1)[0]
    return OcrResult(lines, rotation, is_unreadable)
