"""The blocking implementation of the rerank and prepare routes, which runs in worker threads."""

import threading
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext

from sightrank._util import limits
from sightrank._util.scheduling import yield_to_scheduler
from sightrank.diagnostics import Diagnostic, DiagnosticCode, render_notes
from sightrank.documents.inputs import Content, Handle
from sightrank.documents.lazy_image import build_thumbnail_url
from sightrank.errors import HandleError
from sightrank.ranking.base import Ranker
from sightrank.reranker import Reranker
from sightrank.result import RerankResult
from sightrank.scoring.fusion import to_logit
from sightrank.server import schema
from sightrank.server.documents import DocumentReader, PageInput
from sightrank.server.scheduler import RoundRobinScheduler
from sightrank.server.truncation import apply_token_limit, truncate_left
from sightrank.storage.levels import keep_in_memory

_QUERY_NAME = "the query"
_PREVIEW_MAX_SIDE = 1000
_BOOKKEEPING_FIELDS = frozenset({"priority", "request_id", "user"})  # clients send them, and they change no result
_MAX_NAMED_FIELDS = 16
_MAX_FIELD_NAME_LENGTH = 64


class RerankHandler:
    """Reranks and prepares the documents that clients send. `create_app` describes the arguments.

    Each method raises `OperationCancelledError` at its next yield point after `cancel_event` is set.
    """

    def __init__(
        self,
        reranker: Reranker,
        scheduler: RoundRobinScheduler,
        allowed_hosts: Collection[str],
        *,
        stores_documents: bool,
    ) -> None:
        self._reranker = reranker
        self._scheduler = scheduler
        self._allowed_hosts = allowed_hosts
        self._stores_documents = stores_documents

    def rerank_documents(
        self, body: schema.RerankBody, cancel_event: threading.Event, *, echoes_by_default: bool
    ) -> schema.RerankReply:
        """Rank `body.documents`. `echoes_by_default` applies if the body has no `return_documents`."""
        query = DocumentReader(self._allowed_hosts).read_document(body.query, _QUERY_NAME)
        documents_by_name = self._read_documents(body)

        with self._acquire_models(cancel_event):
            ranker = self._get_ranker(body)
            query_truncation = apply_token_limit(
                ranker, {_QUERY_NAME: query}, body.max_tokens_per_query, "max_tokens_per_query"
            )
            document_truncation = apply_token_limit(
                ranker, documents_by_name, body.max_tokens_per_doc, "max_tokens_per_doc"
            )
            result = self._reranker.rank(
                query_truncation.inputs[0],
                document_truncation.inputs,
                instruction=body.instruction,
                first_stage_scores=body.first_stage_scores,
                top_k=body.top_n or None,
                effort=body.effort,
            )

        diagnostics = [
            *_describe_ignored_fields(body),
            *query_truncation.diagnostics,
            *document_truncation.diagnostics,
            *result.diagnostics,
        ]
        echoes_documents = echoes_by_default if body.return_documents is None else body.return_documents
        model_names = ", ".join(usage.model for usage in result.usage)
        return schema.RerankReply(
            id=str(uuid.uuid4()),
            model=model_names or self._reranker.components.model_name,
            results=_build_hits(body, list(documents_by_name.values()), result, echoes_documents=echoes_documents),
            usage=_build_usage(result),
            timings=result.timings,
            notes=render_notes(diagnostics),
        )

    def rerank_texts(self, body: schema.TeiBody, cancel_event: threading.Event) -> list[schema.TeiHit]:
        """Rank `body.texts`, and respond in the format of Text Embeddings Inference."""
        texts = body.texts
        if body.truncation_direction in ("left", "Left"):
            max_bytes = self._get_ranker(body).preprocessor.max_text_bytes
            texts = [truncate_left(text, max_bytes) for text in texts]

        shared_fields = body.model_dump(include={"query", *schema.RerankOptions.model_fields})
        rerank_body = schema.RerankBody.model_validate({"documents": texts, **shared_fields})
        reply = self.rerank_documents(rerank_body, cancel_event, echoes_by_default=False)

        hits = []
        for hit in reply.results:
            score = to_logit(hit.relevance_score) if body.raw_scores else hit.relevance_score
            text = body.texts[hit.index] if body.return_text else None
            hits.append(schema.TeiHit(index=hit.index, score=score, text=text))
        return hits

    def prepare_documents(self, body: schema.PrepareBody, cancel_event: threading.Event) -> schema.PrepareReply:
        """Create a handle for each document, or for each page of a multi-page one."""
        reader = DocumentReader(self._allowed_hosts)
        pages: list[PageInput] = []
        document_indices: list[int] = []
        for index, document in enumerate(body.documents):
            document_pages = reader.read_pages(document, f"document {index}")
            pages += document_pages
            document_indices += [index] * len(document_pages)
        limits.check_limit("The request", len(pages), schema.MAX_DOCUMENTS, "documents and pages")

        with self._acquire_models(cancel_event):
            previews = [_render_preview(page.value) if body.previews else None for page in pages]
            handles = self._reranker.prepare([page.value for page in pages], defer=body.defer)

        prepared_documents = [
            schema.PreparedDocument(index=index, page=page.page_number, handle=handle.key, preview=preview)
            for index, page, handle, preview in zip(document_indices, pages, handles, previews, strict=True)
        ]
        return schema.PrepareReply(handles=prepared_documents)

    def _get_ranker(self, body: schema.RerankOptions) -> Ranker:
        components = self._reranker.components
        return components.get_ranker(components.resolve_effort(body.effort))

    def _read_documents(self, body: schema.RerankBody) -> dict[str, Content | Handle]:
        """Return the documents in order, by the names that identify them in errors."""
        reader = DocumentReader(self._allowed_hosts, body.rank_fields)
        documents_by_name = {}
        for index, document in enumerate(body.documents):
            name = f"document {index}"
            documents_by_name[name] = reader.read_document(document, name)
        return documents_by_name

    @contextmanager
    def _acquire_models(self, cancel_event: threading.Event) -> Iterator[None]:
        """Run the block under the scheduler. Its results stay in memory unless `stores_documents` is set."""
        storage_scope = nullcontext() if self._stores_documents else keep_in_memory()
        try:
            with self._scheduler.schedule_request(cancel_event), storage_scope:
                yield
        except HandleError as error:
            # The HTTP API says "document" where the Python API says "candidate".
            raise HandleError(str(error).replace("candidate", "document")) from error


