"""Parses and renders PDFs with PDFium. `documents.pdf` calls the public functions by name, through the sandbox."""

import ctypes
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from sightrank.documents.parsers import PASSWORD_REQUIRED_MESSAGE, Part, PartType
from sightrank.errors import InputError

type Box = tuple[float, float, float, float]  # left, top, right and bottom, as fractions of the rendered page
type TextSpan = tuple[str, Box]

_DEVICE_SIDE_PIXELS = 100_000  # PDFium maps page coordinates to integer pixels, so a large device keeps precision
_RENDER_MARGIN_PIXELS = 0.01  # bitmap sizes are rounded up, so the scale targets slightly less than max_side
# The total image area, and the total segment count of complex paths, that could show a few words.
_MIN_ARTWORK_PIXELS = 3000
_MIN_ARTWORK_SEGMENTS = 100
_MAX_SIMPLE_PATH_SEGMENTS = 6  # rules and rectangles
_GLYPH_PROBE_FONT_SIZE = 12
_MAX_BMP_CODE_POINT = 0xFFFF

_LINE_END_HYPHEN = "\x02"  # PDFium's marker for a hyphen at the end of a line
_WORD = re.compile(r"[^\s\x00\x02]+\x02?")
_CJK_CHARACTER = re.compile("[\u2e80-\u9fff\uac00-\ud7af]")
_IGNORED_ANNOTATION_TYPES = (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP)
_GRAPHIC_ANNOTATION_TYPES = (raw.FPDF_ANNOT_STAMP, raw.FPDF_ANNOT_FREETEXT, raw.FPDF_ANNOT_INK)
_TEXT_FIELD_TYPES = (raw.FPDF_FORMFIELD_TEXTFIELD, raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX)


def open_document(data: bytes) -> pdfium.PdfDocument:
    """Open a PDF. The sandbox caches the result, and passes it to the other public functions."""
    try:
        document = pdfium.PdfDocument(data)
    except pdfium.PdfiumError as error:
        if error.err_code == raw.FPDF_ERR_PASSWORD:
            raise InputError(PASSWORD_REQUIRED_MESSAGE) from None
        raise
    document.init_forms()  # otherwise filled form fields are not rendered
    return document


def count_pages(document: pdfium.PdfDocument) -> int:
    """Return the page count."""
    return len(document)


def get_page_size(document: pdfium.PdfDocument, page_index: int) -> Any:
    """Return the page's width and height in points."""
    return document.get_page_size(page_index)


def render_page(
    document: pdfium.PdfDocument, page_index: int, max_side: int
) -> tuple[tuple[int, int], bytes, str, int]:
    """Render the page, and return the bitmap's size, pixels, channel order and stride."""
    with closing(document[page_index]) as page:
        scale = (max_side - _RENDER_MARGIN_PIXELS) / max(page.get_size())
        with closing(page.render(scale=scale)) as bitmap:
            return (bitmap.width, bitmap.height), bytes(bitmap.buffer), bitmap.mode, bitmap.stride


def read_text_layer(
    document: pdfium.PdfDocument, page_index: int, max_length: int
) -> tuple[str, list[TextSpan], bool, bool]:
    """Return the fields of `PdfTextLayer`, with the text truncated to `max_length` characters."""
    with closing(document[page_index]) as page, closing(page.get_textpage()) as text_page:
        text = text_page.get_text_bounded()[:max_length]
        text = text.replace(_LINE_END_HYPHEN, "-\n")
        annotations, has_graphic_annotations = _read_annotations(document, page)
        has_artwork = has_graphic_annotations or _has_artwork(page)
        has_missing_glyphs = bool(_CJK_CHARACTER.search(text)) and _has_missing_glyphs(text_page)
        return text, annotations, has_artwork, has_missing_glyphs


def read_line_boxes(document: pdfium.PdfDocument, page_index: int) -> list[Box]:
    """Return the box of each line in the text layer."""
    with closing(document[page_index]) as page, closing(page.get_textpage()) as text_page:
        return [_normalize_box(page, *text_page.get_rect(index)) for index in range(text_page.count_rects())]


def read_words(document: pdfium.PdfDocument, page_index: int) -> list[TextSpan]:
    """Return each word of the text layer that is inside the crop box, with its box."""
    with closing(document[page_index]) as page, closing(page.get_textpage()) as text_page:
        spans = []
        for match in _WORD.finditer(_read_characters(text_page)):
            character_boxes = map(text_page.get_charbox, range(match.start(), match.end()))
            lefts, bottoms, rights, tops = zip(*character_boxes, strict=True)
            box = _normalize_box(page, min(lefts), min(bottoms), max(rights), max(tops))

            left, top, right, bottom = box
            if left < right and top < bottom:
                spans.append((match[0].replace(_LINE_END_HYPHEN, "-"), box))
        return spans


