"""Brings the index up to date with the files on disk."""

import json
import logging
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sightrank._util.progress import report_progress
from sightrank.diagnostics import Diagnostic, describe_skipped_file
from sightrank.documents import formats, text_extraction
from sightrank.documents.scanning import DiscoveredFile, Scan
from sightrank.documents.source import get_file_state
from sightrank.documents.units import Unit, describe_partial_read
from sightrank.encoders.models import Encoders
from sightrank.search import entries
from sightrank.search.completion import UnitCompleter
from sightrank.search.entries import Embedder, IndexEntryBuilder
from sightrank.search.leases import LeaseRegistry
from sightrank.search.lifecycle import GarbageCollector, RemovalCause
from sightrank.search.mounts import get_device_chain, select_deleted_files
from sightrank.search.reading import PATH_PLACEHOLDER, DocumentReader, FileUpdate
from sightrank.search.versions import ComponentVersions
from sightrank.search.workload import Workload
from sightrank.storage.index import Index
from sightrank.storage.index_rows import FileRow, IndexDocument, IndexEntry
from sightrank.storage.store import Store

READING_FILES_TASK = "Reading files"  # its progress is in percent

_MAX_BATCH_UNITS = 256
_MAX_BATCH_FILES = 16
# Progress is weighted by size, which predicts the remaining time better than the number of files.
_MAX_PROGRESS_BYTES = 5_000_000
_FILE_OVERHEAD_BYTES = 50_000

logger = logging.getLogger(__name__)


class IndexedFile(NamedTuple):
    """A searchable file, the id of its document in the index, and its `get_file_state` from when it was read."""

    file: DiscoveredFile
    document_id: int
    state: str = ""


@dataclass
class Listing:
    """The indexing status of some files.

    Attributes:
        index: The index that has their documents.
        files: The searchable files.
        diagnostics: What was skipped or read in part, and why.
        total_file_count: The number of files, including skipped and pending ones.
        pending_file_count: The number of new or changed files that haven't been read yet.
        needs_retry: Whether a file or the disk had a transient failure.
    """

    index: Index
    files: list[IndexedFile] = field(default_factory=list)
    diagnostics: list[Diagnostic] = field(default_factory=list)
    total_file_count: int = 0
    pending_file_count: int = 0
    needs_retry: bool = False


@dataclass
class _UpdateCounts:
    parsed_file_count: int = 0
    written_row_count: int = 0


