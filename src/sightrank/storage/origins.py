"""Origins: the file or handle that each stored text and image came from."""

import os
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from sightrank.documents.paths import as_prefix
from sightrank.documents.source import FileVersion, get_file_state
from sightrank.storage.keys import CacheKey
from sightrank.storage.levels import StorageLevels
from sightrank.storage.schema import PATH_UNDER_ROOT, get_root_range, is_valid_path
from sightrank.storage.tiers import Tier

_ORIGIN_SIZE_BYTES = 400  # an estimate of one origin's size in memory


class Origin(NamedTuple):
    """A reference from a file or a handle to a text or an image."""

    owner: str  # the digest of the text or image
    path: str  # a real path; empty for a handle of content that was passed in memory
    state: str  # of the file at `path`, when it was read
    is_handle: bool
    is_persistent: bool = False  # whether the origin is stored on disk

    @property
    def is_current(self) -> bool:
        """Whether the file still holds the content."""
        return bool(self.state) and get_file_state(self.path) == self.state


class _OriginsKey(CacheKey[list[Origin]]):
    """The origins of one owner."""

    tier = Tier.RECORDS

    @classmethod
    def from_owner(cls, owner: str) -> _OriginsKey:
        return cls(f"origins of {owner}")  # the prefix distinguishes it from a record with the same digest


def build_origins(files_by_owner: Iterable[tuple[str, FileVersion | None]], *, is_handle: bool) -> list[Origin]:
    """Build the origin of each owner. Content without a file has an origin only if `is_handle` is set."""
    resolve_path = cache(os.path.realpath)
    origins = []
    for owner, file in files_by_owner:
        if file is not None:
            origins.append(Origin(owner, resolve_path(file.path), file.state, is_handle))
        elif is_handle:
            origins.append(Origin(owner, "", "", is_handle))
    return origins


class OriginTable:
    """All origins. Each is stored at its content's level: in the database, or in the memory cache within its budget."""

    def __init__(self, levels: StorageLevels) -> None:
        self._levels = levels
        self._memory_cache = levels.memory_cache
        self._database = levels.database

    def add(self, origins: Sequence[Origin]) -> None:
        """Store `origins` on disk if it is writable, and otherwise in memory."""
        if not self._levels.is_disk_writable:
            self.add_in_memory(origins)
        elif origins:
            self.add_on_disk(origins)

    def add_in_memory(self, origins: Sequence[Origin]) -> None:
        for origin in origins:
            origins_by_path = {old_origin.path: old_origin for old_origin in self._get_in_memory(origin.owner)}
            was_handle = origin.path in origins_by_path and origins_by_path[origin.path].is_handle
            is_handle = origin.is_handle or was_handle
            origins_by_path[origin.path] = origin._replace(is_handle=is_handle, is_persistent=False)
            self._set_in_memory(origin.owner, list(origins_by_path.values()))

    def add_on_disk(self, origins: Sequence[Origin]) -> None:
        rows = [(origin.owner, os.fsencode(origin.path), origin.state, origin.is_handle) for origin in origins]
        # A write waits for the disk, so a repeated request, which has no new rows, must not start one.
        with self._database.acquire_connection() as connection:
            query = "SELECT 1 FROM origins WHERE owner = ? AND path = ? AND state = ? AND is_handle >= ?"
            new_rows = [row for row in rows if not connection.execute(query, row).fetchall()]
        if not new_rows:
            return

        with self._database.open_transaction() as connection:
            statement = """INSERT INTO origins VALUES (?, ?, ?, ?)
                ON CONFLICT DO UPDATE SET state = excluded.state, is_handle = is_handle OR excluded.is_handle"""
            connection.executemany(statement, new_rows)

    def find_by_owner(self, owner: str) -> list[Origin]:
        return self._get_in_memory(owner) + self._select_on_disk("owner = ?", owner)

    def find_by_path(self, paths: Collection[str]) -> list[Origin]:
        origins = [origin for origin in self._list_in_memory() if origin.path in paths]
        for path in paths:
            origins += self._select_on_disk("path = ?", os.fsencode(path))
        return origins

    def find_below(self, roots: Sequence[str]) -> list[Origin]:
        """Return the origins whose path is at or below one of `roots`."""
        prefixes = tuple(map(as_prefix, roots))
        # An empty path has no file, but its prefix equals that of the file system's root.
        file_origins = [origin for origin in self._list_in_memory() if origin.path]
        origins = [origin for origin in file_origins if as_prefix(origin.path).startswith(prefixes)]
        for root in roots:
            origins += self._select_on_disk(PATH_UNDER_ROOT, *get_root_range(root))
        return origins

    def find_handles(self) -> list[Origin]:
        origins = [origin for origin in self._list_in_memory() if origin.is_handle]
        return origins + self._select_on_disk("is_handle")

    def find_all(self) -> list[Origin]:
        return self._list_in_memory() + self._select_on_disk("TRUE")

    def remove(self, origins: Sequence[Origin]) -> None:
        for origin in origins:
            other_origins = [other for other in self._get_in_memory(origin.owner) if other != origin]
            self._set_in_memory(origin.owner, other_origins)

        primary_keys = [(origin.owner, os.fsencode(origin.path)) for origin in origins if origin.is_persistent]
        if primary_keys and self._levels.has_database_file:
            with self._database.open_transaction() as connection:
                connection.executemany("DELETE FROM origins WHERE owner = ? AND path = ?", primary_keys)

    def _select_on_disk(self, condition: str, *parameters: object) -> list[Origin]:
        if not self._levels.has_database_file:
            return []
        rows = self._database.fetch_rows(f"SELECT * FROM origins WHERE {condition}", *parameters)
        origins = []
        for owner, path, state, is_handle in rows:
            if not is_valid_path(path):
                raise self._database.build_damage_error("the path of an origin is invalid")
            origins.append(Origin(owner, os.fsdecode(path), state, bool(is_handle), is_persistent=True))
        return origins

    def _get_in_memory(self, owner: str) -> list[Origin]:
        return list(self._memory_cache.touch(_OriginsKey.from_owner(owner)) or ())

    def _set_in_memory(self, owner: str, origins: list[Origin]) -> None:
        key = _OriginsKey.from_owner(owner)
        if origins:
            self._memory_cache.put(key, origins, _ORIGIN_SIZE_BYTES * len(origins), [owner])
        else:
            self._memory_cache.remove(key.tier, key.digest)

    def _list_in_memory(self) -> list[Origin]:
        origins = []
        for owner_origins in self._memory_cache.find_by_prefix(_OriginsKey.from_owner("")):
            origins += owner_origins
        return origins
