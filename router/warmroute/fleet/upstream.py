"""One OpenAI-compatible endpoint: the requests to it, and its health."""

import email.utils
import math
import time
from collections.abc import Iterable, Mapping
from urllib.parse import urlsplit

import aiohttp

from warmroute.errors import RequestError, SetupError
from warmroute.fleet.client.address import parse_address
from warmroute.fleet.client.failures import FailureKind, WorkerError
from warmroute.fleet.engines.openai import OpenAiEngine, StreamNormalizer, path_of
from warmroute.fleet.reply_reader import Events, OnEvents, ReplyReader, as_events, broken
from warmroute.request import JsonObject, Request, WorkerRoute

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=5, sock_read=600)  # a hosted model may think in silence
_DEFAULT_WAIT_S = 2.0  # after a refusal that names no wait
_LONGEST_WAIT_S = 3600.0
_LONGEST_BACK_OFF_S = 30.0


class UpstreamReader(ReplyReader):
    """Endpoints differ in how they stream, so each line is first rewritten as a worker would send it."""

    def __init__(self, engine: OpenAiEngine, choice_count: int, on_events: OnEvents | None) -> None:
        super().__init__(engine, choice_count, on_events)
        self._normalizer = StreamNormalizer()

    def _read_lines(self, lines: Iterable[bytes], events: Events) -> bool:
        return super()._read_lines(self._normalizer.normalize(lines), events)


def open_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), timeout=_TIMEOUT, cookie_jar=aiohttp.DummyCookieJar()
    )


class Upstream:
    def __init__(self, given_url: str, api_key: str | None, engine: OpenAiEngine) -> None:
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
        self._engine = engine
        self._headers = {"content-type": "application/json"}
        if authorization := address.authorization(api_key):
            self._headers["authorization"] = authorization
        self._limited_until = self._cooldown_until = -math.inf
        self._failures_in_a_row = 0
        self._reason = ""

    def limited_for_s(self) -> float:
        """The rest of the wait that the endpoint asked for with a Retry-After."""
        return max(self._limited_until - time.monotonic(), 0.0)

    @property
    def is_cooling_down(self) -> bool:
        """Whether it has just failed, so that other endpoints are tried first."""
        return time.monotonic() < self._cooldown_until

    def describe(self) -> JsonObject:
        state = "limited" if self.limited_for_s() else "down" if self._failures_in_a_row else "ready"
        reason = "" if state == "ready" else self._reason
        return {"url": self.url, "state": state, "reason": reason, "inflight": self.inflight}

    async def run(
        self, session: aiohttp.ClientSession, request: Request, body: bytes, on_events: OnEvents | None
    ) -> ReplyReader:
        """Returns a complete reply, which may lack its usage. A failure counts against the endpoint."""
        self.inflight += 1
        try:
            reply = await self._post(session, request, body, on_events)
        except RequestError as error:
            if self._api_key:
                error.message = error.message.replace(self._api_key, "[upstream_api_key]")
            raise
        except WorkerError as error:
            self._reason = error.reason
            if error.kind is not FailureKind.BUSY:
                self._failures_in_a_row += 1
                back_off_s = min(2.0 ** min(self._failures_in_a_row, 8), _LONGEST_BACK_OFF_S)
                self._cooldown_until = time.monotonic() + back_off_s
            raise
        finally:
            self.inflight -= 1
        self._failures_in_a_row, self._cooldown_until = 0, -math.inf
        return reply

    async def _post(
        self, session: aiohttp.ClientSession, request: Request, body: bytes, on_events: OnEvents | None
    ) -> ReplyReader:
        url = self._base_url + path_of(request.route)
        try:
            # A redirect could take the prompt and the key to a host that the operator never named.
            async with session.post(url, data=body, headers=self._headers, allow_redirects=False) as response:
                ignores_stream = (
                    request.route is WorkerRoute.CHAT and response.content_type == "application/json"
                )
                reply = UpstreamReader(
                    self._engine, request.choice_count, None if ignores_stream else on_events
                )
                async for data in response.content.iter_any():
                    reply.on_body(response.status, data)
                    if reply.outcome.done():
                        break
                reply.on_end(response.status)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            cause = "TLS failed" if isinstance(error, aiohttp.ClientSSLError) else "no connection"
            raise WorkerError(FailureKind.UNREACHABLE, f"cannot be reached ({cause})") from None
        except (aiohttp.ClientError, TimeoutError):
            raise broken("broke off its reply") from None
        if failure := reply.outcome.result():
            if (
                isinstance(failure, WorkerError)
                and failure.kind is FailureKind.BUSY
                and response.status != 200
            ):
                self._limited_until = max(
                    self._limited_until, time.monotonic() + _retry_after_s(response.headers)
                )
            raise failure
        if ignores_stream and on_events:
            on_events(as_events(reply.body))
        return reply


def _retry_after_s(headers: Mapping[str, str]) -> float:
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
