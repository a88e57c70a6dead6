"""Converts exceptions to HTTP responses, and documents the status codes."""

from functools import partial
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from sightrank import errors
from sightrank._util.scheduling import OperationCancelledError
from sightrank.server import schema
from sightrank.text.normalization import replace_surrogates

CLIENT_CLOSED_REQUEST = 499  # nginx's status code; no client receives it, but the metrics count it

STATUS_DESCRIPTIONS = {
    400: "Invalid input. The message names the cause.",
    401: "No valid API key.",
    403: "A cross-origin request, or a host name other than localhost on a server without an API key.",
    404: "No such page is served.",
    408: "The body took over 120 seconds to arrive.",
    410: "A handle or an uploaded file is no longer stored. Send it again.",
    413: "Over a limit: 32 MiB of body, 250,000 JSON values, 1,000 documents or pages, or the cache's capacity.",
    422: "A malformed body or parameter.",
    429: "The queue is full. Retry after Retry-After seconds.",
    502: "The model server failed.",
}
OPENAPI_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    status_code: {"model": schema.Problem, "description": description}
    for status_code, description in STATUS_DESCRIPTIONS.items()
}


class NoSuchPageError(errors.SightrankError):
    """A unit that was never served, or whose file has changed."""


_STATUS_CODES: dict[type[Exception], int] = {
    errors.LimitError: HTTPStatus.CONTENT_TOO_LARGE,
    errors.HandleError: HTTPStatus.GONE,
    NoSuchPageError: HTTPStatus.NOT_FOUND,
    errors.InputError: HTTPStatus.BAD_REQUEST,
    errors.ServerError: HTTPStatus.BAD_GATEWAY,
    errors.UnreadableError: HTTPStatus.BAD_GATEWAY,
    errors.SightrankError: HTTPStatus.INTERNAL_SERVER_ERROR,
    OperationCancelledError: CLIENT_CLOSED_REQUEST,
}
_HEADERS_BY_STATUS: dict[int, dict[str, str]] = {
    HTTPStatus.TOO_MANY_REQUESTS: {"Retry-After": "1"},
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
}


def build_error_response(status_code: int, message: str, error_type: str = "InputError") -> JSONResponse:
    """Build a response whose body is a `schema.Problem`."""
    body = replace_surrogates({"message": message, "detail": message, "type": error_type})
    return JSONResponse(body, int(status_code), _HEADERS_BY_STATUS.get(status_code))


def add_exception_handlers(app: FastAPI) -> None:
    """Make `app` respond to sightrank's, Starlette's and pydantic's errors with a `schema.Problem`."""
    for error_class, status_code in _STATUS_CODES.items():
        app.add_exception_handler(error_class, partial(_handle_sightrank_error, status_code))
    app.exception_handler(HTTPException)(_handle_http_exception)
    app.exception_handler(RequestValidationError)(_handle_validation_error)


async def _handle_sightrank_error(status_code: int, _: Request, error: Exception) -> JSONResponse:
    return build_error_response(status_code, str(error), type(error).__name__)


async def _handle_http_exception(_: Request, error: HTTPException) -> JSONResponse:
    response = build_error_response(error.status_code, error.detail)
    response.headers.update(error.headers or {})
    return response


async def _handle_validation_error(_: Request, error: RequestValidationError) -> JSONResponse:
    """Report the first invalid field. FastAPI's default response echoes the input, which may be megabytes of image."""
    first_error = error.errors()[0]
    # The location starts with the part of the request, such as "body".
    field_path = [str(key) for key in first_error["loc"][1:] if key not in schema.UNION_TAGS]
    if first_error["type"] == "json_invalid" or not field_path:
        message = "The body must be a JSON object, sent as application/json."
        return build_error_response(HTTPStatus.UNPROCESSABLE_CONTENT, message)

    is_over_limit = first_error["type"].endswith("too_long")
    status_code = HTTPStatus.CONTENT_TOO_LARGE if is_over_limit else HTTPStatus.UNPROCESSABLE_CONTENT
    return build_error_response(status_code, f"{_format_field_path(field_path)}: {first_error['msg']}.")


def _format_field_path(field_path: list[str]) -> str:
    if field_path[0] == "documents" and len(field_path) > 1:
        return f"document {', '.join(field_path[1:])}"
    return ".".join(field_path)
