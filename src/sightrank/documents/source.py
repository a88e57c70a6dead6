"""Reads the bytes of input files, and detects changes to them."""

import hashlib
import json
import os
from pathlib import Path
from typing import NamedTuple

from sightrank._util import limits
from sightrank.errors import InputError, build_transient_error


def read_bytes(path: Path, name: str | None = None) -> bytes:
    """Read a regular file within the size limit. `name` replaces `path` in error messages."""
    name = name or str(path)
    try:
        byte_count = path.stat().st_size
        if not path.is_file():
            raise InputError(f"{name} is not a regular file.")
        limits.check_limit(name, byte_count, limits.MAX_FILE_BYTES, "bytes")
        return path.read_bytes()
    except OSError as error:
        raise build_transient_error(f"{name} can't be read: {error.strerror}.") from error


def read_text(path: Path) -> str:
    """Read a text file, and detect its Unicode encoding from its first bytes."""
    data = read_bytes(path)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line_number = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line_number}: the text is neither UTF-8 nor UTF-16, so its encoding is ambiguous. "
            "Save the file as UTF-8."
        ) from error


def get_file_state(path: str) -> str:
    """Return a value that any write to the file changes, or an empty string if the file can't be reached."""
    try:
        status = os.stat(path)
    except OSError, ValueError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


class FileVersion(NamedTuple):
    """A file on disk, at the time when it was opened."""

    path: str  # absolute
    state: str  # from `get_file_state`


class Source:
    """The content of a file, on disk or in memory. A file on disk is read at each use, so long lists stay small.

    Args:
        origin: The file's path or its bytes.
        name: Its name in messages. The default is its path.
        digest: The expected SHA-256 digest. The default is the digest at the first read.

    Attributes:
        file: The file on disk that it is, or that contains it.
        retained_data: The bytes that it keeps in memory. They are empty for a file on disk.
    """

    def __init__(self, origin: Path | bytes, name: str | None = None, digest: str | None = None) -> None:
        self.name = name or str(origin)
        self.file: FileVersion | None = None
        self.retained_data = b""
        self._path: Path | None = None
        self._digest = digest
        self._byte_count = 0

        if isinstance(origin, Path):
            self._path = origin.absolute()
            self.file = FileVersion(str(self._path), get_file_state(str(self._path)))
        else:
            limits.check_limit(self.name, len(origin), limits.MAX_FILE_BYTES, "bytes")
            self.retained_data = origin

    @property
    def digest(self) -> str:
        """The hexadecimal SHA-256 digest of the content."""
        if self._digest is None:
            self.read()
        return str(self._digest)

    @property
    def size(self) -> int:
        """The length of the content in bytes."""
        return self._byte_count or len(self.read())

    def read(self) -> bytes:
        """Return the content, or raise a transient `InputError` if it no longer matches `digest`."""
        data = self.retained_data if self._path is None else read_bytes(self._path, self.name)
        digest = hashlib.sha256(data).hexdigest()
        # Otherwise results for the new content would be cached under the old content's digest.
        if self._digest not in (None, digest):
            raise build_transient_error(f"{self.name} changed after it was opened. Open it again.")

        self._digest = digest
        self._byte_count = len(data)
        return data

    def wrap_member(self, data: bytes, name: str) -> Source:
        """Return the source of an attachment or an image inside this file."""
        member = Source(data, name)
        member.file = self.file
        return member
