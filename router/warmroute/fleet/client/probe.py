"""The router's own small requests to one worker. Clients' requests do not pass through here."""

import asyncio
import os
import ssl
from typing import TypeVar

import msgspec

from warmroute.fleet.client.address import Address
from warmroute.fleet.client.connection import Connection, ConnectionPool
from warmroute.fleet.client.failures import is_out_of_resources
from warmroute.request import JsonObject

_T = TypeVar("_T")

_MAX_REPLY_BYTES = 32 << 20
_QUOTED_CHARACTERS = 240


class ProbeError(Exception):
    """The worker gave no usable answer. The message says so in words fit for the operator."""


class ProbeTimeoutError(ProbeError):
    pass


class RouterOverloadedError(ProbeError):
    """The probe never left the router, so it says nothing about the worker."""


class UncheckableError(Exception):
    """The worker lacks or refuses the route that a comparison needs."""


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
            raise ProbeError(
                f"{self.path} did not answer as a model server does: {one_line(str(error))}"
            ) from None

    def decode_if_possible(self, shape: type[_T]) -> _T | None:
        try:
            return self.decode(shape)
        except ProbeError:
            return None

    def describe(self) -> str:
        if self.status in (401, 403):
            # Its body is left out: a server may quote the key that it refuses.
            return (
                f"{self.path} answered {self.status}: the worker's key is missing or wrong (--worker-api-key)"
            )
        try:
            reply = msgspec.json.decode(self.body)
            detail = str(reply.get("error", reply)["message"])
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError, msgspec.DecodeError):
            detail = self.body[:_QUOTED_CHARACTERS].decode(errors="replace")
        return f"{self.path} answered {self.status}" + (f": {one_line(detail)}" if detail.strip() else "")


class _Reply:
    def __init__(self, path: str) -> None:
        self.body = bytearray()
        self.status: asyncio.Future[int] = asyncio.Future()
        self._path = path

    def on_body(self, status: int, data: bytes) -> None:
        self.body += data
        if len(self.body) > _MAX_REPLY_BYTES and not self.status.done():
            self.status.set_exception(ProbeError(f"the answer to {self._path} has no end"))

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
        head = self._pool.head(path, headers or {}, len(content), "POST" if content else "GET")
        try:
            async with asyncio.timeout(timeout_s):
                if idle := self._pool.take_idle():
                    self._was_reused = True
                    if answer := await _send(idle, path, head, content):
                        return answer
                # If there was an idle connection, the worker closed it just as we used it.
                if answer := await _send(await self._connect(), path, head, content):
                    return answer
        except TimeoutError:
            raise ProbeTimeoutError(f"{path} did not answer in time") from None
        raise _broke_off(path)

    async def _connect(self) -> Connection:
        # A new connection after a reused one means that it was lost. Some servers never keep one open.
        self.lost_connections += self._was_reused
        self._was_reused = False
        try:
            return await self._pool.connect()
        except TimeoutError:
            raise
        except OSError as error:
            if is_out_of_resources(error):
                raise RouterOverloadedError(f"the router cannot open a connection: {_cause(error)}") from None
            raise ProbeError(f"cannot connect: {_cause(error)}") from None


async def _send(connection: Connection, path: str, head: bytes, content: bytes) -> Answer | None:
    """None if the connection closed before any answer."""
    reply = _Reply(path)
    connection.send(head, [content], reply)
    try:
        status = await reply.status
    finally:
        connection.leave(reply, linger=False)
    if connection.has_broken_off:
        raise _broke_off(path)
    return Answer(path, status, bytes(reply.body)) if status else None


def _broke_off(path: str) -> ProbeError:
    return ProbeError(f"{path} broke off, or its answer is not HTTP")


def one_line(text: str) -> str:
    """A worker's text, made safe for a log or a terminal."""
    return "".join(c if c.isprintable() else " " for c in text[:_QUOTED_CHARACTERS]).strip()


def _cause(error: OSError) -> str:
    if isinstance(error, ssl.SSLError):
        return one_line(f"TLS failed ({error})")
    return os.strerror(error.errno) if error.errno and error.errno > 0 else one_line(str(error))
