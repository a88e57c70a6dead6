"""Repairs a damaged database: copies every intact row to a new one, which then replaces it in one transaction."""

import json
import logging
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

from sightrank.storage import migrations, schema
from sightrank.storage.database import DamagedIndexError, Database, reset_database
from sightrank.storage.index import parse_file_row
from sightrank.storage.schema import compute_checksum, is_valid_digest, is_valid_path, is_valid_pending_row
from sightrank.storage.tiers import Tier
from sightrank.storage.unit_rows import delete_document, renew_revision

logger = logging.getLogger(__name__)

_VERSIONS_WITHOUT_PENDING_TABLE = (1, 2)


def call_with_repair[T](database: Database, operation: Callable[[], T]) -> T:
    """Return `operation()`. If it raises `DamagedIndexError`, repair `database` and retry once."""
    try:
        return operation()
    except DamagedIndexError:
        repair(database)
    return operation()


def repair(database: Database, *, force: bool = False) -> None:
    """Discard the damaged rows. The next scan parses their files again.

    Args:
        database: The database. One in memory is always repaired as with `force`, since it holds only copies.
        force: Whether to proceed even if handles are unreadable, which loses them permanently.

    Raises:
        DamagedIndexError: `force` is not set, and handles may be among the unreadable rows. The file is unchanged.
        StorageError: The database is busy, can't be written, or is from a later release.
    """
    logger.info("Repairing the index")
    with database.lock_exclusively() as source, closing(sqlite3.connect(":memory:", isolation_level=None)) as target:
        migrations.upgrade_database(target)
        copier = _IntactRowCopier(database, source, target)
        copier.copy_all(may_lose_handles=force or database.path is None)

        try:
            with database.translate_errors():
                target.backup(source)
        except DamagedIndexError:  # `backup` needs a valid header
            reset_database(source)
            target.backup(source)


class _QueryResult(NamedTuple):
    rows: list[Any]
    is_complete: bool  # False if damage interrupted the query


