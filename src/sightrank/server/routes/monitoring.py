"""The routes that describe the server: its model, liveness and metrics."""

from typing import Any

import prometheus_client
from fastapi import APIRouter, Response

from sightrank.reranker import Reranker
from sightrank.server.error_responses import OPENAPI_ERROR_RESPONSES
from sightrank.server.workers import WorkerPools
from sightrank.vlm.remote.discovery import SIGHTRANK_OWNER


def create_router(reranker: Reranker, workers: WorkerPools, registry: prometheus_client.CollectorRegistry) -> APIRouter:
    """Create the routes that report on `reranker` and export `registry`."""
    router = APIRouter()

    @router.get("/v1/models", responses=OPENAPI_ERROR_RESPONSES)
    async def list_models() -> dict[str, Any]:
        """List the server's one model, in the format of OpenAI's API."""
        model_name = await workers.run_light_task(lambda: reranker.components.model_name)
        model = {"id": model_name, "object": "model", "created": 0, "owned_by": SIGHTRANK_OWNER}
        return {"object": "list", "data": [model]}

    @router.get("/health")
    async def check_health() -> dict[str, str]:
        """Report that the server is alive, even while a model is running. It listens only once it is warm."""
        return {"status": "ok"}

    @router.get("/metrics", response_class=Response)
    async def export_metrics() -> Response:
        """Export metrics for Prometheus."""
        return Response(prometheus_client.generate_latest(registry), media_type=prometheus_client.CONTENT_TYPE_LATEST)

    return router
