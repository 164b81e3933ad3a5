"""Sending a reply over HTTP, whole or as a stream, and disconnecting a client that stops reading it."""

import asyncio
import time

from aiohttp import HttpVersion11, web

from warmroute.api.dialect import Encoder
from warmroute.gateway.context import RequestContext
from warmroute.gateway.reply_stream import ReplyStream
from warmroute.settings import ServerSettings

_MAX_UNREAD_BYTES = 32 << 20
_CHECK_EVERY_BYTES = 1 << 20
_NEVER_WAITS_BYTES = 32 << 10  # aiohttp writes a body of this size without waiting for the client
_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


async def send_whole(ctx: RequestContext, body: bytes, timeout_s: float) -> web.StreamResponse:
    response = web.Response(body=body, headers=ctx.reply_headers, content_type="application/json")
    if len(body) > _NEVER_WAITS_BYTES:
        await response.prepare(ctx.http)
        ctx.http.writer.send_headers()  # or aiohttp would copy the body, to join the two
        await _end_reply(ctx.http, response, b"", timeout_s)
    return response


class EventStream(ReplyStream):
    """Server-sent events. The headers go out when it opens."""

    def __init__(self, ctx: RequestContext, settings: ServerSettings, encoder: Encoder) -> None:
        super().__init__(encoder, min(settings.keep_alive_interval_s, settings.client_timeout_s))
        # Not the context itself, which holds this stream: a cycle would keep the request in memory.
        self._http, self._headers = ctx.http, ctx.reply_headers
        self._timeout_s = settings.client_timeout_s
        self._opening: asyncio.Task[web.StreamResponse] | None = None
        self._early: list[bytes] = []  # written before the headers have gone out
        self._transport: asyncio.Transport | None = None
        self._is_chunked = ctx.http.version >= HttpVersion11
        self._written_bytes = 0
        self._next_check_bytes = _CHECK_EVERY_BYTES
        self._last_read = (0, time.monotonic())  # how many bytes the client had taken, and when

    def open(self) -> None:
        super().open()
        self._opening = asyncio.create_task(self._send_headers())

    def write(self, data: bytes) -> None:
        transport = self._transport
        if transport is None:
            self._early.append(data)
        elif data and not transport.is_closing():
            # This writes to the transport directly. StreamResponse.write is a coroutine, and waking a task
            # for each token would be most of a stream's cost.
            framed = b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked else data
            transport.write(framed)
            self._is_quiet = False
            self._written_bytes += len(framed)
            if self._written_bytes > self._next_check_bytes:
                self._check_reader()

    async def end(self, data: bytes) -> web.StreamResponse:
        assert self._opening is not None
        response = await self._opening
        await _end_reply(self._http, response, data, self._timeout_s)
        return response

    async def _send_headers(self) -> web.StreamResponse:
        response = web.StreamResponse(headers=self._headers | _STREAM_HEADERS)
        try:
            await response.prepare(self._http)
        except ConnectionError:
            return response  # the client has left, and aiohttp is cancelling the handler
        self._transport = self._http.transport
        early, self._early = self._early, []
        self.write(b"".join(early))
        return response

    def _tick(self) -> None:
        super()._tick()
        self._check_reader()

    def _check_reader(self) -> None:
        """The worker is never slowed for a client, so what the client leaves unread must be bounded."""
        self._next_check_bytes = self._written_bytes + _CHECK_EVERY_BYTES
        if self._transport is None or self._transport.is_closing():
            return
        unread_bytes, now_s = self._transport.get_write_buffer_size(), time.monotonic()
        read_bytes = self._written_bytes - unread_bytes
        if read_bytes > self._last_read[0] or not unread_bytes:
            self._last_read = (read_bytes, now_s)
        if unread_bytes > _MAX_UNREAD_BYTES or now_s - self._last_read[1] > self._timeout_s:
            self._transport.abort()


async def _end_reply(
    http: web.BaseRequest, response: web.StreamResponse, data: bytes, timeout_s: float
) -> None:
    """Writes the last bytes, and aborts the connection if the client stops reading them."""
    if (transport := http.transport) is None:
        raise ConnectionResetError
    watch = _ReaderWatch(transport, timeout_s / 2)
    try:
        await response.write_eof(data)
    finally:
        watch.timer.cancel()


class _ReaderWatch:
    """Aborts a connection whose client has read nothing between two checks."""

    def __init__(self, transport: asyncio.Transport, interval_s: float) -> None:
        self._transport, self._interval_s = transport, interval_s
        self._check_later(float("inf"))

    def _check_later(self, unread_bytes: float) -> None:
        self.timer = asyncio.get_running_loop().call_later(self._interval_s, self._check, unread_bytes)

    def _check(self, unread_before_bytes: float) -> None:
        if (unread_bytes := self._transport.get_write_buffer_size()) >= unread_before_bytes:
            self._transport.abort()
        else:
            self._check_later(unread_bytes)
