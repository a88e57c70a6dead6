"""Removes entries from the disk on request, as opposed to eviction."""

import sqlite3
from collections.abc import Callable, Sequence

from sightrank.storage import migrations
from sightrank.storage.levels import StorageLevels
from sightrank.storage.owners import OwnerTable
from sightrank.storage.tiers import DISK_TIERS, Tier


class DiskCleaner:
    """Deletes an entry's file or row, its ownership rows and its copy in memory together."""

    def __init__(self, levels: StorageLevels, owner_table: OwnerTable) -> None:
        self._levels = levels
        self._owner_table = owner_table

    def remove_by_owners(self, owners: Sequence[str]) -> None:
        """Remove every record, cache entry and origin of `owners`, which are digests of texts and images."""
        if not owners or not self._levels.is_disk_writable:
            return
        with self._levels.database.open_transaction() as connection:
            for owner in owners:
                for tier, digest in self._owner_table.find_entries(owner):
                    self._remove_entry(connection, tier, digest)
                self._remove_entry(connection, Tier.RECORDS, migrations.get_unowned_record_digest(owner))
                connection.execute("DELETE FROM origins WHERE owner = ?", (owner,))

    def remove_dangling_owners(self) -> None:
        """Remove the ownership rows of entries without a file, such as those that a killed process evicted."""
        disk_cache = self._levels.disk_cache
        if disk_cache is None or not self._levels.database.exists:
            return
        with self._levels.database.open_transaction():
            entries = self._owner_table.list_array_entries()
            missing_digests = [digest for tier, digest in entries if not disk_cache.has(tier, digest)]
            self._owner_table.remove_entries(missing_digests)

    def remove_unowned_entries(self) -> None:
        """Remove the entries of release 0.2.0, which recorded no owners: any of them may be a removed file's."""
        self._remove_entries_except(self._owner_table.list_owned_digests)

    def remove_recomputable_entries(self) -> None:
        """Empty the disk cache, except for the entries that a handle needs and can't recompute."""
        self._remove_entries_except(self._owner_table.list_handle_digests)
        self.remove_dangling_owners()

    def _remove_entry(self, connection: sqlite3.Connection, tier: Tier, digest: str) -> None:
        assert self._levels.disk_cache is not None
        # A volatile entry is no copy of the disk's: it belongs to a client's content.
        self._levels.memory_cache.remove(tier, digest, include_volatile=False)
        if tier is Tier.RECORDS:
            connection.execute("DELETE FROM records WHERE key = ?", (digest,))
        else:
            self._levels.disk_cache.remove(tier, digest)
        connection.execute("DELETE FROM owners WHERE key = ?", (digest,))

    def _remove_entries_except(self, list_retained_digests: Callable[[], set[str]]) -> None:
        disk_cache = self._levels.disk_cache
        if disk_cache is None:
            return

        # Writers add owners before files. Listing the files first means that each listed file's owners are visible.
        digests_by_tier = {}
        for tier in DISK_TIERS:
            digests_by_tier[tier] = {file.digest for file in disk_cache.list_files(tier)}

        with self._levels.database.acquire_connection() as connection:
            retained_digests = list_retained_digests()
            if migrations.has_image_handles(connection):  # features without an owner may be theirs
                retained_digests |= digests_by_tier[Tier.FEATURES] - self._owner_table.list_owned_digests()

        for tier, digests in digests_by_tier.items():
            for digest in digests - retained_digests:
                self._levels.memory_cache.remove(tier, digest)
                disk_cache.remove(tier, digest)
