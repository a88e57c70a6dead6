"""Keeps one index usable: updates it, repairs it, and falls back to a copy in memory while the disk fails."""

import threading

from sightrank._util.forks import PerProcess
from sightrank.diagnostics import Diagnostic, DiagnosticCode
from sightrank.documents.scanning import Scan
from sightrank.encoders.models import Encoders
from sightrank.errors import StorageError
from sightrank.search import entries
from sightrank.search.indexer import Indexer, Listing
from sightrank.search.leases import LeaseRegistry
from sightrank.search.workload import Workload
from sightrank.storage import recovery
from sightrank.storage.database import DamagedIndexError, Database
from sightrank.storage.index import Index
from sightrank.storage.store import Store


class IndexManager:
    """Owns the index in `database`.

    Attributes:
        store: It holds OCR, and everything else that is removed with a file.
        leases: The searches and servers that use the index.
        storage_failure: Why the index is in memory instead of on disk, if it is.
    """

    def __init__(self, database: Database, encoders: Encoders, store: Store) -> None:
        self.store = store
        self.leases = LeaseRegistry(database.cache_directory)
        self.storage_failure: Diagnostic | None = None
        self._encoders = encoders
        self._lock = PerProcess(threading.Lock)
        self._primary_index = entries.open_index(database, encoders)
        self._fallback_index: Index | None = None
        self._is_damaged = False  # whether the primary index awaits a repair

    @property
    def index(self) -> Index:
        """The index in use."""
        return self._fallback_index or self._primary_index

    def build_indexer(self, index: Index | None = None) -> Indexer:
        """Return an indexer for `index`, by default the one in use. It reuses the embeddings of the one in use."""
        active_index = self.index
        if index is None or index is active_index:
            return Indexer(active_index, self._encoders, self.store, self.leases)
        return Indexer(index, self._encoders, self.store, self.leases, active_index)

    def report_damage(self) -> None:
        """Make the next update repair the index."""
        self._is_damaged = True

    def update(self, scan: Scan, *, workload: Workload = Workload.ALL, is_strict: bool = False) -> Listing:
        """Bring the index up to date. Each call tries the disk first.

        Args:
            scan: The files.
            workload: The limit on OCR and embeddings.
            is_strict: Whether the whole index is checked, files that failed are read again, and a disk failure is an
                error. Otherwise the update continues in memory after a disk failure, with a diagnostic.

        Returns:
            What the index has of the files.

        Raises:
            StorageError: `is_strict` is set, and the index can't be written.
        """
        try:
            listing = self._update_primary(scan, workload, is_strict)
        except StorageError as error:
            if is_strict or not self._primary_index.database.path:
                raise
            return self._update_fallback(scan, workload, error)
        self._fallback_index = None
        self.storage_failure = None
        return listing

    def _update_primary(self, scan: Scan, workload: Workload, is_strict: bool) -> Listing:
        index = self._primary_index

        def update_index() -> Listing:
            self.store.records.import_legacy_records()
            if is_strict:
                index.database.check_integrity()
            return self.build_indexer(index).update(scan, workload=workload, retry_failures=is_strict)

        if not self._is_damaged:
            try:
                return update_index()
            except DamagedIndexError:
                self._is_damaged = True
        recovery.repair(index.database)
        self._is_damaged = False
        return update_index()

    def _update_fallback(self, scan: Scan, workload: Workload, error: StorageError) -> Listing:
        storage_failure = Diagnostic(DiagnosticCode.STORAGE_FAILURE, f"{error} The index is kept in memory for now.")
        self.storage_failure = storage_failure
        index = self._open_fallback_index()
        indexer = self.build_indexer(index)
        listing = recovery.call_with_repair(index.database, lambda: indexer.update(scan, workload=workload))
        listing.diagnostics.insert(0, storage_failure)
        listing.needs_retry = True
        return listing

    def _open_fallback_index(self) -> Index:
        with self._lock():
            index = self._fallback_index
            if index is None:
                database = self._primary_index.database.copy_to_memory()
                if self._is_damaged:
                    recovery.repair(database)
                index = entries.open_index(database, self._encoders)
                self._fallback_index = index
            return index
