"""Defines the types that users pass as queries and candidates, and validates them into `Content`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from PIL import Image

from sightrank._util import limits
from sightrank._util.digests import hash_values
from sightrank.documents.extracted_text import ExtractedText
from sightrank.documents.file_names import is_sentence
from sightrank.documents.formats import is_visual
from sightrank.documents.images import DecodedImage, open_images
from sightrank.documents.lazy_image import ImageView, LazyImage
from sightrank.documents.source import FileVersion, Source
from sightrank.errors import InputError

_MAX_QUOTED_CHARACTERS = 80  # of a value in an error message

type ImageInput = Path | Image.Image | bytes | LazyImage


@dataclass(frozen=True)
class MultimodalInput:
    """Text and images that form one query or one candidate.

    Attributes:
        text: The text. It is never interpreted as a file name.
        images: A list or tuple of images. Each is a `Path`, a PIL image, the bytes of an image file, or the `content`
            of a page from `pdf_pages`. A leading `~` in a `Path` is expanded.
    """

    text: str = ""
    images: Sequence[ImageInput] = ()
    # The file that `read_file` read `text` from
    _file: FileVersion | None = field(default=None, compare=False, repr=False, kw_only=True)


@dataclass(frozen=True)
class Handle:
    """A reference to a prepared candidate, which can be ranked in its stead.

    Attributes:
        key: The digest of the candidate's content. `Handle(key)` rebuilds the handle from it.
        identifier: The candidate's identifier in results. The default is its index in the candidate list.
        metadata: Values that are returned with the candidate's hit.
    """

    key: str
    identifier: str | None = None
    metadata: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Content:
    """A validated query or candidate.

    Attributes:
        text: The text, without surrounding whitespace.
        images: The images.
        extracted_texts: The text of each image, or an empty tuple before extraction.
        file: The file that `text` was read from.
    """

    text: str = ""
    images: tuple[LazyImage, ...] = ()
    extracted_texts: tuple[ExtractedText, ...] = field(default=(), compare=False)
    file: FileVersion | None = field(default=None, compare=False)

    @cached_property
    def digest(self) -> str:
        return hash_values(self.text, [image.digest for image in self.images])

    @property
    def owners(self) -> list[str]:
        """The digests that own the cache entries derived from this content."""
        if not self.images:
            return [hash_values(self.text)]
        return [image.owner for image in self.images]

    @property
    def files_by_owner(self) -> list[tuple[str, FileVersion | None]]:
        """Each of `owners`, with the file that it was read from. A handle's images weren't read, and are omitted."""
        if not self.images:
            return [(hash_values(self.text), self.file)]
        return [(image.owner, image.file) for image in self.images if image.has_pixels]

    @property
    def is_blank(self) -> bool:
        blank_image_count = sum(extracted_text.is_blank for extracted_text in self.extracted_texts)
        return not self.text and blank_image_count == len(self.images)

    @property
    def is_sliced(self) -> bool:
        return any(extracted_text.slice_count > 1 for extracted_text in self.extracted_texts)

    @property
    def all_text(self) -> str:
        """The extracted text of the images, followed by `text`."""
        texts = [extracted_text.text for extracted_text in self.extracted_texts]
        texts.append(self.text)
        return "\n\n".join(filter(None, texts))

    @cached_property
    def views(self) -> tuple[LazyImage, ...]:
        """The images that a model receives: each page upright, and an elongated one in slices."""
        extracted_texts = self.extracted_texts or [ExtractedText()] * len(self.images)
        views: list[LazyImage] = []
        for image, extracted_text in zip(self.images, extracted_texts, strict=True):
            rotation = extracted_text.rotation
            slice_count = min(extracted_text.slice_count, limits.MAX_IMAGES_PER_INPUT // len(self.images))
            if rotation or slice_count > 1:
                views += [ImageView(image, rotation, index, slice_count) for index in range(slice_count)]
            else:
                views.append(image)
        return tuple(views)


type Input = str | ImageInput | MultimodalInput | Content


@dataclass(frozen=True)
class RerankCandidate:
    """A candidate with an identifier and metadata. Neither reaches the model.

    Attributes:
        identifier: The candidate's identifier in results.
        content: A `str`, an image, a `MultimodalInput` or a `Handle`.
        metadata: Values that are returned with the candidate's hit.
    """

    identifier: str
    content: Input | Handle
    metadata: Mapping[str, Any] | None = None


type Candidate = Input | RerankCandidate | Handle


def parse_content(value: object, name: str) -> Content:
    """Validate a query or candidate, and open its images.

    Args:
        value: The user's value, which should be an `Input`.
        name: Its name in error messages, such as "candidate 3".

    Raises:
        InputError: If `value` has an unsupported type, or an image is unreadable or corrupt.
        LimitError: If `value` exceeds a limit in docs/inputs.md.
    """
    if isinstance(value, Content):
        return value
    if isinstance(value, str):
        return Content(validate_text(value, name))
    if isinstance(value, MultimodalInput):
        images = _open_image_list(value.images, name)
        return Content(validate_text(value.text, name), images, file=value._file)
    return Content(images=_open_image_list([value], name))


def validate_text(text: object, name: str) -> str:
    """Check the type, length and encoding of `text`, and return it without surrounding whitespace."""
    if not isinstance(text, str):
        raise InputError(f"{name}: text must be a str, not {type(text).__name__}.")
    limits.check_limit(name, len(text), limits.MAX_TEXT_CHARACTERS, "characters")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name} is not valid Unicode: character {error.start} is an unpaired surrogate.") from error
    return text.strip()


def _open_image_list(values: object, name: str) -> tuple[LazyImage, ...]:
    if not isinstance(values, list | tuple):
        raise InputError(f"{name}: images must be a list or a tuple, not {type(values).__name__}.")
    limits.check_limit(name, len(values), limits.MAX_IMAGES_PER_INPUT, "images")

    images: list[LazyImage] = []
    for value in values:
        images += _open_image_input(value, name)
    limits.check_limit(name, len(images), limits.MAX_IMAGES_PER_INPUT, "images or TIFF pages (read_file splits a TIFF)")
    return tuple(images)


def _open_image_input(value: object, name: str) -> list[LazyImage]:
    """Open an `ImageInput`. Only a multi-page TIFF yields more than one image."""
    if isinstance(value, LazyImage):
        return [value]
    if isinstance(value, Image.Image):
        return [DecodedImage(value, name)]
    if isinstance(value, bytes | bytearray | memoryview):
        return open_images(Source(bytes(value), name))
    if isinstance(value, os.PathLike):
        # Path.expanduser would raise for a file name such as "~draft.png", which names no user.
        path = os.path.expanduser(value)
        return open_images(Source(Path(path), f"{name} ({path})"))
    if isinstance(value, str):
        raise InputError(f"{name}: a str is never opened as an image. Pass Path({value[:_MAX_QUOTED_CHARACTERS]!r}).")
    raise InputError(f"{name} is a {type(value).__name__}. Pass a str, Path, PIL image, bytes or MultimodalInput.")


def validate_candidate_list(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Return `candidates` as a list. Reject a str, bytes or a mapping, which is iterable but not a candidate list."""
    if isinstance(candidates, str | bytes | Mapping) or not isinstance(candidates, Iterable):
        raise InputError(f"candidates must be a list, not a {type(candidates).__name__}.")
    return list(candidates)


