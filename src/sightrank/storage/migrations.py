"""Reads and converts what earlier releases stored.

- Release 0.2.0 kept its records in the disk cache, and recorded no owners for any entry.
- Handles of releases up to 0.3.0 have no origins.
- Release 0.3.0 wrote version 1 of the database. Versions 1 and 2 hold only documents with no pending stage.
- Adapters and calibrations of release 0.2.0 have two more pair types. `readouts.calibration_format1` scores those.
- The training state of release 0.2.0 doesn't identify the user's data.
"""

import json
import logging
import os
import shutil
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from sightrank._util.digests import hash_values
from sightrank.documents import formats
from sightrank.documents.text_extraction import build_extracted_text_key
from sightrank.storage import schema
from sightrank.storage.disk_cache import DiskCache
from sightrank.storage.schema import UNIT_BITS, Record
from sightrank.storage.tiers import Tier

logger = logging.getLogger(__name__)

_VERSION_1_EMBEDDING_COLUMNS = ("text_vectors", "picture_vector")  # in the order of `schema.ROLES`
# These parsers joined all cells with a pipe character. The others could write each cell as a paragraph.
_CELL_JOINING_PARSERS = ("tables.", "prose.", "opendocument.")

SCAN_PAIR_TYPE = "scan"  # a question and an image with little text
PASSAGE_PAIR_TYPE = "passage"  # a question and a text
_FORMAT1_SUBTYPES = {"page": SCAN_PAIR_TYPE, "text": PASSAGE_PAIR_TYPE}


# The database's version


def upgrade_database(connection: sqlite3.Connection) -> None:
    """Create the tables, or migrate them to `schema.VERSION`, in one transaction."""
    connection.execute("BEGIN IMMEDIATE")
    with connection:
        version = schema.read_version(connection)  # another process may have upgraded it during the wait for the lock
        if version >= schema.VERSION:
            return
        if version == 0:
            schema.create_tables(connection)
        else:
            logger.info("Migrating the index from format %d to format %d", version, schema.VERSION)
            if version == 1:
                _migrate_version_1(connection)
            for statement in schema.CHANGES_IN_VERSION_3:
                connection.execute(statement)
        connection.execute(f"PRAGMA user_version = {schema.VERSION}")


def _migrate_version_1(connection: sqlite3.Connection) -> None:
    for statement in schema.TABLES_SINCE_VERSION_2:
        connection.execute(statement)
    connection.execute("ALTER TABLE files ADD COLUMN target BLOB")
    connection.execute("UPDATE files SET target = path")
    _invalidate_misparsed_files(connection)

    connection.create_function("compute_checksum", -1, schema.compute_checksum)
    for role, column in zip(schema.ROLES, _VERSION_1_EMBEDDING_COLUMNS, strict=True):
        _copy_embeddings(connection, role, column)
    for column in _VERSION_1_EMBEDDING_COLUMNS:
        connection.execute(f"ALTER TABLE units DROP COLUMN {column}")
    _add_unit_checksums(connection)
    register_handles(connection)


def _invalidate_misparsed_files(connection: sqlite3.Connection) -> None:
    """Make the next scan parse the files again that version 1 may have stored incorrectly."""
    # The cause of a failure may have been a killed parser.
    connection.execute("UPDATE files SET state = '' WHERE failure IS NOT NULL")

    query = "SELECT path, documents.id, key, digest FROM files JOIN documents ON documents.id = document"
    for path, document_id, key, digest in connection.execute(query).fetchall():
        file_format = formats.get_format_or_text(os.fsdecode(path))
        if key != hash_values(digest, file_format.parser_id):  # it was parsed through a link with another extension
            connection.execute("UPDATE files SET state = '' WHERE path = ?", [path])
        elif _can_contain_table(connection, document_id, file_format):  # version 1 dropped empty cells
            statement = "UPDATE documents SET readers = json_set(readers, '$.version', 0) WHERE id = ?"
            connection.execute(statement, [document_id])


def _can_contain_table(connection: sqlite3.Connection, document_id: int, file_format: formats.Format) -> bool:
    if file_format is formats.TEXT:
        return False
    cell_separator = " | " if file_format.parser_id.startswith(_CELL_JOINING_PARSERS) else ""
    query = "SELECT 1 FROM units WHERE id BETWEEN ? AND ? AND instr(fields ->> '$.text', ?)"
    parameters = (*schema.get_unit_range(document_id), cell_separator)
    return bool(connection.execute(query, parameters).fetchall())


def _copy_embeddings(connection: sqlite3.Connection, role: str, column: str) -> None:
    """Copy `units.{column}` to `embeddings`, and turn the documents' single space for `role` into a list."""
    connection.execute(f"""
        INSERT INTO embeddings
        SELECT units.id, '{role}', readers ->> '$.{role}', {column},
            compute_checksum('{role}', readers ->> '$.{role}', {column})
        FROM units JOIN documents ON documents.id = units.id >> {UNIT_BITS} WHERE {column} IS NOT NULL""")
    connection.execute(f"""
        UPDATE documents
        SET readers = json_set(
            readers, '$.{role}', json(iif(readers ->> '$.{role}' IS NULL, '[]', json_array(readers ->> '$.{role}')))
        )
        WHERE json_type(readers, '$.{role}') IS NOT NULL""")


def _add_unit_checksums(connection: sqlite3.Connection) -> None:
    connection.execute("ALTER TABLE units ADD COLUMN checksum INTEGER")
    connection.execute(f"""
        UPDATE units SET checksum = compute_checksum(digest, count, text_digest, picture_digest, fields)
        FROM documents WHERE documents.id = units.id >> {UNIT_BITS}""")


