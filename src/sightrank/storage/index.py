"""The index: files, and their units with terms and embeddings. Nothing is evicted from it.

A document is a file's content, which copies of the file share. Its id is never reused. Its units change only
while they wait for a stage in `pending`. It holds embeddings for each encoder that has processed it.
"""

import json
import os
import sqlite3
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from sightrank.storage import unit_rows
from sightrank.storage.database import Database
from sightrank.storage.index_rows import DocumentRow, FileRow, IndexDocument, StoredUnit, UnitFeatures
from sightrank.storage.schema import (
    EMBEDDING_DTYPE,
    PATH_UNDER_ROOT,
    ROLES,
    UNIT_BITS,
    compute_checksum,
    get_root_range,
    get_unit_range,
    is_valid_path,
)
from sightrank.storage.terms import TERM_FREQUENCIES, encode_token

OPENING_UNIT_NUMBER = 0  # the unit number under which a document's opening terms are stored
_NO_LIMIT = -1  # in SQLite's LIMIT clause

_parse_json_with_cache = lru_cache(256)(json.loads)  # most documents have equal versions, and no omissions


class Index:
    """Reads and writes the embeddings of one text encoder and one image encoder, and leaves other encoders' unchanged.

    A method that reads an invalid row raises `DamagedIndexError`.

    Args:
        database: The database that holds the index.
        get_space: Returns the embedding space of the encoder in a role, or None if the role is disabled. Since it may
            download the encoder, it is called only for a role that has embeddings.
    """

    def __init__(self, database: Database, get_space: Callable[[str], str | None] = lambda role: None) -> None:
        self.database = database
        self.get_space = get_space

    # Files and directories

    def find_files(self, roots: Iterable[str], limit: int = _NO_LIMIT) -> dict[str, FileRow]:
        """Return the files at or below `roots`, by path. `limit` applies to each root."""
        rows_by_path: dict[str, FileRow] = {}
        for root in roots:
            rows_by_path |= self._select_files(f"{PATH_UNDER_ROOT} LIMIT ?", *get_root_range(root), limit)
        return rows_by_path

    def list_files(self) -> dict[str, FileRow]:
        return self._select_files("TRUE")

    def list_links(self) -> dict[str, FileRow]:
        return self._select_files("target != path")

    def find_document_files(self, document_id: int) -> dict[str, FileRow]:
        return self._select_files("document = ?", document_id)

    def get_signature(self) -> tuple[int, int]:
        """Return a value that changes when any process adds or removes a file, or assigns it another document."""
        ((file_count, id_sum),) = self.database.fetch_rows("SELECT count(*), coalesce(sum(document), 0) FROM files")
        return file_count, id_sum

    def set_file(self, path: str, row: FileRow) -> None:
        failure_json = json.dumps(row.failure) if row.failure else row.failure
        values = (
            os.fsencode(path),
            row.state,
            row.device_chain,
            row.document_id,
            failure_json,
            os.fsencode(row.target),
        )
        with self.database.open_transaction() as connection:
            connection.execute("INSERT OR REPLACE INTO files VALUES (NULL, ?, ?, ?, ?, ?, ?)", values)

    def remove_files(self, paths: Iterable[str]) -> None:
        with self.database.open_transaction() as connection:
            connection.executemany("DELETE FROM files WHERE path = ?", [[os.fsencode(path)] for path in paths])

    def list_directories(self) -> list[str]:
        """Return the roots that have been indexed, sorted by path."""
        rows = self.database.fetch_rows("SELECT path FROM folders ORDER BY path")
        try:
            return [_parse_path(path) for (path,) in rows]
        except ValueError as error:
            raise self.database.build_damage_error("the path of a directory is invalid") from error

    def add_directories(self, roots: Iterable[str]) -> None:
        new_roots = set(roots) - set(self.list_directories())
        if not new_roots:
            return
        rows = [[os.fsencode(root)] for root in new_roots]
        with self.database.open_transaction() as connection:
            connection.executemany("INSERT OR IGNORE INTO folders VALUES (?)", rows)

    def remove_directories(self, roots: Iterable[str]) -> None:
        """Remove the directories at or below `roots`, but not their files."""
        with self.database.open_transaction() as connection:
            connection.executemany(f"DELETE FROM folders WHERE {PATH_UNDER_ROOT}", map(get_root_range, roots))

    def _select_files(self, condition: str, *parameters: object) -> dict[str, FileRow]:
        query = f"""SELECT path, target, state, lineage, document, failure, readers, unread
            FROM files LEFT JOIN documents ON documents.id = document WHERE {condition}"""
        rows = self.database.fetch_rows(query, *parameters)
        try:
            return dict(map(parse_file_row, rows))
        except (ValueError, TypeError) as error:
            raise self.database.build_damage_error("the row of a file is invalid") from error

    # Documents

    def find_document(self, key: str) -> DocumentRow | None:
        rows = self.database.fetch_rows("SELECT id, readers FROM documents WHERE key = ?", key)
        if not rows:
            return None
        document_id, versions_json = rows[0]
        try:
            return DocumentRow(document_id, json.loads(versions_json))
        except (ValueError, TypeError) as error:
            raise self.database.build_damage_error("the row of a document is invalid") from error

    def add_document(self, document: IndexDocument) -> int:
        """Store `document` and return its id. If the index already has its units, only embeddings are added to them."""
        with self.database.open_transaction() as connection:
            old_row = self.find_document(document.key)
            if old_row is not None and self._has_same_units(old_row, document):
                self._add_stages(connection, old_row.document_id, document)
                unit_rows.renew_revision(connection, old_row.document_id)
                versions_json = json.dumps(
                    _merge_component_versions(old_row.component_versions, document.component_versions)
                )
                statement = "UPDATE documents SET readers = ? WHERE id = ?"
                connection.execute(statement, (versions_json, old_row.document_id))
                return old_row.document_id

            old_id = None if old_row is None else old_row.document_id
            if old_id is not None:
                unit_rows.delete_document(connection, old_id)
            new_id = _insert_document(connection, document)
            connection.execute("UPDATE files SET document = ? WHERE document = ?", (new_id, old_id))
            _insert_units(connection, new_id, document)
            self._add_stages(connection, new_id, document)
            return new_id

    def read_revisions(self, document_ids: Sequence[int]) -> dict[int, int]:
        """Return a value for each document that changes whenever any process adds an embedding or OCR to it."""
        query = "SELECT documents.id, revision FROM json_each(?) CROSS JOIN documents ON documents.id = value"
        return dict(self.database.fetch_rows(query, json.dumps(list(document_ids))))

    def get_digests(self, document_id: int) -> set[str]:
        """Return the digests of the document's texts and images."""
        query = "SELECT text_digest, picture_digest FROM units WHERE id BETWEEN ? AND ?"
        digests: set[str] = set()
        for row in self.database.fetch_rows(query, *get_unit_range(document_id)):
            digests.update(filter(None, row))
        return digests

    def prune_documents(self, document_ids: Iterable[int]) -> set[str]:
        """Remove those of the documents that no file refers to, and return the digests of their texts and images."""
        digests: set[str] = set()
        with self.database.open_transaction() as connection:
            for document_id in set(document_ids):
                if not self.database.fetch_rows("SELECT 1 FROM files WHERE document = ? LIMIT 1", document_id):
                    digests |= self.get_digests(document_id)
                    unit_rows.delete_document(connection, document_id)
        return digests

    def find_orphaned_digests(self, digests: Iterable[str]) -> list[str]:
        """Return those of `digests` that are the text or image of no unit."""
        query = "SELECT 1 FROM units WHERE text_digest = ?1 OR picture_digest = ?1 LIMIT 1"
        return [digest for digest in digests if not self.database.fetch_rows(query, digest)]

    def _has_same_units(self, old_row: DocumentRow, document: IndexDocument) -> bool:
        non_encoder_names = (old_row.component_versions.keys() | document.component_versions.keys()) - set(ROLES)
        if any(
            old_row.component_versions.get(name) != document.component_versions.get(name) for name in non_encoder_names
        ):
            return False
        first_id, last_id = get_unit_range(old_row.document_id)
        # An image's text is left out, because it differs between before and after OCR.
        query = "SELECT id, coalesce(picture_digest, text_digest) FROM units WHERE id BETWEEN ? AND ? ORDER BY id"
        expected = [(first_id + entry.number, entry.image_digest or entry.text_digest) for entry in document.entries]
        return self.database.fetch_rows(query, first_id, last_id) == expected

    # Units and terms

    def count_units(self, document_id: int) -> int:
        query = "SELECT count(*) FROM units WHERE id BETWEEN ? AND ?"
        ((row_count,),) = self.database.fetch_rows(query, *get_unit_range(document_id))
        return int(row_count)

    def count_all_units(self, document_ids: Sequence[int]) -> int:
        """Return the number of units in the documents' files, including unreadable ones."""
        query = "SELECT total(count) FROM json_each(?) CROSS JOIN documents ON documents.id = value"
        ((unit_count,),) = self.database.fetch_rows(query, json.dumps(list(document_ids)))
        return int(unit_count)

    def list_unit_ids(self, document_id: int, limit: int = _NO_LIMIT) -> list[int]:
        query = "SELECT id FROM units WHERE id BETWEEN ? AND ? ORDER BY id LIMIT ?"
        return [unit_id for (unit_id,) in self.database.fetch_rows(query, *get_unit_range(document_id), limit)]

    def read_unit(self, unit_id: int) -> StoredUnit | None:
        query = f"""SELECT digest, count, text_digest, picture_digest, fields, checksum
            FROM units JOIN documents ON documents.id = units.id >> {UNIT_BITS} WHERE units.id = ?"""
        rows = self.database.fetch_rows(query, unit_id)
        if not rows:
            return None

        file_digest, unit_count, text_digest, image_digest, fields_json, checksum = rows[0]
        self._verify_checksum(checksum, file_digest, unit_count, text_digest, image_digest, fields_json)
        try:
            fields = json.loads(fields_json)
        except ValueError as error:  # the row was damaged before the migration computed its checksum
            raise self.database.build_damage_error("the row of a unit is invalid") from error

        embeddings = self._read_embeddings(unit_id, unit_id)
        text_embeddings = embeddings.get((unit_id, "text"))
        image_embedding = embeddings.get((unit_id, "picture"))
        return StoredUnit(file_digest, unit_count, text_digest, image_digest, fields, text_embeddings, image_embedding)

    def read_unit_features(self, document_id: int) -> list[UnitFeatures]:
        """Return the term count and embeddings of each of the document's units, in order."""
        unit_range = get_unit_range(document_id)
        rows = self.database.fetch_rows(
            "SELECT id, length FROM units WHERE id BETWEEN ? AND ? ORDER BY id", *unit_range
        )
        if not all(isinstance(term_count, int) and unit_id >> UNIT_BITS == document_id for unit_id, term_count in rows):
            raise self.database.build_damage_error("the row of a unit is invalid")

        embeddings = self._read_embeddings(*unit_range)
        return [
            UnitFeatures(unit_id, term_count, embeddings.get((unit_id, "picture")), embeddings.get((unit_id, "text")))
            for unit_id, term_count in rows
        ]

    def read_postings(self, term: str) -> Mapping[int, np.ndarray]:
        """Return the ids of the units that contain `term`, by its rounded frequency."""
        # Fetching one row for each id takes five times as long.
        query = "SELECT group_concat(rowid, ' ') FROM terms WHERE terms MATCH ?"
        ids_by_frequency = {}
        for frequency in TERM_FREQUENCIES:
            ((joined_ids,),) = self.database.fetch_rows(query, encode_token(term, frequency))
            if joined_ids:
                ids_by_frequency[frequency] = np.fromstring(joined_ids, np.int64, sep=" ")
        return ids_by_frequency

    def drop_deleted_terms(self) -> None:
        """Merge FTS5's segments. This rewrites all of them, so call it only after removing a file."""
        with self.database.open_transaction() as connection:
            connection.execute("INSERT INTO terms (terms) VALUES ('optimize')")

    # Embeddings

    def find_embedding(self, role: str, digest: str) -> np.ndarray | None:
        """Return the embedding of any unit with this text or image, such as an unchanged page of a changed file."""
        query = f"""SELECT vectors, embeddings.checksum FROM units JOIN embeddings ON unit = units.id
            WHERE {role}_digest = ? AND role = ? AND space = ? LIMIT 1"""
        space = self.get_space(role)
        rows = self.database.fetch_rows(query, digest, role, space)
        if not rows:
            return None
        data, checksum = rows[0]
        self._verify_checksum(checksum, role, space, data)
        return np.frombuffer(data, EMBEDDING_DTYPE)

    def _add_stages(self, connection: sqlite3.Connection, document_id: int, document: IndexDocument) -> None:
        """Store the embeddings that the entries of `document` have, and make their other stages pending."""
        first_id, last_id = get_unit_range(document_id)
        query = "SELECT id, text_digest FROM units WHERE id BETWEEN ? AND ?"
        text_digests = dict(self.database.fetch_rows(query, first_id, last_id))
        for entry in document.entries:
            unit_id = first_id + entry.number
            has_same_text = text_digests[unit_id] == entry.text_digest
            if entry.needs_ocr or not has_same_text:  # OCR then determines which embeddings the unit needs
                unit_rows.enqueue_ocr(connection, unit_id)
            if not has_same_text:
                continue
            for role, embeddings in zip(ROLES, (entry.text_embeddings, entry.image_embedding), strict=True):
                space = self.get_space(role) if embeddings is not None or role in entry.roles else None
                if space is None:
                    continue
                if embeddings is None:
                    unit_rows.enqueue_embedding(connection, unit_id, role, space)
                else:
                    unit_rows.insert_embedding(connection, unit_id, role, space, embeddings)

    def _read_embeddings(self, first_id: int, last_id: int) -> dict[tuple[int, str], bytes]:
        """Return the embeddings in the spaces of `get_space`, by unit id and role."""
        query = "SELECT unit, role, space, vectors, checksum FROM embeddings WHERE unit BETWEEN ? AND ?"
        rows = self.database.fetch_rows(query, first_id, last_id)
        stored_roles = {row[1] for row in rows}.intersection(ROLES)
        spaces_by_role = {role: self.get_space(role) for role in stored_roles}

        embeddings = {}
        for unit_id, role, space, data, checksum in rows:
            self._verify_checksum(checksum, role, space, data)
            if space == spaces_by_role[role]:
                embeddings[unit_id, role] = data
        return embeddings

    def _verify_checksum(self, checksum: int, *values: object) -> None:
        if checksum != compute_checksum(*values):
            raise self.database.build_damage_error("a row doesn't match its checksum")


