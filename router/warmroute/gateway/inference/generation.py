"""One prompt's way to a complete reply: ask a server, ask another if that one fails, and count the cost.

A server is a worker or an upstream's endpoint. The two differ only in how one is chosen and asked, and in
whether a stream that broke can go on. `workers.py` and `upstream.py` supply those steps.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, TypeVar

from warmroute.errors import Fault, RequestError, without_frames
from warmroute.fleet.client.failures import FailureKind, WorkerError
from warmroute.gateway.context import RequestContext
from warmroute.gateway.inference.continuation import Received
from warmroute.gateway.inference.delivery import Delivery
from warmroute.gateway.inference.stream_buffer import StreamBuffer
from warmroute.gateway.record import Failure
from warmroute.reply import Usage, WorkerUsage

_Server = TypeVar("_Server")

_MAX_BROKEN_SERVERS = 2  # a request that two servers fail on may be what breaks them
_BREAKAGES = (FailureKind.BROKEN, FailureKind.WRONG_PROMPT)  # the request may be their cause
_PROMPTS_AT_ONCE = 32  # of one request's list, so that it cannot fill the queue by itself


class Generation(ABC, Generic[_Server]):
    """Without a delivery the server is asked for a whole reply, which is left in `body`."""

    _server_word: ClassVar[str]  # what error messages call a server

    def __init__(
        self, ctx: RequestContext, position: int, delivery: Delivery | None, tool_names: Sequence[str] = ()
    ) -> None:
        """`position` says which of the request's prompts this is."""
        self.body = b""
        # What the tenant is charged if the request ends now. They are estimates until the usage has come.
        self.charged_prompt_tokens = 0
        self.output_tokens = 0
        self._ctx = ctx
        self._buffer = StreamBuffer(delivery, position, tool_names) if delivery else None
        self._failures: dict[str, WorkerError] = {}  # by the server's URL

    async def run(self) -> Usage:
        while True:
            url, server = await self._choose()
            try:
                reported = await self._ask(server)
                break
            except WorkerError as error:
                self._recover(url, error)
        if self._buffer:
            self._buffer.flush()
        usage = _billed(reported)
        self.charged_prompt_tokens, self.output_tokens = usage.prompt_tokens, usage.completion_tokens
        await self._note_success(server, usage)
        return usage

    @abstractmethod
    async def _choose(self) -> tuple[str, _Server]:
        """The next server to ask, with its URL. Raises RequestError if none is left."""

    @abstractmethod
    async def _ask(self, server: _Server) -> WorkerUsage:
        """Feeds the reply to the buffer, and keeps the estimates current. Returns the usage to bill."""

    @abstractmethod
    def _continue_from(self, received: Received, error: WorkerError) -> str | None:
        """Arranges for the next server to go on from what the client has. If it cannot, returns why not."""

    @abstractmethod
    async def _note_success(self, server: _Server, usage: Usage) -> None: ...

    def _quarantine(self, broken_urls: frozenset[str]) -> None:
        """Called when the request is given up because it may be what broke these servers."""

    def _recover(self, url: str, error: WorkerError) -> None:
        """Makes ready for another server, or raises what the client is told."""
        self._failures[url] = without_frames(error)
        self._ctx.record.failures.append(Failure(url, error.kind.value, error.reason))
        broken_urls = frozenset(url for url, each in self._failures.items() if each.kind in _BREAKAGES)
        if len(broken_urls) >= _MAX_BROKEN_SERVERS:
            self._quarantine(broken_urls)
            raise self._failed(
                f"It is not tried on more {self._server_word}s, in case it is what breaks them."
            )
        if self._buffer and (received := self._buffer.rewind()):
            if why_not := self._continue_from(received, error):
                raise self._failed(f"The stream cannot go on elsewhere, because {why_not}.")
            self._buffer.resume()
            self._ctx.record.continuations += 1

    def _has_failed_as(self, kind: FailureKind) -> bool:
        return any(error.kind is kind for error in self._failures.values())

    def _none_left(self) -> RequestError:
        fault = Fault.WORKER_FAILED if self._has_failed_as(FailureKind.BROKEN) else Fault.UNAVAILABLE
        return self._failed(f"No other {self._server_word} can take the request.", fault)

    def _failed(self, consequence: str, fault: Fault = Fault.WORKER_FAILED) -> RequestError:
        word = self._server_word.capitalize()
        causes = " ".join(f"{word} {url} failed: {error.reason}." for url, error in self._failures.items())
        return RequestError(f"{causes} {consequence}", fault)


async def run_together(generations: Sequence[Generation[Any]]) -> Usage:
    """Runs the prompts of one request, and returns the sum of their usage."""
    waiting, usages = iter(generations), []

    async def run_some() -> None:
        for generation in waiting:
            usages.append(await generation.run())

    try:
        async with asyncio.TaskGroup() as group:
            for _ in generations[:_PROMPTS_AT_ONCE]:
                group.create_task(run_some())
    except* RequestError as errors:
        raise errors.exceptions[0] from None
    cached = [usage.cached_tokens for usage in usages if usage.cached_tokens is not None]
    return Usage(
        prompt_tokens=sum(usage.prompt_tokens for usage in usages),
        completion_tokens=sum(usage.completion_tokens for usage in usages),
        cached_tokens=sum(cached) if cached else None,
        system_fingerprint=usages[0].system_fingerprint,
    )


def _billed(usage: WorkerUsage) -> Usage:
    cached_tokens, details = usage.cached_tokens, usage.completion_tokens_details
    return Usage(
        prompt_tokens=usage.prompt_tokens,
        completion_tokens=usage.completion_tokens or 0,
        cached_tokens=None if cached_tokens is None else min(cached_tokens, usage.prompt_tokens),
        reasoning_tokens=details.reasoning_tokens if details else None,
        system_fingerprint=usage.system_fingerprint,
    )
