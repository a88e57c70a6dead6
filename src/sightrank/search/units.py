"""Restores a page, image or passage from its row in the index. Its file is opened only when pixels are needed."""

from contextlib import AbstractContextManager
from functools import cached_property

from PIL import Image

from sightrank.documents import formats
from sightrank.documents.extracted_text import ExtractedText, TextSpan
from sightrank.documents.lazy_image import LazyImage
from sightrank.documents.pdf import PdfPage
from sightrank.documents.scanning import DiscoveredFile
from sightrank.documents.source import Source
from sightrank.documents.units import Unit, parse_file
from sightrank.storage.index_rows import StoredUnit


def restore_unit(file: DiscoveredFile, number: int, row: StoredUnit) -> Unit:
    """Restore the unit of `file` that has `number`, from 1, and is stored as `row`."""
    location = row.fields["place"]
    if "text" in row.fields:
        return Unit(row.fields["text"], location)

    source = file.to_source(digest=row.file_digest)
    file_format = formats.get_format_or_text(file.path)
    image: LazyImage
    if file_format is formats.PDF and location.keys() == {"page"}:  # not a page of an attachment
        image = PdfPage(source, location["page"])
    else:
        image = _ImageProxy(source, file_format, number, row)
    image.extracted_text = ExtractedText.from_dict(row.fields["transcript"])
    return Unit(image, location)


class _ImageProxy(LazyImage):
    """An indexed image, whose file is parsed at the first access to its size, pixels or text layer."""

    def __init__(self, source: Source, file_format: formats.Format, unit_number: int, row: StoredUnit) -> None:
        self.name = source.name
        self.digest = str(row.image_digest)
        self.page_number = row.fields.get("number")
        self._source = source
        self._file_format = file_format
        self._unit_number = unit_number

    @cached_property
    def _image(self) -> LazyImage:
        units = parse_file(self._source, self._file_format).units
        image = units[self._unit_number - 1].content
        assert isinstance(image, LazyImage)
        image.extracted_text = self.extracted_text
        return image

    @cached_property
    def size(self) -> tuple[int, int]:  # type: ignore[override]
        return self._image.size

    def load(self, max_side: int | None = None) -> Image.Image:
        return self._image.load(max_side)

    def load_within_budget(self, max_side: int | None = None) -> AbstractContextManager[Image.Image]:
        return self._image.load_within_budget(max_side)

    def read_layer_words(self) -> list[TextSpan]:
        return self._image.read_layer_words()