class _IntactRowCopier:
    """Copies the rows that are readable and valid from `source`, a connection to `database`, to `target`."""

    def __init__(self, database: Database, source: sqlite3.Connection, target: sqlite3.Connection) -> None:
        self._database = database
        self._source = source
        self._target = target
        self._has_pending_table = True

    def copy_all(self, *, may_lose_handles: bool) -> None:
        self._read_all_rows("PRAGMA writable_schema = ON")  # one table's damaged definition then hides no other table
        version_rows = self._read_all_rows("PRAGMA user_version")
        if version_rows:
            self._database.check_version(version_rows[0][0])
            self._has_pending_table = version_rows[0][0] not in _VERSIONS_WITHOUT_PENDING_TABLE

        self._source.text_factory = lambda data: data.decode(errors="replace")
        try:
            with self._target:
                self._target.execute("BEGIN")
                has_all_handles = self._copy_records()
                if not has_all_handles and not may_lose_handles:
                    raise self._database.build_damage_error("the table that holds handles is unreadable")
                self._copy_documents()
                self._copy_files()
                self._remove_dangling_references()
                schema.randomize_document_ids(self._target)
        finally:
            self._source.text_factory = str

    def _copy_records(self) -> bool:
        """Copy the records with their owners and origins. Return False if a handle may have been missed."""
        records = self._read_table("records", order_column="rowid")
        owners = self._read_table("owners", order_column="owner")
        origins = self._read_table("origins", order_column="owner")
        if not records.is_complete:  # a lookup by key also reaches the rows between two damaged pages
            record_digests = {digest for _, tier, digest in owners.rows if tier == Tier.RECORDS}
            for digest in record_digests:
                records.rows.extend(self._read_all_rows("SELECT * FROM records WHERE key = ?", digest) or ())

        valid_owner_rows = list(filter(_is_valid_owner_row, owners.rows))
        self._insert_rows("records", [row for row in records.rows if is_valid_digest(row[0])])
        self._insert_rows("owners", valid_owner_rows)
        self._insert_rows("origins", [row for row in origins.rows if is_valid_path(row[1])])
        migrations.register_handles(self._target)
        if not owners.is_complete or valid_owner_rows != owners.rows:
            # An OCR result without its owner would outlive its file.
            self._target.execute("DELETE FROM records WHERE key NOT IN (SELECT key FROM owners)")

        has_no_handles = origins.is_complete and not any(is_handle for *_, is_handle in origins.rows)
        return records.is_complete or has_no_handles

    def _copy_documents(self) -> None:
        unique_rows = dict.fromkeys(self._read_table("documents", order_column="id").rows)
        for document_row in unique_rows:
            with suppress(ValueError, TypeError):
                self._copy_document(document_row)

    def _copy_document(self, document_row: Any) -> None:
        """Copy the document only if all of its rows are intact. Invalid JSON raises `ValueError` or `TypeError`."""
        document_id, key, digest, component_versions, unit_count, omissions, *_ = document_row
        json.loads(component_versions)
        json.loads(omissions)

        unit_range = schema.get_unit_range(document_id)
        units = self._read_all_rows("SELECT * FROM units WHERE id BETWEEN ? AND ?", *unit_range)
        embeddings = self._read_all_rows("SELECT * FROM embeddings WHERE unit BETWEEN ? AND ?", *unit_range)
        terms = self._read_all_rows("SELECT id, c0 FROM terms_content WHERE id BETWEEN ? AND ?", *unit_range)
        pending = self._read_pending_rows(unit_range)
        if units is None or embeddings is None or terms is None or pending is None:
            return
        if len(terms) != len(units) + 1:  # the additional row holds the opening terms
            return

        for *_, fields, _ in units:
            json.loads(fields)
        if any("\0" in tokens for _, tokens in terms):
            return
        if any(checksum != compute_checksum(digest, unit_count, *values) for _, _, *values, checksum in units):
            return
        if any(checksum != compute_checksum(*values) for _, *values, checksum in embeddings):
            return

        self._insert_rows("documents", [(document_id, key, digest, component_versions, unit_count, omissions, 0)])
        renew_revision(self._target, document_id)
        self._insert_rows("pending", pending)
        self._insert_rows("units", units)
        self._insert_rows("embeddings", embeddings)
        self._target.executemany("INSERT INTO terms (rowid, tokens) VALUES (?, ?)", terms)

    def _read_pending_rows(self, unit_range: tuple[int, int]) -> list[Any] | None:
        """Return the pending stages of the units in `unit_range`, or None if any is damaged."""
        if not self._has_pending_table:
            return []
        rows = self._read_all_rows("SELECT * FROM pending WHERE unit BETWEEN ? AND ?", *unit_range)
        if rows is None or not all(is_valid_pending_row(stage, space) for _, stage, space in rows):
            return None
        return rows

    def _copy_files(self) -> None:
        directories = self._read_table("folders", order_column="path")
        self._insert_rows("folders", [row for row in directories.rows if is_valid_path(row[0])])

        for row in self._read_table("files", order_column="id").rows:
            with suppress(ValueError, TypeError):
                _, path, state, device_chain, document_id, failure, target = row
                parse_file_row((path, target, state, device_chain, document_id, failure, None, None))
                self._insert_rows("files", [row])

    def _remove_dangling_references(self) -> None:
        # A file without its document is parsed again.
        self._target.execute("UPDATE files SET document = NULL WHERE document NOT IN (SELECT id FROM documents)")
        # A document without a file would never be removed.
        query = "SELECT id FROM documents WHERE NOT EXISTS (SELECT 1 FROM files WHERE document = documents.id)"
        for (document_id,) in self._target.execute(query).fetchall():
            delete_document(self._target, document_id)

    def _read_table(self, table: str, order_column: str) -> _QueryResult:
        """Return the rows before the first damaged page, and those after the last."""
        query = f"SELECT * FROM {table} NOT INDEXED ORDER BY {order_column}"
        result = self._read_until_damage(query)
        if not result.is_complete:
            result.rows.extend(self._read_until_damage(f"{query} DESC").rows)
        return result

    def _read_all_rows(self, query: str, *parameters: object) -> list[Any] | None:
        """Return the rows of `query`, or None if damage hides any."""
        result = self._read_until_damage(query, parameters)
        return result.rows if result.is_complete else None

    def _read_until_damage(self, query: str, parameters: Sequence[object] = ()) -> _QueryResult:
        rows = []
        try:
            with self._database.translate_errors():
                for row in self._source.execute(query, parameters):
                    rows.append(row)
        except DamagedIndexError:
            return _QueryResult(rows, is_complete=False)
        return _QueryResult(rows, is_complete=True)

    def _insert_rows(self, table: str, rows: Sequence[Any]) -> None:
        if rows:
            placeholders = ", ".join("?" * len(rows[0]))
            self._target.executemany(f"INSERT OR IGNORE INTO {table} VALUES ({placeholders})", rows)


def _is_valid_owner_row(row: Sequence[Any]) -> bool:
    owner, tier, digest = row
    return tier in Tier and is_valid_digest(owner) and is_valid_digest(digest)
