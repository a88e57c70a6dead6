"""The later stages of indexing: OCR, text embeddings and image embeddings of the units that wait for them."""

import time
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from itertools import batched

import numpy as np

from sightrank._util.progress import report_progress
from sightrank._util.threads import get_thread_count
from sightrank.diagnostics import Diagnostic, describe_skipped_file
from sightrank.documents import formats, text_extraction
from sightrank.documents.lazy_image import LazyImage
from sightrank.documents.scanning import DiscoveredFile
from sightrank.documents.units import Unit, describe_partial_read, parse_file
from sightrank.errors import InputError
from sightrank.search import entries
from sightrank.search.entries import Embedder
from sightrank.search.lifecycle import GarbageCollector, RemovalCause
from sightrank.search.reading import MAX_FAILED_UNITS, PATH_PLACEHOLDER, TOO_MANY_FAILURES, format_omission
from sightrank.search.versions import ComponentVersions
from sightrank.search.workload import Workload
from sightrank.storage.index import Index
from sightrank.storage.index_rows import StoredUnit
from sightrank.storage.pending import PendingQueue, PendingUnits
from sightrank.storage.schema import OCR_STAGE, UNIT_BITS
from sightrank.storage.store import Store

INDEXING_PAGES_TASK = "Indexing pages"

_LONG_BATCH_UNITS = 32
_MIN_SHORT_BATCH_UNITS = 2
# A search that doesn't wait still finishes this many pending units, so that a small directory is searched whole.
_MAX_UNITS_TO_FINISH = 32
_BASE_SHARE_SECONDS = 1.0
_TEXTLESS_SHARE_SECONDS = 15.0  # in addition, times the fraction of all units that terms hardly find


