"""Keeps the index of a server's directories up to date in a background thread."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from copy import copy
from dataclasses import replace
from functools import partial

from sightrank._util.progress import on_progress
from sightrank._util.scheduling import OperationCancelledError, yield_to_scheduler
from sightrank.diagnostics import Diagnostic, DiagnosticCode, describe_skipped_file
from sightrank.documents.access import AccessPolicy, FileFilter, Paths, expand_paths
from sightrank.documents.scanning import Scan, scan_paths
from sightrank.documents.source import get_file_state
from sightrank.errors import InputError, SightrankError, StorageError
from sightrank.result import Coverage
from sightrank.search.activity import SearchActivity
from sightrank.search.completion import get_short_batch_size, order_by_priority
from sightrank.search.corpus import call_with_repair
from sightrank.search.coverage import build_coverage, find_pending_units
from sightrank.search.index_manager import IndexManager
from sightrank.search.indexer import READING_FILES_TASK, IndexedFile, Listing
from sightrank.search.leases import Lease
from sightrank.search.service import SearchService
from sightrank.search.workload import Workload
from sightrank.storage.pending import PendingUnits
from sightrank.storage.schema import UNIT_BITS

_MIN_INTERVAL_SECONDS = 1.0
_FAILURE_INTERVAL_SECONDS = 10.0
_FIRST_SCAN_TIMEOUT_SECONDS = 2.0
_REPAIR_TIMEOUT_SECONDS = 30.0
_STOP_TIMEOUT_SECONDS = 30.0
_MAX_RETRY_INTERVAL_SECONDS = 60.0
# An interval is a multiple of the time that its work takes. The first two keep an idle server under 2% of a core.
_IDLE_SCAN_FACTOR = 70
_POLL_FACTOR = 250
_BUSY_SCAN_FACTOR = 10  # after a search, a change or a failure
_UPDATE_TO_SCAN_RATIO = 5  # an update that takes longer than this many scans has also read files
_MIN_STAGE_SECONDS = 5.0  # of pending work between two scans, since a scan unloads the OCR model
_READING_PERCENT = 10  # the share of the progress that reading the files has

logger = logging.getLogger(__name__)

# Returns a context manager that is held during an update. The event cancels the update.
type Scheduler = Callable[[threading.Event], AbstractContextManager[None]]


class Watcher:
    """The `Corpus` of a server's directories. Nothing outside `paths` is read, whatever links they contain.

    It polls, since a network drive sends no events. Directories are polled often. Only a full scan finds a file that
    was rewritten in place, and that runs rarely while the server is idle, and soon after each search. Between
    scans it runs the pending OCR and embeddings, in short batches that wait for running searches.

    Attributes:
        index_manager: The owner of the index.
        service: The search service, which is warmed up after the first update.
        paths: The served files and directories.

    Raises:
        InputError: One of `paths` doesn't exist.
    """

    def __init__(
        self, index_manager: IndexManager, service: SearchService, paths: Paths, file_filter: FileFilter
    ) -> None:
        self.index_manager = index_manager
        self.service = service
        self.paths = expand_paths(paths)
        for path in self.paths:
            if not os.path.exists(path):
                raise InputError(f"{path} doesn't exist.")
        self._filter = copy(file_filter)
        self._filter.is_confined = True

        self._progress = 0.0  # in percent
        self._failure: Diagnostic | None = None  # of the last update
        self._last_scan: Scan | None = None
        self._cached_listing: Listing | None = None  # None while files are being read
        self._is_warm = False
        self._activity = SearchActivity()

        self._stop_event = threading.Event()
        self._first_scan_event = threading.Event()
        self._search_event = threading.Event()
        self._repair_done_event = threading.Event()  # clear while a search waits for a repair
        self._repair_done_event.set()
        self._thread: threading.Thread | None = None

    @property
    def progress_percent(self) -> int:
        """The progress of all stages of indexing, or 100 when none is pending."""
        return int(self._progress)

    @property
    def error(self) -> str | None:
        """The reason why the index on disk is not being updated, or None."""
        failure = self._get_failure()
        return failure.message if failure else None

    def _get_failure(self) -> Diagnostic | None:
        return self._failure or self.index_manager.storage_failure

    def start(self, scheduler: Scheduler) -> None:
        """Start the background thread, which runs each update inside `scheduler`."""
        self._thread = threading.Thread(target=self._run_update_loop, args=(scheduler,), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Cancel the current update, and wait for the background thread to exit."""
        self._stop_event.set()
        if self._thread:
            self._thread.join(_STOP_TIMEOUT_SECONDS)

    def scan_files(self) -> Scan:
        """List the files that may be served now."""
        existing_paths = [path for path in self.paths if os.path.exists(path)]
        scan = scan_paths(existing_paths, self._filter)
        for path in self.paths:
            if path not in existing_paths:
                scan.diagnostics.insert(0, describe_skipped_file(f"{path} is currently unavailable."))
                scan.file_states[path] = ""
        return scan

    def get_listing(self, request_filter: FileFilter | None = None) -> Listing:
        """Return the files that were searchable at the last scan, narrowed by the patterns of `request_filter`."""
        listing = self._cached_listing or self._build_partial_listing()

        diagnostics = []
        failure = self._get_failure()
        if failure is not None and failure not in listing.diagnostics:
            diagnostics.append(failure)
        if listing.pending_file_count:
            message = (
                f"Indexing is at {self.progress_percent}%: {listing.pending_file_count:,} files can't be searched yet."
            )
            diagnostics.append(Diagnostic(DiagnosticCode.INCOMPLETE_INDEX, message))

        files = listing.files
        if request_filter and request_filter.has_patterns:
            narrowing_filter = FileFilter(request_filter.include, request_filter.exclude, use_gitignore=False)
            policy = AccessPolicy(self.paths, narrowing_filter, is_trusted=False)
            files = [item for item in files if not policy.get_denial(item.file.location, item.file.real_path)]
            diagnostics += policy.describe_unmatched_patterns()
        return replace(listing, files=files, diagnostics=diagnostics + listing.diagnostics)

    def get_coverage(self) -> Coverage:
        """Return what the index doesn't cover yet, of the files of the last scan."""
        listing = self.get_listing()
        return build_coverage(listing, self._find_pending_units(listing))

    def count_incomplete_files(self) -> int:
        """Return the number of files that are unread, or that have a unit with a pending stage."""
        listing = self.get_listing()
        document_ids = set((self._find_pending_units(listing).all_ids >> UNIT_BITS).tolist())
        return listing.pending_file_count + sum(file.document_id in document_ids for file in listing.files)

    @contextmanager
    def open_listing(self, file_filter: FileFilter, workload: Workload) -> Iterator[Listing]:
        """Yield `get_listing` for a search, and schedule a scan. `Workload.ALL` waits for the background thread."""
        if workload is Workload.ALL:
            self._activity.wait_for_index(self._is_updating)
        self._search_event.set()
        with self._activity.register_search():
            yield self.get_listing(file_filter)

    def _is_updating(self) -> bool:
        yield_to_scheduler()
        return self._thread is not None and self._thread.is_alive()

    def _find_pending_units(self, listing: Listing) -> PendingUnits:
        try:
            return find_pending_units(listing)
        except SightrankError:  # the update gets the same error, and reports or repairs it
            return PendingUnits()

    def _build_partial_listing(self) -> Listing:
        """List the files that are already indexed, while an update is running or has failed."""
        self._first_scan_event.wait(_FIRST_SCAN_TIMEOUT_SECONDS)
        scan = self._last_scan
        if scan is None:
            return Listing(self.index_manager.index, pending_file_count=1)

        indexer = self.index_manager.build_indexer()
        try:
            rows = indexer.read_rows(scan)
            return indexer.build_listing(scan, rows, indexer.find_stale_files(scan, rows))
        except SightrankError as error:  # the update gets the same error, and reports or repairs it
            return Listing(
                self.index_manager.index,
                diagnostics=[Diagnostic(DiagnosticCode.STORAGE_FAILURE, str(error))],
                total_file_count=len(scan.files),
                pending_file_count=len(scan.files),
            )

    def select_servable(self, files: list[IndexedFile]) -> list[IndexedFile]:
        """Return those of `files` that are unchanged and may still be read. The last scan may be a minute old."""
        policy = AccessPolicy(self.paths, self._filter)
        servable_files = []
        for indexed_file in files:
            location = indexed_file.file.location
            is_unchanged = get_file_state(location) == indexed_file.state
            if is_unchanged and policy.get_denial(location, os.path.realpath(location)) is None:
                servable_files.append(indexed_file)
        return servable_files

    def repair_index(self) -> None:
        """Make the background thread's next update repair the index. Any other thread waits for that update."""
        self.index_manager.report_damage()
        if threading.current_thread() is self._thread:
            return
        self._repair_done_event.clear()
        self._repair_done_event.wait(_REPAIR_TIMEOUT_SECONDS)

    def _record_progress(self, task: str, completed_count: int, total_count: int) -> None:
        if task == READING_FILES_TASK:
            self._advance_progress(completed_count * _READING_PERCENT // total_count)
            self._cached_listing = None

    def _advance_progress(self, percent: float) -> None:
        """Raise `progress_percent` to `percent`. It falls only when new work follows a finished index."""
        self._progress = percent if self._progress == 100 else max(self._progress, percent)

    def _run_update_loop(self, scheduler: Scheduler) -> None:
        lease = Lease(self.paths, self._filter, is_server=True)
        with (
            self.index_manager.leases.register(lease) as lease_file,
            suppress(OperationCancelledError),
            on_progress(self._record_progress),
        ):
            while not self._stop_event.is_set():
                try:
                    lease_file.write()
                    self._update_and_wait(scheduler)
                except OperationCancelledError:
                    raise
                except Exception as error:  # such as an encoder whose download failed
                    self._record_failure(error)
                    self._stop_event.wait(_FAILURE_INTERVAL_SECONDS)

    def _record_failure(self, error: Exception) -> None:
        is_expected = isinstance(error, SightrankError)
        cause = str(error) if is_expected else f"{type(error).__name__}: {error}"
        failure = Diagnostic(DiagnosticCode.INCOMPLETE_INDEX, f"Indexing stopped, and will be tried again: {cause}")
        if failure != self._failure and not is_expected:
            logger.error("Indexing failed with an unexpected %s.", type(error).__name__, exc_info=error)

        self._failure = failure
        self._cached_listing = None
        self._repair_done_event.set()
        self._activity.finish_update()

    def _update_and_wait(self, scheduler: Scheduler) -> None:
        """Scan, update the index, and wait for an interval that is proportional to the cost of both."""
        is_repair = not self._repair_done_event.is_set()
        self._search_event.clear()
        self._activity.start_update()

        start_time = time.monotonic()
        cpu_start_time = time.thread_time()
        scan = self.scan_files()
        self._last_scan = scan
        self._first_scan_event.set()
        scan_seconds = time.monotonic() - start_time
        scan_cpu_seconds = time.thread_time() - cpu_start_time

        with scheduler(self._stop_event):
            listing = call_with_repair(self, partial(self._update_index, scan))
        self._cached_listing = listing
        self._failure = None
        if is_repair:
            self._repair_done_event.set()

        update_cpu_seconds = min(time.thread_time() - cpu_start_time, _UPDATE_TO_SCAN_RATIO * scan_cpu_seconds)
        min_interval = _BUSY_SCAN_FACTOR * scan_seconds
        max_interval = _IDLE_SCAN_FACTOR * update_cpu_seconds
        if listing.needs_retry:
            retry_interval = min(_BUSY_SCAN_FACTOR * (time.monotonic() - start_time), _MAX_RETRY_INTERVAL_SECONDS)
            max_interval = max(max_interval, retry_interval)

        is_scan_due = self._build_scan_trigger(scan, min_interval, max(min_interval, max_interval))
        if self._run_pending_stages(listing, scheduler, is_scan_due):
            return
        self._progress = 100
        self._activity.finish_update()
        while not self._stop_event.wait(_MIN_INTERVAL_SECONDS) and not is_scan_due():
            pass

    def _update_index(self, scan: Scan) -> Listing:
        listing = self.index_manager.update(scan, workload=Workload.BATCH)
        if listing.files and not self._is_warm:
            self.service.warm_up(listing)
            self._is_warm = True
        return listing

    def _run_pending_stages(self, listing: Listing, scheduler: Scheduler, is_scan_due: Callable[[], bool]) -> bool:
        """Complete the pending units of `listing`, and return whether an update should follow at once."""
        completer = self.index_manager.build_indexer(listing.index).create_completer(listing)
        try:
            unit_ids = order_by_priority(completer.find_pending_units())
            start_percent = max(self._progress % 100, _READING_PERCENT)
            earliest_scan_time = time.monotonic() + _MIN_STAGE_SECONDS
            with closing(completer.complete_in_batches(unit_ids, get_short_batch_size())) as batches:
                completed_count = 0
                while completed_count < len(unit_ids):
                    self._advance_progress(start_percent + (99 - start_percent) * completed_count / len(unit_ids))
                    self._activity.wait_for_searches(self._stop_event)
                    if completed_count and time.monotonic() >= earliest_scan_time and is_scan_due():
                        return True
                    with scheduler(self._stop_event):
                        yield_to_scheduler()
                        completed_count = next(batches)
        except StorageError:  # the update's own batch gets the same error, and repairs the index or moves it to memory
            return not self._stop_event.wait(_MIN_INTERVAL_SECONDS)
        # The listing lacks the omissions that were found, and an update adds them.
        return bool(completer.omission_diagnostics)

    def _build_scan_trigger(self, scan: Scan, min_interval: float, max_interval: float) -> Callable[[], bool]:
        """Return a function that is true after `max_interval` seconds, or from `min_interval` on for a reason."""
        start_time = time.monotonic()
        signature = self._read_index_signature()
        next_poll_time = start_time

        def is_scan_due() -> bool:
            nonlocal next_poll_time
            now = time.monotonic()
            if not self._repair_done_event.is_set() or self._activity.is_update_requested:
                return True
            if now < start_time + min_interval:
                return False
            if now >= start_time + max_interval or self._search_event.is_set():
                return True
            if now < next_poll_time:
                return False
            has_changed = self._has_changed(scan, signature)
            next_poll_time = now + _POLL_FACTOR * (time.monotonic() - now)
            return has_changed

        return is_scan_due

    def _has_changed(self, scan: Scan, index_signature: tuple[int, int] | None) -> bool:
        """Return whether a directory or ignore file has changed since `scan`, or the index since `index_signature`."""
        if any(get_file_state(path) != state for path, state in scan.file_states.items()):
            return True
        return self._read_index_signature() != index_signature  # `forget` and `cache clear` change it

    def _read_index_signature(self) -> tuple[int, int] | None:
        try:
            return self.index_manager.index.get_signature()
        except StorageError:
            return None
