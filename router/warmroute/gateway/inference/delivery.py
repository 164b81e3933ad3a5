"""A reply on its way to the client: a stream as it comes, or the same events folded into one body."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from aiohttp import web

from warmroute.api.dialect import ParsedRequest, ReplyContext
from warmroute.errors import RequestError
from warmroute.fleet.reply_reader import Events
from warmroute.gateway.context import RequestContext
from warmroute.gateway.http.streaming import EventStream, send_whole
from warmroute.reply import Usage
from warmroute.settings import ServerSettings


class Stream(Protocol):
    """Where a stream's bytes go. `EventStream` is the one for HTTP."""

    is_open: bool

    def open(self) -> None: ...
    def write(self, data: bytes) -> None: ...
    async def end(self, data: bytes) -> web.StreamResponse: ...
    def close(self) -> None: ...


# It is given the makers of the stream's first bytes and of a keep-alive.
OpenStream = Callable[[Callable[[], bytes], Callable[[], bytes]], Stream]


class Delivery:
    def __init__(
        self,
        ctx: RequestContext,
        parsed: ParsedRequest,
        context: ReplyContext,
        settings: ServerSettings,
        open_stream: OpenStream | None = None,
    ) -> None:
        self._ctx = ctx
        self._parsed = parsed
        self._context = context
        self._settings = settings
        self._encoder = parsed.encoder(context)
        self._stream: Stream | None = None
        if parsed.request.stream:
            open_stream = open_stream or partial(EventStream, ctx, settings)
            self._stream = open_stream(self._encoder.start, self._encoder.keep_alive)
        else:
            self._encoder.start()

    @property
    def has_begun(self) -> bool:
        """Whether the client has a status, after which a failure can only be told in the stream."""
        return self._stream is not None and self._stream.is_open

    def feed(self, events: Events, first_index: int) -> None:
        stream, feed = self._stream, self._encoder.feed
        if stream is not None and not stream.is_open:
            stream.open()
        if len(events) == 1:  # as nearly always, and a comprehension costs a frame
            data = feed(*events[0], first_index)
        else:
            data = b"".join([feed(payload, chunk, first_index) for payload, chunk in events])
        if stream is not None:
            stream.write(data)

    def start_over(self) -> None:
        """Forget a whole reply's events, none of which the client has seen."""
        self._encoder = self._parsed.encoder(self._context)
        self._encoder.start()

    def resume(self) -> None:
        self._encoder.resumed()

    def finish(self, usage: Usage) -> bytes:
        """The last bytes, for `send`."""
        return self._encoder.finish(usage)

    def fail(self, error: RequestError) -> bytes:
        return self._encoder.fail(error)

    async def send(self, last_bytes: bytes) -> web.StreamResponse:
        if self._stream is not None:
            return await self._stream.end(last_bytes)
        return await send_whole(self._ctx, last_bytes, self._settings.client_timeout_s)

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
