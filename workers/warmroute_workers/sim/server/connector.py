"""One rank's KV connectors: pulls from a peer's CPU tier, and the hand-over from prefill to decode.

As in vLLM, a decoder checks at most a hand-over's lease. One that is used twice, with other ids, or late
without that check gives status 200 and wrong KV, which stays in the cache. Real blocks turn wrong only once
other traffic has overwritten them; here they do so at once, so that a test cannot pass by luck.
"""

import asyncio
import contextlib
import secrets
import time
import uuid
from collections.abc import AsyncIterator

import xxhash

from warmroute.request import JsonObject
from warmroute_workers.sim.engine_request import EngineRequest
from warmroute_workers.sim.server.body import TransferParams, VllmError
from warmroute_workers.sim.server.options import SimOptions
from warmroute_workers.sim.server.rank import Rank, Sequence
from warmroute_workers.sim.server.script import Faults
from warmroute_workers.sim.server.side_channel import Answer, Question, ask

# vLLM waits 10 s for a source that hangs, and three times as long for one that it knows to be gone.
_GONE_FACTOR = 3
_LEASE_MARGIN_S = 0.1  # a timer may end a lease a moment early


class Connector:
    def __init__(self, rank: Rank, options: SimOptions, faults: Faults, model: str) -> None:
        self.port = 0
        self._rank, self._engine, self._options, self._faults = rank, rank.engine, options, faults
        self._kv_format = f"{model} {rank.engine.layout}"
        self._engine_id = str(uuid.uuid4())
        self._leases: dict[str, tuple[EngineRequest, asyncio.TimerHandle]] = {}
        self._gone: set[tuple[str, int]] = set()

    @contextlib.asynccontextmanager
    async def respond(self, question: Question) -> AsyncIterator[Answer]:
        await self._rank.until_thawed()
        if question.kv_format != self._kv_format or question.engine_id not in (None, self._engine_id):
            yield Answer(refused=True)
        elif question.request_id is None:
            yield self._answer_pull(question) if self._options.peer_pull else Answer()
        elif lease := self._leases.pop(question.request_id, None):
            request, expiry = lease
            expiry.cancel()  # a decoder renews the lease for as long as its request waits
            try:
                yield Answer(contents=None if request.owner.has_wrong_kv else _contents(request.owner))
            finally:
                self._rank.release(request)
        else:
            yield Answer(clock_s=time.monotonic())

    def offer(self, request: EngineRequest, host: str) -> JsonObject:
        """Leases out the blocks of a finished prefill leg, and returns the hand-over."""
        request_id = f"cmpl-{secrets.token_hex(8)}-0-{secrets.token_hex(4)}"
        loop = asyncio.get_running_loop()
        lease_s = self._options.hand_over_lease_s
        end_s, expiry = time.monotonic() + lease_s, loop.call_later(lease_s, self._expire, request_id)
        self._leases[request_id] = request, expiry
        block_count = -(-request.computed_tokens // self._engine.block_tokens)
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": [list(range(1, block_count + 1))],
            "remote_engine_id": self._engine_id,
            "remote_request_id": request_id,
            "remote_host": host,
            "remote_port": self.port,
            "tp_size": 1,
            "dcp_size": 1,
            "pp_size": 1,
            "remote_num_tokens": request.computed_tokens,
            "remote_blocks_expiry_time": end_s if self._options.checks_lease else None,
            "transfer_mode": "pull",
            "remote_prefill_cached_tokens": request.cached_tokens,
        }

    async def fetch(
        self, request: EngineRequest, params: TransferParams, stack: contextlib.AsyncExitStack
    ) -> None:
        """Does what `params` ask for before the request joins the engine's line."""
        request.keeps_blocks = bool(params.do_remote_decode and self._options.role)
        source = params.remote_kv_source
        self._rank.fetching += 1
        try:
            if self._hands_over(params):
                await self._take_over(request, params, stack)
            elif source and source.kv_request_id and self._options.peer_pull and request.reads_cache:
                await self._pull(request, source.remote_host, source.remote_port)
        finally:
            self._rank.fetching -= 1

    async def decline(self, params: TransferParams) -> None:
        """A decoder that refuses a request frees the prefiller's blocks."""
        if self._hands_over(params):
            with contextlib.suppress(OSError):
                async with self._ask_prefiller(params):
                    pass

    def _hands_over(self, params: TransferParams) -> bool:
        return bool(self._options.role and params.do_remote_prefill and params.remote_block_ids)

    def _ask_prefiller(self, params: TransferParams) -> contextlib.AbstractAsyncContextManager[Answer]:
        question = Question(
            kv_format=self._kv_format, engine_id=params.remote_engine_id, request_id=params.remote_request_id
        )
        return ask(params.remote_host, params.remote_port, question, self._options.peer_timeout_s)

    async def _take_over(
        self, request: EngineRequest, params: TransferParams, stack: contextlib.AsyncExitStack
    ) -> None:
        sequence: Sequence = request.owner
        engine, counts = self._engine, self._rank.moves
        sequence.prefill_cached_tokens = params.remote_prefill_cached_tokens
        if request.prompt_tokens > len(params.remote_block_ids[0]) * engine.block_tokens:
            self._faults.unhealthy, self._faults.status = True, 500  # vLLM's engine dies on an assertion
            raise VllmError("EngineCore encountered an issue. The hand-over is too short.", 500)
        connection = await stack.enter_async_context(contextlib.AsyncExitStack())
        try:
            answer = await connection.enter_async_context(self._ask_prefiller(params))
        except OSError:
            answer = Answer(refused=True)
        end_s = params.remote_blocks_expiry_time if self._options.checks_lease else None
        if answer.refused or (end_s is not None and answer.clock_s + _LEASE_MARGIN_S >= end_s):
            counts.failed_hand_overs += 1
            if not self._options.recomputes_failed_loads:
                raise VllmError("Internal server error", 500)
            return
        request.handed_over, sequence.on_loaded = True, connection.aclose
        if answer.contents != _contents(sequence):
            sequence.has_wrong_kv = True
            on_gpu = engine.cache.find_hit(request).tokens // engine.hash_tokens
            self._rank.wrong_blocks.update(request.block_hashes[on_gpu:])

    async def _pull(self, request: EngineRequest, host: str, port: int) -> None:
        engine, timeout_s = self._engine, self._options.peer_timeout_s
        held, size = engine.local_tokens(request), engine.hash_tokens
        hashes = list(request.block_hashes[: request.prompt_tokens // size])
        if held >= len(hashes) * size:
            return
        question = Question(
            kv_format=self._kv_format, hashes=hashes, prompt_tokens=request.prompt_tokens, held_tokens=held
        )
        try:
            async with ask(host, port, question, timeout_s) as answer:
                self._gone.discard((host, port))
        except TimeoutError:
            return
        except OSError:
            if (host, port) in self._gone:
                await asyncio.sleep(_GONE_FACTOR * timeout_s)
            self._gone.add((host, port))
            return
        reach = max(answer.reach_tokens, held)
        await asyncio.sleep((reach - held) * engine.times.peer_token_s * self._options.time_scale)
        engine.receive(request, held, reach)
        self._rank.wrong_blocks.difference_update(hashes[held // size :])
        if answer.wrong_from is not None:
            self._rank.wrong_blocks.update(hashes[answer.wrong_from : reach // size])

    def _answer_pull(self, question: Question) -> Answer:
        hashes, held, size = question.hashes, question.held_tokens, self._engine.hash_tokens
        reach = self._engine.cache.tier_reach(hashes, question.prompt_tokens, held)
        wrong = (at for at in range(held // size, reach // size) if hashes[at] in self._rank.wrong_blocks)
        return Answer(reach_tokens=reach, wrong_from=next(wrong, None))

    def _expire(self, request_id: str) -> None:
        self._rank.moves.expired_leases += 1
        self._rank.release(self._leases.pop(request_id)[0])


def _contents(sequence: Sequence) -> str:
    """A digest of what the KV depends on. The salt is left out, since it changes only the blocks' hashes."""
    return f"{sequence.adapter} {xxhash.xxh3_64_hexdigest(sequence.ids[: sequence.prompt_tokens].tobytes())}"