def parse_file_row(row: Sequence[Any]) -> tuple[str, FileRow]:
    """Return a file's path and its row. A damaged `row` raises `ValueError` or `TypeError`."""
    path, target, state, device_chain, document_id, failure_json, versions_json, omissions_json = row
    if not isinstance(state, str) or not isinstance(device_chain, str):
        raise TypeError("files.state or files.lineage is not text")
    if versions_json is not None:
        _parse_json_with_cache(versions_json)
    omissions = () if omissions_json is None else _parse_json_with_cache(omissions_json)
    failure = None if failure_json is None else json.loads(failure_json)
    file_row = FileRow(_parse_path(target), state, device_chain, document_id, failure, versions_json, omissions)
    return _parse_path(path), file_row


def _parse_path(value: bytes) -> str:
    if not is_valid_path(value):
        raise ValueError("a path is not a BLOB, or contains a null byte")
    return os.fsdecode(value)


def _insert_document(connection: sqlite3.Connection, document: IndexDocument) -> int:
    row = (
        document.key,
        document.digest,
        json.dumps(document.component_versions),
        document.unit_count,
        json.dumps(document.omissions),
    )
    cursor = connection.execute("INSERT INTO documents VALUES (NULL, ?, ?, ?, ?, ?, 0)", row)
    assert cursor.lastrowid is not None
    return cursor.lastrowid


def _insert_units(connection: sqlite3.Connection, document_id: int, document: IndexDocument) -> None:
    first_id, _ = get_unit_range(document_id)
    unit_rows.write_terms(connection, first_id + OPENING_UNIT_NUMBER, document.opening_terms)
    document_values = (document.digest, document.unit_count)
    for entry in document.entries:
        digests = (entry.text_digest, entry.image_digest)
        unit_rows.write_unit(connection, first_id + entry.number, document_values, digests, entry.fields, entry.terms)


def _merge_component_versions(old_versions: dict[str, Any], new_versions: dict[str, Any]) -> dict[str, Any]:
    """Return `new_versions`, with the union of both embedding spaces for each role."""
    merged_versions = dict(new_versions)
    for role in ROLES:
        if role in old_versions:
            merged_versions[role] = sorted({*old_versions[role], *new_versions.get(role, ())})
    return merged_versions
