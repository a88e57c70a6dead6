"""Parses MIME messages: email, and web pages that are saved as MHTML."""

import codecs
import email
import email.policy
import mimetypes
from collections.abc import Iterator
from typing import Any

from sightrank.documents.parsers import Location, Part, PartType, markup
from sightrank.documents.parsers.encoding import decode_text

_INDEXED_HEADERS = ("Subject", "From", "To", "Cc", "Date")
_SIGNATURE_TYPES = ("application/pgp-signature", "application/pkcs7-signature", "application/x-pkcs7-signature")


def parse_message(data: bytes) -> Iterator[Part]:
    """Yield the main headers as one paragraph, then the body and the attachments."""
    data = data.removeprefix(codecs.BOM_UTF8).lstrip()
    message = email.message_from_bytes(data, policy=email.policy.default)

    header_lines = [f"{name}: {message[name]}" for name in _INDEXED_HEADERS if message[name]]
    yield Part(PartType.TEXT, "\n".join(header_lines), {})
    yield from _parse_entity(message)


def _parse_entity(entity: Any) -> Iterator[Part]:
    """Yield the parts of a MIME entity and of its descendants."""
    content_type = entity.get_content_type()
    if content_type == "multipart/encrypted" or content_type.endswith("pkcs7-mime"):
        yield Part(PartType.WARNING, "its content is encrypted, or wrapped in a signature", {})
    elif content_type == "multipart/alternative":
        alternatives = [child for child in entity.iter_parts() if _is_displayable(child)]
        if alternatives:
            yield from _parse_entity(alternatives[-1])  # a mail client displays the last one that it supports
    elif content_type.startswith("multipart/") and entity.is_multipart():
        for child in entity.iter_parts():
            yield from _parse_entity(child)
    elif content_type == "message/rfc822":
        yield _extract_attached_message(entity)
    elif content_type not in _SIGNATURE_TYPES:
        yield from _parse_leaf_entity(entity, content_type)


def _is_displayable(entity: Any) -> bool:
    return bool(entity.is_multipart()) or entity.get_content_subtype() in ("html", "plain")


def _extract_attached_message(entity: Any) -> Part:
    message = entity.get_payload(0)
    data = message.as_bytes()
    name = entity.get_filename() or message["Subject"] or "message"
    return Part(PartType.FILE, data, {"attachment": f"{name.removesuffix('.eml')}.eml"})


def _parse_leaf_entity(entity: Any, content_type: str) -> Iterator[Part]:
    data = entity.get_payload(decode=True) or b""
    file_name = entity.get_filename()
    if not file_name and content_type in ("text/plain", "text/html"):
        yield from _parse_body(entity, content_type, data)
    elif content_type.startswith("image/") and not entity.is_attachment():
        location: Location = {"attachment": file_name} if file_name else {}
        yield Part(PartType.IMAGE, data, location)
    elif file_name or content_type != "text/css":
        yield Part(PartType.FILE, data, {"attachment": _build_attachment_name(file_name, content_type)})


def _parse_body(entity: Any, content_type: str, data: bytes) -> Iterator[Part]:
    warnings: list[Part] = []
    try:
        text = data.decode(entity.get_content_charset() or "ascii")
    except LookupError, UnicodeError:  # the charset parameter is missing or wrong
        text, warnings = decode_text(data)

    if content_type == "text/html":
        yield from markup.parse_html(text)
    else:
        yield Part(PartType.TEXT, text, {})
    yield from warnings


def _build_attachment_name(file_name: str | None, content_type: str) -> str:
    """Return `file_name`, with the suffix for `content_type` if it has none."""
    name = file_name or "unnamed"
    if "." in name:
        return name
    suffix = mimetypes.guess_extension(content_type) or ""
    return name + suffix
