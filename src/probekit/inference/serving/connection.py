"""A connection that is closed if a request's headers are late. uvicorn's own would wait for them for ever."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

_HEADER_SECONDS = 10


class Connection(H11Protocol):
    _closing: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_request()

    def on_response_complete(self) -> None:
        self._await_request()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._closing:
            self._closing.cancel()
        super().connection_lost(exc)

    def _await_request(self) -> None:
        if self._closing:
            self._closing.cancel()
        self._closing = self.loop.call_later(_HEADER_SECONDS, self._close_if_waiting, self.cycle)

    def _close_if_waiting(self, last: object) -> None:
        if self.cycle is last:  # uvicorn begins another when it has a request's headers
            self.transport.close()
