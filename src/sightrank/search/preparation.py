"""`Reranker.index`: indexes a corpus, and has the VLM encode its pages before any search."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import batched

from sightrank._util.progress import report_progress
from sightrank.diagnostics import Diagnostic, render_notes
from sightrank.documents.access import FileFilter
from sightrank.documents.inputs import Content
from sightrank.errors import StorageError
from sightrank.ranking.base import Ranker
from sightrank.search import entries
from sightrank.search.corpus import Corpus, call_with_repair
from sightrank.search.coverage import build_coverage, describe_pending_units, find_pending_units
from sightrank.search.indexer import Listing
from sightrank.search.readability import call_on_readable
from sightrank.search.selection import collect_embeddings
from sightrank.search.units import restore_unit
from sightrank.search.workload import Workload
from sightrank.storage.index_rows import StoredUnit
from sightrank.storage.schema import UNIT_BITS
from sightrank.storage.tiers import Tier

_PROGRESS_TASK = "Preparing pages"
_BATCH_SIZE = 8
_MAX_CACHE_SHARE = 0.6  # of the cache's budget, for prepared pages; the rest is for the prefixes that searches add
_USAGE_CHECKS_PER_BUDGET = 50  # measuring a cache directory stats each of its files


@dataclass(frozen=True)
class IndexReport:
    """What `Reranker.index` found.

    Attributes:
        files: The number of files, including the skipped ones.
        candidates: The number of pages, images and passages in them.
        diagnostics: What was skipped, and why.
        pictures: The number of pages and images among the candidates.
        prepared: The number of the `preparable` ones that the VLM has encoded in advance.
        preparable: The number of `pictures` that the VLM would see at this effort. It is 0 with `prepare=False`.
    """

    files: int
    candidates: int
    diagnostics: list[Diagnostic]
    pictures: int = 0
    prepared: int = 0
    preparable: int = 0

    @property
    def notes(self) -> list[str]:
        """The messages of `diagnostics`."""
        return render_notes(self.diagnostics)


@dataclass(frozen=True)
class _LoadedUnit:
    row: StoredUnit
    content: Content


def index_corpus(corpus: Corpus, file_filter: FileFilter, ranker: Ranker, *, prepares_vlm: bool) -> IndexReport:
    """Index the files of `corpus` that pass `file_filter`.

    Args:
        corpus: The files.
        file_filter: Narrows the corpus.
        ranker: Its cache receives the VLM's work.
        prepares_vlm: Whether to encode what the VLM would see in advance, as far as the cache holds it.

    Raises:
        StorageError: The index or the cache can't be written.
    """

    def index_files() -> IndexReport:
        with corpus.open_listing(file_filter, Workload.ALL) as listing:
            return _prepare_listing(listing, ranker, prepares_vlm)

    return call_with_repair(corpus, index_files)


def _prepare_listing(listing: Listing, ranker: Ranker, prepares_vlm: bool) -> IndexReport:
    document_ids = {indexed_file.document_id for indexed_file in listing.files}
    unit_counts = {document_id: listing.index.count_units(document_id) for document_id in document_ids}
    total_unit_count = sum(unit_counts.values())
    preparer = _Preparer(ranker)
    pending = find_pending_units(listing)  # those of files that couldn't be read this time
    diagnostics = listing.diagnostics + describe_pending_units(build_coverage(listing, pending))
    image_count = 0
    preparable_count = 0
    prepared_count = 0

    loaded_units = _load_units(listing, ranker, skipped_ids=set(pending.all_ids.tolist()))
    for batch_index, batch in enumerate(batched(loaded_units, _BATCH_SIZE, strict=False)):
        report_progress(_PROGRESS_TASK, batch_index * _BATCH_SIZE, total_unit_count)
        units = [unit for unit in batch if not unit.content.is_blank]
        image_count += sum(bool(unit.content.images) for unit in units)
        vlm_units = [unit for unit in units if prepares_vlm and ranker.needs_vlm(unit.content)]
        diagnostics += preparer.prepare_units(vlm_units)
        preparer.finish_batch()

        image_contents = [unit.content for unit in vlm_units if unit.content.images]
        preparable_count += len(image_contents)
        prepared_count += sum(map(ranker.is_prepared, image_contents))
    report_progress(_PROGRESS_TASK, total_unit_count, total_unit_count)

    candidate_count = sum(unit_counts[indexed_file.document_id] for indexed_file in listing.files)
    return IndexReport(
        listing.total_file_count, candidate_count, diagnostics, image_count, prepared_count, preparable_count
    )


def _load_units(listing: Listing, ranker: Ranker, skipped_ids: set[int]) -> Iterator[_LoadedUnit]:
    """Yield the units of each document once, from its first file."""
    visited_document_ids = set()
    for indexed_file in listing.files:
        if indexed_file.document_id in visited_document_ids:
            continue
        visited_document_ids.add(indexed_file.document_id)
        for unit_id in listing.index.list_unit_ids(indexed_file.document_id):
            row = listing.index.read_unit(unit_id)
            if row is not None and unit_id not in skipped_ids:
                unit = restore_unit(indexed_file.file, unit_id % 2**UNIT_BITS, row)
                yield _LoadedUnit(row, entries.load_unit_content(unit, ranker.store))


class _Preparer:
    """Fills the cache with the VLM's work, up to a share of its budget."""

    def __init__(self, ranker: Ranker) -> None:
        self._ranker = ranker
        self._store = ranker.store
        self._cache = ranker.store.disk_cache or ranker.store.memory_cache
        self._max_bytes = _MAX_CACHE_SHARE * self._cache.budget_bytes
        self._initial_failure_count = ranker.store.disk_cache.failure_count if ranker.store.disk_cache else 0
        self._measure_usage()

    def prepare_units(self, units: list[_LoadedUnit]) -> list[Diagnostic]:
        """Prepare those of `units` that the cache has room for, and return a diagnostic for each unreadable one."""
        pending_units = [unit for unit in units if self._should_prepare(unit.content)]
        if not pending_units or self._usage[Tier.FEATURES] >= self._max_bytes:
            return []

        embeddings = collect_embeddings((unit.row for unit in pending_units), self._ranker.encoders)
        prepare_contents = partial(self._ranker.prepare, embeddings=embeddings)
        contents = [unit.content for unit in pending_units]
        _, diagnostics = call_on_readable(prepare_contents, contents, lambda content: content)
        if self._cache.written_bytes - self._written_bytes > self._max_bytes / _USAGE_CHECKS_PER_BUDGET:
            self._measure_usage()
        return diagnostics

    def finish_batch(self) -> None:
        """Free the memory of the prefixes that are on disk now. Raise `StorageError` if a write has failed."""
        disk = self._store.disk_cache
        if disk is None:
            return
        if disk.failure_count > self._initial_failure_count:
            raise StorageError(f"{disk.last_failure}. What was indexed is kept; run it again to go on.")
        self._store.memory_cache.clear_tier(Tier.PREFIXES)

    def _should_prepare(self, content: Content) -> bool:
        if self._usage.total() >= self._max_bytes:  # a prefix would soon be evicted, so only image embeddings count
            return bool(content.images) and not self._ranker.is_prepared(content)
        return True

    def _measure_usage(self) -> None:
        self._usage = self._cache.measure_usage()
        self._written_bytes = self._cache.written_bytes
