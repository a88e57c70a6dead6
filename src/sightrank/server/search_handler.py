"""The blocking implementation of the routes that search and display files, which runs in worker threads."""

import hashlib
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from sightrank._util.scheduling import OperationCancelledError, cancel_on_event
from sightrank.components import Components
from sightrank.diagnostics import render_notes, truncate_notes
from sightrank.documents.access import FileFilter
from sightrank.documents.extracted_text import Box
from sightrank.documents.files import format_file_location
from sightrank.documents.inputs import Content, Handle
from sightrank.documents.lazy_image import encode_jpeg
from sightrank.documents.regions import locate_snippet
from sightrank.documents.scanning import DiscoveredFile
from sightrank.errors import InputError
from sightrank.result import Coverage, Hit
from sightrank.search.browsing import UnitView, open_unit
from sightrank.search.corpus import Corpus, call_with_repair
from sightrank.search.indexer import IndexedFile
from sightrank.search.service import SearchRequest, SearchResponse
from sightrank.search.watcher import Watcher
from sightrank.server import schema
from sightrank.server.documents import DocumentReader
from sightrank.server.error_responses import NoSuchPageError
from sightrank.server.scheduler import RoundRobinScheduler
from sightrank.server.uploaded_files import UPLOAD_ID_LENGTH, UploadCorpus, UploadedFileStore
from sightrank.storage.index import Index
from sightrank.storage.levels import keep_in_memory
from sightrank.text import snippets
from sightrank.text.normalization import replace_surrogates

_MAX_NOTES = 50
_STALE_UNIT_MESSAGE = "There is no such page now. Its file may have changed, so search again."


class SearchHandler:
    """Searches the served directories and clients' uploads, and opens the hits.

    The API identifies a unit as "FILE-NUMBER". FILE is a served file's document id, or an upload's id.

    Args:
        components: The reranker's components.
        watcher: Indexes the served directories. None if there are none.
        scheduler: Shares the models between requests.
        allowed_hosts: The hosts from which a query's image may be fetched.
    """

    def __init__(
        self,
        components: Components,
        watcher: Watcher | None,
        scheduler: RoundRobinScheduler,
        allowed_hosts: Collection[str],
    ) -> None:
        self._components = components
        self._watcher = watcher
        self._scheduler = scheduler
        self._allowed_hosts = allowed_hosts
        self._uploads = UploadedFileStore(components.encoders, components.store)

    def search_files(self, body: schema.SearchBody, cancel_event: threading.Event) -> schema.SearchReply:
        """Search the uploads in `body.files`, or else the served directories."""
        file_filter = FileFilter(body.include, body.exclude)
        query = self._read_query(body)
        # A quick search for a text bypasses the scheduler, so that it returns at once.
        skips_queue = body.quick and not query.images
        request = SearchRequest(
            query=query,
            corpus=self._select_corpus(body),
            file_filter=file_filter,
            depth=body.depth,
            instruction=body.instruction,
            top_k=body.top_n or None,
            effort=self._components.resolve_effort(body.effort),
            wait=body.wait,
            is_quick=body.quick,
            acquire_models=nullcontext if skips_queue else partial(self._scheduler.schedule_request, cancel_event),
        )

        # Nothing that a client sends may reach the disk. Unlike a text query, an image has OCR and features to cache.
        storage_scope = keep_in_memory() if body.files or query.images else nullcontext()
        with storage_scope, cancel_on_event(cancel_event):  # the wait for the index is outside the scheduler
            response = self._components.search_service.search(request)
        return _build_search_reply(body, response)

    def get_status(self) -> schema.Status:
        """Report the served directories and the progress of their indexing."""
        if self._watcher is None:
            coverage = _build_coverage(Coverage())
            return schema.Status(folders=[], files=0, waiting=0, percent=100, coverage=coverage, notes=[], error=None)

        # Indexing continues between these reads. In this order, a status that says it is complete lists every file.
        coverage = _build_coverage(self._watcher.get_coverage())
        incomplete_file_count = 0 if coverage.is_complete else max(self._watcher.count_incomplete_files(), 1)
        listing = self._watcher.get_listing()
        notes = truncate_notes(render_notes(listing.diagnostics), _MAX_NOTES)
        return schema.Status(
            folders=replace_surrogates(self._watcher.paths),
            files=len(listing.files),
            waiting=incomplete_file_count,
            percent=100 if coverage.is_complete else min(self._watcher.progress_percent, 99),
            coverage=coverage,
            notes=replace_surrogates(notes),
            error=replace_surrogates(self._watcher.error),
        )

    def add_upload(self, name: str, data: bytes, cancel_event: threading.Event) -> schema.FileReply:
        """Index an uploaded file in memory."""
        with self._scheduler.schedule_request(cancel_event):
            upload = self._uploads.add_upload(name, data)
        if cancel_event.is_set():  # the client will never receive the id
            self._uploads.remove_upload(upload.id)
            raise OperationCancelledError

        return schema.FileReply(
            id=upload.id,
            sha256=hashlib.sha256(data).hexdigest(),
            pages=upload.unit_count,
            notes=render_notes(upload.diagnostics),
        )

    def remove_upload(self, upload_id: str) -> None:
        """Remove an upload. An unknown `upload_id` is no error."""
        self._uploads.remove_upload(upload_id)

    def read_page(self, body: schema.PageBody) -> schema.PageReply:
        """Return a unit's full text, the regions of `body.snippet`, and the ids of the adjacent units."""
        view = self._open_unit(body.unit)
        content = view.content
        snippet_regions: list[Box] = []
        if content.images:
            with _convert_read_errors():
                snippet_regions = locate_snippet(content.images[0], content.extracted_texts[0], body.snippet)

        file_id, _ = _parse_unit_id(body.unit)
        return schema.PageReply(
            label=_format_label(view.file, view.metadata),
            page=view.metadata["page"],
            text=replace_surrogates(content.all_text),
            marks=snippets.find_match_spans(body.query, content.all_text),
            regions=snippet_regions,
            picture=_format_image_path(body.unit) if content.images else None,
            previous=None if view.previous_number is None else _format_unit_id(file_id, view.previous_number),
            next=None if view.next_number is None else _format_unit_id(file_id, view.next_number),
        )

    def render_image(self, unit_id: str, max_side: int) -> bytes:
        """Return a unit's image as a JPEG whose longest side has at most `max_side` pixels."""
        images = self._open_unit(unit_id).content.images
        if not images:
            raise NoSuchPageError(f"Unit {unit_id} is a passage, which has no image.")
        with _convert_read_errors():
            return encode_jpeg(images[0].load_downscaled(max_side))

    def _read_query(self, body: schema.SearchBody) -> Content:
        query = DocumentReader(self._allowed_hosts).read_document(body.query, "the query")
        if isinstance(query, Handle):
            raise InputError("The query of a search can't be a handle. Send its text or image.")
        return query

    def _select_corpus(self, body: schema.SearchBody) -> Corpus:
        if body.files:
            return UploadCorpus(self._uploads, body.files)
        if self._watcher is None:
            raise InputError(
                "This server has no directory to search. Start it as `sightrank serve PATH`, or upload files."
            )
        return self._watcher

    def _open_unit(self, unit_id: str) -> UnitView:
        if self._watcher is None:
            return self._read_unit(unit_id)
        return call_with_repair(self._watcher, partial(self._read_unit, unit_id))

    def _read_unit(self, unit_id: str) -> UnitView:
        file_id, unit_number = _parse_unit_id(unit_id)
        index, indexed_file = self._find_file(file_id)
        view = open_unit(index, indexed_file, unit_number, self._components.store)
        if view is None:
            raise NoSuchPageError(_STALE_UNIT_MESSAGE)
        return view

    def _find_file(self, file_id: str) -> tuple[Index, IndexedFile]:
        """Find an upload or a currently servable file, and its index."""
        if len(file_id) == UPLOAD_ID_LENGTH:
            upload = self._uploads.get_upload(file_id)
            return self._uploads.index_manager.index, IndexedFile(upload.file, upload.document_id)

        if self._watcher is not None:
            # Go through the listing, because the index may also contain directories that aren't served.
            listing = self._watcher.get_listing()
            copies = [indexed_file for indexed_file in listing.files if str(indexed_file.document_id) == file_id]
            servable_copies = self._watcher.select_servable(copies)
            if servable_copies:
                return listing.index, servable_copies[0]
        raise NoSuchPageError(_STALE_UNIT_MESSAGE)


