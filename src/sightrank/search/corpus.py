"""The files that a search runs on."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

from sightrank.documents.access import FileFilter, Paths, expand_paths
from sightrank.documents.scanning import scan_paths
from sightrank.search.index_manager import IndexManager
from sightrank.search.indexer import IndexedFile, Listing
from sightrank.search.leases import Lease
from sightrank.search.workload import Workload
from sightrank.storage.database import DamagedIndexError


class Corpus(Protocol):
    """Indexed files: those in the caller's directories, a server's directories, or a client's uploads."""

    def open_listing(self, file_filter: FileFilter, workload: Workload) -> AbstractContextManager[Listing]:
        """List the searchable files that pass `file_filter`, after `workload`. The listing is valid in the block."""

    def select_servable(self, files: list[IndexedFile]) -> list[IndexedFile]:
        """Return those of `files` that haven't been changed, deleted or denied since they were listed."""

    def repair_index(self) -> None:
        """Handle a `DamagedIndexError`, so that the next listing comes from an intact index."""


def call_with_repair[T](corpus: Corpus, operation: Callable[[], T]) -> T:
    """Return `operation()`. If that finds the index damaged, repair the index and call `operation` once more."""
    try:
        return operation()
    except DamagedIndexError:
        corpus.repair_index()
    return operation()


class DirectoryCorpus:
    """The files in `paths`, which are scanned and indexed for each listing. `IndexManager.update` has `is_strict`."""

    def __init__(self, index_manager: IndexManager, paths: Paths, *, is_strict: bool = False) -> None:
        self._index_manager = index_manager
        self._paths = expand_paths(paths)
        self._is_strict = is_strict

    @contextmanager
    def open_listing(self, file_filter: FileFilter, workload: Workload) -> Iterator[Listing]:
        # While the reader is registered, another process's `exclude` doesn't remove these files from the index.
        with self._index_manager.leases.register(Lease(self._paths, file_filter)):
            scan = scan_paths(self._paths, file_filter)
            yield self._index_manager.update(scan, workload=workload, is_strict=self._is_strict)

    def select_servable(self, files: list[IndexedFile]) -> list[IndexedFile]:
        return files  # they have just been scanned

    def repair_index(self) -> None:
        self._index_manager.report_damage()
