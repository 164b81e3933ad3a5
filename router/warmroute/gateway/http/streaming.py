"""The way out to a client: late headers, keep-alives, and an end to clients that stop reading."""

import asyncio
from collections.abc import Callable

from aiohttp import HttpVersion11, web

from warmroute.gateway.context import RequestContext
from warmroute.settings import ServerSettings

_MAX_UNREAD_BYTES = 32 << 20
_CHECK_EVERY_BYTES = 1 << 20
_NEVER_WAITS_BYTES = 32 << 10  # below aiohttp's high-water mark
_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


async def send_whole(ctx: RequestContext, body: bytes, patience_s: float) -> web.StreamResponse:
    response = web.Response(body=body, headers=ctx.reply_headers, content_type="application/json")
    if len(body) > _NEVER_WAITS_BYTES:
        await response.prepare(ctx.http)
        await _end_reply(ctx, response, b"", patience_s)
    return response


class EventStream:
    """Headers go out with the first write, so that an early failure still gets its own status."""

    def __init__(
        self,
        ctx: RequestContext,
        settings: ServerSettings,
        start: Callable[[], bytes],
        keep_alive: Callable[[], bytes],
    ) -> None:
        self.is_open = False
        self._ctx = ctx
        self._settings = settings
        self._start = start
        self._keep_alive = keep_alive
        self._opening: asyncio.Task[web.StreamResponse] | None = None
        self._early: list[bytes] = []
        self._transport: asyncio.Transport | None = None
        self._is_chunked = ctx.http.version >= HttpVersion11
        self._written_bytes = 0
        self._next_check_bytes = _CHECK_EVERY_BYTES
        self._bytes_at_tick = 0
        self._is_quiet = False
        self._last_read = (0, ctx.now_s())  # how many bytes the client had taken, and when
        self._timer = self._next_tick()

    def open(self) -> None:
        if not self.is_open:
            self.is_open = True
            self._early.append(self._start())
            self._opening = asyncio.create_task(self._send_headers())

    def write(self, data: bytes) -> None:
        """Call `open` first. This never waits, so a worker's socket callback can call it."""
        transport = self._transport
        if transport is None:
            self._early.append(data)
        elif data and not transport.is_closing():
            # StreamResponse.write is a coroutine, and a task's wake-up for each token is most of its cost.
            framed = b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked else data
            transport.write(framed)
            self._written_bytes += len(framed)
            if self._written_bytes > self._next_check_bytes:
                self._check_reader()

    async def end(self, data: bytes) -> web.StreamResponse:
        assert self._opening is not None
        response = await self._opening
        await _end_reply(self._ctx, response, data, self._settings.client_timeout_s)
        return response

    def close(self) -> None:
        self._timer.cancel()

    async def _send_headers(self) -> web.StreamResponse:
        response = web.StreamResponse(headers=self._ctx.reply_headers | _STREAM_HEADERS)
        try:
            await response.prepare(self._ctx.http)
        except ConnectionError:
            return response  # the client has left, and aiohttp is cancelling the handler
        self._transport = self._ctx.http.transport
        early, self._early = self._early, []
        self.write(b"".join(early))
        return response

    def _next_tick(self) -> asyncio.TimerHandle:
        interval_s = min(self._settings.keep_alive_interval_s, self._settings.client_timeout_s) / 2
        return asyncio.get_running_loop().call_later(interval_s, self._tick)

    def _tick(self) -> None:
        was_quiet = self._is_quiet or self.is_open
        self._is_quiet = self._written_bytes == self._bytes_at_tick
        if self._is_quiet and was_quiet:
            self.open()
            self.write(self._keep_alive())
        self._bytes_at_tick = self._written_bytes
        self._check_reader()
        self._timer = self._next_tick()

    def _check_reader(self) -> None:
        """The worker is never slowed for a client, so what the client leaves unread must be bounded."""
        self._next_check_bytes = self._written_bytes + _CHECK_EVERY_BYTES
        if self._transport is None or self._transport.is_closing():
            return
        unread_bytes, now_s = self._transport.get_write_buffer_size(), self._ctx.now_s()
        read_bytes = self._written_bytes - unread_bytes
        if read_bytes > self._last_read[0] or not unread_bytes:
            self._last_read = (read_bytes, now_s)
        if unread_bytes > _MAX_UNREAD_BYTES or now_s - self._last_read[1] > self._settings.client_timeout_s:
            self._transport.abort()


class _ReaderWatch:
    """Aborts the connection of a client that has stopped reading the end of its reply."""

    def __init__(self, transport: asyncio.Transport, interval_s: float) -> None:
        self._transport = transport
        self._interval_s = interval_s
        self._check_later(float("inf"))

    def _check_later(self, unread_bytes: float) -> None:
        self.timer = asyncio.get_running_loop().call_later(self._interval_s, self._check, unread_bytes)

    def _check(self, unread_before_bytes: float) -> None:
        unread_bytes = self._transport.get_write_buffer_size()
        if unread_bytes >= unread_before_bytes:
            self._transport.abort()
        else:
            self._check_later(unread_bytes)


async def _end_reply(
    ctx: RequestContext, response: web.StreamResponse, data: bytes, patience_s: float
) -> None:
    if ctx.http.transport is None:
        raise ConnectionResetError
    watch = _ReaderWatch(ctx.http.transport, patience_s / 2)
    try:
        await response.write_eof(data)
    finally:
        watch.timer.cancel()
