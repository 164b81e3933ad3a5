"""The router's own small requests to one worker. Clients' requests do not pass through here."""

import asyncio
import os
import ssl
from typing import TypeVar

import msgspec

from warmroute.fleet.client.address import Address
from warmroute.fleet.client.connection import Connection, ConnectionPool
from warmroute.request import JsonObject

_T = TypeVar("_T")

_MAX_REPLY_BYTES = 32 << 20
_QUOTED_CHARACTERS = 240


class ProbeError(Exception):
    """The worker gave no usable answer. The message says so in words fit for the operator."""


class ProbeTimeoutError(ProbeError):
    pass


class Answer(msgspec.Struct, frozen=True):
    path: str
    status: int
    body: bytes

    @property
    def is_refusal(self) -> bool:
        """Whether asking again would be pointless, unlike after a fault or an overload."""
        return (300 <= self.status < 500 and self.status not in (408, 429)) or self.status == 501

    def decode(self, shape: type[_T]) -> _T:
        if self.status != 200:
            raise ProbeError(self.describe())
        try:
            return msgspec.json.decode(self.body, type=shape)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ProbeError(f"{self.path} did not answer as vLLM does: {one_line(str(error))}") from None

    def describe(self) -> str:
        if self.status in (401, 403):
            # Its body is left out: a server may quote the key that it refuses.
            return (
                f"{self.path} answered {self.status}: the worker's key is missing or wrong (--worker-api-key)"
            )
        try:
            detail = str(msgspec.json.decode(self.body)["error"]["message"])
        except (ValueError, LookupError, TypeError, RecursionError):
            detail = self.body[:_QUOTED_CHARACTERS].decode(errors="replace")
        return f"{self.path} answered {self.status}" + (f": {one_line(detail)}" if detail.strip() else "")


class _Reading:
    """Collects one reply from a connection."""

    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self.status: asyncio.Future[int] = asyncio.Future()
        self._byte_count = 0

    def on_body(self, status: int, data: bytes) -> None:
        self.pieces.append(data)
        self._byte_count += len(data)
        if self._byte_count > _MAX_REPLY_BYTES:
            self.on_end(0)

    def on_end(self, status: int) -> None:
        if not self.status.done():
            self.status.set_result(status)


class Prober:
    def __init__(self, address: Address, authorization: str | None) -> None:
        self.address = address
        self.authorization = authorization
        self.lost_connections = 0  # kept-alive connections that had to be replaced
        self._was_reused = False
        self._pool = ConnectionPool(address)

    def close(self) -> None:
        self._pool.close()

    async def ask(
        self,
        path: str,
        body: JsonObject | None = None,
        *,
        headers: dict[str, str] | None = None,
        timeout_s: float | None = 10.0,
    ) -> Answer:
        """GETs the path, or POSTs the body to it."""
        content = b"" if body is None else msgspec.json.encode(body)
        if self.authorization:
            headers = {**(headers or {}), "authorization": self.authorization}
        head = self._pool.head(path, headers or {}, len(content))
        if body is None:
            head = b"GET" + head.removeprefix(b"POST")
        try:
            async with asyncio.timeout(timeout_s):
                if (idle := self._pool.take_idle()) and (answer := await _send(idle, path, head, content)):
                    self._was_reused = True
                    return answer
                if answer := await _send(await self._connect(), path, head, content):
                    return answer
        except TimeoutError:
            raise ProbeTimeoutError(f"{path} did not answer in time") from None
        except OSError as error:
            raise ProbeError(f"cannot connect: {_cause(error)}") from None
        raise ProbeError(f"{path} broke off, or its answer is not HTTP or has no end")

    async def _connect(self) -> Connection:
        # A server that never keeps a connection has not lost one.
        self.lost_connections += self._was_reused
        self._was_reused = False
        return await self._pool.connect()


async def _send(connection: Connection, path: str, head: bytes, content: bytes) -> Answer | None:
    reading = _Reading()
    connection.send(head, [content], reading)
    try:
        status = await reading.status
    finally:
        connection.leave(reading, linger=False)
    return Answer(path, status, b"".join(reading.pieces)) if status else None


def one_line(text: str) -> str:
    """A worker's text, made safe for a log or a terminal."""
    return "".join(c if c.isprintable() else " " for c in text[:_QUOTED_CHARACTERS]).strip()


def _cause(error: OSError) -> str:
    if isinstance(error, ssl.SSLError):
        return one_line(f"TLS failed ({error})")
    return os.strerror(error.errno) if error.errno and error.errno > 0 else one_line(str(error))
