"""A streamed reply, over HTTP or a WebSocket: when it opens, and its keep-alives."""

import asyncio
from abc import ABC, abstractmethod

from aiohttp import web

from warmroute.api.dialect import Encoder


class ReplyStream(ABC):
    """It opens with the first token or keep-alive. Until then, a failure can still get its own status."""

    def __init__(self, encoder: Encoder, keep_alive_interval_s: float) -> None:
        self.encoder = encoder
        self.head = b""  # its first events, which have the reply's id
        self.is_open = False
        self.is_stopped = False
        self.has_tokens = False  # from then on no other model can take it over
        self._keep_alive_count = 0
        self._is_quiet = False  # nothing was written since the last tick; `write` clears it
        self._tick_s = keep_alive_interval_s / 2
        self._timer = asyncio.get_running_loop().call_later(self._tick_s, self._tick)

    def open(self) -> None:
        self.is_open = True
        self.head = self.encoder.start()
        self.write(self.head)

    def switch_to(self, encoder: Encoder) -> None:
        """Hands the stream to a fallback model's encoder.

        The encoder repeats what was sent, unseen, so that its event numbers go on from there.
        """
        self.encoder = encoder
        if self.is_open:
            encoder.start()
            for _ in range(self._keep_alive_count):
                encoder.keep_alive()

    @abstractmethod
    def write(self, data: bytes) -> None:
        """Call `open` first. This never waits, so a worker's socket callback can call it."""

    @abstractmethod
    async def end(self, data: bytes) -> web.StreamResponse:
        """Writes the last bytes, and waits until they are sent."""

    def stop(self) -> None:
        """Ends the keep-alives, once no more tokens can come."""
        self.is_stopped = True
        self._timer.cancel()

    def _tick(self) -> None:
        if self._is_quiet:
            if not self.is_open:
                self.open()
            self.write(self.encoder.keep_alive())
            self._keep_alive_count += 1
        self._is_quiet = True
        self._timer = asyncio.get_running_loop().call_later(self._tick_s, self._tick)
