"""Reads and renders PDF pages through the sandboxed parser."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from PIL import Image

from sightrank._util import limits
from sightrank._util.digests import hash_values
from sightrank.documents import sandbox
from sightrank.documents.extracted_text import Box, TextSpan
from sightrank.documents.lazy_image import PAPER_PIXEL_BUDGET, LazyImage
from sightrank.documents.source import Source
from sightrank.text.normalization import normalize_text

_MAX_SIDE = 4096  # in pixels


def count_pages(source: Source) -> int:
    """Return the page count of the PDF in `source`, or raise a `LimitError` if it exceeds the limit."""
    page_count: int = sandbox.run_parser(source, source.name, "PDF", "pdf.count_pages")
    limits.check_limit(source.name, page_count, limits.MAX_PAGES_PER_FILE, "pages")
    return page_count


@dataclass(frozen=True)
class PdfTextLayer:
    """The text that a PDF stores for a page.

    Attributes:
        text: The text, before normalization.
        annotations: The filled form fields and the comments.
        has_artwork: Whether the page has graphics, which may show words that `text` lacks.
        has_missing_glyphs: Whether some of `text` can't be rendered, because its font is unavailable.
    """

    text: str
    annotations: list[TextSpan]
    has_artwork: bool
    has_missing_glyphs: bool


class PdfPage(LazyImage):
    """A PDF page, numbered from 1. Its size in pixels depends on its aspect ratio, and not on its physical size."""

    page_number: int
    source: Source

    def __init__(self, source: Source, page_number: int) -> None:
        self.source = source
        self.page_number = page_number
        self.name = f"{source.name}, page {page_number}"
        self.file = source.file
        self.retained_data = source.retained_data
        self.document_digest = source.digest
        self.digest = hash_values(source.digest, "page", page_number)

    @cached_property
    def size(self) -> tuple[int, int]:  # type: ignore[override]
        width, height = self._run_parser_step("get_page_size")
        budget_scale = (PAPER_PIXEL_BUDGET / (width * height)) ** 0.5
        scale = min(budget_scale, _MAX_SIDE / max(width, height))
        return max(1, int(width * scale)), max(1, int(height * scale))

    @cached_property
    def text_layer(self) -> PdfTextLayer:
        text, annotations, has_artwork, has_missing_glyphs = self._run_parser_step(
            "read_text_layer", limits.MAX_TEXT_CHARACTERS
        )
        return PdfTextLayer(
            text, [TextSpan(*annotation) for annotation in annotations], has_artwork, has_missing_glyphs
        )

    @cached_property
    def text(self) -> str:  # type: ignore[override]
        """The normalized text of the text layer."""
        return normalize_text(self.text_layer.text)

    def read_line_boxes(self) -> list[Box]:
        """Return the box of each line in the text layer."""
        boxes: list[Box] = self._run_parser_step("read_line_boxes")
        return boxes

    def read_layer_words(self) -> list[TextSpan]:
        return [TextSpan(normalize_text(text), box) for text, box in self._run_parser_step("read_words")]

    def load(self, max_side: int | None = None) -> Image.Image:
        """Render the page with a longest side of `max_side` pixels, or at `size` by default."""
        longest_side = max_side or max(self.size)
        if longest_side > _MAX_SIDE:
            # An elongated page may exceed _MAX_SIDE, up to the pixel count of a square with that side.
            aspect_ratio = max(self.size) / min(self.size)
            longest_side = min(longest_side, int(_MAX_SIDE * aspect_ratio**0.5))

        size, pixels, raw_mode, stride = self._run_parser_step("render_page", longest_side)
        return Image.frombytes("RGB", size, pixels, "raw", raw_mode, stride)

    def _run_parser_step(self, step: str, *arguments: object) -> Any:
        page_index = self.page_number - 1
        return sandbox.run_parser(self.source, self.name, "PDF", f"pdf.{step}", page_index, *arguments)
