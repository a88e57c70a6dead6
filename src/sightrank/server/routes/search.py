"""The routes that search files, display hits, and manage uploads."""

from functools import partial
from http import HTTPStatus
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response

from sightrank.server import schema
from sightrank.server.error_responses import OPENAPI_ERROR_RESPONSES
from sightrank.server.search_handler import SearchHandler
from sightrank.server.workers import WorkerPools

_DEFAULT_MAX_SIDE = 1536
_BINARY_BODY_OPENAPI = {
    "requestBody": {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}
}


def create_router(handler: SearchHandler, workers: WorkerPools) -> APIRouter:
    """Create the routes that `handler` implements."""
    router = APIRouter(responses=OPENAPI_ERROR_RESPONSES)

    @router.post("/v1/search")
    async def search_files(body: schema.SearchBody, request: Request) -> schema.SearchReply:
        """Search the served directories, or uploaded files."""
        return await workers.run_model_task(request, partial(handler.search_files, body))

    @router.post("/v1/page")
    async def read_page(body: schema.PageBody) -> schema.PageReply:
        """Return a result's full text, and the adjacent units in its file."""
        return await workers.run_light_task(partial(handler.read_page, body))

    @router.get("/v1/pictures/{unit}", response_class=Response, responses={200: {"content": {"image/jpeg": {}}}})
    async def get_image(
        unit: Annotated[str, Path(pattern=schema.UNIT_ID_PATTERN)],
        max_side: Annotated[int, Query(alias="edge", ge=32, le=3072)] = _DEFAULT_MAX_SIDE,
    ) -> Response:
        """Return a result's page or image, as a JPEG whose longest side has at most `edge` pixels."""
        jpeg = await workers.run_light_task(partial(handler.render_image, unit, max_side))
        return Response(jpeg, media_type="image/jpeg", headers={"Cache-Control": "no-store"})

    @router.get("/v1/status")
    async def get_status() -> schema.Status:
        """Return the served directories, and the progress of their indexing."""
        return await workers.run_light_task(handler.get_status)

    @router.post("/v1/files", openapi_extra=_BINARY_BODY_OPENAPI)
    async def upload_file(name: Annotated[str, Query(max_length=500)], request: Request) -> schema.FileReply:
        """Upload a file to search, as the request body. `name` gives its format. It is stored only in memory."""
        data = await request.body()
        return await workers.run_model_task(request, partial(handler.add_upload, name, data))

    @router.delete("/v1/files/{id}", status_code=HTTPStatus.NO_CONTENT)
    async def remove_file(id: str) -> None:
        """Remove an uploaded file."""
        await workers.run_light_task(partial(handler.remove_upload, id))

    return router
