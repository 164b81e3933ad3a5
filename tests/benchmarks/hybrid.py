"""What the router believes of a hybrid model's cache, against the newest vLLM's own scheduler.

python -m tests.benchmarks.hybrid TRACE_FOLDER [--requests 1000] [--only hits|capacity] [--layouts qwen,k3]

Requests run one at a time over an executor that computes nothing, and the router reads their KV events.
"""

import argparse
import itertools
from array import array
from bisect import bisect_left
from collections import deque
from hashlib import shake_128
from pathlib import Path

from tests.benchmarks.scheduling_points import TRACE_FILES
from tests.support.newest_vllm import LAYOUTS
from tests.support.piped_engine import piped_engine
from warmroute.fleet.engines.vllm.events import decode_batch_lazily
from warmroute.routing.cache.groups import CacheGroup, CacheLayout
from warmroute.routing.cache.index import CacheIndex
from warmroute.routing.cache.keys import KeyCache, root_key
from warmroute.routing.job import Job
from warmroute.routing.scheduler import Scheduler
from warmroute_workers.replay.traces import read_trace
from warmroute_workers.replay.workload import reshape

MODEL = "m"
CONTEXT_TOKENS = 131_072
POOL_TOKENS = 1_000_000  # vLLM's blocks times their size
LIVE_CONVERSATIONS = 12  # enough to fill the pool
TURNS_OF_EACH = 30
REPLY_TOKENS = 8  # the trace's are cut to this, since each is a step
TURN_TOKENS = 300  # what each turn adds, where capacity is measured
SHAPES = LAYOUTS | {
    "qwen-unit": LAYOUTS["qwen"]._replace(match_unit=64),
    # Kernels for GPUs save a state from inside a step, which changes the events and the states that are kept.
    "qwen-gpu": LAYOUTS["qwen"]._replace(checkpoint_alignment=64),
    "k3-gpu": LAYOUTS["k3"]._replace(checkpoint_alignment=64),
}
HIT_LAYOUTS = ("qwen", "gpt-oss", "k3", "qwen-gpu", "k3-gpu")
CAPACITY_LAYOUTS = ("plain", "qwen", "qwen-unit", "k3", "gpt-oss", "gemma")


class Routed:
    """A new engine, behind the production scheduler."""

    def __init__(self, engine, layout):
        blocks = POOL_TOKENS // layout.block_tokens
        engine.start(layout, blocks=blocks, context_tokens=CONTEXT_TOKENS)
        told = CacheLayout((CacheGroup("full", layout.block_tokens),), layout.match_unit or 0)  # by /metrics
        index = CacheIndex(MODEL, layout.block_tokens, blocks, True, layout=told)
        self._engine, self._scheduler, self._keys, self._now = engine, Scheduler(), KeyCache(), 0.0
        self.target = self._scheduler.add_target("worker", None, index)

    def run(self, ids, reply_tokens):
        """Returns the cached tokens that the router expected, and those that vLLM found."""
        scheduler, index = self._scheduler, self.target.index
        prefix = self._keys.prefix(root_key(MODEL, None, None), ids)
        self._now += 2.0
        scheduler.poll(self._now)
        expected = index.hit(prefix).tokens
        lease = scheduler.submit(Job(prefix), self._now)
        cached, payloads = self._engine.run(ids, [300] * reply_tokens)
        for payload in payloads:
            index.apply(decode_batch_lazily(payload).events, self._now + 0.5)
        scheduler.first_token(lease, self._now + 0.5)
        scheduler.release(lease, self._now + 1.0, ran=True, output_tokens=reply_tokens, cached_tokens=cached)
        return expected, cached


def stream_ids(stream, count):
    """The first tokens of a stream. They are bytes, so every vocabulary has them."""
    return array("I", iter(shake_128(str(stream).encode()).digest(count)))


def prompt_ids(turn):
    ids = array("I")
    for end, stream in turn.pieces:
        ids += stream_ids(stream, end)[len(ids) :]
    return ids


