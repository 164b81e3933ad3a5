"""What the cache index costs in time and memory. Prints rows of docs/benchmarks.md.

    python -m tests.benchmarks.index

Times are CPU times. Events have vLLM 0.35's encoding and 16-token
blocks, and reach 64 full caches through real ZMQ sockets.
"""

import asyncio
import functools
import random
import tempfile
import time
import tracemalloc
from array import array
from collections import deque
from types import SimpleNamespace

import uvloop
import zmq

from tests.support.kv_events import MODEL, payload_of, removed, stored
from warmroute.fleet.kv_events import EventFeed
from warmroute.routing.events import decode_batch
from warmroute.routing.index import CacheIndex
from warmroute.routing.keys import KeyCache, root_key
from warmroute.routing.misses import MissAnalyst

BLOCK_TOKENS = 16
H100_BLOCKS = 29_205  # Llama-3.1-8B
WORKERS = 64
# An engine sends a batch a step. At 100 steps a second, 150,000 blocks from 64 workers are 24 to a batch.
BUSY_BATCH_BLOCKS = 24
TOKENS = random.Random(0).choices(range(150_000), k=1 << 20)


def batches(capacity_blocks, *, turn_blocks, reply_blocks, turns, batch_blocks=BUSY_BATCH_BLOCKS):
    """Endless (payload, blocks stored): a prompt is one event, and so is each block of a reply."""
    chance, cached, evicting = random.Random(1), deque(), []
    held, events, batched = 0, [], 0
    while True:
        handles = []
        for count in [turn_blocks, *[1] * reply_blocks] * turns:
            held += count
            while held >= capacity_blocks:
                evicting = evicting or cached.popleft()
                events.append(removed(evicting.pop(), group_idx=0))
                held -= 1
            new, start = [chance.getrandbits(64) for _ in range(count)], chance.randrange(1 << 19)
            tokens, parent = TOKENS[start : start + count * BLOCK_TOKENS], handles[-1] if handles else None
            fields = {"lora_name": None, "extra_keys": [None] * count, "group_idx": 0}
            events.append(stored(new, tokens, parent, **fields, kv_cache_spec_kind="full_attention"))
            handles += new
            batched += count
            if batched >= batch_blocks:
                yield payload_of(*events), batched
                events, batched = [], 0
        cached.append(handles)


def take(stream, block_count):
    payloads, total = [], 0
    while total < block_count:
        payload, count = next(stream)
        payloads.append(payload)
        total += count
    return payloads, total


