"""One OpenAI-compatible endpoint: the requests to it, and how long it must be left alone."""

import email.utils
import math
import time
from collections.abc import Callable, Mapping
from urllib.parse import urlsplit

import aiohttp
import msgspec

from warmroute.errors import RequestError, SetupError
from warmroute.fleet.client.address import parse_address
from warmroute.fleet.client.failures import FailureKind, WorkerError
from warmroute.fleet.engines.openai import StreamReader, classify_error, path_of
from warmroute.fleet.exchange import Events
from warmroute.reply import WorkerUsage
from warmroute.request import JsonObject, Request, WorkerRoute

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=5, sock_read=600)  # a hosted model may think in silence
_MAX_REPLY_BYTES = 512 << 20
_DEFAULT_WAIT_S = 2.0  # after a refusal that names no wait
_LONGEST_WAIT_S = 3600.0
_LONGEST_BACK_OFF_S = 30.0


class _WholeReply(msgspec.Struct):
    usage: WorkerUsage | None = None
    error: object = None
    message: object = None
    detail: object = None


def open_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), timeout=_TIMEOUT, cookie_jar=aiohttp.DummyCookieJar()
    )


class Upstream:
    def __init__(self, given_url: str, api_key: str | None) -> None:
        """Raises SetupError."""
        if not (api_key or "").isascii() or not (api_key or "").isprintable():
            raise SetupError("upstream_api_key: it holds a character that an HTTP header cannot carry")
        if not given_url.strip().lower().startswith(("http://", "https://")):
            raise SetupError("upstream: each value must be a URL like https://HOST/v1")
        address = parse_address(given_url)
        self.url = address.url
        self.inflight = 0
        self._base_url = address.url.rstrip("/") + ("" if urlsplit(address.url).path.strip("/") else "/v1")
        self._api_key = api_key
        self._headers = {"content-type": "application/json"}
        if authorization := address.authorization(api_key):
            self._headers["authorization"] = authorization
        self._limited_until = self._doubted_until = -math.inf
        self._failures_in_a_row = 0
        self._reason = ""

    def limited_for_s(self) -> float:
        """How much longer it has asked to be left alone."""
        return max(self._limited_until - time.monotonic(), 0.0)

    @property
    def is_doubted(self) -> bool:
        """It has just failed, so others are tried first."""
        return time.monotonic() < self._doubted_until

    def describe(self) -> JsonObject:
        state = "limited" if self.limited_for_s() else "down" if self._failures_in_a_row else "ready"
        reason = "" if state == "ready" else self._reason
        return {"url": self.url, "state": state, "reason": reason, "inflight": self.inflight}

    async def run(
        self,
        session: aiohttp.ClientSession,
        request: Request,
        body: bytes,
        on_events: Callable[[Events], None] | None,
    ) -> tuple[WorkerUsage | None, bytes]:
        """The usage, if it tells any, and the reply if it came whole."""
        self.inflight += 1
        try:
            outcome = await self._post(session, request, body, on_events)
        except RequestError as error:
            if self._api_key:
                error.message = error.message.replace(self._api_key, "[upstream_api_key]")
            raise
        except WorkerError as error:
            self._reason = error.reason
            if error.kind is not FailureKind.BUSY:
                self._failures_in_a_row += 1
                back_off_s = min(2.0 ** min(self._failures_in_a_row, 8), _LONGEST_BACK_OFF_S)
                self._doubted_until = time.monotonic() + back_off_s
            raise
        finally:
            self.inflight -= 1
        self._failures_in_a_row, self._doubted_until = 0, -math.inf
        return outcome

    async def _post(
        self,
        session: aiohttp.ClientSession,
        request: Request,
        body: bytes,
        on_events: Callable[[Events], None] | None,
    ) -> tuple[WorkerUsage | None, bytes]:
        url = self._base_url + path_of(request.route)
        try:
            # A redirect could take the prompt and the key to a host that the operator never named.
            async with session.post(url, data=body, headers=self._headers, allow_redirects=False) as response:
                is_whole_chat = (
                    request.route is WorkerRoute.CHAT and response.content_type == "application/json"
                )
                if response.status == 200 and on_events and not is_whole_chat:
                    return await _read_stream(response, request.choice_count, on_events), b""
                return await self._read_whole(response)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            cause = "TLS failed" if isinstance(error, aiohttp.ClientSSLError) else "no connection"
            raise WorkerError(FailureKind.UNREACHABLE, f"cannot be reached ({cause})") from None
        except (aiohttp.ClientError, TimeoutError):
            raise WorkerError(FailureKind.BROKEN, "broke off its reply") from None

    async def _read_whole(self, response: aiohttp.ClientResponse) -> tuple[WorkerUsage | None, bytes]:
        content = bytearray()
        async for data in response.content.iter_any():
            content += data
            _check_size(content)
        try:
            reply = msgspec.json.decode(content, type=_WholeReply)
        except (ValueError, RecursionError, msgspec.DecodeError):
            reply = _WholeReply()
        if response.status == 200 and not reply.error:
            return reply.usage, bytes(content)
        status = 500 if response.status == 200 else response.status
        failure = classify_error(status, reply.error or reply.message or reply.detail)
        if isinstance(failure, WorkerError) and failure.kind is FailureKind.BUSY:
            self._limited_until = max(self._limited_until, time.monotonic() + _asked_wait_s(response.headers))
        raise failure


async def _read_stream(
    response: aiohttp.ClientResponse, choice_count: int, on_events: Callable[[Events], None]
) -> WorkerUsage | None:
    reader, pending = StreamReader(choice_count), bytearray()
    async for data in response.content.iter_any():
        whole, newline, rest = data.rpartition(b"\n")
        if newline:
            for line in bytes(pending + whole).split(b"\n"):
                if event := reader.read(line):
                    on_events([event])
            pending.clear()
        pending += rest
        _check_size(pending)
        if reader.is_done:
            break
    if event := reader.read(bytes(pending)):
        on_events([event])
    if reader.unfinished:
        raise WorkerError(FailureKind.BROKEN, "ended its stream before the reply was finished")
    return reader.usage


def _check_size(content: bytearray) -> None:
    if len(content) > _MAX_REPLY_BYTES:
        raise WorkerError(FailureKind.BROKEN, "sent an endless reply")


def _asked_wait_s(headers: Mapping[str, str]) -> float:
    asked = headers.get("Retry-After", "")
    try:
        if milliseconds := headers.get("Retry-After-Ms"):
            wait_s = float(milliseconds) / 1000
        else:
            is_date = asked[:1].isalpha()
            wait_s = (
                email.utils.parsedate_to_datetime(asked).timestamp() - time.time()
                if is_date
                else float(asked)
            )
    except ValueError:
        return _DEFAULT_WAIT_S
    return min(wait_s, _LONGEST_WAIT_S) if wait_s >= 0 else _DEFAULT_WAIT_S
