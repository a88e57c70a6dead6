"""The HTTP client for another `sightrank serve`. An image is uploaded once, and then referred to by its handle."""

import base64
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched
from typing import Any, NoReturn

from sightrank._util import limits
from sightrank._util.digests import hash_values
from sightrank._util.progress import report_progress
from sightrank._util.scheduling import yield_to_scheduler
from sightrank.documents.inputs import Content, Handle
from sightrank.documents.lazy_image import LazyImage, encode_jpeg, encode_png
from sightrank.documents.pdf import PdfPage
from sightrank.errors import HandleError, InputError, LimitError, ServerError
from sightrank.scoring.effort import Effort
from sightrank.scoring.features import FeatureSource
from sightrank.scoring.fusion import to_logit
from sightrank.scoring.usage import ModelUsage
from sightrank.storage.keys import (
    RemoteHandleKey,
)
from sightrank.storage.store import Store
from sightrank.vlm.remote.connection import Connection, RefusedError

# The server accepts a body of 32 MiB, and base64 adds a third to a file.
_MAX_FILE_BYTES = 23_000_000
_MAX_BODY_BYTES = 31_000_000
_MAX_JSON_BYTES_PER_CHARACTER = 12  # an escaped surrogate pair
_MAX_IMAGE_SIDE = 4096
_HANDLE_ENTRY_BYTES = 200  # the approximate size of a handle key in the memory cache
_ERRORS_BY_STATUS = {400: InputError, 410: HandleError, 413: LimitError}

type JsonDocument = dict[str, Any]


@dataclass(frozen=True)
class RemoteScore:
    """The server's result for one candidate."""

    logit: float
    unfused_logit: float  # without the first stage
    relevance: float | None


@dataclass(frozen=True)
class RemoteReply:
    """A reply of /v1/rerank. Candidates that `top_k` left out have no score."""

    scores_by_index: dict[int, RemoteScore] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    usage: list[ModelUsage] = field(default_factory=list)
    forward_passes: int = 0

    @property
    def prompt_tokens(self) -> int:
        """The VLM's input tokens."""
        return sum(usage.tokens for usage in self.usage if usage.role == FeatureSource.VLM)


@dataclass
class _UploadBatch:
    """The documents of one request to /v1/prepare, and the contents that it returns handles for."""

    documents: list[JsonDocument] = field(default_factory=list)
    contents: list[Content] = field(default_factory=list)
    size_bytes: int = 0


class _RemoteImage(LazyImage):
    """A placeholder for a candidate that only the server has. Its digest is the handle's key."""

    has_pixels = False

    def __init__(self, handle_key: str) -> None:
        self.name = handle_key
        self.digest = handle_key

    @property
    def size(self) -> NoReturn:  # type: ignore[override]
        self.load()

    def load(self, max_side: int | None = None) -> NoReturn:
        raise HandleError("Only the server has this candidate.")


class SightrankClient:
    """Calls /v1/prepare and /v1/rerank, and caches the handle keys in memory."""

    def __init__(self, connection: Connection, model_name: str, store: Store) -> None:
        self.model_name = model_name
        self.concurrency = connection.concurrency
        self._connection = connection
        self._store = store

    def rerank(
        self,
        query: Content,
        candidates: Sequence[Content],
        instruction: str | None,
        effort: Effort,
        first_stage_scores: Sequence[float] | None = None,
        top_k: int | None = None,
    ) -> RemoteReply:
        """Upload the images that the server lacks, and have it score `candidates`.

        Raises:
            InputError: The server rejected an input.
            ServerError: The server failed, or its reply is malformed.
        """
        fields = {
            "query": _serialize_content(query),
            "instruction": instruction,
            "effort": effort.value,  # release 0.3.0 ignores it
            "first_stage_scores": None if first_stage_scores is None else list(map(float, first_stage_scores)),
            "top_n": None if top_k is None else int(top_k),
            "return_documents": False,
        }
        image_contents = [content for content in candidates if content.images]
        # Deferred, so that the server's cascade can skip the work on most of them.
        self._upload([content for content in image_contents if not self.get_handle_key(content)], defer=True)
        try:
            return self._post_rerank(candidates, fields)
        except HandleError:  # the server restarted, or evicted a handle
            self._upload(image_contents, defer=effort is Effort.LOW)
            return self._post_rerank(candidates, fields)

    def create_handles(self, contents: Sequence[Content], *, defer: bool) -> list[str]:
        """Upload `contents`, and return their handle keys."""
        self._upload(contents, defer=defer)
        return [str(self.get_handle_key(content)) for content in contents]

    def resolve_handle(self, handle: Handle, name: str) -> Content:
        """Return a placeholder for the content of `handle`, which the server validates."""
        return Content(images=(_RemoteImage(handle.key),))

    def get_handle_key(self, content: Content) -> str | None:
        """Return the server's key for `content`, if it has been uploaded."""
        return _get_placeholder_key(content) or self._store.memory_cache.get(_get_cache_key(content))

    def _post_rerank(self, candidates: Sequence[Content], fields: JsonDocument) -> RemoteReply:
        documents: list[JsonDocument] = []
        for content in candidates:
            documents.append({"handle": self.get_handle_key(content)} if content.images else {"text": content.text})
        reply = self._post("/v1/rerank", fields | {"documents": documents})
        try:
            return _parse_reply(reply, len(candidates))
        except (LookupError, TypeError, ValueError) as error:
            raise ServerError(f"The server answered in the wrong shape: {error!r}.") from error

    def _upload(self, contents: Sequence[Content], *, defer: bool) -> None:
        contents_by_digest = {content.digest: content for content in contents if not _get_placeholder_key(content)}
        uploaded_count = 0
        for batch in _build_upload_batches(list(contents_by_digest.values())):
            report_progress("Sending", uploaded_count, len(contents_by_digest))
            yield_to_scheduler()
            reply = self._post("/v1/prepare", {"documents": batch.documents, "defer": defer})
            with self._connection.translate_parse_errors():
                for content, row in zip(batch.contents, reply["handles"], strict=True):
                    key = _get_cache_key(content)
                    self._store.memory_cache.put(key, str(row["handle"]), _HANDLE_ENTRY_BYTES, content.owners)
            uploaded_count += len(batch.contents)
            report_progress("Sending", uploaded_count, len(contents_by_digest))

    def _post(self, path: str, body: object) -> Any:
        try:
            return self._connection.request_json(path, body)
        except RefusedError as error:
            if error.status in _ERRORS_BY_STATUS:
                raise _ERRORS_BY_STATUS[error.status](str(error)) from error
            raise


