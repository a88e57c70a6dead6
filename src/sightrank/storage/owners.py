"""Ownership: the texts and images that each entry on disk was computed from."""

import json
from collections.abc import Sequence

from sightrank.storage.database import Database
from sightrank.storage.schema import is_valid_digest
from sightrank.storage.tiers import Tier


class OwnerTable:
    """The `owners` table. An owner is the digest of a text or an image; removing it removes its entries."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, tier: Tier, digest: str, owners: Sequence[str]) -> None:
        """Record that the entry `digest` in `tier` was computed from `owners`."""
        if not owners:
            return
        rows = [(owner, tier.value, digest) for owner in owners]
        with self._database.open_transaction() as connection:
            connection.executemany("INSERT OR IGNORE INTO owners VALUES (?, ?, ?)", rows)

    def remove_entries(self, digests: Sequence[str]) -> None:
        """Remove the rows of these entries, and the origins of the owners that then have no entry."""
        if not digests:
            return
        with self._database.open_transaction() as connection:
            statement = "DELETE FROM owners WHERE key IN (SELECT value FROM json_each(?)) RETURNING owner"
            owner_rows = connection.execute(statement, [json.dumps(digests)]).fetchall()
            statement = "DELETE FROM origins WHERE owner = ?1 AND NOT EXISTS (SELECT 1 FROM owners WHERE owner = ?1)"
            connection.executemany(statement, owner_rows)

    def find_entries(self, owner: str) -> list[tuple[Tier, str]]:
        """Return the tier and digest of each entry of `owner`."""
        rows = self._database.fetch_rows("SELECT tier, key FROM owners WHERE owner = ?", owner)
        if not all(tier in Tier and is_valid_digest(digest) for tier, digest in rows):
            raise self._database.build_damage_error("the row of a cache entry is invalid")
        return [(Tier(tier), digest) for tier, digest in rows]

    def list_array_entries(self) -> list[tuple[Tier, str]]:
        """Return the tier and digest of each entry of the disk cache that has an owner."""
        return self._database.fetch_rows("SELECT DISTINCT tier, key FROM owners WHERE tier != 'records'")

    def list_record_owners(self) -> list[str]:
        """Return the owners that have an OCR result or a handle on disk."""
        rows = self._database.fetch_rows("SELECT DISTINCT owner FROM owners WHERE tier = 'records'")
        return [owner for (owner,) in rows]

    def list_owned_digests(self) -> set[str]:
        """Return the digests of all entries that have an owner."""
        return {digest for (digest,) in self._database.fetch_rows("SELECT key FROM owners")}

    def list_handle_digests(self) -> set[str]:
        """Return the digests of the entries that a handle needs and can't recompute."""
        query = "SELECT key FROM owners JOIN origins USING (owner) WHERE is_handle AND tier != 'prefixes'"
        return {digest for (digest,) in self._database.fetch_rows(query)}