def parse_embedded_content(document: pdfium.PdfDocument) -> list[Part]:
    """Return the content that is on no page: a portfolio's files, other attachments, and an XFA form's data."""
    return _extract_attachments(document) + _parse_xfa_form(document)


def _extract_attachments(document: pdfium.PdfDocument) -> list[Part]:
    parts = []
    for index in range(document.count_attachments()):
        attachment = document.get_attachment(index)
        try:
            parts.append(Part(PartType.FILE, bytes(attachment.get_data()), {"attachment": attachment.get_name()}))
        except pdfium.PdfiumError:
            parts.append(Part(PartType.WARNING, f"its attachment {attachment.get_name()} holds no data", {}))
    return parts


def _parse_xfa_form(document: pdfium.PdfDocument) -> list[Part]:
    packet_count = raw.FPDF_GetXFAPacketCount(document)
    if packet_count <= 0:
        return []

    xml_data = b"".join(_read_xfa_packet(document, index) for index in range(packet_count))
    parts = [Part(PartType.TEXT, value, {"section": "form data"}) for value in _iterate_xfa_values(xml_data)]
    if document.get_formtype() == raw.FORMTYPE_XFA_FULL:
        warning = "its pages are an XFA form, of which only the filled-in data can be read"
        parts.append(Part(PartType.WARNING, warning, {}))
    return parts


def _read_xfa_packet(document: pdfium.PdfDocument, packet_index: int) -> bytes:
    byte_count = ctypes.c_ulong()
    raw.FPDF_GetXFAPacketContent(document, packet_index, None, 0, byte_count)
    buffer = ctypes.create_string_buffer(byte_count.value)
    raw.FPDF_GetXFAPacketContent(document, packet_index, buffer, byte_count.value, byte_count)
    return buffer.raw


def _iterate_xfa_values(xml_data: bytes) -> Iterator[str]:
    from sightrank.documents.parsers.package import parse_xml  # other PDFs don't need lxml

    for datasets in parse_xml(xml_data, recover=True).iter("{*}datasets"):
        for data_element in datasets.iterfind("{*}data"):
            for text in data_element.itertext():
                if text.strip():
                    yield text.strip()


def _read_characters(text_page: pdfium.PdfTextPage) -> str:
    """Return a string whose offsets equal PDFium's character indices."""
    code_points = (raw.FPDFText_GetUnicode(text_page, index) for index in range(text_page.count_chars()))
    return "".join(chr(code_point) if code_point <= sys.maxunicode else " " for code_point in code_points)


def _normalize_box(page: pdfium.PdfPage, left: float, bottom: float, right: float, top: float) -> Box:
    """Map a rectangle in page space to a `Box`. The page's rotation may swap its corners."""
    first_x, first_y = _normalize_point(page, left, bottom)
    second_x, second_y = _normalize_point(page, right, top)
    return min(first_x, second_x), min(first_y, second_y), max(first_x, second_x), max(first_y, second_y)


def _normalize_point(page: pdfium.PdfPage, x: float, y: float) -> tuple[float, float]:
    """Map a point in page space to fractions of the rendered page from its top left, clamped to [0, 1]."""
    device_x = ctypes.c_int()
    device_y = ctypes.c_int()
    raw.FPDF_PageToDevice(page, 0, 0, _DEVICE_SIDE_PIXELS, _DEVICE_SIDE_PIXELS, 0, x, y, device_x, device_y)
    x_fraction = device_x.value / _DEVICE_SIDE_PIXELS
    y_fraction = device_y.value / _DEVICE_SIDE_PIXELS
    return min(max(x_fraction, 0), 1), min(max(y_fraction, 0), 1)


def _read_annotations(document: pdfium.PdfDocument, page: pdfium.PdfPage) -> tuple[list[TextSpan], bool]:
    """Return the filled fields and the comments, and whether any annotation may render text that they lack."""
    spans = []
    has_graphic_annotations = False
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        text, is_graphic = _read_annotation(annotation, document.formenv)
        has_graphic_annotations |= is_graphic

        rectangle = raw.FS_RECTF()
        if text.strip() and raw.FPDFAnnot_GetRect(annotation, rectangle):
            box = _normalize_box(page, rectangle.left, rectangle.bottom, rectangle.right, rectangle.top)
            spans.append((text, box))
        raw.FPDFPage_CloseAnnot(annotation)
    return spans, has_graphic_annotations


