"""Garbage collection of stored content, which is retained while an existing file or a handle refers to it."""

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from functools import cache

from sightrank.documents.access import AccessPolicy, Denial, FileFilter
from sightrank.documents.paths import is_within_any
from sightrank.documents.scanning import Scan
from sightrank.documents.source import get_file_state
from sightrank.search.leases import LeaseRegistry
from sightrank.search.mounts import is_absent, select_deleted_files
from sightrank.storage.index import Index
from sightrank.storage.index_rows import FileRow
from sightrank.storage.origins import Origin
from sightrank.storage.store import Store


class RemovalCause(Enum):
    """The reason why content lost a reference, which determines the handles that still retain it."""

    UNREFERENCED = auto()  # every handle retains it
    DELETED = auto()  # its file was deleted or changed; only handles that weren't prepared from a file retain it
    FORGOTTEN = auto()  # the user called `forget`; no handle retains it


class GarbageCollector:
    """The collector of the files in `index`, and of the content in `store` that loses its last reference with them."""

    def __init__(self, index: Index, store: Store, leases: LeaseRegistry) -> None:
        self._index = index
        self._store = store
        self._leases = leases
        # While a copy of the index is in use, the original still refers to what is stored.
        self._owns_store = index.database is store.database

    def remove_unreferenced(self, scan: Scan, rows: Mapping[str, FileRow], *, has_changed: bool) -> None:
        """Remove the files below a scan's roots that were deleted, or that may no longer be read.

        Args:
            scan: The files that currently exist.
            rows: The index's rows at or below the roots.
            has_changed: Whether a file was just added or replaced. It may have been moved from another directory, so
                then the whole index is checked for deleted files.
        """
        scanned_paths = {file.location for file in scan.files}
        missing_rows = {path: row for path, row in rows.items() if path not in scanned_paths}
        deleted_rows = select_deleted_files(missing_rows)
        targets = {path: row.target for path, row in missing_rows.items() if path not in deleted_rows}
        denied_paths = self._find_denied_paths(scan.policy, targets)

        if has_changed or deleted_rows or self._has_deleted_root():
            self.remove_deleted_files(skipped_paths=scanned_paths | rows.keys())
        self.remove_files(deleted_rows, RemovalCause.DELETED)
        self.remove_files({path: rows[path] for path in denied_paths}, RemovalCause.UNREFERENCED)
        self._remove_scanned_origins(scan)

    def _has_deleted_root(self) -> bool:
        """Return whether any indexed root was deleted.

        Only one file of each root is checked, so that a large unmounted drive doesn't slow every search.
        """
        for root in filter(is_absent, self._index.list_directories()):
            sample_rows = self._index.find_files([root], limit=1)
            if select_deleted_files(sample_rows) == sample_rows:
                return True
        return False

    def remove_deleted_files(self, skipped_paths: Iterable[str] = ()) -> None:
        """Remove every deleted file in the index except `skipped_paths`, and every stale origin. Handles remain."""
        rows = self._index.list_files()
        for path in skipped_paths:
            rows.pop(path, None)
        deleted_rows = select_deleted_files(rows)
        self.remove_files(deleted_rows | self._find_link_targets(rows), RemovalCause.UNREFERENCED)

        absent_roots = [root for root in self._index.list_directories() if is_absent(root)]
        empty_roots = [root for root in absent_roots if not self._index.find_files([root], limit=1)]
        if empty_roots:
            self._index.remove_directories(empty_roots)

        if self._owns_store:
            self._release_origins(_select_stale_origins(self._store.origins.find_all()))

    def _find_link_targets(self, rows: Mapping[str, FileRow]) -> dict[str, FileRow]:
        """Return the redundant rows of link targets outside every root.

        Schema version 1 stored a link under its target's path. That row is redundant once the link has a row.
        """
        link_targets = {row.target for row in self._index.list_links().values()}
        roots = self._index.list_directories()
        return {path: rows[path] for path in rows.keys() & link_targets if not is_within_any(path, roots)}

    def _find_denied_paths(self, policy: AccessPolicy, targets: Mapping[str, str]) -> list[str]:
        """Return the keys of `targets` that `policy` denies, except those that a nested root or a lease allows."""
        denials = {path: policy.get_denial(path, target) for path, target in targets.items()}
        paths = [path for path in targets if denials[path] in (Denial.EXCLUDED, Denial.HIDDEN, Denial.IGNORED)]
        if not paths:
            return []

        # A hidden or ignored path is read if the user names it as a root.
        nested_policy = AccessPolicy(self._list_nested_roots(policy), FileFilter())
        paths = [
            path for path in paths if denials[path] is Denial.EXCLUDED or nested_policy.get_denial(path, targets[path])
        ]

        # Without leases, two servers with different exclusions would alternately remove and index the same files.
        for lease in self._leases.list_leases():
            lease_policy = lease.build_policy()
            paths = [path for path in paths if lease_policy.get_denial(path, targets[path])]
        return paths

    def _list_nested_roots(self, policy: AccessPolicy) -> list[str]:
        """Return the indexed roots that are strictly below a root of `policy`."""
        policy_roots = [root.location for root in policy.roots]
        other_roots = [root for root in self._index.list_directories() if root not in policy_roots]
        return [root for root in other_roots if is_within_any(root, policy_roots)]

    def _remove_scanned_origins(self, scan: Scan) -> None:
        """Remove what was stored for files that were ranked or partly indexed, and are now deleted or denied."""
        if not self._owns_store:
            return
        origins = self._store.origins.find_below([root.location for root in scan.policy.roots])
        scanned_paths = {file.real_path for file in scan.files}
        targets = {origin.path: origin.path for origin in origins if origin.path not in scanned_paths}
        denied_paths = set(self._find_denied_paths(scan.policy, targets))
        denied_origins = [origin for origin in origins if origin.path in denied_paths]
        self._release_origins(denied_origins + _select_stale_origins(origins))

    def _release_origins(self, origins: Sequence[Origin]) -> None:
        """Remove those of `origins` that aren't handles, and collect their content."""
        origins = [origin for origin in origins if not origin.is_handle]
        if origins:
            with self._index.database.open_transaction():
                self._store.origins.remove(origins)
                self.collect_content({origin.owner for origin in origins}, RemovalCause.UNREFERENCED)

    def remove_files(self, rows: Mapping[str, FileRow], removal: RemovalCause) -> None:
        """Remove `rows` from the index, and collect the content that only they referred to."""
        if rows:
            with self._index.database.open_transaction():
                self._index.remove_files(rows)
                self.release_files(rows, removal)
                self._index.drop_deleted_terms()

    def release_files(self, rows: Mapping[str, FileRow], removal: RemovalCause) -> None:
        """Collect what `rows` referred to, which have just been removed or replaced."""
        if not rows:
            return
        if self._owns_store and removal is RemovalCause.UNREFERENCED:
            self._record_handle_origins(rows)

        document_ids = [row.document_id for row in rows.values() if row.document_id]
        digests = self._index.prune_documents(document_ids)
        if self._owns_store:
            origins = self._store.origins.find_by_path({row.target for row in rows.values()})
            self._store.origins.remove([origin for origin in origins if not origin.is_handle])
            self.collect_content(digests, removal)
            unindexed_digests = {origin.owner for origin in origins} - digests
            self.collect_content(unindexed_digests, RemovalCause.UNREFERENCED)

    def _record_handle_origins(self, rows: Mapping[str, FileRow]) -> None:
        """Record which files the surviving handles belong to, so that `cache` lists them and `forget` finds them."""
        handle_owners = {origin.owner for origin in self._store.origins.find_handles() if origin.path}
        if not handle_owners:
            return
        for row in rows.values():
            if row.document_id:
                owners = handle_owners & self._index.get_digests(row.document_id)
                self._store.origins.add([Origin(owner, row.target, row.state, is_handle=True) for owner in owners])

    def collect_content(self, digests: Iterable[str], removal: RemovalCause) -> None:
        """Remove the OCR, handles and cache entries of the texts and images in `digests` that are unreferenced."""
        if self._owns_store:
            remove_content(self._store, self._index.find_orphaned_digests(digests), removal)


def remove_content(store: Store, digests: Iterable[str], removal: RemovalCause) -> None:
    """Remove what `store` has of `digests`, which no index refers to, unless an origin retains it."""
    disk_garbage = []
    memory_garbage = set()
    for digest in digests:
        references = [origin for origin in store.origins.find_by_owner(digest) if _is_reference(origin, removal)]
        if not references:
            memory_garbage.add(digest)
        # A reference in memory ends with this process, so it can't retain anything on disk.
        if not any(origin.is_persistent for origin in references):
            disk_garbage.append(digest)

    store.cleaner.remove_by_owners(disk_garbage)
    if memory_garbage:
        store.memory_cache.remove_by_owners(memory_garbage)


def _is_reference(origin: Origin, removal: RemovalCause) -> bool:
    """Return whether `origin` retains its content after `removal`."""
    if origin.is_current:
        return True
    if not origin.is_handle or removal is RemovalCause.FORGOTTEN:
        return False
    return removal is RemovalCause.UNREFERENCED or not origin.path


def _select_stale_origins(origins: Iterable[Origin]) -> list[Origin]:
    """Return the origins whose file has changed or disappeared."""
    get_state = cache(get_file_state)
    return [origin for origin in origins if not origin.state or get_state(origin.path) != origin.state]
