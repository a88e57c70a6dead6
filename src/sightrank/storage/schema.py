"""The database's current format: its tables, and the encoding of ids, paths, checksums and records."""

import os
import secrets
import sqlite3
from collections.abc import Sequence
from typing import Any, NamedTuple

import xxhash

VERSION = 3
UNIT_BITS = 20  # a unit's id is its document's id, followed by its number in this many bits
ROLES = ("text", "picture")  # of the encoders whose embeddings are stored
OCR_STAGE = "ocr"  # in `pending.stage`, whose other values are the roles
EMBEDDING_DTYPE = "<f2"
UNKNOWN_PATH = "?"  # the origin of a handle that was stored without one; like a deleted file, it never exists
PATH_UNDER_ROOT = "(path = ? OR (path >= ? AND path < ?))"  # an SQL condition; see `get_root_range`
_MAX_DOCUMENT_ID_GAP = 2**30

TABLES_SINCE_VERSION_2 = (
    """CREATE TABLE embeddings (
        unit INTEGER, role TEXT, space TEXT, vectors BLOB, checksum INTEGER, PRIMARY KEY (unit, role, space)
    )""",
    """CREATE TABLE origins (
        owner TEXT, path BLOB, state TEXT, is_handle INTEGER, PRIMARY KEY (owner, path)
    ) WITHOUT ROWID""",
    "CREATE INDEX origins_by_path ON origins (path)",
    "CREATE INDEX owners_by_key ON owners (key)",
)
CHANGES_IN_VERSION_3 = (
    "CREATE TABLE pending (unit INTEGER, stage TEXT, space TEXT, PRIMARY KEY (unit, stage, space)) WITHOUT ROWID",
    "ALTER TABLE documents ADD COLUMN revision INTEGER DEFAULT 0",
)
_TABLES = (
    "CREATE TABLE folders (path BLOB PRIMARY KEY) WITHOUT ROWID",
    """CREATE TABLE files (
        id INTEGER PRIMARY KEY, path BLOB UNIQUE, state TEXT, lineage TEXT, document INTEGER, failure TEXT, target BLOB
    )""",
    "CREATE INDEX files_by_document ON files (document)",
    """CREATE TABLE documents (
        id INTEGER PRIMARY KEY AUTOINCREMENT, key TEXT UNIQUE, digest TEXT, readers TEXT, count INTEGER, unread TEXT
    )""",
    """CREATE TABLE units (
        id INTEGER PRIMARY KEY, length INTEGER, text_digest TEXT, picture_digest TEXT, fields TEXT, checksum INTEGER
    )""",
    "CREATE INDEX units_by_text ON units (text_digest)",
    "CREATE INDEX units_by_picture ON units (picture_digest)",
    "CREATE VIRTUAL TABLE terms USING fts5 (tokens, tokenize = ascii, detail = none, columnsize = 0)",
    "CREATE TABLE records (key TEXT PRIMARY KEY, value TEXT)",
    "CREATE TABLE owners (owner TEXT, tier TEXT, key TEXT, PRIMARY KEY (owner, tier, key)) WITHOUT ROWID",
    *TABLES_SINCE_VERSION_2,
    *CHANGES_IN_VERSION_3,
)


class Record(NamedTuple):
    """A row of `records`, with the digests of the texts and images that it was computed from."""

    digest: str
    value: Any  # JSON
    owners: Sequence[str]


def create_tables(connection: sqlite3.Connection) -> None:
    for statement in _TABLES:
        connection.execute(statement)
    randomize_document_ids(connection)


def read_version(connection: sqlite3.Connection) -> int:
    """Return the database's format version, which is 0 before its tables are created."""
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def randomize_document_ids(connection: sqlite3.Connection) -> None:
    """Advance the next document id by a random gap.

    Processes cache by document id, so a cleared, repaired or copied index must not assign the same ids again.
    """
    (last_id,) = connection.execute("SELECT coalesce(max(id), 0) FROM documents").fetchone()
    sequence_value = last_id + secrets.randbelow(_MAX_DOCUMENT_ID_GAP)
    connection.execute("DELETE FROM sqlite_sequence")
    connection.execute("INSERT INTO sqlite_sequence VALUES ('documents', ?)", [sequence_value])


def compute_checksum(*values: object) -> int:
    """Compute the checksum of a row. SQLite verifies the structure of its pages, but not the values in them."""
    checksum = xxhash.xxh32()
    for value in values:
        checksum.update(value if isinstance(value, bytes) else str(value).encode(errors="replace"))
    return checksum.intdigest()


def get_unit_range(document_id: int) -> tuple[int, int]:
    """Return the first and the last unit id that the document can have."""
    first_id = document_id << UNIT_BITS
    return first_id, first_id + (1 << UNIT_BITS) - 1


def get_root_range(root: str) -> tuple[bytes, bytes, bytes]:
    """Return the parameters of `PATH_UNDER_ROOT`: `root` itself, and the half-open range of the paths below it."""
    path = os.fsencode(root)
    separator = os.fsencode(os.sep)
    directory = path.rstrip(separator)
    byte_after_separator = bytes([separator[0] + 1])
    return path, directory + separator, directory + byte_after_separator


def is_valid_digest(value: object) -> bool:
    """Return whether a column's `value` can be a digest. Zeroed pages leave null characters."""
    return isinstance(value, str) and "\0" not in value


def is_valid_path(value: object) -> bool:
    """Return whether a column's `value` can be an encoded path."""
    return isinstance(value, bytes) and b"\0" not in value


def is_valid_pending_row(stage: object, space: object) -> bool:
    """Return whether `stage` and `space` can be the values of a row in `pending`."""
    if stage == OCR_STAGE:
        return space == ""
    return stage in ROLES and is_valid_digest(space)


def is_handle_record(value: object) -> bool:
    return isinstance(value, dict) and "pictures" in value