def _read_annotation(annotation: Any, form_environment: Any) -> tuple[str, bool]:
    """Return the annotation's text, and whether it may render other text."""
    subtype = raw.FPDFAnnot_GetSubtype(annotation)
    if subtype in _IGNORED_ANNOTATION_TYPES or raw.FPDFAnnot_GetFlags(annotation) & raw.FPDF_ANNOT_FLAG_HIDDEN:
        return "", False
    if subtype != raw.FPDF_ANNOT_WIDGET:
        text = _read_utf16_string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
        return text, subtype in _GRAPHIC_ANNOTATION_TYPES

    if not form_environment:
        return "", True
    if raw.FPDFAnnot_GetFormFieldType(form_environment, annotation) not in _TEXT_FIELD_TYPES:
        return "", False
    if raw.FPDFAnnot_GetFormFieldFlags(form_environment, annotation) & raw.FPDF_FORMFLAG_TEXT_PASSWORD:
        return "", False
    return _read_utf16_string(raw.FPDFAnnot_GetFormFieldValue, form_environment, annotation), False


def _read_utf16_string(getter: Callable[..., int], *arguments: object) -> str:
    """Call a PDFium string getter once for the length and once for the content, which ends in a 2-byte NUL."""
    byte_count = getter(*arguments, None, 0)
    buffer = ctypes.create_string_buffer(byte_count)
    getter(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), byte_count)
    return buffer.raw[:-2].decode("utf-16-le", "replace")


def _iterate_graphic_objects(
    parent: Any, count_objects: Callable[..., int], get_object: Callable[..., Any]
) -> Iterator[tuple[int, Any]]:
    """Yield the type and handle of each non-text object, including those inside form XObjects.

    It uses the raw API, because pypdfium2's wrappers would take longer than the text extraction.
    """
    for index in range(count_objects(parent)):
        page_object = get_object(parent, index)
        object_type = raw.FPDFPageObj_GetType(page_object)
        if object_type == raw.FPDF_PAGEOBJ_FORM:
            yield from _iterate_graphic_objects(page_object, raw.FPDFFormObj_CountObjects, raw.FPDFFormObj_GetObject)
        elif object_type != raw.FPDF_PAGEOBJ_TEXT:
            yield object_type, page_object


def _has_artwork(page: pdfium.PdfPage) -> bool:
    """Return whether the page has images or complex paths. Only those can show words that the text layer lacks."""
    pixel_count = 0
    segment_count = 0
    width = ctypes.c_uint()
    height = ctypes.c_uint()
    graphic_objects = _iterate_graphic_objects(page.raw, raw.FPDFPage_CountObjects, raw.FPDFPage_GetObject)
    for object_type, page_object in graphic_objects:
        if object_type == raw.FPDF_PAGEOBJ_PATH:
            path_segment_count = raw.FPDFPath_CountSegments(page_object)
            if path_segment_count > _MAX_SIMPLE_PATH_SEGMENTS:
                segment_count += path_segment_count
        elif object_type == raw.FPDF_PAGEOBJ_IMAGE and raw.FPDFImageObj_GetImagePixelSize(page_object, width, height):
            pixel_count += width.value * height.value

        if pixel_count >= _MIN_ARTWORK_PIXELS or segment_count >= _MIN_ARTWORK_SEGMENTS:
            return True
    return False


def _has_missing_glyphs(text_page: pdfium.PdfTextPage) -> bool:
    """Return whether the first CJK letter's font is neither embedded nor installed. PDFium then renders nothing."""
    for index in range(text_page.count_chars()):
        code_point = raw.FPDFText_GetUnicode(text_page, index)
        if not _is_cjk_letter(code_point):
            continue

        text_object = raw.FPDFText_GetTextObject(text_page, index)
        font = raw.FPDFTextObj_GetFont(text_object)
        if raw.FPDFFont_GetIsEmbedded(font):
            return False
        if raw.FPDFTextObj_GetTextRenderMode(text_object) == raw.FPDF_TEXTRENDERMODE_INVISIBLE:
            return False
        return not raw.FPDFFont_GetGlyphPath(font, code_point, _GLYPH_PROBE_FONT_SIZE)
    return False


def _is_cjk_letter(code_point: int) -> bool:
    if code_point > _MAX_BMP_CODE_POINT:
        return False
    character = chr(code_point)
    return bool(_CJK_CHARACTER.match(character)) and character.isalpha()
