"""The first stage of indexing: reads the text of files, with no model and no rendering."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from itertools import batched, islice
from typing import NamedTuple

from sightrank._util import limits
from sightrank._util.digests import hash_values
from sightrank._util.progress import track_progress
from sightrank._util.scheduling import yield_to_scheduler
from sightrank._util.threads import get_thread_count
from sightrank.documents import formats, sandbox
from sightrank.documents.pdf import PdfPage
from sightrank.documents.scanning import DiscoveredFile
from sightrank.documents.source import Source, get_file_state
from sightrank.documents.task_pool import TaskPool
from sightrank.documents.units import ParsedFile, Unit, parse_file
from sightrank.errors import InputError, build_transient_error
from sightrank.search import entries
from sightrank.search.versions import ComponentVersions
from sightrank.storage.index import Index
from sightrank.storage.index_rows import IndexDocument, IndexEntry
from sightrank.storage.schema import UNIT_BITS

PATH_PLACEHOLDER = "\0file\0"  # in a document's messages, which all copies of its file share
MAX_FAILED_UNITS = 3  # of one file; each may have run until the parser's timeout
TOO_MANY_FAILURES = f"reading stopped after {MAX_FAILED_UNITS} unreadable pages"

_MAX_UNITS = 2**UNIT_BITS - 1
_PAGES_PER_TASK = 8

# Builds the entry of the unit with a number, from 1. It raises `InputError` if the unit is unreadable.
type EntryFactory = Callable[[Unit, int], IndexEntry]


class FileUpdate(NamedTuple):
    """The outcome of reading one file, before it is written to the index."""

    file: DiscoveredFile
    state: str  # empty after a transient failure
    document: IndexDocument | int | None  # a new document, the id of an indexed one, or None after a failure
    failure: str | None = None


@dataclass
class _OpenedFile:
    """A parsed file. Each of `prefetches` reads the text layers of the next `_PAGES_PER_TASK` units."""

    file: DiscoveredFile
    state: str
    key: str
    source: Source
    parsed_file: ParsedFile
    prefetches: list[Future[None]] = field(default_factory=list)


class DocumentReader:
    """Converts files to documents. Threads keep the sandbox busy, while the calling thread builds the entries."""

    def __init__(self, index: Index, build_entry: EntryFactory) -> None:
        self._index = index
        self._versions = ComponentVersions(index)
        self._build_entry = build_entry

    def read_files(self, files: Sequence[DiscoveredFile]) -> Generator[FileUpdate]:
        """Yield the outcome for each of `files`, in order. Closing the generator stops the threads."""
        thread_count = min(get_thread_count(), sandbox.MAX_WORKERS)
        remaining_files = iter(files)
        futures: deque[Future[_OpenedFile | FileUpdate]] = deque()
        with TaskPool(thread_count) as pool:
            for _ in files:
                for file in islice(remaining_files, thread_count + 1 - len(futures)):
                    futures.append(pool.submit_task(partial(self._open_file, file, pool)))
                outcome = pool.wait_for_result(futures.popleft())
                if isinstance(outcome, FileUpdate) and self._has_lost_document(outcome):
                    outcome = self._open_file(outcome.file, pool)
                yield outcome if isinstance(outcome, FileUpdate) else self._finish_file(outcome, pool)

    def read_document(self, key: str, source: Source, file_format: formats.Format) -> IndexDocument:
        """Read one file in the calling thread, or raise `InputError`."""
        return self.build_document(key, source, _parse_within_limit(source, file_format), lambda unit_index: None)

    def build_document(
        self, key: str, source: Source, parsed_file: ParsedFile, wait_for_unit: Callable[[int], None]
    ) -> IndexDocument:
        """Build an entry for each readable unit of `parsed_file`, after calling `wait_for_unit` with its index.

        Raises:
            InputError: No unit is readable, or one has a transient failure.
        """
        document = IndexDocument(key, source.digest, {}, len(parsed_file.units), [])
        omissions = list(parsed_file.omissions)
        unit_errors: list[InputError] = []

        for unit_index, unit in enumerate(track_progress("Reading pages", parsed_file.units)):
            yield_to_scheduler()
            wait_for_unit(unit_index)
            try:
                entry = self._build_entry(unit, unit_index + 1)
            except InputError as error:
                if error.is_transient:
                    raise
                unit_errors.append(error)
                if len(unit_errors) == MAX_FAILED_UNITS:
                    omissions.append(TOO_MANY_FAILURES)
                    break
            else:
                document.entries.append(entry)
                omissions += entries.get_read_warnings(unit)

        if unit_errors and not document.entries:
            raise unit_errors[0]

        document.omissions = list(dict.fromkeys([*map(format_omission, unit_errors), *omissions]))
        document.opening_terms = entries.collect_opening_terms([entry.terms for entry in document.entries])
        roles = {role for entry in document.entries for role in entry.roles}
        document.component_versions = self._versions.build_versions(roles, document.omissions)
        return document

    def _open_file(self, file: DiscoveredFile, pool: TaskPool) -> _OpenedFile | FileUpdate:
        """Parse `file` and start to read its pages, unless the index has a current document with the same bytes."""
        state = get_file_state(file.real_path)
        source = file.to_source(PATH_PLACEHOLDER)
        file_format = formats.get_format_or_text(file.path)
        try:
            # If the path has become a link, the access policy hasn't checked its target.
            if os.path.realpath(file.real_path) != file.real_path:
                raise build_transient_error(f"{PATH_PLACEHOLDER} changed after it was scanned.")

            key = hash_values(source.digest, file_format.parser_id)
            indexed_document = self._index.find_document(key)
            if indexed_document is not None and self._versions.is_current(indexed_document.component_versions):
                return FileUpdate(file, state, indexed_document.document_id)
            parsed_file = _parse_within_limit(source, file_format)
        except InputError as error:
            return _describe_failure(file, state, error)

        opened_file = _OpenedFile(file, state, key, source, parsed_file)
        if any(isinstance(unit.content, PdfPage) for unit in parsed_file.units):
            failure_event = threading.Event()
            for units in batched(parsed_file.units, _PAGES_PER_TASK, strict=False):
                yield_to_scheduler()
                opened_file.prefetches.append(pool.submit_task(partial(_prefetch_pages, units, failure_event)))
        return opened_file

    def _has_lost_document(self, update: FileUpdate) -> bool:
        """Return whether the indexed document of `update` was removed since, as by the update of an earlier file."""
        return isinstance(update.document, int) and not self._index.read_revisions([update.document])

    def _finish_file(self, opened_file: _OpenedFile, pool: TaskPool) -> FileUpdate:
        def wait_for_unit(unit_index: int) -> None:
            task_index, offset = divmod(unit_index, _PAGES_PER_TASK)
            if opened_file.prefetches and offset == 0:
                pool.wait_for_result(opened_file.prefetches[task_index])

        try:
            document = self.build_document(opened_file.key, opened_file.source, opened_file.parsed_file, wait_for_unit)
        except InputError as error:
            return _describe_failure(opened_file.file, opened_file.state, error)
        return FileUpdate(opened_file.file, opened_file.state, document)


def format_omission(error: InputError) -> str:
    """Return the cause that a document stores for a unit that raised `error`."""
    return str(error).rstrip(".")


def _parse_within_limit(source: Source, file_format: formats.Format) -> ParsedFile:
    parsed_file = parse_file(source, file_format)
    limits.check_limit(source.name, len(parsed_file.units), _MAX_UNITS, "pages, images and passages")
    return parsed_file


def _prefetch_pages(units: Sequence[Unit], failure_event: threading.Event) -> None:
    """Read the text layers of `units`. After an error, which recurs in its page's turn, no task reads ahead."""
    for unit in units:
        yield_to_scheduler()
        if isinstance(unit.content, PdfPage) and not failure_event.is_set():
            try:
                _ = unit.content.text_layer, unit.content.size
            except InputError:
                failure_event.set()


def _describe_failure(file: DiscoveredFile, state: str, error: InputError) -> FileUpdate:
    if error.is_transient or state != get_file_state(file.real_path):
        state = ""
    return FileUpdate(file, state, None, str(error).replace(PATH_PLACEHOLDER, file.location))
