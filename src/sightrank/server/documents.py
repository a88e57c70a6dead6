"""Converts a request's documents to the ranker's inputs. No local path is ever opened."""

import time
from collections.abc import Collection, Sequence
from functools import partial
from http import HTTPStatus
from typing import NamedTuple

import httpx

from sightrank._util import limits
from sightrank._util.data_urls import decode_base64_or_data_url
from sightrank.documents.files import open_pdf_page
from sightrank.documents.images import open_images
from sightrank.documents.inputs import Content, Handle, parse_content
from sightrank.documents.pdf import count_pages
from sightrank.documents.source import Source
from sightrank.errors import InputError
from sightrank.server.request_bodies import MAX_BODY_BYTES
from sightrank.server.schema import MAX_DOCUMENTS, Document, DocumentToPrepare

_FETCH_TIMEOUT_SECONDS = 30
_MAX_IMAGES_PER_REQUEST = MAX_DOCUMENTS + limits.MAX_IMAGES_PER_INPUT
# A document with exactly one of these sets of fields is a file that may have several pages.
_MULTIPAGE_FIELD_SETS = ({"pdf"}, {"pdf", "pages"}, {"image"})


class PageInput(NamedTuple):
    """A document, or one page of it. `page_number` is None if the document has no pages."""

    page_number: int | None
    value: Content | Handle


class DocumentReader:
    """Reads the documents of one request, and enforces the limits on their total.

    Args:
        allowed_hosts: The hosts, in lower case, from which URLs may be fetched.
        text_fields: The fields that contain a document's text. The default is "text".
    """

    def __init__(self, allowed_hosts: Collection[str], text_fields: Sequence[str] | None = None) -> None:
        self._allowed_hosts = allowed_hosts
        self._text_fields = text_fields or ["text"]
        self._fetched_byte_count = 0
        self._image_count = 0

    def read_document(self, document: str | Document, name: str) -> Content | Handle:
        """Decode or fetch a document's parts. `name` identifies the document in errors."""
        if isinstance(document, str):
            return parse_content(document, name)

        has_images = bool(document.get_image_references() or document.pdf)
        if document.handle is not None:
            if has_images or any(document.get_texts()):
                raise InputError(f"{name} has a handle and content. Send only one of them.")
            return Handle(document.handle)

        texts = document.get_texts(self._text_fields)
        if not texts and not has_images:
            raise InputError(f"{name} has none of {', '.join(self._text_fields)}, image, content or pdf.")
        content = parse_content(document.read_input(partial(self._load_source, name=name), name, texts), name)
        self._count_images(len(content.images))
        return content

    def read_pages(self, document: str | DocumentToPrepare, name: str) -> list[PageInput]:
        """Read a document as `read_document` does, but split a TIFF, or a PDF without `page`, into its pages."""
        if isinstance(document, str):
            return [PageInput(None, self.read_document(document, name))]

        if document.model_fields_set in _MULTIPAGE_FIELD_SETS:
            if document.pdf:
                return self._read_pdf_pages(self._load_source(document.pdf, name), document.pages)
            if document.image:
                return self._read_image_pages(self._load_source(document.image, name))
        return [PageInput(document.page, self.read_document(document, name))]

    def _read_pdf_pages(self, source: Source, page_numbers: Sequence[int] | None) -> list[PageInput]:
        if page_numbers is None:
            page_numbers = range(1, count_pages(source) + 1)
        pages = [open_pdf_page(source, page_number) for page_number in page_numbers]
        self._count_images(len(pages))
        return [PageInput(page.page_number, Content(images=(page,))) for page in pages]

    def _read_image_pages(self, source: Source) -> list[PageInput]:
        images = open_images(source)
        self._count_images(len(images))
        if len(images) == 1:
            return [PageInput(None, Content(images=(images[0],)))]
        return [PageInput(number, Content(images=(image,))) for number, image in enumerate(images, start=1)]

    def _count_images(self, image_count: int) -> None:
        self._image_count += image_count
        limits.check_limit("The request", self._image_count, _MAX_IMAGES_PER_REQUEST, "pages and images")

    def _load_source(self, value: str, name: str) -> Source:
        """Load a file from base64, a data URL or an HTTP URL."""
        if _is_http_url(value):
            return Source(self._fetch_url(value, name), name)
        try:
            return Source(decode_base64_or_data_url(value), name)
        except ValueError as error:
            raise InputError(f"{name} is neither base64 nor a data URL. The server opens no path.") from error

    def _fetch_url(self, url: str, name: str) -> bytes:
        deadline = time.monotonic() + _FETCH_TIMEOUT_SECONDS
        try:
            parsed_url = httpx.URL(url)
            if not self._is_allowed(parsed_url):
                raise InputError(f"{name} is a URL on a host that the operator hasn't allowed. Send it as base64.")

            # Follow no redirect, which could lead to any host. Accept no compression, which could expand without bound.
            headers = {"Accept-Encoding": "identity"}
            with httpx.stream("GET", parsed_url, timeout=_FETCH_TIMEOUT_SECONDS, headers=headers) as response:
                return self._read_response(response, deadline, name)
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise InputError(f"{name} can't be fetched: {type(error).__name__}.") from error

    def _is_allowed(self, url: httpx.URL) -> bool:
        return url.host in self._allowed_hosts or url.netloc.decode() in self._allowed_hosts

    def _read_response(self, response: httpx.Response, deadline: float, name: str) -> bytes:
        if response.status_code != HTTPStatus.OK:
            raise InputError(f"{name} can't be fetched: its host responded with status {response.status_code}.")

        data = bytearray()
        for chunk in response.iter_raw():
            data += chunk
            self._fetched_byte_count += len(chunk)
            limits.check_limit(f"With {name}, the request", self._fetched_byte_count, MAX_BODY_BYTES, "fetched bytes")
            if time.monotonic() > deadline:
                raise InputError(f"{name} can't be fetched within {_FETCH_TIMEOUT_SECONDS} seconds.")
        return bytes(data)


def _is_http_url(value: str) -> bool:
    prefix = value[: len("https://")]  # `value` may be megabytes of base64
    return prefix.lower().startswith(("http://", "https://"))
