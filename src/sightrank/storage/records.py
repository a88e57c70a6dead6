"""Records: JSON values, such as handles and OCR results. On disk they are in the database, and are never evicted."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from sightrank.documents.lazy_image import LazyImage
from sightrank.storage import migrations
from sightrank.storage.keys import CacheKey
from sightrank.storage.levels import StorageLevels
from sightrank.storage.lookups import LookupCounts
from sightrank.storage.origins import Origin, OriginTable, build_origins
from sightrank.storage.owners import OwnerTable
from sightrank.storage.schema import Record
from sightrank.storage.tiers import Tier

_MEMORY_BYTES_PER_JSON_BYTE = 2  # an estimate of a parsed record's size


class _RecordKey(CacheKey[Any]):
    """A parsed JSON value. It may come from any release, so its reader checks its structure."""

    tier = Tier.RECORDS


class RecordStore:
    """JSON values by digest, cached in memory. A failed read or write on disk is recorded and not raised."""

    def __init__(self, levels: StorageLevels, owner_table: OwnerTable, origin_table: OriginTable) -> None:
        self.lookup_counts = LookupCounts()  # of the database
        self._levels = levels
        self._database = levels.database
        self._owner_table = owner_table
        self._origin_table = origin_table
        # The records of release 0.2.0 that are not in the database yet; None until their directory is checked.
        self._legacy_records: list[Record] | None = None

    def get_record(self, key: str) -> Any:
        """Return the JSON value of the digest `key`, or None."""
        value = self._levels.get_from_memory(_RecordKey(key))
        if value is not None or self._levels.disk_cache is None:
            return value
        value = self._find_on_disk(key)
        self.lookup_counts.count_lookup(Tier.RECORDS, is_hit=value is not None)
        return value

    def get_legacy_ocr_text(self, image_digest: str) -> str:
        """Return the OCR text that was migrated from release 0.2.0 for an image, or an empty string."""
        return self.get_record(migrations.build_legacy_ocr_key(image_digest)) or ""

    def put_record(self, key: str, record: object) -> None:
        """Store a record that derives from no user content."""
        self.put_records([Record(key, record, owners=[])])

    def put_image_record(self, key: str, record: object, image: LazyImage) -> None:
        """Store a record that is removed together with the image."""
        origins = build_origins([(image.owner, image.file)], is_handle=False)
        self.put_records([Record(key, record, [image.owner])], origins)

    def put_records(self, records: Sequence[Record], origins: Sequence[Origin] = ()) -> None:
        """Store `records` and the `origins` of their owners, in one transaction."""
        for record in records:
            size_bytes = _MEMORY_BYTES_PER_JSON_BYTE * len(json.dumps(record.value))
            self._levels.put_in_memory(_RecordKey(record.digest), record.value, size_bytes, record.owners)

        def write_records() -> bool:
            with self._database.open_transaction():
                self._origin_table.add_on_disk(origins)
                self._insert_records(records)
            return True

        if self._levels.is_disk_writable and self._levels.try_disk_operation(write_records):
            return
        self._origin_table.add_in_memory(origins)

    def import_legacy_records(self) -> None:
        """Move the records of release 0.2.0, if there are any, from the disk cache to the database.

        Raises:
            StorageError: The database can't be written. The records stay in the disk cache, and remain readable.
        """
        disk_cache = self._levels.disk_cache
        if disk_cache is not None and migrations.has_legacy_records(disk_cache):
            if self._legacy_records is None:
                self._legacy_records = list(migrations.read_legacy_records(disk_cache))
            with self._database.open_transaction() as connection:
                self._insert_records(self._legacy_records)
                migrations.register_handles(connection)
            migrations.remove_legacy_records(disk_cache)
        self._legacy_records = []

    def _find_on_disk(self, digest: str) -> Any:
        if self._legacy_records is None:
            self._levels.try_disk_operation(self.import_legacy_records)
        for record in self._legacy_records or ():
            if record.digest == digest:
                return record.value

        if not self._database.exists:
            return None
        return self._levels.try_disk_operation(lambda: self._read_record(digest))

    def _read_record(self, digest: str) -> Any:
        with self._database.acquire_connection(allow_old_version=True) as connection:
            rows = connection.execute("SELECT CAST(value AS BLOB) FROM records WHERE key = ?", (digest,)).fetchall()
        for (data,) in rows:
            with suppress(ValueError, TypeError):  # a damaged record is a miss
                value = json.loads(data)
                self._levels.memory_cache.put(_RecordKey(digest), value, _MEMORY_BYTES_PER_JSON_BYTE * len(data))
                return value
        return None

    def _insert_records(self, records: Sequence[Record]) -> None:
        with self._database.open_transaction() as connection:
            for record in records:
                row = (record.digest, json.dumps(record.value))
                connection.execute("INSERT OR REPLACE INTO records VALUES (?, ?)", row)
                self._owner_table.add(Tier.RECORDS, record.digest, record.owners)
