"""Images in the frameworks' documents. No URL is fetched, and no path from metadata is opened."""

import os
from collections.abc import Mapping
from typing import Any

from sightrank._util.data_urls import decode_base64_or_data_url
from sightrank.documents import formats
from sightrank.documents.images import open_images
from sightrank.documents.source import Source
from sightrank.errors import InputError

_DATA_URL_PREFIX = "data:image/"
_BASE64_SIGNATURES = ("iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR")  # PNG, JPEG, GIF and WebP
_IMAGE_KEYS = frozenset({"image", "image_base64", "image_path", "image_uri", "image_url"})


def decode_image(encoded: str, name: str) -> bytes:
    """Decode base64 or a data URL. `name` identifies the document in errors."""
    try:
        return decode_base64_or_data_url(encoded)
    except ValueError as error:
        raise InputError(f"{name} has an image that is neither base64 nor a data URL.") from error


def is_image_data(data: bytes) -> bool:
    """Return whether `data` is a file in a supported image format."""
    try:
        open_images(Source(data, "the data"))
    except InputError:
        return False
    return True


def is_encoded_image(text: str) -> bool:
    """Return whether the whole text is an image in base64 or in a data URL."""
    if not text.startswith((_DATA_URL_PREFIX, *_BASE64_SIGNATURES)):
        return False
    try:
        return is_image_data(decode_image(text, "the text"))
    except InputError:
        return False


def check_no_image_reference(metadata: Mapping[str, Any], name: str, metadata_expression: str) -> None:
    """Raise InputError if a document without content refers to an image in its metadata.

    Args:
        metadata: The document's metadata.
        name: Identifies the document in the error.
        metadata_expression: The Python expression for the metadata of a document `d`, for the error's example.
    """
    for key, value in metadata.items():
        if _is_image_reference(key, value):
            raise InputError(
                f"{name} has no content, and its metadata {key!r} refers to an image. sightrank opens no path and "
                "fetches no URL from metadata. Pass to_candidate, a function that returns the image's Path or bytes. "
                f"For a trusted path: to_candidate=lambda d: Path({metadata_expression}[{key!r}])."
            )


def _is_image_reference(key: str, value: object) -> bool:
    if not isinstance(value, str | os.PathLike):
        return key in _IMAGE_KEYS and value is not None
    text = str(value)
    if key in _IMAGE_KEYS:
        return bool(text)
    return text.startswith(_DATA_URL_PREFIX) or formats.find_format(text.partition("?")[0]) is formats.IMAGE
