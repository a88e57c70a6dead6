"""The HTTP client for every type of model server: pooling, concurrency limit, retries and error translation."""

import json
import logging
import os
import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

import httpx
from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from sightrank._util.forks import PerProcess
from sightrank.errors import ContextError, InputError, ServerError, SightrankError

logger = logging.getLogger(__name__)

KEY_VARIABLE = "SIGHTRANK_SERVER_KEY"

_MAX_ATTEMPTS = 4
_INITIAL_BACKOFF_SECONDS = 0.25
_MAX_JITTER_FACTOR = 1.5
_MAX_RETRY_AFTER_SECONDS = 20.0
_RETRYABLE_STATUS_CODES = (408, 429, 502, 503, 504)
_MAX_CONNECT_SECONDS = 10
_MAX_RESPONSE_BYTES = 128 * 2**20
_MAX_ERROR_DETAIL_CHARS = 400
_CONTEXT_OVERFLOW_PHRASES = (
    "maximum context length",  # vLLM
    "maximum model length",  # vLLM
    "available context size",  # llama.cpp
    "model's context length",  # SGLang
    "exceeds the maximum allowed length",  # SGLang
    "longer than the context length",  # Ollama
    "exceeds the context length",  # Ollama
)


class RefusedError(ServerError):
    """An HTTP error status from the server. Users see this class's name in `failure_type`.

    Attributes:
        status: The HTTP status code.
        retry_after_seconds: The Retry-After header, or 0 if it is absent or a date.
    """

    def __init__(self, message: str, status_code: int, retry_after: str = "") -> None:
        super().__init__(message)
        self.status = status_code
        self.retry_after_seconds = float(retry_after) if retry_after.isdigit() else 0.0


class Connection:
    """A thread-safe connection pool to one server.

    Attributes:
        url: The base URL, without "/v1".
        route: The part of the user's URL after "/v1/", such as "decide". Usually empty.
        concurrency: The maximum number of requests in flight, across all threads.
    """

    def __init__(self, url: str, concurrency: int, timeout_seconds: float) -> None:
        """Validate the settings, without connecting. Raise `InputError` if `url` or the API key is invalid."""
        base_url, _, route = f"{_parse_url(url)}/".partition("/v1/")
        self.url = base_url.rstrip("/")
        self.route = route.strip("/")
        self.concurrency = concurrency
        self._timeout_seconds = timeout_seconds
        self._api_key = _read_api_key()
        self._semaphore = PerProcess(lambda: threading.BoundedSemaphore(concurrency))
        # After a fork, two processes would read each other's responses from a shared socket.
        self._client = PerProcess(self._create_client)

    def _create_client(self) -> httpx.Client:
        return httpx.Client(
            headers={"Authorization": f"Bearer {self._api_key}"} if self._api_key else {},
            timeout=httpx.Timeout(self._timeout_seconds, connect=min(self._timeout_seconds, _MAX_CONNECT_SECONDS)),
            # An explicit transport also disables proxies from the environment, which would see users' documents.
            transport=httpx.HTTPTransport(limits=httpx.Limits(max_keepalive_connections=self.concurrency)),
        )

    def close(self) -> None:
        """Close this process's sockets."""
        self._client().close()

    @contextmanager
    def translate_parse_errors(self) -> Iterator[None]:
        """Convert the errors that parsing a malformed response raises to `ServerError`."""
        try:
            yield
        except SightrankError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, StopIteration) as error:
            raise ServerError(f"{self.url} returned a malformed response: {error!r}.") from error

    def request_json(self, path: str, body: object = None) -> Any:
        """Send a request, and retry it after a transient failure.

        Args:
            path: The route, from its leading slash.
            body: The JSON value to POST, or None to GET.

        Returns:
            The parsed JSON response.

        Raises:
            ContextError: The server reports that the prompt exceeds its context.
            RefusedError: It returns any other error status.
            ServerError: It is unreachable, times out, or returns no JSON.
        """
        content = None if body is None else json.dumps(body).encode()
        retrying = Retrying(
            stop=stop_after_attempt(_MAX_ATTEMPTS),
            wait=_compute_retry_delay,
            retry=retry_if_exception(_is_retryable),
            before_sleep=_log_retry,
            reraise=True,
        )
        try:
            return retrying(self._send_request, path, content)
        except httpx.TimeoutException as error:
            raise ServerError(f"{self.url} didn't respond within timeout={self._timeout_seconds:g} seconds.") from error
        except httpx.HTTPError as error:
            raise ServerError(f"{self.url} can't be reached: {error}.") from error

    def _send_request(self, path: str, content: bytes | None) -> Any:
        method = "POST" if content else "GET"
        headers = {"Content-Type": "application/json"} if content else {}
        url = self.url + path
        with self._semaphore(), self._client().stream(method, url, content=content, headers=headers) as response:
            response_body = self._read_body(url, response)

        if not response.is_success:
            raise self._build_status_error(url, response, response_body.decode(errors="replace"))
        try:
            return json.loads(response_body)
        except (ValueError, RecursionError) as error:
            raise ServerError(f"{url} returned a malformed response: it is not JSON.") from error

    def _read_body(self, url: str, response: httpx.Response) -> bytearray:
        deadline = time.monotonic() + self._timeout_seconds  # httpx's timeout applies to each read, not to their sum
        body = bytearray()
        for chunk in response.iter_bytes():
            body += chunk
            if time.monotonic() > deadline:
                raise httpx.ReadTimeout("The response body was incomplete at the timeout.")
            if len(body) > _MAX_RESPONSE_BYTES:
                raise ServerError(f"{url} answered with more than {_MAX_RESPONSE_BYTES:,} bytes.")
        return body

    def _build_status_error(self, url: str, response: httpx.Response, detail: str) -> SightrankError:
        if self._api_key:
            detail = detail.replace(self._api_key, "…")
        detail = " ".join(detail.split())[:_MAX_ERROR_DETAIL_CHARS]
        if any(phrase in detail for phrase in _CONTEXT_OVERFLOW_PHRASES):
            return ContextError(f"The prompt is longer than the server's context: {detail}")

        if response.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            detail = f"Set {KEY_VARIABLE} to the server's key."
        message = f"{url} answered {response.status_code} {response.reason_phrase}. {detail}"
        return RefusedError(message, response.status_code, response.headers.get("Retry-After", ""))


