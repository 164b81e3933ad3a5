"""KV events as vLLM writes them, and the simulated engine wired to an index through them."""

import base64
import itertools
import json
from array import array

import msgspec

from tests.support.shared import REPOSITORY
from warmroute.fleet.engines.vllm.events import decode_batch_lazily
from warmroute.routing.cache.groups import CacheLayout
from warmroute.routing.cache.index import CacheIndex
from warmroute.routing.cache.keys import KeyCache, root_key
from warmroute_workers.sim.block_pool import Cleared, Removed, TierRemoved, TierStored
from warmroute_workers.sim.engine import Engine
from warmroute_workers.sim.engine_request import EngineRequest

MODEL = "m"
CLEARED = {"type": "AllBlocksCleared"}
_timestamps = itertools.count(1)


def prefix_of(ids, *, adapter=None, salt=None, exact=True):
    return KeyCache().prefix(root_key(MODEL, adapter, salt), array("I", ids), exact=exact)


def stored(hashes, tokens, parent=None, **fields):
    tokens = list(tokens)
    event = {"type": "BlockStored", "block_hashes": list(hashes), "parent_block_hash": parent}
    event |= {"token_ids": tokens, "block_size": len(tokens) // len(hashes), "lora_id": None, "medium": "GPU"}
    return event | fields


def removed(block_hash, **fields):
    return {"type": "BlockRemoved", "block_hashes": [block_hash], "medium": "GPU"} | fields


def payload_of(*events):
    return msgspec.msgpack.encode([float(next(_timestamps)), events, 0])


def tell(index, *events, now=0.0):
    index.apply(decode_batch_lazily(payload_of(*events)).events, now)


class Rig:
    """An engine and its index. Batches wait in `outbox` until they are delivered."""

    def __init__(self, block_tokens, block_count, *, has_events=True, max_step_tokens=8192, tier_blocks=0):
        self.engine = Engine(
            CacheLayout.plain(block_tokens),
            block_count=block_count,
            max_step_tokens=max_step_tokens,
            tier_blocks=tier_blocks,
        )
        self.has_tier_events = True
        self.block_tokens = block_tokens
        self.outbox = []
        self.now = 0.0
        self._shape = (MODEL, block_tokens, block_count, has_events)
        self.restart_router()

    def restart_router(self):
        self.index = CacheIndex(*self._shape)
        self.outbox.clear()

    def predicted(self, prompt):
        return self.index.hit(prefix_of(prompt)).tokens

    def actual(self, prompt):
        hashes = self._hashes(prompt[:-1])
        return len(self.engine.pool.match(hashes)) * self.block_tokens

    def send(self, prompt, reply, *, routed_as=None):
        """`routed_as` is the router's view of a prompt that the worker renders itself."""
        prefix = prefix_of(prompt) if routed_as is None else prefix_of(routed_as, exact=False)
        tokens = [*prompt, *reply]
        owner = (self.index.dispatched(prefix, self.now), tokens)
        request = EngineRequest(len(prompt), len(reply), self._hashes(tokens), owner)
        self.engine.add(request)
        return request

    def step(self, *, deliver=True):
        """Runs one step, and returns the requests that it finished, which are not yet settled."""
        self.now += 0.01
        step = self.engine.step()
        if step.load:
            self.engine.finish_load(step.load)
        if events := [wire for event in step.events for wire in self._on_the_wire(event)]:
            self.outbox.append(events)
        if deliver:
            self.deliver()
        return step.finished

    def deliver(self, keep=0):
        while len(self.outbox) > keep:
            tell(self.index, *self.outbox.pop(0), now=self.now)

    def settle(self, request):
        ran, finished = request.generated_tokens > 0, request.generated_tokens == request.output_tokens
        self.index.settled(
            request.owner[0],
            self.now,
            ran=ran,
            cached_tokens=request.cached_tokens if finished else None,
            output_tokens=request.output_tokens if finished else 0,
        )

    def run(self, prompt, reply=(0,), *, events="on time", routed_as=None):
        """One request from start to end. Returns its cached tokens.

        Its `events` come "on time", "late" (after the next dispatch), "last late" or "never".
        """
        request = self.send(prompt, reply, routed_as=routed_as)
        self.deliver()
        while not self.step(deliver=False):
            if events in ("on time", "last late"):
                self.deliver()
        if events == "on time":
            self.deliver()
        elif events == "never":
            self.outbox.clear()
        self.settle(request)
        return request.cached_tokens

    def _hashes(self, tokens):
        hashes, size = [0], self.block_tokens
        for end in range(size, len(tokens) + 1, size):
            hashes.append(hash((hashes[-1], *tokens[end - size : end])) % 2**64)
        return hashes[1:]

    def _on_the_wire(self, event):
        if isinstance(event, Removed):
            return [removed(block_hash) for block_hash in event.hashes]
        if isinstance(event, Cleared):
            return [CLEARED]
        if isinstance(event, TierRemoved):
            return [removed(block_hash, medium="CPU") for block_hash in event.hashes if self.has_tier_events]
        if isinstance(event, TierStored):
            return [stored([each], [], medium="CPU") for each in event.hashes[::-1] if self.has_tier_events]
        first, request = event.first_block, event.request
        tokens = request.owner[1][first * self.block_tokens : (first + len(event.hashes)) * self.block_tokens]
        return [stored(event.hashes, tokens, request.block_hashes[first - 1] if first else None)]


def capture(path):
    """The lines of a recording from real vLLM, with their frames as bytes."""
    lines = [json.loads(line) for line in (REPOSITORY / "tests" / path).read_text().splitlines()]
    for line in lines:
        line["frames"] = [base64.b64decode(frame) for frame in line.get("frames", ())]
    return lines
