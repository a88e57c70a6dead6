"""Reads a query or candidate from the JSON object that request files, labeled datasets and the HTTP API share."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from sightrank._util import limits
from sightrank.documents.files import open_pdf_page
from sightrank.documents.images import open_images
from sightrank.documents.inputs import MultimodalInput
from sightrank.documents.jsonl import parse_integer
from sightrank.documents.lazy_image import LazyImage
from sightrank.documents.pdf import PdfPage, count_pages
from sightrank.documents.source import Source
from sightrank.errors import InputError


class InputItem(BaseModel):
    """Any combination of text, images and one PDF page."""

    text: str | None = None
    image: str | None = None
    images: list[str] | None = Field(None, max_length=limits.MAX_IMAGES_PER_INPUT)
    pdf: str | None = None
    page: int | None = Field(None, description="The page of the PDF, counted from 1.")

    def get_texts(self) -> list[str]:
        return [] if self.text is None else [self.text]

    def get_image_references(self) -> list[str]:
        """Return the non-empty values of `image` and `images`."""
        references = [self.image, *(self.images or ())]
        return [reference for reference in references if reference]

    def read_input(
        self, open_source: Callable[[str], Source], name: str, texts: Sequence[str] | None = None
    ) -> MultimodalInput:
        """Open the item's images and PDF page, and combine them with its text.

        Args:
            open_source: A function that opens a reference to an image or a PDF, such as a path or base64 data.
            name: The item's name in error messages.
            texts: A replacement for the result of `get_texts`.
        """
        if texts is None:
            texts = self.get_texts()
        image_references = self.get_image_references()
        limits.check_limit(name, sum(map(len, texts)), limits.MAX_TEXT_CHARACTERS, "characters")
        limits.check_limit(name, len(image_references), limits.MAX_IMAGES_PER_INPUT, "images")

        images: list[LazyImage] = []
        for reference in image_references:
            images += open_images(open_source(reference))
        if self.pdf:
            images.append(self._open_page(open_source(self.pdf), name))
        return MultimodalInput(" ".join(texts), images)

    def _open_page(self, pdf_source: Source, name: str) -> PdfPage:
        if self.page is not None:
            return open_pdf_page(pdf_source, self.page)
        if count_pages(pdf_source) > 1:
            raise InputError(f'{name} is a PDF of several pages. Give its "page".')
        return open_pdf_page(pdf_source, 1)


class ItemReader:
    """A reader of the items in one file. Their paths are relative to `base_directory`."""

    def __init__(self, base_directory: Path) -> None:
        self._base_directory = base_directory
        # Items share their sources, so that a PDF is hashed once for all its pages.
        self._sources_by_path: dict[str, Source] = {}

    def __call__(self, fields: dict[str, Any], location: str) -> MultimodalInput:
        """Validate and open the item in `fields`. `location` identifies it in error messages."""
        item = _parse_item(fields, location)
        return item.read_input(partial(self._open_source, location), location)

    def _open_source(self, location: str, path: str) -> Source:
        if "\0" in path:
            raise InputError(f"{location}: {path!r} is not a path.")
        if path not in self._sources_by_path:
            source = Source(self._base_directory / path.replace("\\", "/"))
            self._sources_by_path[path] = source
        return self._sources_by_path[path]


def _parse_item(fields: dict[str, Any], location: str) -> InputItem:
    if fields.keys().isdisjoint(InputItem.model_fields):
        raise InputError(f'{location} has no "text", "image", "images" or "pdf"; its keys are {list(fields)}.')

    # An empty spreadsheet cell counts as a missing value, and "page" is ignored without "pdf".
    item_fields = {key: value for key, value in fields.items() if value != "" and key != "page"}
    if fields.get("pdf") and fields.get("page") is not None:
        item_fields["page"] = parse_integer(fields["page"], "page", location)

    try:
        return InputItem.model_validate(item_fields)
    except ValidationError as error:
        first_error = error.errors()[0]
        field_name = first_error["loc"][0]
        raise InputError(f'{location}, "{field_name}": {first_error["msg"]}.') from error
