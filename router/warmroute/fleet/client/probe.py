"""The router's own small requests to one worker. Clients' requests do not pass through here."""

import asyncio
import os
import ssl
from typing import TypeVar

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError
from yarl import URL

from warmroute.fleet.client.address import Address
from warmroute.fleet.client.connection import CONNECT_TIMEOUT_S, MAX_IDLE_S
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


class Prober:
    def __init__(self, address: Address, authorization: str | None) -> None:
        self.address = address
        self.authorization = authorization
        self.lost_connections = 0  # kept-alive connections that had to be replaced
        self._was_reused = False
        self._session: aiohttp.ClientSession | None = None

    async def aclose(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    async def ask(
        self,
        path: str,
        body: JsonObject | None = None,
        *,
        headers: dict[str, str] | None = None,
        timeout_s: float | None = 10.0,
    ) -> Answer:
        """GETs the path, or POSTs the body to it."""
        content = None if body is None else msgspec.json.encode(body)
        if self.authorization:
            headers = {**(headers or {}), "authorization": self.authorization}
        try:
            async with asyncio.timeout(timeout_s):
                try:
                    return await self._send(path, content, headers)
                except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
                    if content is None or not self._was_reused:
                        raise
                    # It closed an idle connection just as we used it. aiohttp repeats only a GET.
                    return await self._send(path, content, headers)
        except TimeoutError:
            raise ProbeTimeoutError(f"{path} did not answer in time") from None
        except aiohttp.ClientConnectorError as error:
            cause = error.__cause__ if isinstance(error.__cause__, OSError) else error
            if is_out_of_resources(cause):
                raise RouterOverloadedError(f"the router cannot open a connection: {_cause(cause)}") from None
            raise ProbeError(f"cannot connect: {_cause(cause)}") from None
        except (aiohttp.ClientError, HttpProcessingError, OSError):
            raise ProbeError(f"{path} broke off, or its answer is not HTTP") from None

    async def _send(self, path: str, content: bytes | None, headers: dict[str, str] | None) -> Answer:
        address = self.address
        self._session = self._session or self._open()
        async with self._session.request(
            "GET" if content is None else "POST",
            URL(address.base_url + path, encoded=True),
            data=content,
            headers=headers,
            allow_redirects=False,
            server_hostname=address.server_name if address.tls else None,
        ) as reply:
            body = bytearray()
            async for piece in reply.content.iter_any():
                body += piece
                if len(body) > _MAX_REPLY_BYTES:
                    raise ProbeError(f"the answer to {path} has no end")
            return Answer(path, reply.status, bytes(body))

    def _open(self) -> aiohttp.ClientSession:
        trace = aiohttp.TraceConfig()
        trace.on_connection_reuseconn.append(self._note_reuse)
        trace.on_connection_create_start.append(self._note_new_connection)
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(keepalive_timeout=MAX_IDLE_S, use_dns_cache=False),
            headers={"host": self.address.host_header, "content-type": "application/json"},
            skip_auto_headers=["accept-encoding"],
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S),
            trace_configs=[trace],
        )

    async def _note_reuse(self, *_: object) -> None:
        self._was_reused = True

    async def _note_new_connection(self, *_: object) -> None:
        # A new connection after a reused one means that it was lost. Some servers never keep one open.
        self.lost_connections += self._was_reused
        self._was_reused = False


def one_line(text: str) -> str:
    """A worker's text, made safe for a log or a terminal."""
    return "".join(c if c.isprintable() else " " for c in text[:_QUOTED_CHARACTERS]).strip()


def _cause(error: OSError) -> str:
    if isinstance(error, ssl.SSLError):
        return one_line(f"TLS failed ({error})")
    return os.strerror(error.errno) if error.errno and error.errno > 0 else one_line(str(error))
