"""The scheduler's CPU time for an agent's turn, for each kind of cache. Prints rows of docs/benchmarks.md.

    python -m tests.benchmarks.hybrid_cost

Four simulated engines each hold a conversation of 140,000 tokens, and all share its first 20,000. A turn adds
500 tokens and gets a reply of 200. The time covers hashing, choosing a worker, its KV events and the release.
"""

import time
from array import array
from collections import defaultdict
from random import Random
from statistics import median
from types import SimpleNamespace

from tests.support.kv_events import MODEL, payload_of
from warmroute.fleet.engines.vllm.events import decode_batch_lazily
from warmroute.routing.cache.groups import CacheGroup, CacheLayout
from warmroute.routing.cache.index import CacheIndex
from warmroute.routing.cache.keys import KeyCache, root_key
from warmroute.routing.job import Job
from warmroute.routing.scheduler import Scheduler
from warmroute_workers.sim.engine import Engine, EngineRequest
from warmroute_workers.sim.server.events import as_vllm, block_hashes

WORKERS, TURNS, POOL_TOKENS = 4, 80, 400_000
FULL = CacheGroup("full", 16)
LAYOUTS = {
    "Plain, blocks of 16": CacheLayout((FULL,)),
    "Qwen3.5, with a match unit": CacheLayout(
        (*[CacheGroup("state", 1088)] * 3, CacheGroup("full", 1088)), 64
    ),
    "gpt-oss": CacheLayout((CacheGroup("window", 16, 128), FULL)),
    "Gemma 3": CacheLayout((*[CacheGroup("window", 16, 1024)] * 5, FULL)),
}


class Fleet:
    def __init__(self, layout):
        self._layout, self._random, self._keys, self._now = layout, Random(0), KeyCache(), 0.0
        self._scheduler, blocks = Scheduler(seed=0), POOL_TOKENS // layout.block_tokens
        self._engines = {str(number): Engine(layout, block_count=blocks) for number in range(WORKERS)}
        for name in self._engines:
            self._scheduler.add_target(name, None, CacheIndex(MODEL, 16, blocks, True, layout=layout))
        start = self._words(20_000)
        self._histories = {name: start + self._words(120_000) for name in self._engines}
        for name in self._engines:
            self.turn(name, allowed=frozenset([name]))

    def turn(self, name, allowed=None):
        history, scheduler = self._histories[name], self._scheduler
        history += self._words(500)
        self._now += 1
        started_ns = time.thread_time_ns()
        prefix = self._keys.prefix(root_key(MODEL, None, None), history[:])
        lease = scheduler.submit(Job(prefix, allowed=allowed), self._now)
        spent_ns = time.thread_time_ns() - started_ns
        history += self._words(200)
        cached_tokens, payloads = self._run(self._engines[lease.target.worker], history, prefix.token_count)
        assert cached_tokens == lease.predicted_cached_tokens
        started_ns = time.thread_time_ns()
        for payload in payloads:
            lease.target.index.apply(decode_batch_lazily(payload).events, self._now)
        scheduler.release(lease, self._now, ran=True, output_tokens=200, cached_tokens=cached_tokens)
        return spent_ns + time.thread_time_ns() - started_ns

    def _run(self, engine, ids, prompt_tokens):
        owner = SimpleNamespace(ids=ids, adapter=None, salt=None, weights=None)
        request = EngineRequest(prompt_tokens, 200, block_hashes(owner, self._layout), owner)
        engine.add(request)
        payloads = []
        while engine.busy:
            if events := [each for event in engine.step().events for each in as_vllm(event, self._layout)]:
                payloads.append(payload_of(*events))
        return request.cached_tokens, payloads

    def _words(self, count):
        return array("I", self._random.choices(range(150_000), k=count))


def main():
    fleets, times_ns = {name: Fleet(layout) for name, layout in LAYOUTS.items()}, defaultdict(list)
    for turn in range(TURNS):  # the layouts take turns, so that a busy machine slows them alike
        for name, fleet in fleets.items():
            times_ns[name].append(fleet.turn(str(turn % WORKERS)))
    plain_ns = median(next(iter(times_ns.values())))
    for name, each in times_ns.items():
        print(f"| {name} | {median(each) / 1e6:.2f} | {median(each) / plain_ns:.1f} |")


if __name__ == "__main__":
    main()
