"""The routes for browsers: the search page with its assets, and the API documentation."""

from collections.abc import Callable

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse

from sightrank.server.error_responses import STATUS_DESCRIPTIONS
from sightrank.web import ASSET_MEDIA_TYPES, read_asset, render_template

_SEARCH_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data: blob:; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
}


def create_router(*, requires_api_key: bool) -> APIRouter:
    """Create the routes of the HTML pages. `requires_api_key` selects the documentation's examples."""
    router = APIRouter(include_in_schema=False)

    @router.get("/")
    async def get_search_page() -> Response:
        return HTMLResponse(read_asset("page.html"), headers=_SEARCH_PAGE_HEADERS)

    @router.get("/docs")
    async def get_api_page(request: Request) -> Response:
        html = render_template(
            "api.html",
            api=request.app.openapi(),
            status_descriptions=STATUS_DESCRIPTIONS,
            requires_api_key=requires_api_key,
        )
        return HTMLResponse(html)

    for name, media_type in ASSET_MEDIA_TYPES.items():
        router.add_api_route(f"/{name}", _create_asset_endpoint(name, media_type))
    return router


def _create_asset_endpoint(name: str, media_type: str) -> Callable[[], Response]:
    # A closure, because FastAPI would expose the arguments of a `partial` as query parameters.
    def get_asset() -> Response:
        return Response(read_asset(name), media_type=media_type)

    return get_asset