# Handles without owners or origins


def register_handles(connection: sqlite3.Connection) -> None:
    """Add the rows in `owners` and `origins` that each handle lacks, because it is old or they were damaged."""
    for digest, value in _read_database_records(connection):
        for owner in _get_handle_owners(value):
            connection.execute("INSERT OR IGNORE INTO owners VALUES (?, 'records', ?)", (owner, digest))
            if not connection.execute("SELECT 1 FROM origins WHERE owner = ? AND is_handle", [owner]).fetchone():
                origin = (owner, os.fsencode(schema.UNKNOWN_PATH))
                connection.execute("INSERT OR REPLACE INTO origins VALUES (?, ?, '', 1)", origin)


def _read_database_records(connection: sqlite3.Connection) -> Iterator[tuple[str, Any]]:
    for digest, data in connection.execute("SELECT key, CAST(value AS BLOB) FROM records"):
        with suppress(ValueError, TypeError):  # a damaged record counts as missing
            yield digest, json.loads(data)


def _get_handle_owners(value: Any) -> list[str]:
    """Return the digests that a handle's record refers to, or an empty list for another type of record."""
    if not schema.is_handle_record(value):
        return []
    if not value["pictures"]:
        return [hash_values(value["text"])]
    return [image_record["digest"] for image_record in value["pictures"]]


# Entries without owners


def get_unowned_record_digest(owner: str) -> str:
    """Return the digest of the OCR result for the image `owner`. A migrated one has no row in `owners`."""
    return build_extracted_text_key(owner)


def has_image_handles(connection: sqlite3.Connection) -> bool:
    """Return whether any handle has an image, whose embeddings release 0.2.0 may have stored without an owner."""
    query = "SELECT 1 FROM records WHERE iif(json_valid(value), json_array_length(value, '$.pictures'), 0)"
    return bool(connection.execute(query).fetchall())


# The records of release 0.2.0


def has_legacy_records(disk_cache: DiskCache) -> bool:
    return (disk_cache.root / Tier.RECORDS).is_dir()


def read_legacy_records(disk_cache: DiskCache) -> Iterator[Record]:
    """Yield the handles, OCR results and other records. Files' text and BM25 weights are quick to recompute."""
    ocr_texts: set[str] = set()
    for digest, value in _read_legacy_values(disk_cache):
        if owners := _get_handle_owners(value):
            yield Record(digest, value, owners)
        elif isinstance(value, list) and isinstance(value[0], str):
            ocr_texts.add(value[0])
        elif not _is_file_record(value):
            yield Record(digest, value, owners=[])

    # An OCR result's key includes a model's name, so its image is identified by the same text in a file's record.
    for _, value in _read_legacy_values(disk_cache):
        if _is_file_record(value):
            yield from _build_ocr_records(value, ocr_texts)


def build_legacy_ocr_key(image_digest: str) -> str:
    """Return the key of an image's migrated OCR text, which has no boxes."""
    return hash_values("ocr of 0.2.0", image_digest)


def remove_legacy_records(disk_cache: DiskCache) -> None:
    with suppress(OSError):
        shutil.rmtree(disk_cache.root / Tier.RECORDS)


def _read_legacy_values(disk_cache: DiskCache) -> Iterator[tuple[str, Any]]:
    for file in disk_cache.list_files(Tier.RECORDS):
        arrays = disk_cache.get(Tier.RECORDS, file.digest)
        if arrays is not None and "json" in arrays:
            yield file.digest, json.loads(arrays["json"].tobytes())


def _is_file_record(value: object) -> bool:
    return isinstance(value, dict) and "units" in value


def _build_ocr_records(file_record: dict[str, Any], ocr_texts: set[str]) -> Iterator[Record]:
    for unit in file_record["units"]:
        if "page" not in unit or unit["text"] not in ocr_texts:
            continue
        # The record doesn't say whether the file is a PDF or an image, so the text is stored under both digests.
        page_number = unit["page"] or 1
        pdf_page_digest = hash_values(file_record["digest"], "page", page_number)
        image_frame_digest = hash_values(file_record["digest"], page_number - 1)
        for image_digest in (pdf_page_digest, image_frame_digest):
            yield Record(build_legacy_ocr_key(image_digest), unit["text"], [image_digest])


# The adapters, calibrations and training states of release 0.2.0


def is_format1_calibration(calibration_record: Mapping[str, Any]) -> bool:
    """Return whether a serialized calibration, such as an adapter's, has the pair types of format 1."""
    return calibration_record.get("version") == 1


def add_format1_pair_types(pair_types: Sequence[str]) -> tuple[str, ...]:
    """Return `pair_types`, followed by the subtypes that format 1 splits from them."""
    subtypes = [subtype for pair_type, subtype in _FORMAT1_SUBTYPES.items() if pair_type in pair_types]
    return (*pair_types, *subtypes)


def matches_legacy_training_run(manifest: Mapping[str, Any], model_fingerprint: str, prompt_name: str) -> bool:
    """Return whether an adapter's manifest allows that its training state is from a run on this model and prompt.

    Release 0.2.0 stored only a digest of its examples, and its synthetic ones can't be generated again, so the
    manifest is all that is left to compare.
    """
    expected_fields = {"fingerprint": model_fingerprint, "prompt": prompt_name}
    return all(manifest.get(name, value) == value for name, value in expected_fields.items())
