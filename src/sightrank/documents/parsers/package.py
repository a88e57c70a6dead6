"""Reads ZIP archives and the XML in them. Office, OpenDocument and EPUB files are such packages."""

import io
import zipfile
from collections.abc import Iterator
from typing import Any

from lxml import etree

from sightrank._util import limits
from sightrank.documents.parsers import PASSWORD_REQUIRED_MESSAGE, Part, PartType
from sightrank.errors import InputError

# Office stores an encrypted package as a stream with this name in an OLE compound file.
_ENCRYPTED_STREAM_NAME = "EncryptedPackage".encode("utf-16-le")
_ENCRYPTED_MEMBER_FLAG = 0x1
_OPENDOCUMENT_MANIFEST = "META-INF/manifest.xml"


def parse_archive(data: bytes) -> Iterator[Part]:
    """Yield each file in a ZIP archive."""
    archive = open_archive(data)
    for member in archive.infolist():
        if not member.is_dir():
            yield Part(PartType.FILE, archive.read(member), {"attachment": member.filename})


def is_archive(data: bytes) -> bool:
    return data.startswith(b"PK")


def open_archive(data: bytes) -> zipfile.ZipFile:
    """Open a ZIP archive, or raise an `InputError` if it is encrypted or exceeds a limit."""
    if not is_archive(data) and _ENCRYPTED_STREAM_NAME in data:
        raise InputError(PASSWORD_REQUIRED_MESSAGE)

    archive = zipfile.ZipFile(io.BytesIO(data))
    members = archive.infolist()
    # The declared sizes are upper bounds, because zipfile never returns more than a member's file_size.
    uncompressed_bytes = sum(member.file_size for member in members)
    limits.check_limit("", len(members), limits.MAX_ARCHIVE_MEMBERS, "files inside")
    limits.check_limit("", uncompressed_bytes, limits.MAX_FILE_BYTES, "bytes once unpacked")

    if _is_encrypted(archive):
        raise InputError(PASSWORD_REQUIRED_MESSAGE)
    return archive


def _is_encrypted(archive: zipfile.ZipFile) -> bool:
    if _OPENDOCUMENT_MANIFEST in archive.NameToInfo and b"encryption-data" in archive.read(_OPENDOCUMENT_MANIFEST):
        return True
    return any(member.flag_bits & _ENCRYPTED_MEMBER_FLAG for member in archive.infolist())


def parse_xml(data: bytes, *, recover: bool = False) -> Any:
    """Return the root element, without resolving entities. With `recover`, lxml tolerates malformed XML."""
    parser = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True, recover=recover)
    return etree.fromstring(data, parser)


def get_attribute(element: Any, local_name: str) -> str:
    """Return the last attribute with `local_name`, or an empty string.

    Its namespace is ignored, because strict and transitional Office files use different namespaces.
    """
    for qualified_name, value in reversed(element.items()):
        if qualified_name.rpartition("}")[2] == local_name:
            return str(value)
    return ""


def get_tag(element: Any) -> str:
    """Return the element's tag without its namespace."""
    return str(element.tag).rpartition("}")[2]
