"""Parses each family of file formats. A parser runs in the sandbox, receives only bytes, and follows no link.

The sandbox prefixes the message of a parser's `InputError` with the file's name, so it starts with a verb.
"""

from enum import Enum, auto
from typing import NamedTuple

PASSWORD_REQUIRED_MESSAGE = "needs a password. Save a copy without one."

# A position in a file, with the keys "page", "sheet", "row", "line", "section" and "attachment", all optional.
type Location = dict[str, str | int]


class PartType(Enum):
    """The meaning of a part's `value`."""

    TEXT = auto()  # a paragraph or a table row
    IMAGE = auto()  # the bytes of an embedded image
    FILE = auto()  # the bytes of a nested file, whose name is the "attachment" of its location
    WARNING = auto()  # the reason why some content was omitted or may be decoded incorrectly


class Part(NamedTuple):
    """One item of a parser's output."""

    part_type: PartType
    value: str | bytes
    location: Location
