"""Writes the rows of units: their fields, terms and embeddings, and the stages that they still wait for."""

import json
import sqlite3
from collections.abc import Sequence
from typing import Any

import numpy as np

from sightrank.storage.schema import EMBEDDING_DTYPE, OCR_STAGE, compute_checksum, get_unit_range
from sightrank.storage.terms import encode_terms


def write_unit(
    connection: sqlite3.Connection,
    unit_id: int,
    document_values: tuple[str, int],
    digests: tuple[str | None, str | None],
    fields: dict[str, Any],
    terms: Sequence[str],
) -> None:
    """Insert or replace a unit with its terms.

    Args:
        connection: A connection inside a transaction.
        unit_id: The unit's id.
        document_values: Its document's digest and unit count, which the checksum covers.
        digests: The digests of its text and of its image.
        fields: Its location and text.
        terms: Its terms.
    """
    # SQLite rejects lone surrogates, which the round trip through UTF-8 replaces.
    fields_json = json.dumps(fields, ensure_ascii=False).encode(errors="replace").decode()
    checksum = compute_checksum(*document_values, *digests, fields_json)
    row = (unit_id, len(terms), *digests, fields_json, checksum)
    connection.execute("INSERT OR REPLACE INTO units VALUES (?, ?, ?, ?, ?, ?)", row)
    write_terms(connection, unit_id, terms)


def write_terms(connection: sqlite3.Connection, unit_id: int, terms: Sequence[str]) -> None:
    connection.execute("INSERT OR REPLACE INTO terms (rowid, tokens) VALUES (?, ?)", (unit_id, encode_terms(terms)))


def insert_embedding(connection: sqlite3.Connection, unit_id: int, role: str, space: str, values: np.ndarray) -> None:
    """Store an embedding, which is then no longer pending."""
    data = values.astype(EMBEDDING_DTYPE).tobytes()
    row = (unit_id, role, space, data, compute_checksum(role, space, data))
    connection.execute("INSERT OR IGNORE INTO embeddings VALUES (?, ?, ?, ?, ?)", row)
    connection.execute("DELETE FROM pending WHERE unit = ? AND stage = ? AND space = ?", (unit_id, role, space))


def delete_embeddings(connection: sqlite3.Connection, unit_id: int, role: str) -> None:
    """Delete a unit's stored and pending embeddings of `role`, in every space."""
    connection.execute("DELETE FROM embeddings WHERE unit = ? AND role = ?", (unit_id, role))
    connection.execute("DELETE FROM pending WHERE unit = ? AND stage = ?", (unit_id, role))


def enqueue_embedding(connection: sqlite3.Connection, unit_id: int, role: str, space: str) -> None:
    """Make an embedding pending, unless it is stored."""
    statement = """INSERT OR IGNORE INTO pending SELECT ?1, ?2, ?3
        WHERE NOT EXISTS (SELECT 1 FROM embeddings WHERE unit = ?1 AND role = ?2 AND space = ?3)"""
    connection.execute(statement, (unit_id, role, space))


def enqueue_ocr(connection: sqlite3.Connection, unit_id: int) -> None:
    connection.execute("INSERT OR IGNORE INTO pending VALUES (?, ?, '')", (unit_id, OCR_STAGE))


def renew_revision(connection: sqlite3.Connection, document_id: int) -> None:
    """Invalidate what any process has cached of a document. The value is random, so that none occurs twice."""
    connection.execute("UPDATE documents SET revision = random() WHERE id = ?", (document_id,))


def delete_units(connection: sqlite3.Connection, first_id: int, last_id: int) -> None:
    """Delete the units in a range of ids, with their embeddings, terms and pending stages."""
    id_range = (first_id, last_id)
    connection.execute("DELETE FROM units WHERE id BETWEEN ? AND ?", id_range)
    connection.execute("DELETE FROM embeddings WHERE unit BETWEEN ? AND ?", id_range)
    connection.execute("DELETE FROM pending WHERE unit BETWEEN ? AND ?", id_range)
    connection.execute("DELETE FROM terms WHERE rowid BETWEEN ? AND ?", id_range)


def delete_document(connection: sqlite3.Connection, document_id: int) -> None:
    """Delete a document with all its units."""
    delete_units(connection, *get_unit_range(document_id))
    connection.execute("DELETE FROM documents WHERE id = ?", (document_id,))
