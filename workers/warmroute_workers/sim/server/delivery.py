"""Runs planned replies through a rank and writes them to the client, faults included."""

import asyncio
import contextlib
from array import array
from collections.abc import AsyncGenerator, AsyncIterator

import msgspec
from aiohttp import web

from warmroute.request import JsonObject
from warmroute_workers.sim.engine_request import EngineRequest
from warmroute_workers.sim.server.adapters import Adapter
from warmroute_workers.sim.server.body import TransferParams, VllmError
from warmroute_workers.sim.server.connector import Connector
from warmroute_workers.sim.server.planner import Plan
from warmroute_workers.sim.server.rank import Rank, Sequence
from warmroute_workers.sim.server.script import Faults, Pause
from warmroute_workers.sim.server.wire import DONE, Wire, event
from warmroute_workers.sim.server.writer import Writer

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
    pause: Pause
    plans: list[Plan]
    choice_count: int
    adapter: str | None
    salt: str | None
    reads_cache: bool
    reports_cached_tokens: bool
    cached_tokens: int | None = None  # known at the end
    priority: int = 0
    weights: Adapter | None = None
    connector: Connector | None = None
    transfer: TransferParams | None = None
    writer: Writer | None = None  # garbles a reply that runs on wrong KV
    is_aborted: bool = False
    hand_over: JsonObject | None = None  # known at the end of a prefill leg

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
                await response.write_eof(await self._die())
            except VllmError as error:
                await response.write_eof(event(error.body) + DONE)
        return response

    async def wait(self) -> None:
        """For a reply that is sent whole."""
        try:
            async for _ in self._progress():
                pass
        except _Died:
            await self._die()
            raise _engine_death() from None

    async def _progress(self) -> AsyncGenerator[list[tuple[int, int, int]], None]:
        """Yields (choice, start, end) for tokens as they become ready."""
        sent = [0] * len(self.plans)
        lengths = [len(plan.tokens) for plan in self.plans]
        moved = asyncio.Event()
        async with self._running(moved) as sequences:
            while sent != lengths:
                await moved.wait()
                moved.clear()
                if self.is_aborted:
                    yield self._abort(sent)
                    break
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

    def _abort(self, sent: list[int]) -> list[tuple[int, int, int]]:
        """Ends each unfinished choice after the tokens that it has had."""
        spans = [(index, end, end) for index, end in enumerate(sent) if end < len(self.plans[index].tokens)]
        for index, _, end in spans:
            plan = self.plans[index]
            plan.tokens, plan.finish_reason, plan.stop_reason = plan.tokens[:end], "abort", None
        return spans

    @contextlib.asynccontextmanager
    async def _running(self, moved: asyncio.Event) -> AsyncIterator[list[Sequence]]:
        sequences = [
            Sequence(
                ids=plan.prompt + array("I", [token.id for token in plan.tokens]),
                prompt_tokens=len(plan.prompt),
                adapter=self.adapter,
                salt=self.salt,
                reads_cache=self.reads_cache,
                on_progress=moved.set,
                priority=self.priority,
                weights=self.weights,
            )
            for plan in self.plans
        ]
        requests = [self.rank.request_for(sequence) for sequence in sequences]
        host = self.request.get_extra_info("sockname", ("",))[0]

        def abort() -> None:
            self.is_aborted = True
            moved.set()

        async with contextlib.AsyncExitStack() as stack:
            self.pause.open_requests.add(abort)
            stack.callback(self.pause.open_requests.discard, abort)
            for plan, request in zip(self.plans, requests, strict=True):
                if self.connector and self.transfer:
                    await self.connector.fetch(request, self.transfer, stack)
                if self.writer and (self.rank.hits_wrong_kv(request) or request.owner.has_wrong_kv):
                    plan.has_wrong_kv = request.owner.has_wrong_kv = True
                    plan.tokens = self.writer.garble(plan.tokens)
                stack.callback(self._end, self.rank.start(request), host)
            yield sequences

    def _end(self, request: EngineRequest, host: str) -> None:
        if request.generated_tokens < request.output_tokens:
            self.rank.abort(request)
        elif request.keeps_blocks and self.connector:
            self.hand_over = self.connector.offer(request, host)

    async def _die(self) -> bytes:
        if self.faults.death == "silence":
            await asyncio.Event().wait()
        if self.faults.death == "reset" and self.request.transport:
            self.request.transport.close()
        return event(_engine_death().body) + DONE if self.faults.death == "error" else b""


class _Died(Exception):
    pass


def _engine_death() -> VllmError:
    return VllmError("EngineCore encountered an issue. This failure is simulated.", 500)
