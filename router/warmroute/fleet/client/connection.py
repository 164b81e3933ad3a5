"""Keep-alive HTTP/1.1 connections to a worker.

Bytes are pushed to a receiver straight from the socket's callback. aiohttp's client wakes a task for
each chunk, which alone costs more than the Rust routers spend on one.
"""

import asyncio
import ssl
from collections.abc import Sequence
from typing import Protocol, cast

import httptools

from warmroute.fleet.client.address import Address

CONNECT_TIMEOUT_S = 5.0
MAX_IDLE_S = 4.0  # vLLM closes an idle connection after 5 s


class Receiver(Protocol):
    def on_body(self, status: int, data: bytes) -> None: ...

    def on_end(self, status: int) -> None:
        """The reply ended or its connection did. The status is 0 if none came."""


class Connection(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self, idle: dict["Connection", float]) -> None:
        self.is_reused = False
        self.has_broken_off = False  # a reply was not HTTP, or ended before the end that it had promised
        self._idle = idle
        self._receiver: Receiver | None = None
        self._status = 0
        self._is_complete = False
        self._is_reusable = False
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append  # the parser calls this, and runs no Python code for it
        self._parser = httptools.HttpResponseParser(self)

    def send(self, head: bytes, body: Sequence[bytes | memoryview], receiver: Receiver) -> None:
        self._receiver, self._status, self._is_complete = receiver, 0, False
        if self._transport.is_closing():
            self._end()
        else:
            self._transport.writelines([head, *body])

    def leave(self, receiver: Receiver, *, linger: bool) -> None:
        """Stops a reply by closing, which makes vLLM abort. `linger` first gives it time to end by itself."""
        if self._receiver is not receiver:
            return
        if linger:
            asyncio.get_running_loop().call_later(MAX_IDLE_S, lambda: self.leave(receiver, linger=False))
        else:
            self._receiver = None
            self.close()

    def close(self) -> None:
        self._idle.pop(self, None)
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        receiver = self._receiver
        if receiver is None:
            return self.close()
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._is_complete, self._is_reusable, self.has_broken_off = True, False, True
        if self._pieces:
            body = b"".join(self._pieces)
            self._pieces.clear()
            receiver.on_body(self._status, body)
        if self._is_complete and self._receiver is receiver:
            if self._is_reusable:
                self.is_reused = True
                self._idle[self] = asyncio.get_running_loop().time()
            else:
                self.close()
            self._end()
        return None

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle.pop(self, None)
        self.has_broken_off |= bool(self._status and not self._is_complete and self._is_reusable)
        del self._parser  # it refers back to us, and the cycle would wait for the garbage collector
        self._end()

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()
        self._is_reusable = self._parser.should_keep_alive()  # not if only closing can end the reply

    def on_message_complete(self) -> None:
        self._is_complete = self._status >= 200

    def _end(self) -> None:
        receiver, self._receiver = self._receiver, None
        if receiver is not None:
            receiver.on_end(self._status)


class ConnectionPool:
    """The connections to one worker. Their number has no cap: the scheduler decides what runs."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._tls = ssl.create_default_context() if address.tls else None
        self._headers = f"host: {address.host_header}\r\ncontent-type: application/json\r\n"
        self._idle: dict[Connection, float] = {}  # when each became idle; the newest is last

    def head(self, path: str, headers: dict[str, str], body_bytes: int, method: str = "POST") -> bytes:
        """The start of a request. The caller vouches that no header value holds a line break."""
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        return (
            f"{method} {self._address.path_prefix}{path} HTTP/1.1\r\n{self._headers}{lines}"
            f"content-length: {body_bytes}\r\n\r\n"
        ).encode()

    def take_idle(self) -> Connection | None:
        if self._idle:
            connection, since = self._idle.popitem()
            if asyncio.get_running_loop().time() - since < MAX_IDLE_S:
                return connection
            connection.close()
            self.close()  # the others have been idle even longer
        return None

    async def connect(self) -> Connection:
        async with asyncio.timeout(CONNECT_TIMEOUT_S):
            _, connection = await asyncio.get_running_loop().create_connection(
                lambda: Connection(self._idle),
                self._address.host,
                self._address.port,
                ssl=self._tls,
                server_hostname=self._address.server_name if self._tls else None,
            )
        return connection

    def close(self) -> None:
        for connection in list(self._idle):
            connection.close()
