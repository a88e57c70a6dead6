"""The queue of the index's later stages: OCR, text embeddings and image embeddings.

A stage's result is stored in the transaction that removes its row from `pending`, and only if that row still exists.
A killed process therefore loses only the work in progress, and of two concurrent processes the first one's is stored.
"""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from sightrank.storage import unit_rows
from sightrank.storage.index import OPENING_UNIT_NUMBER, Index
from sightrank.storage.index_rows import IndexEntry
from sightrank.storage.schema import OCR_STAGE, ROLES, UNIT_BITS, get_unit_range, is_valid_pending_row

_MIN_SEARCHABLE_TERMS = 10  # a unit with fewer is hardly found before its OCR

_build_empty_ids = partial(np.empty, 0, np.int64)


@dataclass(frozen=True)
class PendingUnits:
    """The sorted ids of the units that wait for each stage.

    Attributes:
        ocr_ids: Those that have only the text of their text layer.
        text_ids: Those without a text embedding.
        image_ids: Those without an image embedding.
        textless_ids: Those that terms hardly find: `image_ids`, and those of `ocr_ids` that have few terms.
    """

    ocr_ids: np.ndarray = field(default_factory=_build_empty_ids)
    text_ids: np.ndarray = field(default_factory=_build_empty_ids)
    image_ids: np.ndarray = field(default_factory=_build_empty_ids)
    textless_ids: np.ndarray = field(default_factory=_build_empty_ids)

    @property
    def unembedded_ids(self) -> np.ndarray:
        """The units that can't be compared by their embeddings yet."""
        return np.union1d(self.text_ids, self.textless_ids)

    @property
    def all_ids(self) -> np.ndarray:
        return np.union1d(self.ocr_ids, self.unembedded_ids)


