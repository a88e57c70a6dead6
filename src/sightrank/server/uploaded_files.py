"""Files that clients upload to be searched. The files, their index and their features stay in memory."""

import logging
import os
import secrets
import threading
from collections import Counter, OrderedDict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from sightrank.diagnostics import Diagnostic
from sightrank.documents import formats
from sightrank.documents.access import FileFilter, get_name_denial
from sightrank.documents.patterns import PatternMatcher, describe_unmatched_patterns
from sightrank.documents.scanning import DiscoveredFile
from sightrank.encoders.models import Encoders
from sightrank.errors import HandleError, InputError
from sightrank.search.index_manager import IndexManager
from sightrank.search.indexer import IndexedFile, Listing
from sightrank.search.lifecycle import RemovalCause, remove_content
from sightrank.search.workload import Workload
from sightrank.storage.database import Database
from sightrank.storage.levels import keep_in_memory
from sightrank.storage.store import Store

UPLOAD_ID_LENGTH = 64  # in hexadecimal digits
_MAX_TOTAL_BYTES = 256 * 2**20  # of the files and their index; above it, the least recently used are evicted
_INDEX_BYTES_PER_UNIT = 15_000  # an estimate
_MAX_PDF_HEADER_OFFSET = 1024

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Upload:
    """An uploaded file, and the result of indexing it."""

    id: str
    file: DiscoveredFile
    document_id: int
    unit_count: int
    diagnostics: list[Diagnostic]

    @property
    def byte_count(self) -> int:
        """The estimated memory of the file and its index entries."""
        return len(self.file.data) + _INDEX_BYTES_PER_UNIT * self.unit_count


class UploadedFileStore:
    """An LRU cache of uploads. Each has a random id, so only the client that sent it can search or remove it."""

    def __init__(self, encoders: Encoders, store: Store) -> None:
        self.index_manager = IndexManager(Database(None), encoders, store)
        self._uploads = OrderedDict[str, Upload]()  # least recently used first
        self._lock = threading.RLock()

    def add_upload(self, name: str, data: bytes) -> Upload:
        """Index a file. The extension of `name` gives its format; without a supported one, it is a PDF or an image.

        Raises:
            InputError: The file is empty, corrupt, or in an unsupported format.
        """
        name = os.path.basename(name.replace("\\", "/")) or "The file"
        if not data:
            raise InputError(f"{name} is empty.")

        path = name
        sniffed_format = None
        if formats.find_format(name) is None:
            sniffed_format = formats.PDF if b"%PDF-" in data[:_MAX_PDF_HEADER_OFFSET] else formats.IMAGE
            path += sniffed_format.suffixes.split()[0]

        upload_id = secrets.token_hex(UPLOAD_ID_LENGTH // 2)
        file = DiscoveredFile(path, upload_id, upload_id, name, data)
        try:
            with keep_in_memory():
                document_id, diagnostics = self.index_manager.build_indexer().add_in_memory_file(file)
        except InputError as error:
            if sniffed_format is formats.IMAGE:  # which was only the fallback
                raise InputError(f"{name} is not in a file format that can be searched.") from error
            raise

        unit_count = self.index_manager.index.count_units(document_id)
        upload = Upload(upload_id, file, document_id, unit_count, diagnostics)
        with self._lock:
            self._uploads[upload_id] = upload
            self._evict_uploads()
        return upload

    def remove_upload(self, upload_id: str) -> None:
        """Remove an upload, and its cached features unless another upload, a file or a handle has the same content."""
        with self._lock:
            upload = self._uploads.pop(upload_id, None)
        if upload is None:
            return

        index = self.index_manager.index
        pruned_digests = index.prune_documents([upload.document_id])
        orphaned_digests = index.find_orphaned_digests(pruned_digests)
        with keep_in_memory():
            remove_content(self.index_manager.store, orphaned_digests, RemovalCause.UNREFERENCED)

    def get_upload(self, upload_id: str) -> Upload:
        """Return an upload, and mark it as the most recently used.

        Raises:
            HandleError: The upload was removed or evicted, or never existed.
        """
        with self._lock:
            if upload_id not in self._uploads:
                raise HandleError("A file is no longer on the server. Send it to /v1/files again.")
            self._uploads.move_to_end(upload_id)
            return self._uploads[upload_id]

    def build_listing(self, upload_ids: Sequence[str], file_filter: FileFilter) -> Listing:
        """List those of the uploads whose names pass `file_filter`."""
        uploads = [self.get_upload(upload_id) for upload_id in dict.fromkeys(upload_ids)]
        include_matcher = PatternMatcher(file_filter.include)
        exclude_matcher = PatternMatcher(file_filter.exclude)

        listing = Listing(self.index_manager.index, total_file_count=len(uploads))
        path_counts: Counter[str] = Counter()
        for upload in uploads:
            if get_name_denial(include_matcher, exclude_matcher, upload.file.name) is not None:
                continue
            path_counts[upload.file.path] += 1
            file = upload.file._replace(ordinal=path_counts[upload.file.path])
            listing.files.append(IndexedFile(file, upload.document_id))
            listing.diagnostics += upload.diagnostics

        listing.diagnostics += describe_unmatched_patterns("include", [include_matcher])
        listing.diagnostics += describe_unmatched_patterns("exclude", [exclude_matcher])
        return listing

    def _evict_uploads(self) -> None:
        """Remove the least recently used uploads until the others fit in the budget. The newest always stays."""
        while len(self._uploads) > 1 and self._count_bytes() > _MAX_TOTAL_BYTES:
            logger.debug("Evicting an upload: the uploads exceed %d bytes.", _MAX_TOTAL_BYTES)
            self.remove_upload(next(iter(self._uploads)))

    def _count_bytes(self) -> int:
        return sum(upload.byte_count for upload in self._uploads.values())


@dataclass(frozen=True)
class UploadCorpus:
    """The `Corpus` of the uploads that one search names."""

    uploads: UploadedFileStore
    upload_ids: Sequence[str]

    def open_listing(
        self, file_filter: FileFilter, workload: Workload = Workload.ALL
    ) -> AbstractContextManager[Listing]:
        return nullcontext(self.uploads.build_listing(self.upload_ids, file_filter))

    def select_servable(self, files: list[IndexedFile]) -> list[IndexedFile]:
        return files  # an upload never changes

    def repair_index(self) -> None:
        """Do nothing, since an index in memory can't be damaged."""