class Indexer:
    """The writer of one index.

    Args:
        index: The index to update.
        encoders: They compute its embeddings.
        store: It holds OCR results, and everything else that is removed with a file.
        leases: The paths that running searches and servers use.
        embedding_source: Another index, whose embeddings are reused.
    """

    def __init__(
        self,
        index: Index,
        encoders: Encoders,
        store: Store,
        leases: LeaseRegistry | None = None,
        embedding_source: Index | None = None,
    ) -> None:
        self._index = index
        self._encoders = encoders
        self._store = store
        self._collector = GarbageCollector(index, store, leases or LeaseRegistry(None))
        self._embedding_indexes = [index]
        if embedding_source is not None:
            self._embedding_indexes.append(embedding_source)
        self._embedder = Embedder(self._embedding_indexes, encoders)
        self._versions = ComponentVersions(index)

    def update(self, scan: Scan, *, workload: Workload = Workload.ALL, retry_failures: bool = False) -> Listing:
        """Read the new and changed files of `scan`, remove the deleted and denied ones, and run pending stages.

        Args:
            scan: The files that currently exist.
            workload: The limit on OCR and embeddings.
            retry_failures: Whether unchanged files that failed permanently are read again too.

        Returns:
            The status of the files after the update.

        Raises:
            StorageError: The index is damaged or can't be written.
        """
        start_time = time.perf_counter()
        rows = self.read_rows(scan)
        stale_files = self.find_stale_files(scan, rows)
        if retry_failures:
            failed_files = [file for file in scan.files if file.location in rows and rows[file.location].failure]
            stale_files = list(dict.fromkeys(stale_files + failed_files))

        # Add before removing, so that a moved file still finds its document in the index.
        self._index.add_directories(root.location for root in scan.policy.roots)
        counts = self._index_files(stale_files, rows)
        has_changed = counts.written_row_count > 0
        self._collector.remove_unreferenced(scan, rows, has_changed=has_changed)

        if has_changed:
            rows = self.read_rows(scan)
            # Every scanned file has a row by now, unless another process removed it or the table is damaged.
            if any(file.location not in rows for file in scan.files):
                self._index.database.check_integrity("files")

        logger.debug(
            "Updated the index in %.3f s: %d files scanned, %d stale, %d read.",
            time.perf_counter() - start_time,
            len(scan.files),
            len(stale_files),
            counts.parsed_file_count,
        )
        listing = self.build_listing(scan, rows)

        completer = self.create_completer(listing)
        if completer.run_workload(workload):
            listing = self.build_listing(scan, self.read_rows(scan))
            listing.diagnostics += completer.transient_diagnostics
            listing.needs_retry |= bool(completer.transient_diagnostics)
        return listing

    def create_completer(self, listing: Listing) -> UnitCompleter:
        """Return the runner of the pending stages of the files in `listing`."""
        files = {indexed_file.document_id: indexed_file.file for indexed_file in reversed(listing.files)}
        return UnitCompleter(self._index, files, self._embedder, self._store, self._collector)

    def read_rows(self, scan: Scan) -> dict[str, FileRow]:
        """Return the index's rows at or below the roots of `scan`, by location."""
        return self._index.find_files(root.location for root in scan.policy.roots)

    def find_stale_files(self, scan: Scan, rows: dict[str, FileRow]) -> list[DiscoveredFile]:
        """Return the files of `scan` that are new or changed, or were read with outdated parsers or encoders."""
        stored_versions = {rows[file.location].component_versions for file in scan.files if file.location in rows}
        outdated_versions = set()
        for versions_json in stored_versions:
            if versions_json and not self._versions.is_current(json.loads(versions_json)):
                outdated_versions.add(versions_json)

        return [file for file in scan.files if _is_stale(file, rows.get(file.location), outdated_versions)]

    def build_listing(
        self, scan: Scan, rows: dict[str, FileRow], stale_files: Sequence[DiscoveredFile] = ()
    ) -> Listing:
        """Build the status of the files of `scan` from their `rows`. `stale_files` are not searchable."""
        stale_locations = {file.location for file in stale_files}
        pending_count = sum(not _has_transient_failure(rows.get(location)) for location in stale_locations)
        listing = Listing(self._index, total_file_count=len(scan.files), pending_file_count=pending_count)

        for file in scan.files:
            row = rows.get(file.location)
            if row is None:
                continue
            if row.failure:
                listing.diagnostics.append(describe_skipped_file(row.failure.replace(file.location, file.path)))
                listing.needs_retry |= _has_transient_failure(row)
            elif row.document_id and file.location not in stale_locations:
                listing.files.append(IndexedFile(file, row.document_id, row.state))
                if row.omissions:
                    # Sorted, because the stages add them in any order.
                    causes = [cause.replace(PATH_PLACEHOLDER, file.path) for cause in sorted(row.omissions)]
                    listing.diagnostics += describe_partial_read(file.path, causes)

        listing.diagnostics += scan.diagnostics
        return listing

    def add_in_memory_file(self, file: DiscoveredFile) -> tuple[int, list[Diagnostic]]:
        """Index an in-memory file as a document that no path refers to, and that has no pending stage.

        Returns:
            The document's id, and a diagnostic if it was read in part.

        Raises:
            InputError: The file can't be read.
        """
        entry_builder = IndexEntryBuilder(self._embedding_indexes, self._encoders, self._store)

        def build_entry(unit: Unit, number: int) -> IndexEntry:
            content = entries.load_unit_content(unit, self._store)
            entry, _ = entry_builder.build_entry(content, number, entries.serialize_unit(unit))
            return entry

        reader = DocumentReader(self._index, build_entry)
        document = reader.read_document(file.location, file.to_source(), formats.get_format_or_text(file.path))
        entry_builder.encode_pending_texts()
        text_extraction.release_ocr_model()

        document_id = self._index.add_document(document)
        return document_id, describe_partial_read(file.path, document.omissions)

    def get_component_version(self, component: str) -> list[Any]:
        """Return the current version of `component`, as the index stores it."""
        return self._versions.get_version(component)

    def _build_first_stage_entry(self, unit: Unit, number: int) -> IndexEntry:
        entry = entries.build_first_stage_entry(unit, number, self._store)
        self._embedder.attach_indexed_embeddings(entry)
        return entry

    def _index_files(self, files: Sequence[DiscoveredFile], rows: dict[str, FileRow]) -> _UpdateCounts:
        """Read `files`, and write them to the index in batches."""
        counts = _UpdateCounts()
        if not files:
            return counts

        batch: list[FileUpdate] = []
        batch_unit_count = 0
        costs = [_estimate_cost(file) for file in files]
        total_cost = sum(costs)
        completed_cost = 0

        with closing(DocumentReader(self._index, self._build_first_stage_entry).read_files(files)) as updates:
            for file_number, cost in enumerate(costs, 1):
                report_progress(READING_FILES_TASK, 100 * completed_cost // total_cost, 100)
                update = next(updates)
                completed_cost += cost
                if isinstance(update.document, IndexDocument):
                    counts.parsed_file_count += 1
                    batch_unit_count += update.document.unit_count
                if not _is_repeated_failure(update, rows.get(update.file.location)):
                    batch.append(update)

                if batch_unit_count >= _MAX_BATCH_UNITS or len(batch) >= _MAX_BATCH_FILES or file_number == len(files):
                    self._write_batch(batch)
                    counts.written_row_count += len(batch)
                    batch = []
                    batch_unit_count = 0

        report_progress(READING_FILES_TASK, 100, 100)
        return counts

    def _write_batch(self, updates: Sequence[FileUpdate]) -> None:
        """Write `updates` in one transaction, and collect the content that they replace."""
        if not updates:
            return

        with self._index.database.open_transaction():
            replaced_rows = {}
            reread_digests = set()
            for update in updates:
                if isinstance(update.document, IndexDocument):
                    reread_digests |= self._get_indexed_digests(update.document.key)
                    document_id: int | None = self._index.add_document(update.document)
                else:
                    document_id = update.document

                location = update.file.location
                old_row = self._index.find_files([location]).get(location)
                new_row = _build_row(update, document_id, old_row)
                if old_row is not None and old_row.document_id != new_row.document_id:
                    replaced_rows[location] = old_row
                self._index.set_file(location, new_row)

            self._collector.release_files(replaced_rows, RemovalCause.DELETED)
            self._collector.collect_content(reread_digests, RemovalCause.UNREFERENCED)

    def _get_indexed_digests(self, document_key: str) -> set[str]:
        indexed_document = self._index.find_document(document_key)
        if indexed_document is None:
            return set()
        document_id, _ = indexed_document
        return self._index.get_digests(document_id)


def _is_stale(file: DiscoveredFile, row: FileRow | None, outdated_versions: set[str]) -> bool:
    if row is None or not row.state:
        return True
    # Any write changes the state's ctime.
    if row.state != get_file_state(file.real_path) or row.target != file.real_path:
        return True
    if not row.component_versions:  # the row has no document
        return not row.failure
    return row.component_versions in outdated_versions


def _has_transient_failure(row: FileRow | None) -> bool:
    return row is not None and bool(row.failure) and not row.state


def _estimate_cost(file: DiscoveredFile) -> int:
    """Return the weight of `file` in the progress, in bytes."""
    size_field = get_file_state(file.real_path).partition(" ")[0]
    size_bytes = int(size_field) if size_field else 0
    return min(size_bytes, _MAX_PROGRESS_BYTES) + _FILE_OVERHEAD_BYTES


def _build_row(update: FileUpdate, document_id: int | None, old_row: FileRow | None) -> FileRow:
    is_transient_failure = bool(update.failure) and not update.state
    if is_transient_failure and old_row is not None and not _is_deleted(update.file, old_row):
        # Retain the old document, which is reused if the file turns out to be unchanged.
        return old_row._replace(state="", failure=update.failure)
    real_path = update.file.real_path
    return FileRow(real_path, update.state, get_device_chain(real_path), document_id, update.failure)


def _is_deleted(file: DiscoveredFile, row: FileRow) -> bool:
    """Return whether the file of `row` was deleted. A scan still lists its path if a broken link has replaced it."""
    return bool(select_deleted_files({file.location: row}))


def _is_repeated_failure(update: FileUpdate, row: FileRow | None) -> bool:
    """Return whether `row` already records the failure of `update`, so that nothing needs to be written."""
    if row is None or not update.failure:
        return False
    if row.state != update.state or row.failure != update.failure:
        return False
    return row.document_id is None or not _is_deleted(update.file, row)