def _get_cache_key(content: Content) -> RemoteHandleKey:
    return RemoteHandleKey(hash_values("handle", content.digest))


def _get_placeholder_key(content: Content) -> str | None:
    for image in content.images:
        if isinstance(image, _RemoteImage):
            return image.digest
    return None


def _parse_reply(reply: Any, candidate_count: int) -> RemoteReply:
    scores_by_index = {}
    for row in reply["results"]:
        if row["index"] not in range(candidate_count):
            raise IndexError(f"index {row['index']!r} is not one of {candidate_count} documents")
        scores_by_index[row["index"]] = RemoteScore(
            logit=to_logit(row["relevance_score"]),
            unfused_logit=to_logit(row.get("unfused_score", row["relevance_score"])),
            relevance=float(row["relevance"]) if "relevance" in row else None,
        )
    notes = [str(note) for note in reply["notes"]]
    return RemoteReply(scores_by_index, notes, _parse_usage(reply), int(reply["usage"]["forward_passes"]))


def _parse_usage(reply: Any) -> list[ModelUsage]:
    usage = reply["usage"]
    if "models" in usage:
        return [ModelUsage(str(row["model"]), str(row["role"]), int(row["tokens"])) for row in usage["models"]]
    # A server of release 0.3.0 or earlier reports only its VLM.
    if not usage["forward_passes"]:
        return []
    return [ModelUsage(str(reply["model"]), FeatureSource.VLM.value, int(usage["total_tokens"]))]


def _build_upload_batches(contents: Sequence[Content]) -> Iterator[_UploadBatch]:
    """Split `contents` into requests within the server's limits."""
    batch = _UploadBatch()
    for group in _group_by_document(contents):
        document = _serialize_content(group[0])
        if len(group) > 1:
            document = {"pdf": document["pdf"], "pages": [content.images[0].page_number for content in group]}
        encoded_files = [document.get("pdf", ""), *document.get("images", ())]
        size_bytes = _MAX_JSON_BYTES_PER_CHARACTER * len(group[0].text) + sum(map(len, encoded_files))

        exceeds_size = batch.size_bytes + size_bytes > _MAX_BODY_BYTES
        exceeds_count = len(batch.contents) + len(group) > limits.MAX_REQUEST_DOCUMENTS
        if batch.documents and (exceeds_size or exceeds_count):
            yield batch
            batch = _UploadBatch()
        batch.documents.append(document)
        batch.contents += group
        batch.size_bytes += size_bytes
    if batch.documents:
        yield batch


def _group_by_document(contents: Sequence[Content]) -> Iterator[tuple[Content, ...]]:
    """Group the pages of each PDF, so that it is uploaded once. Any other content is a group of its own."""
    contents_by_document: dict[str, list[Content]] = {}
    for content in contents:
        is_single_image = not content.text and len(content.images) == 1
        page = _get_pdf_page(content) if is_single_image else None
        contents_by_document.setdefault(page.document_digest if page else content.digest, []).append(content)
    for group in contents_by_document.values():
        yield from batched(group, limits.MAX_REQUEST_DOCUMENTS, strict=False)


def _get_pdf_page(content: Content) -> PdfPage | None:
    """Return the last image of `content` if it can be sent as a page of its PDF, which keeps the text layer."""
    image = content.images[-1] if content.images else None
    if isinstance(image, PdfPage) and image.source.size <= _MAX_FILE_BYTES:
        return image
    return None


def _serialize_content(content: Content) -> JsonDocument:
    handle_key = _get_placeholder_key(content)
    if handle_key:
        return {"handle": handle_key}

    page = _get_pdf_page(content)
    images = content.images[:-1] if page else content.images
    document: JsonDocument = {
        "text": content.text,
        "images": [_encode_base64(_encode_image(image)) for image in images],
    }
    if page:
        document["pdf"] = _encode_base64(page.source.read())
        document["page"] = page.page_number
    return document


def _encode_image(image: LazyImage) -> bytes:
    """Return the image's own file if it is small enough, or else its pixels as PNG, or else as JPEG."""
    if image.source and image.source.size <= _MAX_FILE_BYTES and not isinstance(image, PdfPage):
        return image.source.read()
    pixels = image.load_downscaled(min(max(image.size), _MAX_IMAGE_SIDE))
    png_data = encode_png(pixels)
    return png_data if len(png_data) <= _MAX_FILE_BYTES else encode_jpeg(pixels)


def _encode_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
