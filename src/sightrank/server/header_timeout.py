"""A timeout for a request's headers, which uvicorn would wait for indefinitely."""

import asyncio
from typing import override

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

_HEADER_TIMEOUT_SECONDS = 10


class HeaderTimeoutProtocol(H11Protocol):
    """Closes a connection whose headers don't arrive in time. It extends h11's protocol, which bounds their size."""

    _header_timer: asyncio.TimerHandle | None = None

    @override
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._update_header_timer()

    @override
    def handle_events(self) -> None:
        super().handle_events()
        self._update_header_timer()

    def _update_header_timer(self) -> None:
        is_awaiting_headers = self.conn.their_state is h11.IDLE
        if is_awaiting_headers and self._header_timer is None:
            self._header_timer = self.loop.call_later(_HEADER_TIMEOUT_SECONDS, self.transport.close)
        elif not is_awaiting_headers and self._header_timer is not None:
            self._header_timer.cancel()
            self._header_timer = None
