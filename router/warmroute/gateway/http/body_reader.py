"""Reading request bodies within the limits on size, memory and patience."""

import asyncio

from aiohttp import web
from aiohttp.http import HttpProcessingError

from warmroute.errors import Fault, RequestError
from warmroute.gateway.http.context import RequestContext
from warmroute.settings import ServerSettings

_SLOWEST_BYTES_PER_S = 64 << 10  # what a sender earns in time beyond client_timeout_s


class BodyReader:
    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.held_bytes = 0  # a body is kept until its reply ends, for retries

    async def read(self, visit: RequestContext) -> bytes:
        """The body, decompressed. It counts against the router's memory until `release`."""
        http = visit.http
        self._check_size(http.content_length or 0)
        if http.headers.get("expect", "").lower() == "100-continue" and http.transport is not None:
            http.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        pieces = []
        try:
            while not http.content.at_eof():
                piece = http.content.read_nowait() or await self._next_piece(visit)
                pieces.append(piece)
                self.hold(visit, len(piece))
        except (web.RequestPayloadError, HttpProcessingError):
            raise RequestError("The request body is cut short, or is not in its content-encoding.") from None
        return b"".join(pieces)

    def release(self, visit: RequestContext) -> None:
        self.held_bytes -= visit.body_bytes

    async def _next_piece(self, visit: RequestContext) -> bytes:
        patience_s = self.settings.client_timeout_s
        # Neither a silence nor a trickle may hold a connection for ever.
        deadline_s = visit.started_s + patience_s + visit.body_bytes / _SLOWEST_BYTES_PER_S
        try:
            async with asyncio.timeout(min(patience_s, deadline_s - visit.now_s())):
                return await visit.http.content.readany()
        except TimeoutError:
            message = f"The request body arrived too slowly (the limit is {patience_s:g} s)."
            raise RequestError(message, Fault.SLOW_SENDER) from None

    def hold(self, visit: RequestContext, size_bytes: int) -> None:
        visit.body_bytes += size_bytes
        self.held_bytes += size_bytes
        self._check_size(visit.body_bytes)
        if self.held_bytes > self.settings.max_pending_mib << 20:
            message = f"The router holds its limit of {self.settings.max_pending_mib} MiB of open requests."
            raise RequestError(message, Fault.OVERLOADED, retry_after_s=2)

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > self.settings.max_body_mib << 20:
            message = f"The request body is larger than the limit of {self.settings.max_body_mib} MiB."
            raise RequestError(message, Fault.TOO_LARGE)
