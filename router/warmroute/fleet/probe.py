"""The router's own small requests to one worker. Clients' requests do not pass through here."""

import os
from typing import Any, TypeVar

import aiohttp
import msgspec

from warmroute.fleet.address import Address
from warmroute.request import JsonObject

_T = TypeVar("_T")

_MAX_REPLY_BYTES = 32 << 20
_KEEP_ALIVE_S = 4.0  # vLLM closes an idle connection after 5 s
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


class Prober:
    def __init__(self, address: Address, authorization: str | None) -> None:
        self.address = address
        self.authorization = authorization
        self.lost_connections = 0  # kept-alive connections that had to be replaced
        self._was_reused = False
        trace = aiohttp.TraceConfig()
        trace.on_connection_reuseconn.append(self._note_reuse)
        trace.on_connection_create_end.append(self._note_connect)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(keepalive_timeout=_KEEP_ALIVE_S, use_dns_cache=False),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Host": address.host_header, "Accept-Encoding": "identity"},
            trace_configs=[trace],
        )

    async def close(self) -> None:
        await self._session.close()

    async def ask(
        self,
        path: str,
        body: JsonObject | None = None,
        *,
        headers: dict[str, str] | None = None,
        timeout_s: float | None = 10.0,
    ) -> Answer:
        """GETs the path, or POSTs the body to it."""
        try:
            try:
                return await self._ask(path, body, headers or {}, timeout_s)
            except aiohttp.ClientConnectorError:
                raise
            except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
                return await self._ask(path, body, headers or {}, timeout_s)  # the socket may have been stale
        except TimeoutError:
            raise ProbeTimeoutError(f"{path} did not answer in time") from None
        except aiohttp.ClientConnectorError as error:
            raise ProbeError(f"cannot connect: {_cause(error)}") from None
        except (aiohttp.ClientError, OSError) as error:
            raise ProbeError(f"{path} broke off or is not HTTP ({type(error).__name__})") from None

    async def _ask(
        self, path: str, body: JsonObject | None, headers: dict[str, str], timeout_s: float | None
    ) -> Answer:
        if self.authorization:
            headers = {**headers, "Authorization": self.authorization}
        async with self._session.request(
            "GET" if body is None else "POST",
            self.address.base_url + path,
            json=body,
            headers=headers,
            allow_redirects=False,
            server_hostname=self.address.server_name if self.address.tls else None,
            timeout=aiohttp.ClientTimeout(total=timeout_s),
        ) as response:
            received = bytearray()
            while piece := await response.content.readany():
                received += piece
                if len(received) > _MAX_REPLY_BYTES:
                    raise ProbeError(f"{path} answered with more than {_MAX_REPLY_BYTES >> 20} MiB")
            return Answer(path, response.status, bytes(received))

    async def _note_reuse(self, *_: Any) -> None:
        self._was_reused = True

    async def _note_connect(self, *_: Any) -> None:
        # A server that never keeps a connection has not lost one.
        self.lost_connections += self._was_reused
        self._was_reused = False


def one_line(text: str) -> str:
    """A worker's text, made safe for a log or a terminal."""
    return "".join(c if c.isprintable() else " " for c in text[:_QUOTED_CHARACTERS]).strip()


def _cause(error: aiohttp.ClientConnectorError) -> str:
    if isinstance(error, aiohttp.ClientSSLError):
        return one_line(f"TLS failed ({error.__cause__})")
    number = error.os_error.errno or 0
    return os.strerror(number) if number > 0 else one_line(str(error.os_error))