def _build_search_reply(body: schema.SearchBody, response: SearchResponse) -> schema.SearchReply:
    result = response.result
    min_relevance = 0 if body.quick else body.min_relevance  # a quick search computes no relevance
    hits = result.top(body.top_n or len(result), min_relevance)
    return schema.SearchReply(
        results=[_build_search_hit(hit, response) for hit in hits],
        likely=result.likely,
        waiting=response.pending_file_count,
        coverage=_build_coverage(result.coverage or Coverage()),
        timings=result.timings,
        notes=replace_surrogates(truncate_notes(result.notes, _MAX_NOTES)),
    )


def _build_coverage(coverage: Coverage) -> schema.Coverage:
    return schema.Coverage.model_validate(coverage.to_dict())


def _build_search_hit(hit: Hit, response: SearchResponse) -> schema.SearchHit:
    reference = response.units[hit.index]
    upload_id = reference.file.location if reference.file.data else None
    unit_id = _format_unit_id(upload_id or str(reference.document_id), reference.unit_number)
    metadata = replace_surrogates(dict(hit.metadata or {}))
    return schema.SearchHit(
        id=replace_surrogates(hit.id),
        file=metadata["file"],
        file_id=upload_id,
        page=metadata["page"],
        label=_format_label(reference.file, metadata),
        metadata=metadata,
        score=hit.score,
        relevance=hit.relevance,
        snippet=replace_surrogates(hit.snippet),
        marks=snippets.find_match_spans(response.query_text, hit.snippet),
        regions=list(hit.regions),
        unit=unit_id,
        picture=_format_image_path(unit_id) if reference.has_image else None,
    )


def _format_unit_id(file_id: str, unit_number: int) -> str:
    return f"{file_id}-{unit_number}"


def _parse_unit_id(unit_id: str) -> tuple[str, int]:
    """Return the file id and the unit number of an id that matches `schema.UNIT_ID_PATTERN`."""
    file_id, _, unit_number = unit_id.partition("-")
    return file_id, int(unit_number)


def _format_image_path(unit_id: str) -> str:
    return f"/v1/pictures/{unit_id}"


def _format_label(file: DiscoveredFile, metadata: Mapping[str, Any]) -> str:
    """Format a unit's location, with the file's path relative to its served directory."""
    return replace_surrogates(format_file_location({**metadata, "file": file.relative_path}))


@contextmanager
def _convert_read_errors() -> Iterator[None]:
    """Report a file that can't be read for display as status 404."""
    try:
        yield
    except InputError as error:
        raise NoSuchPageError(_STALE_UNIT_MESSAGE if error.is_transient else str(error)) from error