def _build_hits(
    body: schema.RerankBody, documents: list[Content | Handle], result: RerankResult, *, echoes_documents: bool
) -> list[schema.RerankHit]:
    hits = []
    for hit in result.top(body.top_n or len(result), body.min_relevance or 0):
        unfused_score = None
        if body.first_stage_scores and result.unfused_scores:
            unfused_score = result.unfused_scores[hit.index]

        document = None
        if echoes_documents:
            document = schema.DocumentText(text=_get_echo_text(body.documents[hit.index], documents[hit.index]))

        reply_hit = schema.RerankHit(
            index=hit.index,
            relevance_score=hit.score or 0,
            relevance=hit.relevance,
            unfused_score=unfused_score,
            document=document,
        )
        hits.append(reply_hit)
    return hits


def _get_echo_text(document: str | schema.Document, value: Content | Handle) -> str:
    """Return the document's `text` as the client sent it, or else the text that was read from its other fields."""
    original_text = document if isinstance(document, str) else document.text
    if original_text:
        return original_text
    return value.text if isinstance(value, Content) else ""


def _build_usage(result: RerankResult) -> schema.Usage:
    return schema.Usage(
        total_tokens=result.total_tokens,
        forward_passes=result.forward_passes,
        models=[schema.ModelUsage(**usage.to_dict()) for usage in result.usage],
    )


def _describe_ignored_fields(body: schema.RerankBody) -> list[Diagnostic]:
    """Return a diagnostic that names the unsupported fields to which the request gives a value, if there are any."""
    extra_fields = body.model_extra or {}
    names = [name for name, value in extra_fields.items() if value is not None and name not in _BOOKKEEPING_FIELDS]
    if not names:
        return []

    quoted_names = [repr(name[:_MAX_FIELD_NAME_LENGTH]) for name in names[:_MAX_NAMED_FIELDS]]
    if len(names) > _MAX_NAMED_FIELDS:
        quoted_names.append("…")
    message = f"These fields are not supported, and were ignored: {', '.join(quoted_names)}."
    return [Diagnostic(DiagnosticCode.IGNORED_OPTION, message)]


def _render_preview(value: Content | Handle) -> str | None:
    """Return a thumbnail of the first image as a data URL, or None if `value` has no image."""
    yield_to_scheduler()
    if isinstance(value, Content) and value.images:
        return build_thumbnail_url(value.images[0], _PREVIEW_MAX_SIDE)
    return None