async def follow(shape, capacity_blocks=2000):
    """Blocks a CPU second with a wake-up for each batch, and how long a backlog makes other tasks wait."""
    stream = batches(capacity_blocks, **shape)
    (filling, _), (measured, block_count), (backlog, _) = (take(stream, capacity_blocks) for _ in range(3))
    with tempfile.TemporaryDirectory() as folder:
        publishers, feeds = [], []
        for number in range(WORKERS):
            publishers.append(publisher := zmq.Context.instance().socket(zmq.XPUB))
            publisher.hwm = 0
            publisher.bind(endpoint := f"ipc://{folder}/{number}")
            feeds.append(EventFeed(CacheIndex(MODEL, BLOCK_TOKENS, capacity_blocks, True), endpoint, None))
            feeds[-1].start()
        while not all(feed.connected for feed in feeds):
            await asyncio.sleep(0.01)
        for publisher in publishers:
            publisher.recv()
        await deliver(publishers, feeds, filling)
        cpu_s = sum([sum(await deliver(publishers, feeds, [payload])) for payload in measured])
        waits_s = await deliver(publishers, feeds, backlog)
        for publisher, feed in zip(publishers, feeds, strict=True):
            await feed.close()
            publisher.close(0)
    return WORKERS * block_count / cpu_s, sorted(waits_s)[len(waits_s) * 99 // 100]


async def deliver(publishers, feeds, payloads):
    """Sends the payloads to every feed. Returns the CPU time of each turn of the loop until they are in."""
    first = feeds[0].batches
    for publisher in publishers:
        for sequence, payload in enumerate(payloads, first):
            publisher.send_multipart([b"kv", sequence.to_bytes(8), payload])
    turns_s = []
    while any(feed.batches < first + len(payloads) for feed in feeds):
        paused = time.thread_time()
        await asyncio.sleep(0)
        turns_s.append(time.thread_time() - paused)
    return turns_s


def bytes_per_block(shape):
    """After the cache has turned over twice, since Python's tables grow with churn."""
    payloads, _ = take(batches(H100_BLOCKS, **shape), 3 * H100_BLOCKS)
    tracemalloc.start()
    index = CacheIndex(MODEL, BLOCK_TOKENS, H100_BLOCKS, True)
    for payload in payloads:
        index.apply(decode_batch(payload).events, 0)
    used_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return used_bytes / index.block_count


def turn_costs_us(prompt_tokens):
    """For a conversation that grows by 500 tokens a turn."""
    keys, index, analyst = KeyCache(), CacheIndex(MODEL, BLOCK_TOKENS, H100_BLOCKS, False), MissAnalyst()
    messages = [{"role": "user", "content": "x" * 2000}]
    best = {}

    def timed(name, work):
        started = time.thread_time()
        result = work()
        best[name] = min(best.get(name, 1e9), (time.thread_time() - started) * 1e6)
        return result

    def make_prefix(ids):
        prefix = keys.prefix(root_key(MODEL, None, None), ids)
        prefix.keys(BLOCK_TOKENS)
        return prefix

    def run(prefix, cached):
        index.settled(index.dispatched(prefix, 0), 0, ran=True, cached_tokens=cached, output_tokens=1)

    def explain(lease, cached):
        analyst.observe(lease, messages).explain(lease, lease.job.prefix.token_count, cached, list)

    for length in range(prompt_tokens, prompt_tokens + 10_000, 500):
        prefix = timed("block keys", functools.partial(make_prefix, array("I", TOKENS[:length])))
        cached = timed("lookup on one worker", functools.partial(index.cached_tokens, prefix))
        timed("dispatch and settlement", functools.partial(run, prefix, cached))
        messages += [{"role": role, "content": f"{length} " * 300} for role in ("assistant", "user")]
        lease = SimpleNamespace(job=SimpleNamespace(prefix=prefix), target=SimpleNamespace(index=index))
        lease.predicted_cached_tokens = lease.best_cached_tokens = cached
        timed("miss attribution", functools.partial(explain, lease, cached))
    return best


SHAPES = {
    "12k-token prompts, 350-token replies": {"turn_blocks": 750, "reply_blocks": 22, "turns": 1},
    "agent turns of 2k tokens, 200-token replies": {"turn_blocks": 128, "reply_blocks": 13, "turns": 6},
    "500-token chats, 250-token replies": {"turn_blocks": 32, "reply_blocks": 16, "turns": 1},
}


def main():
    longest_wait_s = 0
    for name, shape in SHAPES.items():
        rate, wait_s = uvloop.run(follow(shape))
        longest_wait_s = max(longest_wait_s, wait_s)
        print(f"| blocks stored and removed a CPU second: {name} | {rate:,.0f} | at least 150,000 |")
    rate, _ = uvloop.run(follow({"turn_blocks": 1, "reply_blocks": 40, "turns": 1, "batch_blocks": 1}, 200))
    print(f"| a batch of one block, from a worker that is nearly idle | {1e6 / rate:.0f} µs | none |")
    print(
        f"| p99 pause of the event loop under 64 backlogs of events | {longest_wait_s * 1e3:.1f} ms | none |"
    )
    print(f"| bytes a block in the index | {max(map(bytes_per_block, SHAPES.values())):.0f} | at most 200 |")
    small, large = turn_costs_us(32_000), turn_costs_us(320_000)
    for name in small:
        print(
            f"| {name}, a turn at 32k and 320k tokens | {small[name]:.0f} and {large[name]:.0f} µs | none |"
        )


if __name__ == "__main__":
    main()
