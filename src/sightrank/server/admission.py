"""Admission control: checks a request's origin, API key and size, and bounds the queue, before any route runs."""

import hmac
import ipaddress
import logging
import time
from http import HTTPStatus
from urllib.parse import urlsplit

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sightrank.server import request_bodies
from sightrank.server.error_responses import build_error_response
from sightrank.web import ASSET_MEDIA_TYPES

API_KEY_VARIABLE = "SIGHTRANK_API_KEY"
# These paths serve no user data, so they need no API key.
_PUBLIC_PATHS = frozenset({"/", "/health", "/docs", "/openapi.json", *(f"/{name}" for name in ASSET_MEDIA_TYPES)})
_UPLOAD_PATH = "/v1/files"  # the only route whose body is not JSON

logger = logging.getLogger(__name__)


def is_loopback(host: str) -> bool:
    """Return whether `host` is "localhost" or a loopback IP address."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class AdmissionMiddleware:
    """ASGI middleware that rejects requests early, and records every request in the Prometheus `registry`."""

    def __init__(self, app: ASGIApp, api_key: str | None, max_queue_size: int, registry: CollectorRegistry) -> None:
        self._app = app
        self._api_key = api_key
        self._max_queue_size = max_queue_size
        self._queue_size = 0  # POST requests that are waiting or running
        self._body_reader = request_bodies.BodyReader(max_queue_size * request_bodies.MAX_BODY_BYTES)

        self._request_counter = Counter("sightrank_requests", "Requests.", ["route", "status"], registry=registry)
        self._latency_histogram = Histogram(
            "sightrank_request_seconds", "Time to answer.", ["route"], registry=registry
        )
        queue_gauge = Gauge("sightrank_queue", "Requests waiting or running.", registry=registry)
        queue_gauge.set_function(lambda: self._queue_size)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        start_time = time.monotonic()
        status_code = HTTPStatus.INTERNAL_SERVER_ERROR.value  # if the application raises before it responds

        async def send_and_record_status(message: Message) -> None:
            nonlocal status_code
            status_code = message.get("status", status_code)
            await send(message)

        try:
            await self._dispatch_request(scope, receive, send_and_record_status)
        finally:
            self._record_request(scope, status_code, time.monotonic() - start_time)

    @property
    def _is_queue_full(self) -> bool:
        return self._queue_size >= self._max_queue_size

    async def _dispatch_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        rejection = self._check_access(headers, scope["path"]) or self._check_capacity(headers, scope["method"])
        if rejection is not None:
            await rejection(scope, receive, send)
        elif scope["method"] == "POST":
            await self._enqueue_request(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _check_access(self, headers: Headers, path: str) -> JSONResponse | None:
        """Return an error response if the client may not use `path`."""
        if _is_cross_origin(headers, path):
            return build_error_response(HTTPStatus.FORBIDDEN, "Pages from another origin can't use this server.")

        if self._api_key:
            if path not in _PUBLIC_PATHS and not _has_bearer_token(headers, self._api_key):
                return build_error_response(HTTPStatus.UNAUTHORIZED, "Send the API key as a bearer token.")
        # DNS rebinding: another site can resolve its name to 127.0.0.1, which passes the origin check.
        elif not is_loopback(_parse_host_name(headers)):
            message = f"Without {API_KEY_VARIABLE}, this server accepts only localhost as the Host header."
            return build_error_response(HTTPStatus.FORBIDDEN, message)
        return None

    def _check_capacity(self, headers: Headers, method: str) -> JSONResponse | None:
        """Return an error response if the declared body is too large, or the queue is full."""
        content_length = headers.get("content-length", "")
        if content_length.isdecimal() and int(content_length) > request_bodies.MAX_BODY_BYTES:
            return build_error_response(HTTPStatus.CONTENT_TOO_LARGE, request_bodies.TOO_LARGE_MESSAGE, "LimitError")
        if method == "POST" and self._is_queue_full:
            return _build_overload_response()
        return None

    async def _enqueue_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Read the body, and only then count the request in the queue, so that a slow client occupies no slot."""
        try:
            # A list, so that this frame drops its reference once the application has received the body.
            pending_bodies = [await self._body_reader.read_body(receive, is_json=scope["path"] != _UPLOAD_PATH)]
        except HTTPException as error:
            error_type = "LimitError" if error.status_code == HTTPStatus.CONTENT_TOO_LARGE else "InputError"
            await build_error_response(error.status_code, error.detail, error_type)(scope, receive, send)
            return

        if self._is_queue_full:
            await _build_overload_response()(scope, receive, send)
            return

        async def replay_body() -> Message:
            if pending_bodies:
                return {"type": "http.request", "body": pending_bodies.pop()}
            return await receive()

        self._queue_size += 1
        try:
            await self._app(scope, replay_body, send)
        finally:
            self._queue_size -= 1

    def _record_request(self, scope: Scope, status_code: int, seconds: float) -> None:
        # The route's template, never the requested path, which may contain user content.
        route = getattr(scope.get("route"), "path", "other")
        self._request_counter.labels(route, status_code).inc()
        self._latency_histogram.labels(route).observe(seconds)
        logger.debug("Route %s responded with status %d in %.3f s.", route, status_code, seconds)


def _build_overload_response() -> JSONResponse:
    return build_error_response(HTTPStatus.TOO_MANY_REQUESTS, "The queue is full. Try again shortly.", "Overloaded")


def _is_cross_origin(headers: Headers, path: str) -> bool:
    # The request for an image that another site embeds has no Origin header.
    if headers.get("sec-fetch-site") in ("cross-site", "same-site") and path not in _PUBLIC_PATHS:
        return True
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2] != headers.get("host", "")


def _has_bearer_token(headers: Headers, api_key: str) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(token.encode("latin-1"), api_key.encode())


def _parse_host_name(headers: Headers) -> str:
    """Return the Host header without its port, or "" if it is malformed."""
    try:
        return urlsplit(f"//{headers.get('host', '')}").hostname or ""
    except ValueError:
        return ""