class PendingQueue:
    """The pending stages of `index`, for its embedding spaces. A method raises `DamagedIndexError` for a bad row."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._database = index.database

    def find_units(self, document_ids: Iterable[int]) -> PendingUnits:
        """Return the pending units of some documents."""
        # The two queries share the connection's lock, so that no thread completes a unit between them.
        with self._database.acquire_connection():
            rows = self._database.fetch_rows("SELECT stage, space, group_concat(unit, ' ') FROM pending GROUP BY 1, 2")
            if not rows:
                return PendingUnits()
            query = "SELECT unit FROM pending CROSS JOIN units ON id = unit WHERE stage = ? AND length < ?"
            short_ids = [unit_id for (unit_id,) in self._database.fetch_rows(query, OCR_STAGE, _MIN_SEARCHABLE_TERMS)]

        scope_ids = np.fromiter(document_ids, np.int64)
        ids_by_stage = {stage: _build_empty_ids() for stage in (OCR_STAGE, *ROLES)}
        for stage, space, joined_ids in rows:
            unit_ids = self._parse_unit_ids(stage, space, joined_ids)
            unit_ids = unit_ids[np.isin(unit_ids >> UNIT_BITS, scope_ids)]
            if unit_ids.size and self._is_own_stage(stage, space):
                ids_by_stage[stage] = np.sort(unit_ids)

        ocr_ids, text_ids, image_ids = ids_by_stage.values()
        textless_ids = np.union1d(ocr_ids[np.isin(ocr_ids, short_ids)], image_ids)
        return PendingUnits(ocr_ids, text_ids, image_ids, textless_ids)

    def is_pending(self, unit_id: int, stage: str) -> bool:
        """Return whether a unit waits for `stage`, which is `OCR_STAGE` or an encoder's role."""
        rows = self._database.fetch_rows("SELECT space FROM pending WHERE unit = ? AND stage = ?", unit_id, stage)
        return any(self._is_own_stage(stage, space) for (space,) in rows)

    def complete_embeddings(self, role: str, embeddings: Iterable[tuple[int, str | None, np.ndarray]]) -> None:
        """Store `embeddings`, each with its unit's id and the digest of the text or image that it is of."""
        space = self._index.get_space(role)
        assert space is not None
        query = f"SELECT 1 FROM units WHERE id = ? AND {role}_digest IS ?"
        with self._database.open_transaction() as connection:
            for unit_id, digest, values in embeddings:
                # Another process may have removed the unit, or replaced its text by that of OCR.
                if self._database.fetch_rows(query, unit_id, digest):
                    unit_rows.insert_embedding(connection, unit_id, role, space, values)
                    unit_rows.renew_revision(connection, unit_id >> UNIT_BITS)

    def complete_ocr(self, unit_id: int, entry: IndexEntry) -> None:
        """Replace a provisional unit with `entry`, and make the embeddings that it then lacks pending."""
        document_id = unit_id >> UNIT_BITS
        own_spaces = {role: self._index.get_space(role) for role in entry.roles}
        with self._database.open_transaction() as connection:
            old_row = self._index.read_unit(unit_id)
            connection.execute("DELETE FROM pending WHERE unit = ? AND stage = ?", (unit_id, OCR_STAGE))
            if old_row is None:
                return

            document_values = (old_row.file_digest, old_row.unit_count)
            digests = (entry.text_digest, entry.image_digest)
            unit_rows.write_unit(connection, unit_id, document_values, digests, entry.fields, entry.terms)
            for role in ROLES:
                if role not in entry.roles or (role == "text" and entry.text_digest != old_row.text_digest):
                    unit_rows.delete_embeddings(connection, unit_id, role)

            # Each encoder that the document lists must find the unit either embedded or pending.
            component_versions = self._read_json(document_id, "readers")
            for role, own_space in own_spaces.items():
                own_space_list = [] if own_space is None else [own_space]
                for space in {*component_versions.setdefault(role, own_space_list), *own_space_list}:
                    unit_rows.enqueue_embedding(connection, unit_id, role, space)
            self._write_json(document_id, "readers", component_versions)
            unit_rows.renew_revision(connection, document_id)

    def remove_units(self, document_id: int, unit_ids: Collection[int]) -> None:
        """Remove some units of a document, which turned out to be unreadable."""
        with self._database.open_transaction() as connection:
            for unit_id in unit_ids:
                unit_rows.delete_units(connection, unit_id, unit_id)
            unit_rows.renew_revision(connection, document_id)

    def add_omissions(self, document_id: int, omissions: Sequence[str], component_versions: Mapping[str, Any]) -> None:
        """Record why a document was read in part, and the versions of the components that this depends on."""
        with self._database.open_transaction():
            all_omissions = dict.fromkeys([*self._read_json(document_id, "unread"), *omissions])
            self._write_json(document_id, "unread", list(all_omissions))
            self._write_json(document_id, "readers", self._read_json(document_id, "readers") | component_versions)

    def set_opening_terms(self, document_id: int, terms: Sequence[str]) -> None:
        first_id, _ = get_unit_range(document_id)
        with self._database.open_transaction() as connection:
            unit_rows.write_terms(connection, first_id + OPENING_UNIT_NUMBER, terms)

    def _is_own_stage(self, stage: str, space: str) -> bool:
        return stage == OCR_STAGE or space == self._index.get_space(stage)

    def _parse_unit_ids(self, stage: Any, space: Any, joined_ids: Any) -> np.ndarray:
        if not is_valid_pending_row(stage, space) or not str(joined_ids).replace(" ", "").isdecimal():
            raise self._database.build_damage_error("the row of a pending stage is invalid")
        return np.fromstring(joined_ids, np.int64, sep=" ")

    def _read_json(self, document_id: int, column: str) -> Any:
        rows = self._database.fetch_rows(f"SELECT {column} FROM documents WHERE id = ?", document_id)
        try:
            ((value,),) = rows
            return json.loads(value)
        except (ValueError, TypeError) as error:
            raise self._database.build_damage_error("the row of a document is invalid") from error

    def _write_json(self, document_id: int, column: str, value: object) -> None:
        with self._database.open_transaction() as connection:
            connection.execute(f"UPDATE documents SET {column} = ? WHERE id = ?", (json.dumps(value), document_id))
