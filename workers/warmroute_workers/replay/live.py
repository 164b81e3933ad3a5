"""Replays a workload in real time against OpenAI-compatible endpoints."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

from warmroute.errors import SetupError
from warmroute_workers.replay.rivals import Rival
from warmroute_workers.replay.summary import Summary, Timing, summarize
from warmroute_workers.replay.text import prompt_text
from warmroute_workers.replay.workload import Conversation, TracePrefix, Turn, first_starts

_RETRIED_STATUSES = (429, 503, 529)
_ATTEMPTS = 5
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=900)


class Endpoint(Struct, kw_only=True):
    """One URL, or several with the rule that chooses among them."""

    urls: Sequence[str]
    rule: Rival | None = None
    block_tokens: int = 512  # of the rule's own index
    model: str | None = None
    api_key: str | None = None
    chat: bool = True


class _Details(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int
    completion_tokens: int = 0
    prompt_tokens_details: _Details | None = None


class _Event(Struct):
    choices: list[msgspec.Raw] | None = None
    usage: _Usage | None = None
    error: Any = None


class _Failure(Exception):
    pass


class LiveReplay:
    def __init__(self, endpoint: Endpoint, on_answer: Callable[[], None]) -> None:
        self.errors: list[str] = []
        self.reports_cached_tokens = False
        self._endpoint = endpoint
        self._roots = [url.rstrip("/").removesuffix("/v1") + "/v1" for url in endpoint.urls]
        self._on_answer = on_answer
        self._run = secrets.token_hex(8)
        self._timings: list[Timing] = []
        self._refusals = 0

    async def run(
        self, conversations: Sequence[Conversation], speed: float, concurrency: int | None
    ) -> Summary:
        key = self._endpoint.api_key
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
        async with aiohttp.ClientSession(connector=connector, headers=headers, timeout=_TIMEOUT) as session:
            self._session = session
            self._model = self._endpoint.model or await self._first_model()
            unstarted, started_at = deque(conversations), time.monotonic()
            async with asyncio.TaskGroup() as tasks:
                for start_s in first_starts(conversations, speed, concurrency):
                    await asyncio.sleep(started_at + start_s - time.monotonic())
                    tasks.create_task(self._converse(unstarted, go_on=concurrency is not None))
        if not self._timings:
            raise SetupError(f"No request was answered. The first error: {self.errors[0]}")
        duration_s = time.monotonic() - started_at
        return summarize(
            self._timings, duration_s, refusals=self._refusals, failures=len(self.errors), simulated=False
        )

    async def _first_model(self) -> str:
        url = f"{self._roots[0]}/models"
        try:
            async with self._session.get(url, raise_for_status=True) as response:
                return str((await response.json(content_type=None))["data"][0]["id"])
        except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
            raise SetupError(f"Cannot read a model's name from {url}: {error}") from None

    async def _converse(self, unstarted: deque[Conversation], *, go_on: bool) -> None:
        while unstarted:
            await self._take_turns(unstarted.popleft().turns, 0.0)
            if not go_on:
                return

    async def _take_turns(self, turns: Sequence[Turn], delay_s: float) -> None:
        for number, turn in enumerate(turns):
            await asyncio.sleep(turn.pause_s if number else delay_s)
            try:
                self._timings.append(await self._ask(turn))
            except (_Failure, aiohttp.ClientError, TimeoutError, ValueError) as error:
                self.errors.append(str(error) or type(error).__name__)
            self._on_answer()
            await asyncio.gather(*(self._take_turns(each.turns, each.start_s) for each in turn.subagents))

    async def _ask(self, turn: Turn) -> Timing:
        rule = self._endpoint.rule
        if rule is None:
            return await self._send(turn, self._roots[0], lambda: None)
        placement = rule.place(TracePrefix(turn).keys(self._endpoint.block_tokens), turn.prompt_tokens)
        try:
            return await self._send(turn, self._roots[placement.worker], lambda: rule.first_token(placement))
        finally:
            rule.first_token(placement)
            rule.finish(placement)

    async def _send(self, turn: Turn, root: str, on_first_token: Callable[[], None]) -> Timing:
        text, chat = prompt_text(turn, self._run), self._endpoint.chat
        body = {
            "model": self._model,
            **({"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}),
            "max_tokens": turn.output_tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        url, sent_at = f"{root}/chat/completions" if chat else f"{root}/completions", time.monotonic()
        for _ in range(_ATTEMPTS):
            async with self._session.post(url, json=body) as response:
                if response.status == 200:
                    return await self._read(response, turn, sent_at, on_first_token)
                reason = f"HTTP {response.status}: {' '.join((await response.text()).split())[:300]}"
            if response.status not in _RETRIED_STATUSES:
                break
            self._refusals += 1
            retry_after = response.headers.get("Retry-After", "")
            await asyncio.sleep(min(int(retry_after), 60) if retry_after.isdecimal() else 1)
        raise _Failure(reason)

    async def _read(
        self, response: aiohttp.ClientResponse, turn: Turn, sent_at: float, on_first_token: Callable[[], None]
    ) -> Timing:
        ttft_s, usage = None, _Usage(turn.prompt_tokens, turn.output_tokens)
        async for line in response.content:
            if not line.startswith(b"data:"):
                continue
            if (payload := line[5:].strip()) == b"[DONE]":
                break
            event = msgspec.json.decode(payload, type=_Event)
            if event.error is not None:
                raise _Failure(f"The stream ended in an error: {str(event.error)[:300]}")
            if event.choices and ttft_s is None:
                ttft_s = time.monotonic() - sent_at
                on_first_token()
            usage = event.usage or usage
        else:
            raise _Failure("The stream ended without [DONE].")
        if ttft_s is None:
            raise _Failure("The stream had no tokens.")
        cached_tokens = (usage.prompt_tokens_details or _Details()).cached_tokens
        self.reports_cached_tokens |= cached_tokens is not None
        e2e_s = time.monotonic() - sent_at
        return Timing(usage.prompt_tokens, cached_tokens or 0, usage.completion_tokens, ttft_s, e2e_s)
