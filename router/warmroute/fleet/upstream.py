"""One OpenAI-compatible endpoint: the requests to it, and its health."""

import asyncio
import email.utils
import math
import time
from collections.abc import Mapping
from urllib.parse import parse_qs, urlsplit

import aiohttp

from warmroute.errors import RequestError, SetupError
from warmroute.fleet.client.address import parse_address
from warmroute.fleet.client.failures import FailureKind, WorkerError, broken
from warmroute.fleet.client.proxy import proxy_for
from warmroute.fleet.engines.openai.engine import Body, Sender
from warmroute.fleet.upstream_reader import UpstreamReader
from warmroute.request import JsonObject

_CONNECT_S = 5.0
_LONGEST_PAUSE_S = 600.0  # after its first token, a hosted model may still think in silence
_DEFAULT_WAIT_S = 2.0  # after a refusal that names no wait
_LONGEST_WAIT_S = 10.0  # a longer Retry-After often holds only for requests as large as the refused one
_LONGEST_BACK_OFF_S = 30.0


def open_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar())


class Upstream:
    def __init__(self, given_url: str, api_key: str | None) -> None:
        """Raises SetupError."""
        if not (api_key or "").isascii() or not (api_key or "").isprintable():
            raise SetupError("upstream_api_key: it holds a character that an HTTP header cannot carry")
        base_url, _, query = given_url.strip().partition("?")
        try:
            address = parse_address(base_url)
        except SetupError:
            address = None
        if address is None or not base_url.lower().startswith(("http://", "https://")):
            raise SetupError("upstream: each value must be a URL like https://HOST/v1")
        self.url = address.url  # without the query, which may hold a key
        self.inflight = 0
        # People paste the whole URL that Azure's portal shows.
        self._base_url = address.url.rstrip("/").removesuffix("/chat/completions").removesuffix("/embeddings")
        self._base_url += "" if urlsplit(address.url).path.strip("/") else "/v1"
        self._query = query and f"?{query}"
        self._proxy = proxy_for(address)
        self._api_key = api_key
        self._headers = {"content-type": "application/json"}
        if api_key and "api-version" in parse_qs(query):  # Azure's dated API takes a key here
            self._headers["api-key"] = api_key
        if authorization := address.authorization(api_key):
            self._headers["authorization"] = authorization
        self._limited_until: dict[Sender, float] = {}
        self._cooldown_until = -math.inf
        self._failures_in_a_row = 0
        self._timed_out: set[Sender] = set()  # who has waited in vain for a token, since it last sent one
        self._reason = ""

    def limited_for_s(self, sender: Sender) -> float:
        """The rest of the wait that the endpoint asked of this sender with a Retry-After."""
        return max(self._limited_until.get(sender, -math.inf) - time.monotonic(), 0.0)

    def forget_limits(self) -> None:
        self._limited_until, self._timed_out = {}, set()

    @property
    def is_cooling_down(self) -> bool:
        """Whether it has just failed, so that other endpoints are tried first."""
        return time.monotonic() < self._cooldown_until

    def seems_hung(self, sender: Sender) -> bool:
        """Whether to ask elsewhere first. After the cool-down, one request at a time finds out if it is back.

        Only the sender's own time-outs count, since a huge prompt can cause one.
        """
        is_tried = self.is_cooling_down or self.inflight > 0
        return sender in self._timed_out and self._failures_in_a_row > 1 and is_tried

    def describe(self) -> JsonObject:
        is_limited = any(map(self.limited_for_s, self._limited_until))
        state = "limited" if is_limited else "down" if self._failures_in_a_row else "ready"
        reason = "" if state == "ready" else self._reason
        return {"url": self.url, "state": state, "reason": reason, "inflight": self.inflight}

    async def run(
        self, session: aiohttp.ClientSession, sent: Body, reply: UpstreamReader, first_token_s: float
    ) -> None:
        """Reads a complete reply, which may lack its usage. A failure counts against the endpoint."""
        self.inflight += 1
        try:
            await self._post(session, sent, reply, first_token_s)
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
        self._timed_out.clear()

    async def _post(
        self, session: aiohttp.ClientSession, sent: Body, reply: UpstreamReader, first_token_s: float
    ) -> None:
        url = self._base_url + sent.request.route.removeprefix("/v1") + self._query
        timeout = aiohttp.ClientTimeout(
            sock_connect=_CONNECT_S, sock_read=max(_LONGEST_PAUSE_S, first_token_s)
        )
        first_token = asyncio.timeout(first_token_s)  # comment lines and empty events do not put it off
        try:
            # A redirect could take the prompt and the key to a host that the operator never named.
            async with (
                first_token,
                session.post(
                    url,
                    data=sent.content,
                    headers=self._headers,
                    proxy=self._proxy,
                    allow_redirects=False,
                    timeout=timeout,
                ) as response,
            ):
                reply.on_content_type(response.content_type)
                async for data in response.content.iter_any():
                    reply.on_body(response.status, data)
                    if reply.outcome.done():
                        break
                    if first_token.when() is not None and reply.normalizer.estimated_tokens:
                        first_token.reschedule(None)
                        self._timed_out.clear()
                reply.on_end(response.status)
        except (aiohttp.ClientProxyConnectionError, aiohttp.ClientHttpProxyError):
            raise WorkerError(FailureKind.UNREACHABLE, "cannot be reached through the proxy") from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            cause = "TLS failed" if isinstance(error, aiohttp.ClientSSLError) else "no connection"
            raise WorkerError(FailureKind.UNREACHABLE, f"cannot be reached ({cause})") from None
        except (aiohttp.ClientError, TimeoutError):
            if first_token.expired():
                self._timed_out.add(sent.sender)
                raise WorkerError(FailureKind.UNREACHABLE, f"sent no token in {first_token_s:g} s") from None
            raise broken("broke off its reply") from None
        if failure := reply.outcome.result():
            if (
                isinstance(failure, WorkerError)
                and failure.kind is FailureKind.BUSY
                and response.status != 200
            ):
                self._limit(sent.sender, _retry_after_s(response.headers))
            raise failure

    def _limit(self, sender: Sender, wait_s: float) -> None:
        now_s = time.monotonic()
        waiting = {each: until_s for each, until_s in self._limited_until.items() if until_s > now_s}
        self._limited_until = waiting | {sender: now_s + wait_s}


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
