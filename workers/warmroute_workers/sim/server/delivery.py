"""Runs planned replies through a rank and writes them to the client, faults included."""

import asyncio
import contextlib
from array import array
from collections.abc import AsyncGenerator, Iterator

import msgspec
from aiohttp import web

from warmroute_workers.sim.server.body import VllmError
from warmroute_workers.sim.server.planner import Plan
from warmroute_workers.sim.server.rank import Rank, Sequence
from warmroute_workers.sim.server.script import Faults
from warmroute_workers.sim.server.wire import DONE, Wire, event

_EVENT_STREAM = {"Content-Type": "text/event-stream; charset=utf-8"}


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


def event_response(events: bytes) -> web.Response:
    response = web.Response(body=events, headers=_EVENT_STREAM)
    response.enable_chunked_encoding()
    return response


class Delivery(msgspec.Struct, kw_only=True):
    """One request in the engine. Cancelling its coroutine aborts it, as a client's hang-up does."""

    request: web.Request
    rank: Rank
    faults: Faults
    plans: list[Plan]
    choice_count: int
    adapter: str | None
    salt: str | None
    reads_cache: bool
    reports_cached_tokens: bool
    cached_tokens: int | None = None  # known at the end

    async def stream(self, wire: Wire) -> web.StreamResponse:
        response = web.StreamResponse(headers=_EVENT_STREAM)
        with contextlib.suppress(ConnectionError):
            await response.prepare(self.request)
            try:
                async with contextlib.aclosing(self._progress()) as progress:
                    async for spans in progress:
                        await response.write(
                            b"".join([each for span in spans for each in wire.events(*span)])
                        )
                await response.write_eof(wire.ending(self.cached_tokens))
            except _Died:
                await response.write_eof(await self._last_words())
        return response

    async def wait(self) -> None:
        """For a reply that is sent whole."""
        try:
            async for _ in self._progress():
                pass
        except _Died:
            await self._last_words()
            raise _engine_death() from None

    async def _progress(self) -> AsyncGenerator[list[tuple[int, int, int]], None]:
        """Yields (choice, start, end) for tokens as they become ready."""
        sent = [0] * len(self.plans)
        lengths = [len(plan.tokens) for plan in self.plans]
        moved = asyncio.Event()
        with self._running(moved) as sequences:
            while sent != lengths:
                await moved.wait()
                moved.clear()
                last = self.faults.die_after_tokens
                ready = [each.ready_tokens for each in sequences]
                allowed = ready if last is None else [min(count, last) for count in ready]
                spans = [(index, sent[index], end) for index, end in enumerate(allowed) if end > sent[index]]
                if spans:
                    yield spans
                if allowed != ready:
                    raise _Died
                sent = ready
        if self.reports_cached_tokens:
            self.cached_tokens = sum(each.cached_tokens for each in sequences[:: self.choice_count])

    @contextlib.contextmanager
    def _running(self, moved: asyncio.Event) -> Iterator[list[Sequence]]:
        sequences = [
            Sequence(
                ids=plan.prompt + array("I", [token.id for token in plan.tokens]),
                prompt_tokens=len(plan.prompt),
                adapter=self.adapter,
                salt=self.salt,
                reads_cache=self.reads_cache,
                on_progress=moved.set,
            )
            for plan in self.plans
        ]
        requests = [self.rank.add(sequence) for sequence in sequences]
        try:
            yield sequences
        finally:
            for request in requests:
                if request.generated_tokens < request.output_tokens:
                    self.rank.engine.abort(request)

    async def _last_words(self) -> bytes:
        if self.faults.death == "silence":
            await asyncio.Event().wait()
        if self.faults.death == "reset" and self.request.transport:
            self.request.transport.close()
        return event(_engine_death().body) + DONE if self.faults.death == "error" else b""


class _Died(Exception):
    pass


def _engine_death() -> VllmError:
    return VllmError("EngineCore encountered an issue. This failure is simulated.", 500)