class UnitCompleter:
    """Runs the pending stages of the documents in `files`, which has a file of each by document id.

    Attributes:
        transient_diagnostics: The files that couldn't be read this time. Their units stay pending.
        omission_diagnostics: What turned out to be unreadable. The index records it too.
    """

    def __init__(
        self,
        index: Index,
        files: Mapping[int, DiscoveredFile],
        embedder: Embedder,
        store: Store,
        collector: GarbageCollector,
    ) -> None:
        self.transient_diagnostics: list[Diagnostic] = []
        self.omission_diagnostics: list[Diagnostic] = []
        self._index = index
        self._queue = PendingQueue(index)
        self._files = files
        self._embedder = embedder
        self._store = store
        self._collector = collector
        self._skipped_document_ids: set[int] = set()
        self._parsed_units: dict[int, list[Unit]] = {}  # of the last document that was opened

    def find_pending_units(self) -> PendingUnits:
        return self._queue.find_units(self._files)

    def run_workload(self, workload: Workload) -> bool:
        """Complete as many pending units as `workload` allows, and return whether there were any."""
        pending = PendingUnits() if workload is Workload.NONE else self.find_pending_units()
        pending_count = len(pending.all_ids)
        if not pending_count:
            return False

        if workload is Workload.ALL or (workload is Workload.SHARE and pending_count <= _MAX_UNITS_TO_FINISH):
            max_seconds = float("inf")
            batch_size = _LONG_BATCH_UNITS
        else:
            max_seconds = self._compute_share_seconds(pending) if workload is Workload.SHARE else 0
            batch_size = get_short_batch_size()

        deadline = time.monotonic() + max_seconds
        with closing(self.complete_in_batches(order_by_priority(pending), batch_size)) as batches:
            for _ in batches:
                if time.monotonic() >= deadline:
                    break
        return True

    def complete_in_batches(self, unit_ids: Sequence[int], batch_size: int) -> Generator[int]:
        """Run every stage of `unit_ids`, and yield the number of units done after each batch."""
        completed_count = 0
        try:
            for batch in batched(unit_ids, batch_size, strict=False):
                report_progress(INDEXING_PAGES_TASK, completed_count, len(unit_ids))
                self._run_ocr(batch)
                self.embed_units(batch)
                completed_count += len(batch)
                if completed_count == len(unit_ids):
                    report_progress(INDEXING_PAGES_TASK, completed_count, len(unit_ids))
                yield completed_count
        except GeneratorExit:  # the task ends here for the listener too
            if completed_count < len(unit_ids):
                report_progress(INDEXING_PAGES_TASK, completed_count, completed_count)
        finally:
            text_extraction.release_ocr_model()

    def complete_units(self, unit_ids: Iterable[int]) -> None:
        """Run every stage that `unit_ids` wait for."""
        for _ in self.complete_in_batches(sorted(unit_ids), _LONG_BATCH_UNITS):
            pass

    def embed_units(self, unit_ids: Sequence[int]) -> None:
        """Compute the pending embeddings of `unit_ids`, from the text that they have so far."""
        text_rows = self._read_pending_rows(unit_ids, "text")
        if text_rows:
            texts = [(row.text_digest, entries.get_stored_text(row.fields)) for row in text_rows.values()]
            digests = [digest for digest, _ in texts]
            embeddings = self._embedder.embed_texts(texts)
            self._queue.complete_embeddings("text", zip(text_rows, digests, embeddings, strict=True))
        self._embed_images(self._open_images(unit_ids, "picture"))

    def _compute_share_seconds(self, pending: PendingUnits) -> float:
        if not pending.textless_ids.size:
            return _BASE_SHARE_SECONDS
        unit_count = max(1, self._index.count_all_units(list(self._files)))
        return _BASE_SHARE_SECONDS + _TEXTLESS_SHARE_SECONDS * len(pending.textless_ids) / unit_count

    def _read_pending_rows(self, unit_ids: Iterable[int], stage: str) -> dict[int, StoredUnit]:
        rows = {}
        for unit_id in unit_ids:
            row = self._index.read_unit(unit_id) if self._queue.is_pending(unit_id, stage) else None
            if row is not None:
                rows[unit_id] = row
        return rows

    def _open_images(self, unit_ids: Iterable[int], stage: str) -> dict[int, Unit]:
        """Open those of `unit_ids` that wait for `stage`, from their files."""
        units = {}
        for unit_id, row in self._read_pending_rows(unit_ids, stage).items():
            document_id, unit_number = divmod(unit_id, 2**UNIT_BITS)
            if document_id in self._skipped_document_ids:
                continue
            try:
                units[unit_id] = self._parse_units(document_id, row.file_digest)[unit_number - 1]
            except InputError as error:
                self._handle_error(unit_id, error)
        return units

    def _parse_units(self, document_id: int, file_digest: str) -> list[Unit]:
        if document_id not in self._parsed_units:
            file = self._files[document_id]
            source = file.to_source(PATH_PLACEHOLDER, file_digest)
            self._parsed_units = {document_id: parse_file(source, formats.get_format_or_text(file.path)).units}
        return self._parsed_units[document_id]

    def _run_ocr(self, unit_ids: Sequence[int]) -> None:
        units = self._open_images(unit_ids, OCR_STAGE)
        while units:
            images = [_get_image(unit) for unit in units.values()]
            with closing(text_extraction.extract_image_texts(images, self._store.records)) as extracted_texts:
                for unit_id in list(units):
                    unit = units.pop(unit_id)
                    try:
                        next(extracted_texts)
                        self._store_ocr_result(unit_id, unit)
                    except InputError as error:  # it ends the generator
                        self._handle_error(unit_id, error)
                        break
            units = self._select_remaining(units, OCR_STAGE)

    def _store_ocr_result(self, unit_id: int, unit: Unit) -> None:
        document_id, unit_number = divmod(unit_id, 2**UNIT_BITS)
        content = entries.load_unit_content(unit, self._store)
        entry = entries.build_final_entry(content, unit_number, entries.serialize_unit(unit), self._store)
        for role in entry.roles:  # this may download an encoder, which must not happen while the index is locked
            self._index.get_space(role)

        with self._index.database.open_transaction():
            old_row = self._read_pending_rows([unit_id], OCR_STAGE).get(unit_id)
            if old_row is None:  # another process has completed or removed it
                return
            self._queue.complete_ocr(unit_id, entry)
            self._add_omissions(document_id, entries.get_read_warnings(unit))
            self._update_opening_terms(document_id, unit_id)
            if old_row.text_digest:
                self._collector.collect_content([old_row.text_digest], RemovalCause.UNREFERENCED)

    def _embed_images(self, units: dict[int, Unit]) -> None:
        if not units:
            return
        images = [_get_image(unit) for unit in units.values()]
        try:
            embeddings = self._embedder.embed_images(images)
        except InputError as error:
            if len(units) == 1:
                self._handle_error(next(iter(units)), error)
                return
            for unit_id, unit in units.items():  # to find the unreadable ones
                self._embed_images(self._select_remaining({unit_id: unit}, "picture"))
        else:
            digests = [image.digest for image in images]
            self._queue.complete_embeddings("picture", zip(units, digests, embeddings, strict=True))

    def _select_remaining(self, units: dict[int, Unit], stage: str) -> dict[int, Unit]:
        """Return those of `units` that an error has neither removed nor postponed."""
        return {
            unit_id: unit
            for unit_id, unit in units.items()
            if unit_id >> UNIT_BITS not in self._skipped_document_ids and self._queue.is_pending(unit_id, stage)
        }

    def _handle_error(self, unit_id: int, error: InputError) -> None:
        document_id = unit_id >> UNIT_BITS
        if error.is_transient:
            self._skipped_document_ids.add(document_id)
            cause = str(error).replace(PATH_PLACEHOLDER, self._files[document_id].path)
            self.transient_diagnostics.append(describe_skipped_file(cause))
            return

        with self._index.database.open_transaction():
            row = self._index.read_unit(unit_id)
            if row is not None:
                self._remove_unreadable_unit(unit_id, row.unit_count, error)

    def _remove_unreadable_unit(self, unit_id: int, unit_count: int, error: InputError) -> None:
        """Omit a unit, as the first stage would have. After too many failures, omit all later units too."""
        document_id = unit_id >> UNIT_BITS
        first_id = document_id << UNIT_BITS
        remaining_ids = set(self._index.list_unit_ids(document_id)) - {unit_id}
        failed_ids = sorted(set(range(first_id + 1, first_id + unit_count + 1)) - remaining_ids)
        removed_ids = {unit_id}
        omissions = [format_omission(error)]
        if len(failed_ids) >= MAX_FAILED_UNITS:
            removed_ids.update(other_id for other_id in remaining_ids if other_id > failed_ids[MAX_FAILED_UNITS - 1])
            omissions.append(TOO_MANY_FAILURES)

        if remaining_ids <= removed_ids:
            self._record_file_failure(document_id, error)
            return
        digests = self._index.get_digests(document_id)
        self._queue.remove_units(document_id, removed_ids)
        self._add_omissions(document_id, omissions)
        self._update_opening_terms(document_id, first_id)
        self._collector.collect_content(digests, RemovalCause.UNREFERENCED)

    def _record_file_failure(self, document_id: int, error: InputError) -> None:
        """Replace a document that has no readable unit by a failure in the rows of its files."""
        rows = self._index.find_document_files(document_id)
        for path, row in rows.items():
            failure = str(error).replace(PATH_PLACEHOLDER, path)
            self._index.set_file(path, row._replace(document_id=None, failure=failure))
        self._collector.release_files(rows, RemovalCause.UNREFERENCED)
        cause = str(error).replace(PATH_PLACEHOLDER, self._files[document_id].path)
        self.omission_diagnostics.append(describe_skipped_file(cause))

    def _add_omissions(self, document_id: int, omissions: Sequence[str]) -> None:
        if not omissions:
            return
        component_versions = ComponentVersions(self._index).build_versions((), omissions)
        self._queue.add_omissions(document_id, omissions, component_versions)
        path = self._files[document_id].path
        causes = [cause.replace(PATH_PLACEHOLDER, path) for cause in omissions]
        self.omission_diagnostics += describe_partial_read(path, causes)

    def _update_opening_terms(self, document_id: int, changed_unit_id: int) -> None:
        """Compute a document's opening terms again, unless `changed_unit_id` is after the units that they are from."""
        unit_ids = self._index.list_unit_ids(document_id, limit=entries.MAX_OPENING_UNITS)
        if changed_unit_id > unit_ids[-1]:
            return
        rows = filter(None, map(self._index.read_unit, unit_ids))
        term_lists = [entries.extract_stored_terms(row.fields) for row in rows]
        self._queue.set_opening_terms(document_id, entries.collect_opening_terms(term_lists))


def get_short_batch_size() -> int:
    """Return the number of units in a batch of work that may have to stop soon: about one for each thread."""
    return max(_MIN_SHORT_BATCH_UNITS, get_thread_count())


def order_by_priority(pending: PendingUnits) -> list[int]:
    """Return the ids of the pending units, with those first that a search can least do without."""
    groups = (pending.textless_ids, np.setdiff1d(pending.text_ids, pending.ocr_ids), pending.ocr_ids)
    return list(dict.fromkeys(np.concatenate(groups).tolist()))


def _get_image(unit: Unit) -> LazyImage:
    assert isinstance(unit.content, LazyImage)  # a passage waits neither for OCR nor for an image embedding
    return unit.content