def wrap_candidates(candidates: Iterable[Candidate]) -> list[RerankCandidate]:
    """Wrap each candidate in a `RerankCandidate`, with its index as the default identifier. No file is opened.

    Raises:
        InputError: If `candidates` is not a list of candidates, or consists only of strings that look like file names.
    """
    candidates = validate_candidate_list(candidates)
    if candidates and all(map(_is_file_name, candidates)):
        raise InputError(
            f"The candidates look like file names ({candidates[0]!r}), but a str is text and never opens a file. "
            "To rank the files, pass Path(name) or pdf_pages(name). To rank the names, pass MultimodalInput(text=name)."
        )
    return [_wrap_candidate(candidate, str(index)) for index, candidate in enumerate(candidates)]


def _wrap_candidate(candidate: Candidate, default_identifier: str) -> RerankCandidate:
    if isinstance(candidate, RerankCandidate):
        return candidate
    if isinstance(candidate, Handle):
        identifier = default_identifier if candidate.identifier is None else candidate.identifier
        return RerankCandidate(identifier, candidate, candidate.metadata)
    return RerankCandidate(default_identifier, candidate)


def _is_file_name(candidate: Candidate) -> bool:
    if not isinstance(candidate, str):
        return False
    text = candidate.strip()
    return "\n" not in text and is_visual(text) and not is_sentence(text)
