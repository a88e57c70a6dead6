"""Decodes text whose encoding is unknown, and parses plain text files."""

import chardet

from sightrank.documents.parsers import Part, PartType
from sightrank.errors import InputError

# These encodings use only ASCII bytes, so ordinary text can be mistaken for them.
_EXCLUDED_ENCODINGS = ("hz", "utf-7")


def parse_text(data: bytes) -> list[Part]:
    """Return the full text as one part, followed by any decoding warning."""
    text, warnings = decode_text(data)
    return [Part(PartType.TEXT, text, {"line": 1}), *warnings]


def decode_text(data: bytes) -> tuple[str, list[Part]]:
    """Return the text, with a warning if it has invalid bytes or its encoding is not certain."""
    if b"\0\0\0\0" in data or data.startswith(b"%PDF"):
        raise InputError("is not text, and its name doesn't say what else it is.")

    detection = chardet.detect(data, max_bytes=max(len(data), 1), exclude_encodings=_EXCLUDED_ENCODINGS)
    encoding = detection["encoding"] or "utf-8"  # chardet returns None for text with control characters
    text = data.decode(encoding, "replace")

    if "\ufffd" in text:
        return text, [Part(PartType.WARNING, f"some of its characters are damaged, or not {encoding}", {})]
    if text.isascii() or encoding.lower().startswith("utf"):
        return text, []
    return text, [Part(PartType.WARNING, f"its encoding is a guess, {encoding}; save it as UTF-8 to be sure", {})]
