"""Reading request bodies within the limits on size, memory and time."""

import asyncio
import time

from aiohttp import web
from aiohttp.http import HttpProcessingError

from warmroute.errors import Fault, RequestError
from warmroute.gateway.context import RequestContext
from warmroute.gateway.http.allowance import Allowance
from warmroute.gateway.http.decompression import Decompressor
from warmroute.settings import ServerSettings

_SLOWEST_BYTES_PER_S = 64 << 10  # a body may take client_timeout_s, plus its time at this rate
_SLOW_TO_JOIN_BYTES = 4 << 20
_BYTES_PER_VALUE = 64  # the memory of a decoded empty dict or short string


class BodyReader:
    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.memory = Allowance()  # in bytes: a body is kept until its reply ends, for retries
        self._value_bytes: dict[RequestContext, int] = {}  # what decoding added to a body's size

    async def read(self, ctx: RequestContext) -> bytes:
        """The body, decompressed. It counts against the router's memory until `release`."""
        http = ctx.http
        self._check_size(http.content_length or 0)
        encoding = http.headers.get("content-encoding", "")
        decompressor = None if encoding.lower() in ("", "identity") else Decompressor(encoding)
        if http.headers.get("expect", "").lower() == "100-continue" and http.transport is not None:
            http.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        pieces, sent_bytes = [], 0
        try:
            while not http.content.at_eof():
                sent = http.content.read_nowait() or await self._next_piece(ctx)
                self._check_size(sent_bytes := sent_bytes + len(sent))
                for piece in decompressor.feed(sent) if decompressor else (sent,):
                    pieces.append(piece)
                    self.hold(ctx, len(piece))
                    if decompressor:
                        await asyncio.sleep(0)
        except (web.RequestPayloadError, HttpProcessingError):
            raise RequestError("The request body is cut short.") from None
        if decompressor:
            decompressor.finish()
        if ctx.body_bytes > _SLOW_TO_JOIN_BYTES:
            return await asyncio.to_thread(b"".join, pieces)  # a big join releases the GIL
        return b"".join(pieces)

    def release(self, ctx: RequestContext) -> None:
        if size_bytes := ctx.body_bytes + self._value_bytes.pop(ctx, 0):
            self.memory.add(ctx.record.tenant or "", -size_bytes)

    async def _next_piece(self, ctx: RequestContext) -> bytes:
        timeout_s = self.settings.client_timeout_s
        # Neither a silence nor a trickle may hold a connection for ever.
        deadline_s = ctx.started_s + timeout_s + ctx.body_bytes / _SLOWEST_BYTES_PER_S
        try:
            async with asyncio.timeout(min(timeout_s, deadline_s - time.monotonic())):
                return await ctx.http.content.readany()
        except TimeoutError:
            message = f"The request body arrived too slowly (the limit is {timeout_s:g} s)."
            raise RequestError(message, Fault.SLOW_SENDER) from None

    def hold(self, ctx: RequestContext, size_bytes: int) -> None:
        """Counts more bytes as part of the request's body, and refuses it if a limit is passed."""
        ctx.body_bytes += size_bytes
        self.memory.add(ctx.record.tenant or "", size_bytes)
        self._check_size(ctx.body_bytes)
        self._check_memory(ctx)

    def hold_values(self, ctx: RequestContext, value_count: int) -> None:
        """Counts a body of many small JSON values by what they take in memory, and not by their text."""
        added_bytes = value_count * _BYTES_PER_VALUE - ctx.body_bytes - self._value_bytes.get(ctx, 0)
        if added_bytes > 0:
            self._value_bytes[ctx] = self._value_bytes.get(ctx, 0) + added_bytes
            self.memory.add(ctx.record.tenant or "", added_bytes)
            # A request that is the only one in memory is let through, since a retry could not help it.
            if self.memory.total > value_count * _BYTES_PER_VALUE:
                self._check_memory(ctx)

    def _check_memory(self, ctx: RequestContext) -> None:
        if self.memory.is_exceeded(ctx.record.tenant or "", self.settings.max_pending_mib << 20):
            message = f"The router holds its limit of {self.settings.max_pending_mib} MiB of open requests."
            raise RequestError(message, Fault.OVERLOADED, retry_after_s=2)

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > self.settings.max_body_mib << 20:
            message = f"The request body is larger than the limit of {self.settings.max_body_mib} MiB."
            raise RequestError(message, Fault.TOO_LARGE)
