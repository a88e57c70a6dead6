"""Assembles the HTTP application from its middleware, handlers and routers."""

import asyncio
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager
from functools import partial

import prometheus_client
import uvicorn
from fastapi import FastAPI

import sightrank
from sightrank._util.disk import StrPath
from sightrank.documents.access import FileFilter
from sightrank.reranker import Reranker
from sightrank.search.watcher import Watcher
from sightrank.server.admission import AdmissionMiddleware
from sightrank.server.error_responses import add_exception_handlers
from sightrank.server.header_timeout import HeaderTimeoutProtocol
from sightrank.server.rerank_handler import RerankHandler
from sightrank.server.routes import monitoring, pages, rerank, search
from sightrank.server.scheduler import RoundRobinScheduler
from sightrank.server.search_handler import SearchHandler
from sightrank.server.workers import WorkerPools

_MAX_BATCH_SHARING_REQUESTS = 3  # three short lists fill a batch


def create_app(
    reranker: Reranker,
    max_queue_size: int,
    api_key: str | None = None,
    allowed_hosts: Collection[str] = (),
    paths: Sequence[StrPath] = (),
    file_filter: FileFilter | None = None,
    *,
    stores_documents: bool = False,
) -> FastAPI:
    """Create the ASGI application.

    Args:
        reranker: Serves every request.
        max_queue_size: The maximum number of POST requests that are waiting or running. Others get status 429.
        api_key: The bearer token that clients must send. Without one, only loopback host names are accepted.
        allowed_hosts: The hosts, as HOST or HOST:PORT, from which the URLs in documents may be fetched.
        paths: The files and directories to index and search.
        file_filter: Selects the files in `paths`.
        stores_documents: Whether the rerank and prepare routes store clients' documents in the reranker's `cache_dir`.

    Returns:
        The application. It indexes `paths` in the background between its startup and its shutdown.

    Raises:
        InputError: One of `paths` doesn't exist.
        ServerError: The reranker's model server is unreachable.
    """
    components = reranker.components
    scheduler = RoundRobinScheduler(_select_concurrency(reranker, max_queue_size))
    watcher = None
    if paths:
        watcher = Watcher(components.index_manager, components.search_service, paths, file_filter or FileFilter())

    lowercase_hosts = [host.lower() for host in allowed_hosts]
    search_handler = SearchHandler(components, watcher, scheduler, lowercase_hosts)
    rerank_handler = RerankHandler(reranker, scheduler, lowercase_hosts, stores_documents=stores_documents)
    workers = WorkerPools(max_queue_size)
    registry = prometheus_client.CollectorRegistry()
    prometheus_client.ProcessCollector(registry=registry)

    app = FastAPI(
        title="sightrank",
        version=sightrank.__version__,
        docs_url=None,  # FastAPI's documentation pages load scripts from a CDN
        redoc_url=None,
        lifespan=partial(_run_watcher, watcher, scheduler) if watcher else None,
    )
    app.add_middleware(AdmissionMiddleware, api_key=api_key, max_queue_size=max_queue_size, registry=registry)
    app.include_router(search.create_router(search_handler, workers))
    app.include_router(rerank.create_router(rerank_handler, workers))
    app.include_router(monitoring.create_router(reranker, workers, registry))
    app.include_router(pages.create_router(requires_api_key=bool(api_key)))
    add_exception_handlers(app)
    return app


def create_server(app: FastAPI) -> uvicorn.Server:
    """Create a uvicorn server for `app`. It has no access log, since a client may put content in a URL."""
    config = uvicorn.Config(app, http=HeaderTimeoutProtocol, log_level="warning", access_log=False)
    return uvicorn.Server(config)


def _select_concurrency(reranker: Reranker, max_queue_size: int) -> int:
    """Return the number of requests that may run the models at once."""
    if not reranker.is_local:
        return max_queue_size  # the model server schedules them
    if reranker.components.ranker.capabilities.shares_batches:
        return _MAX_BATCH_SHARING_REQUESTS
    return 1


@asynccontextmanager
async def _run_watcher(watcher: Watcher, scheduler: RoundRobinScheduler, _: FastAPI) -> AsyncIterator[None]:
    watcher.start(scheduler.schedule_request)
    yield
    await asyncio.to_thread(watcher.stop)
