"""A WebSocket's frames: counted on their way in, and queued, with keep-alives, on their way out."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping

import msgspec
from aiohttp import WSMsgType, web

from warmroute import repairs
from warmroute.api.dialect import Encoder
from warmroute.gateway.reply_stream import ReplyStream
from warmroute.settings import ServerSettings

_MAX_UNSENT_BYTES = 32 << 20


class ArrivalMeter(asyncio.Protocol):
    """Counts bytes as they arrive, since aiohttp buffers a whole frame before it hands it on."""

    def __init__(self, inner: asyncio.Protocol, admit: Callable[[int], bool]) -> None:
        self._inner = inner
        self._admit = admit

    def data_received(self, data: bytes) -> None:
        if self._admit(len(data)):
            self._inner.data_received(data)

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._inner.connection_lost(exc)

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()


class FrameQueue:
    """`add` never waits, so a worker's socket callback can call it."""

    def __init__(self, socket: web.WebSocketResponse, timeout_s: float) -> None:
        self.socket = socket
        self._timeout_s = timeout_s
        self._frames: asyncio.Queue[bytes | None] = asyncio.Queue()  # None: frames were dropped from here on
        self._unsent_bytes = 0
        self._is_quiet = True  # no frame was sent since `ping_for_ever` last looked

    def add(self, frame: bytes) -> None:
        self._frames.put_nowait(frame if self._unsent_bytes <= _MAX_UNSENT_BYTES else None)
        self._unsent_bytes += len(frame)

    async def flush(self) -> None:
        await self._frames.join()

    async def send_for_ever(self) -> None:
        """Raises ConnectionError once the client has left, or is too far behind."""
        with contextlib.suppress(TimeoutError):
            while (frame := await self._frames.get()) is not None:
                async with asyncio.timeout(self._timeout_s):
                    await self.socket.send_frame(frame, WSMsgType.TEXT)
                self._unsent_bytes -= len(frame)
                self._is_quiet = False
                self._frames.task_done()
        raise ConnectionResetError

    async def ping_for_ever(self, interval_s: float) -> None:
        """Between turns nothing else is sent, and a proxy would drop the connection."""
        while True:
            self._is_quiet = True
            await asyncio.sleep(interval_s / 2)
            if self._is_quiet:
                await self.socket.ping()


class FrameStream(ReplyStream):
    """One reply's server-sent events, each as a frame."""

    def __init__(
        self,
        queue: FrameQueue,
        settings: ServerSettings,
        opening: bytes,
        headers: Mapping[str, str],
        encoder: Encoder,
    ) -> None:
        """`opening` starts each event's JSON object. `headers` are those that an HTTP reply would have."""
        super().__init__(encoder, settings.keep_alive_interval_s)
        self._queue = queue
        self._opening = opening
        self._headers = headers

    def open(self) -> None:
        """A turn has no headers of its own, so its opening events name the repairs."""
        usual = self._opening
        if told := {name: self._headers[name] for name in repairs.HEADERS if name in self._headers}:
            self._opening += b'"headers":%b,' % msgspec.json.encode(told)
        super().open()
        self._opening = usual

    def write(self, data: bytes) -> None:
        for event in data.split(b"\n\n")[:-1]:
            self._queue.add(self._opening + event.partition(b"\ndata: {")[2])
            self._is_quiet = False

    async def end(self, data: bytes) -> web.StreamResponse:
        self.write(data)
        await self._queue.flush()
        return self._queue.socket