def turns_in_rotation(conversations):
    """A few conversations take turns, and one that ends is replaced."""
    waiting = (iter(each.turns[:TURNS_OF_EACH]) for each in conversations)
    live = deque(itertools.islice(waiting, LIVE_CONVERSATIONS))
    while live:
        if turn := next(live[0], None):
            live.rotate(-1)
            yield turn
        else:
            live.popleft()
            live.extend(itertools.islice(waiting, 1))


def report_hits(engine, names, traces, requests, shows_misses):
    trace = read_trace(traces / TRACE_FILES["weka"])
    conversations, _ = reshape(trace, context_tokens=CONTEXT_TOKENS, max_pause_s=0.0)
    turns = list(itertools.islice(turns_in_rotation(conversations), requests))
    print(f"| Layout, {len(turns)} requests | Predicted exactly | Prefill believed over twice the true |")
    print("|---|---|---|")
    for name in names:
        routed, exact, overrated = Routed(engine, SHAPES[name]), 0, 0
        for number, turn in enumerate(turns):
            expected, cached = routed.run(prompt_ids(turn), min(turn.output_tokens, REPLY_TOKENS))
            exact += expected == cached
            overrated += turn.prompt_tokens - expected > 2 * (turn.prompt_tokens - cached)
            if shows_misses and expected != cached:
                print(f"  request {number} of {turn.prompt_tokens} tokens: expected {expected}, got {cached}")
        print(f"| {name} | {exact / len(turns):.1%} | {overrated / len(turns):.1%} |", flush=True)


def rounds(conversations, context_tokens, count=5):
    """Each round has one turn of every conversation. The last prompts have about `context_tokens`."""
    for turns_left in reversed(range(count)):
        # Lengths differ a little, so that prompts end at all places in a block.
        lengths = [context_tokens - turns_left * TURN_TOKENS + 97 * n % 1500 for n in range(conversations)]
        yield [stream_ids(number, length) for number, length in enumerate(lengths)]


def keeps_hitting(engine, layout, conversations, context_tokens):
    engine.reset()
    for number, prompts in enumerate(rounds(conversations, context_tokens)):
        for ids in prompts:
            cached, _ = engine.run(ids)
            if number and cached < len(ids) - TURN_TOKENS - layout.block_tokens:
                return False
    return True


def capacities(engine, layout, context_tokens):
    """How many conversations the router believes that the worker keeps, and how many it does keep."""
    routed, sample = Routed(engine, layout), max(POOL_TOKENS // context_tokens // 8, 2)
    for prompts in rounds(sample, context_tokens):
        for ids in prompts:
            routed.run(ids, 1)
    memory = routed.target.memory
    believed = sample * memory.capacity_tokens / memory.idle_tokens
    counts = range(1, POOL_TOKENS // context_tokens + 2)
    return believed, bisect_left(
        counts, True, key=lambda count: not keeps_hitting(engine, layout, count, context_tokens)
    )


def report_capacity(engine, names):
    print("| Layout | Conversations believed over those kept, at 10k tokens | At 100k |\n|---|---|---|")
    for name in names:
        pairs = [capacities(engine, SHAPES[name], tokens) for tokens in (10_000, 100_000)]
        cells = [f"{int(believed) / kept:.2f} ({int(believed)} / {kept})" for believed, kept in pairs]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--only", choices=("hits", "capacity"))
    parser.add_argument("--layouts", type=lambda text: text.split(","), help=", ".join(SHAPES))
    parser.add_argument("--show-misses", action="store_true", help="list each wrong prediction")
    given = parser.parse_args()
    with piped_engine() as engine:
        if given.only != "capacity":
            report_hits(engine, given.layouts or HIT_LAYOUTS, given.traces, given.requests, given.show_misses)
        if given.only != "hits":
            report_capacity(engine, given.layouts or CAPACITY_LAYOUTS)


if __name__ == "__main__":
    main()
