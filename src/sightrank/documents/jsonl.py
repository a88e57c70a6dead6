"""Reads JSON Lines files, including the variants that editors, spreadsheets and data frames write.

A `location`, such as "queries.jsonl, line 3", identifies a record in error messages.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from sightrank.documents.source import read_text
from sightrank.errors import InputError

_PADDING_CHARACTERS = " \t\ufeff\x1a"  # including a byte order mark and the DOS end-of-file character
# After a decimal comma, only zeros are accepted: "3,5" may be a list.
_ZERO_DECIMAL_COMMA = re.compile(r",00?$")
# Three digits after a point may be a group of thousands.
_THOUSANDS_GROUP = re.compile(r"\.\d{3}$")


def read_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the location and the text of each non-blank line."""
    # splitlines() would also split at characters that JSON strings may contain, such as U+2028.
    text = read_text(path).replace("\r\n", "\n").replace("\r", "\n")
    for line_number, padded_line in enumerate(text.split("\n"), start=1):
        line = padded_line.strip(_PADDING_CHARACTERS)
        if line:
            yield f"{path}, line {line_number}", line


def read_json_lines(path: Path) -> list[tuple[str, str]]:
    """Return the location and the JSON text of each line, or of each item if the file is one JSON array."""
    located_lines = list(read_lines(path))
    line_texts = [line for _, line in located_lines]
    if line_texts and line_texts[0].startswith("["):
        with suppress(ValueError, RecursionError):
            items = json.loads("".join(line_texts))
            return [(f"{path}, item {number}", json.dumps(item)) for number, item in enumerate(items, start=1)]
    return located_lines


def normalize_keys(record: dict[str, Any]) -> dict[str, Any]:
    """Strip and lowercase the keys, so that a spreadsheet header such as "Text" is recognized.

    A key stays as it is if `record` also has its normalized form.
    """
    normalized_record = {}
    for key, value in record.items():
        normalized_key = key.strip().lower()
        if normalized_key in record:
            normalized_record[key] = value
        else:
            normalized_record[normalized_key] = value
    return normalized_record


def parse_object(location: str, line: str) -> dict[str, Any]:
    """Parse `line` as a JSON object, and normalize its keys."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{location} is not JSON ({error}). Write one object on each line.") from error
    if not isinstance(record, dict):
        raise InputError(f"{location} is not a JSON object. Write one object on each line.")
    return normalize_keys(record)


def parse_identifier(value: object, location: str) -> str:
    """Convert a non-empty string or an integer to an identifier."""
    if isinstance(value, bool) or not isinstance(value, str | int) or value == "":
        raise InputError(f"{location}: the id must be a non-empty string or an integer, not {value!r}.")
    return str(value)


def parse_integer(value: object, field_name: str, location: str) -> int:
    """Parse an integer that may be written as 3, 3.0, "3" or "3,0". Reject "3.000", which is ambiguous."""
    with suppress(ValueError):
        text = _ZERO_DECIMAL_COMMA.sub("", str(value))
        number = float(text)
        if number.is_integer() and not _THOUSANDS_GROUP.search(text):
            return int(number)
    raise InputError(f"{location}: the {field_name} must be one whole number, not {value!r}.")
