"""Reads request bodies, within limits on their time, size and number of JSON values."""

import asyncio
from http import HTTPStatus

from starlette.exceptions import HTTPException
from starlette.types import Receive

from sightrank.server.error_responses import CLIENT_CLOSED_REQUEST

MAX_BODY_BYTES = 32 * 2**20
TOO_LARGE_MESSAGE = (
    f"The body is over the limit of {MAX_BODY_BYTES:,} bytes. Prepare documents in batches, and send their handles."
)
# A parsed value takes 20 times its bytes, and parsing blocks the event loop.
_MAX_JSON_VALUES = 250_000
_BODY_TIMEOUT_SECONDS = 120


class BodyReader:
    """Buffers bodies in memory. If the incomplete ones exceed `max_total_bytes`, the oldest time out at once."""

    def __init__(self, max_total_bytes: int) -> None:
        self._max_total_bytes = max_total_bytes
        self._buffers_by_timeout: dict[asyncio.Timeout, bytearray] = {}  # oldest first

    async def read_body(self, receive: Receive, *, is_json: bool) -> bytes:
        """Receive a complete body.

        Raises:
            HTTPException: The body is over a limit, or the client disconnected.
        """
        buffer = bytearray()
        timeout = asyncio.timeout(_BODY_TIMEOUT_SECONDS)
        try:
            async with timeout:
                self._buffers_by_timeout[timeout] = buffer
                await self._fill_buffer(receive, buffer, timeout)
        except TimeoutError:
            message = f"The body arrived too slowly. The timeout is at most {_BODY_TIMEOUT_SECONDS} seconds."
            raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, message) from None
        finally:
            self._buffers_by_timeout.pop(timeout, None)

        body = bytes(buffer)
        if is_json:
            _check_json_value_count(body)
        return body

    async def _fill_buffer(self, receive: Receive, buffer: bytearray, timeout: asyncio.Timeout) -> None:
        has_more_body = True
        while has_more_body:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise HTTPException(CLIENT_CLOSED_REQUEST, "The client disconnected.")

            buffer.extend(message.get("body", b""))
            has_more_body = message.get("more_body", False)
            if len(buffer) > MAX_BODY_BYTES:
                raise HTTPException(HTTPStatus.CONTENT_TOO_LARGE, TOO_LARGE_MESSAGE)
            self._evict_oldest_buffers(timeout)

    def _evict_oldest_buffers(self, current_timeout: asyncio.Timeout) -> None:
        """Expire the timeouts of other requests until the buffers fit in `max_total_bytes`."""
        excess_bytes = sum(map(len, self._buffers_by_timeout.values())) - self._max_total_bytes
        if excess_bytes <= 0:
            return

        for timeout, buffer in list(self._buffers_by_timeout.items()):
            if not buffer or timeout is current_timeout or timeout.expired():
                continue
            del self._buffers_by_timeout[timeout]
            timeout.reschedule(0)
            excess_bytes -= len(buffer)
            if excess_bytes <= 0:
                return


def _check_json_value_count(body: bytes) -> None:
    """Bound the number of JSON values without parsing: each follows a delimiter that is outside any string."""
    if b"\0" in body:  # UTF-16, in which a quote's byte is also part of other characters
        raise HTTPException(HTTPStatus.UNPROCESSABLE_CONTENT, "The body must be JSON in UTF-8.")
    if _count_delimiters(body) <= _MAX_JSON_VALUES:
        return

    # Without escaped backslashes and quotes, the segments between quotes alternate: outside a string, inside one.
    max_quote_count = 2 * _MAX_JSON_VALUES
    segments = body.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', max_quote_count)
    exceeds_string_limit = len(segments) > max_quote_count
    if exceeds_string_limit or _count_delimiters(b"".join(segments[::2])) > _MAX_JSON_VALUES:
        message = f"The body has more than {_MAX_JSON_VALUES:,} JSON keys and values, which is the limit."
        raise HTTPException(HTTPStatus.CONTENT_TOO_LARGE, message)


def _count_delimiters(data: bytes) -> int:
    """Count the commas, colons and opening brackets."""
    return len(data) - len(data.translate(None, b",:[{"))
