"""One engine, run against the wall clock."""

import asyncio
from array import array
from collections.abc import Callable, Iterator

import xxhash
from msgspec import Struct

from warmroute.request import JsonObject
from warmroute_workers.sim.block_pool import CacheEvent, Removed, Stored
from warmroute_workers.sim.engine import Engine, EngineRequest, Step
from warmroute_workers.sim.server.publisher import Publisher
from warmroute_workers.sim.server.script import Faults

_MOST_STEPS_AT_ONCE = 256
_LONGEST_CATCH_UP_S = 0.25
_HANG_POLL_S = 0.01


class Sequence(Struct, kw_only=True):
    """One choice of one prompt on its way through the engine."""

    ids: "array[int]"  # prompt and output
    prompt_tokens: int
    adapter: str | None
    salt: str | None
    reads_cache: bool
    on_progress: Callable[[], None]
    ready_tokens: int = 0  # output whose step has ended
    cached_tokens: int = 0


class Rank:
    def __init__(
        self, engine: Engine, publisher: Publisher | None, time_scale: float, faults: Faults
    ) -> None:
        self.engine = engine
        self.publisher = publisher
        self.prompt_tokens = self.cached_tokens = self.output_tokens = 0
        self._time_scale = time_scale
        self._faults = faults
        self._has_work = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    def add(self, sequence: Sequence) -> EngineRequest:
        hashes = _block_hashes(sequence, self.engine.block_tokens)
        output_tokens = len(sequence.ids) - sequence.prompt_tokens
        request = EngineRequest(
            sequence.prompt_tokens, output_tokens, hashes, sequence, reads_cache=sequence.reads_cache
        )
        self.engine.add(request)
        self._has_work.set()
        return request

    def close(self) -> None:
        self._task.cancel()
        if self.publisher:
            self.publisher.close()

    async def _run(self) -> None:
        clock = asyncio.get_running_loop().time
        while await self._has_work.wait():
            due = clock()
            while self.engine.busy:
                step = self.engine.step(self._step_count(behind_s=clock() - due))
                due = max(due, clock() - _LONGEST_CATCH_UP_S) + step.duration_s * self._time_scale
                await asyncio.sleep(max(due - clock(), 0))
                while self._faults.hang:
                    await asyncio.sleep(_HANG_POLL_S)
                    due = clock()
                self._announce(step)
            self._has_work.clear()

    def _step_count(self, behind_s: float) -> int:
        """Steps that are overdue go out together, so a busy process writes less often instead of lagging."""
        most = min(self.engine.quiet_steps(), _MOST_STEPS_AT_ONCE)
        if most > 1 and self._time_scale:
            most = min(most, int(behind_s / (self.engine.quiet_duration_s(1) * self._time_scale)))
        return max(most, 1)

    def _announce(self, step: Step) -> None:
        if step.events and self.publisher:
            events = [each for event in step.events for each in _as_vllm(event, self.engine.block_tokens)]
            self.publisher.publish(events, drop=self._faults.drop_events, garble=self._faults.garble_events)
        for request in step.started:
            request.owner.cached_tokens = request.cached_tokens or 0
            self.prompt_tokens += request.prompt_tokens
            self.cached_tokens += request.owner.cached_tokens
        for request in (*self.engine.running, *step.finished):
            sequence: Sequence = request.owner
            if request.generated_tokens > sequence.ready_tokens:
                self.output_tokens += request.generated_tokens - sequence.ready_tokens
                sequence.ready_tokens = request.generated_tokens
                sequence.on_progress()


def _block_hashes(sequence: Sequence, block_tokens: int) -> list[int]:
    """Deliberately not the router's keys, which must treat a worker's hashes as opaque."""
    data, size = sequence.ids.tobytes(), block_tokens * sequence.ids.itemsize
    previous = xxhash.xxh64_intdigest(repr((sequence.adapter, sequence.salt)).encode())
    return [
        previous := xxhash.xxh64_intdigest(data[start : start + size], previous)
        for start in range(0, len(data) - size + 1, size)
    ]


def _as_vllm(event: CacheEvent, block_tokens: int) -> Iterator[JsonObject]:
    if isinstance(event, Stored):
        yield _stored(event, block_tokens)
    elif isinstance(event, Removed):
        for block_hash in event.hashes:
            yield {"type": "BlockRemoved", "block_hashes": [block_hash], "medium": "GPU", "group_idx": 0}
    else:
        yield {"type": "AllBlocksCleared"}


def _stored(event: Stored, block_tokens: int) -> JsonObject:
    sequence: Sequence = event.request.owner
    first, end = event.first_block, event.first_block + len(event.hashes)
    extra_keys = [[sequence.adapter] if sequence.adapter else None] * len(event.hashes)
    if sequence.salt and first == 0:
        extra_keys[0] = [*(extra_keys[0] or []), sequence.salt]
    return {
        "type": "BlockStored",
        "block_hashes": event.hashes,
        "parent_block_hash": event.request.block_hashes[first - 1] if first else None,
        "token_ids": sequence.ids[first * block_tokens : end * block_tokens].tolist(),
        "block_size": block_tokens,
        "lora_id": 1 if sequence.adapter else None,
        "medium": "GPU",
        "lora_name": sequence.adapter,
        "extra_keys": extra_keys,
        "group_idx": 0,
        "kv_cache_spec_kind": "full_attention",
    }
