"""The routes that rerank and prepare the documents in a request."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Body, Request

from sightrank.server import schema
from sightrank.server.error_responses import OPENAPI_ERROR_RESPONSES
from sightrank.server.rerank_handler import RerankHandler
from sightrank.server.workers import WorkerPools


def create_router(handler: RerankHandler, workers: WorkerPools) -> APIRouter:
    """Create the routes that `handler` implements. Their responses omit null fields."""
    router = APIRouter(responses=OPENAPI_ERROR_RESPONSES)

    @router.post("/v1/rerank", response_model_exclude_none=True)
    async def rerank_v1(body: schema.RerankBody, request: Request) -> schema.RerankReply:
        """Score documents for the query."""
        return await workers.run_model_task(request, partial(handler.rerank_documents, body, echoes_by_default=True))

    @router.post("/v2/rerank", response_model_exclude_none=True)
    async def rerank_v2(body: schema.RerankBody, request: Request) -> schema.RerankReply:
        """Score documents as /v1/rerank does, but don't echo their texts by default."""
        return await workers.run_model_task(request, partial(handler.rerank_documents, body, echoes_by_default=False))

    @router.post("/rerank", response_model_exclude_none=True)
    async def rerank_any_format(
        body: Annotated[schema.AnyRerankBody, Body()], request: Request
    ) -> schema.RerankReply | list[schema.TeiHit]:
        """Score documents as /v1/rerank does. A body with `texts` is in TEI's format, and gets a bare list."""
        if isinstance(body, schema.TeiBody):
            return await workers.run_model_task(request, partial(handler.rerank_texts, body))
        return await rerank_v1(body, request)

    @router.post("/v1/prepare", response_model_exclude_none=True)
    async def prepare_documents(body: schema.PrepareBody, request: Request) -> schema.PrepareReply:
        """Precompute what doesn't depend on the query. Afterwards, send {"handle": ...} instead of a document."""
        return await workers.run_model_task(request, partial(handler.prepare_documents, body))

    return router