def _parse_url(url: str) -> httpx.URL:
    """Parse an HTTP URL without credentials or a query. The error omits `url`, which may contain a password."""
    try:
        parsed_url = httpx.URL(url)
    except httpx.InvalidURL:
        parsed_url = httpx.URL()
    if parsed_url.scheme not in ("http", "https") or not parsed_url.host or parsed_url.userinfo or parsed_url.query:
        raise InputError(f"server must be a URL such as http://127.0.0.1:8000. A key goes in {KEY_VARIABLE}.")
    return parsed_url


def _read_api_key() -> str:
    api_key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (api_key.isascii() and api_key.isprintable()):
        raise InputError(f"{KEY_VARIABLE} must be printable ASCII, because it is sent in an HTTP header.")
    return api_key


def _is_retryable(error: BaseException) -> bool:
    if isinstance(error, RefusedError):
        return error.status in _RETRYABLE_STATUS_CODES and error.retry_after_seconds <= _MAX_RETRY_AFTER_SECONDS
    # Retrying after a timeout would add load to a server that is already slow.
    return isinstance(error, httpx.HTTPError) and not isinstance(error, httpx.TimeoutException)


def _get_last_error(state: RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None


def _compute_retry_delay(state: RetryCallState) -> float:
    """Return an exponential backoff with jitter, or the server's Retry-After if that is longer."""
    backoff_seconds = wait_exponential(_INITIAL_BACKOFF_SECONDS)(state) * random.uniform(1, _MAX_JITTER_FACTOR)
    error = _get_last_error(state)
    if isinstance(error, RefusedError):
        return max(error.retry_after_seconds, backoff_seconds)
    return backoff_seconds


def _log_retry(state: RetryCallState) -> None:
    # The error's message is omitted, because a server may quote the request in it.
    error = _get_last_error(state)
    cause = f"status {error.status}" if isinstance(error, RefusedError) else type(error).__name__
    logger.debug(
        "Attempt %d of %d failed with %s. Retrying in %.2f s.",
        state.attempt_number,
        _MAX_ATTEMPTS,
        cause,
        state.upcoming_sleep,
    )
