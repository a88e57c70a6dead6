"""Parses a file into units: its pages, images and passages, each with its location."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from sightrank._util import limits
from sightrank.diagnostics import Diagnostic, DiagnosticCode
from sightrank.documents import formats, sandbox
from sightrank.documents.access import is_hidden
from sightrank.documents.images import open_images
from sightrank.documents.lazy_image import LazyImage
from sightrank.documents.parsers import Location, Part, PartType
from sightrank.documents.passages import build_passages
from sightrank.documents.pdf import PdfPage, count_pages
from sightrank.documents.source import Source
from sightrank.errors import InputError, LimitError

# Smaller embedded images are bullets and icons.
_MIN_IMAGE_SIDE_PIXELS = 32
_MIN_IMAGE_AREA_PIXELS = 100 * 100
_MAX_REPORTED_CAUSES = 3


class Unit(NamedTuple):
    """A passage, a page or an image: what is indexed and ranked as one candidate."""

    content: str | LazyImage
    location: Location


@dataclass
class ParsedFile:
    """The content of a file, including that of its nested files.

    Attributes:
        units: Its pages, passages and images.
        omissions: The cause, for each piece of content that was omitted or may be decoded incorrectly.
    """

    units: list[Unit] = field(default_factory=list)
    omissions: list[str] = field(default_factory=list)


def parse_file(source: Source, file_format: formats.Format) -> ParsedFile:
    """Parse a file, and the files nested in it, into units.

    Args:
        source: The file's content.
        file_format: The format to parse it as.

    Returns:
        The units, and a warning for each nested file or image that can't be read.

    Raises:
        InputError: The file is damaged, is encrypted or exceeds a limit.
    """
    collector = _UnitCollector()
    collector.add_file(source, file_format, file_location={}, depth=0)
    return collector.parsed_file


def parse_parts(source: Source, file_format: formats.Format) -> list[Part]:
    """Run the format's parser on `source` in the sandbox, and return its raw output."""
    parts: list[Part] = sandbox.run_parser(source, source.name, file_format.name, file_format.parser)
    return parts


def describe_partial_read(name: object, causes: Iterable[str]) -> list[Diagnostic]:
    """Return one diagnostic that lists the first distinct `causes` for the file `name`, or none without causes."""
    unique_causes = list(dict.fromkeys(causes))
    if not unique_causes:
        return []

    reported_causes = unique_causes[:_MAX_REPORTED_CAUSES]
    omitted_count = len(unique_causes) - len(reported_causes)
    if omitted_count:
        reported_causes.append(f"and {omitted_count} more")
    return [Diagnostic(DiagnosticCode.PARTIAL_READ, f"Read in part: {name}: {'; '.join(reported_causes)}.")]


class _UnitCollector:
    """The units of one top-level file. The limits on nested files apply to their total over all depths."""

    def __init__(self) -> None:
        self.parsed_file = ParsedFile()
        self._nested_file_count = 0
        self._nested_byte_count = 0
        self._image_digests: set[str] = set()

    def add_file(self, source: Source, file_format: formats.Format, file_location: Location, depth: int) -> None:
        """Add the units of `source`. `file_location` is its location in the top-level file, where `depth` is 0."""
        if file_format is formats.IMAGE:
            self._add_image_frames(source, file_location)
            return
        if file_format is formats.PDF:
            self._add_pdf_pages(source, file_location)

        parts = parse_parts(source, file_format)
        paragraphs = (part for part in parts if part.part_type is PartType.TEXT)
        for text, location in build_passages(paragraphs):
            self._add_unit(text, location | file_location)

        for part_type, value, location in parts:
            if part_type is PartType.WARNING:
                self._add_warning(f"in {source.name}, {value!s}" if depth else str(value))
            elif isinstance(value, bytes) and part_type is PartType.IMAGE:
                image_source = source.wrap_member(value, f"an image in {source.name}")
                self._add_embedded_image(image_source, location | file_location)
            elif isinstance(value, bytes):
                nested_path = _join_attachment_names(file_location, location)
                nested_location = file_location | location | {"attachment": nested_path}
                self._add_nested_file(source.wrap_member(value, nested_path), nested_location, depth + 1)

    def _add_image_frames(self, source: Source, file_location: Location) -> None:
        frames = open_images(source)
        for page_number, frame in enumerate(frames, start=1):
            frame_location: Location = {"page": page_number} if len(frames) > 1 else {}
            self._add_unit(frame, file_location | frame_location)

    def _add_pdf_pages(self, source: Source, file_location: Location) -> None:
        for page_number in range(1, count_pages(source) + 1):
            self._add_unit(PdfPage(source, page_number), file_location | {"page": page_number})

    def _add_embedded_image(self, source: Source, location: Location) -> None:
        if source.digest in self._image_digests:  # such as a logo on every slide
            return
        self._image_digests.add(source.digest)

        try:
            image = open_images(source)[0]
        except LimitError as error:
            self._add_warning(str(error).rstrip("."))
        except InputError:
            self._add_warning("an image is damaged, or a drawing such as SVG or EMF")
        else:
            width, height = image.size
            if min(width, height) >= _MIN_IMAGE_SIDE_PIXELS and width * height >= _MIN_IMAGE_AREA_PIXELS:
                self._add_unit(image, location)

    def _add_nested_file(self, source: Source, location: Location, depth: int) -> None:
        if any(is_hidden(component) for component in source.name.split("/")):
            return

        self._nested_file_count += 1
        self._nested_byte_count += len(source.retained_data)
        if depth > limits.MAX_NESTING_DEPTH:
            self._add_warning(f"files nest more than {limits.MAX_NESTING_DEPTH} deep, which is the limit")
            return
        if self._nested_file_count > limits.MAX_NESTED_FILES or self._nested_byte_count > limits.MAX_FILE_BYTES:
            self._add_warning(
                f"it holds more than {limits.MAX_NESTED_FILES:,} files or {limits.MAX_FILE_BYTES:,} bytes, "
                "which is the limit"
            )
            return

        file_format = formats.find_format(source.name, is_nested=True)
        if file_format is None:
            self._add_warning(f"{source.name} is of another type")
            return

        try:
            self.add_file(source, file_format, location, depth)
        except InputError as error:
            if error.is_transient:  # otherwise the outer file would be indexed permanently without this nested file
                raise
            self._add_warning(str(error).rstrip("."))

    def _add_unit(self, content: str | LazyImage, location: Location) -> None:
        self.parsed_file.units.append(Unit(content, location))

    def _add_warning(self, cause: str) -> None:
        self.parsed_file.omissions.append(cause)


def _join_attachment_names(*locations: Location) -> str:
    """Return the path of a nested file, such as "reports.zip/2026.pdf", from its locations, outermost first."""
    return "/".join(str(location["attachment"]) for location in locations if "attachment" in location)
