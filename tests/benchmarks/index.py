"""What the cache index costs in time and memory. Prints the rows of docs/cache-index.md.

    python -m tests.benchmarks.index

Times are this process's CPU, the best of several rounds. Events have vLLM 0.35's encoding and 16-token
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

import msgspec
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
TOKENS = random.Random(0).choices(range(150_000), k=1 << 20)


def batches(capacity_blocks, *, turn_blocks, reply_blocks, turns):
    """An endless stream of (payload, blocks stored): each prompt in one step, then its reply block by block."""
    chance, cached, evicting = random.Random(1), deque(), []
    held = 0
    while True:
        handles = []
        for count in [turn_blocks, *[1] * reply_blocks] * turns:
            events = []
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
            yield payload_of(*events), count
        cached.append(handles)


def take(stream, block_count):
    payloads, total = [], 0
    while total < block_count:
        payload, count = next(stream)
        payloads.append(payload)
        total += count
    return payloads, total


async def follow(shape):
    """Blocks a CPU second, and how long other tasks wait, while every worker sends a backlog at once."""
    capacity_blocks, stream = 4000, batches(4000, **shape)
    (filling, _), (measured, block_count) = take(stream, capacity_blocks), take(stream, 3000)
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
        await deliver(publishers, feeds, filling, 0)
        cpu_s, waits_s = await deliver(publishers, feeds, measured, len(filling))
        for publisher, feed in zip(publishers, feeds, strict=True):
            await feed.close()
            publisher.close(0)
    return WORKERS * block_count / cpu_s, sorted(waits_s)[len(waits_s) * 99 // 100]


async def deliver(publishers, feeds, payloads, first_sequence):
    for publisher in publishers:
        for sequence, payload in enumerate(payloads, first_sequence):
            publisher.send_multipart([b"kv", sequence.to_bytes(8), payload])
    started, waits_s = time.process_time(), []
    while any(feed.batches < first_sequence + len(payloads) for feed in feeds):
        paused = time.thread_time()
        await asyncio.sleep(0)
        waits_s.append(time.thread_time() - paused)
    return time.process_time() - started, waits_s


def bytes_per_block(shape):
    """After the cache has turned over three times, since Python's tables grow with churn."""
    payloads, _ = take(batches(H100_BLOCKS, **shape), 4 * H100_BLOCKS)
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


def decoding_floor(shape):
    """Blocks a CPU second for msgspec alone, decoding the same payloads into plain objects."""
    stream = batches(4000, **shape)
    take(stream, 4000)
    payloads, block_count = take(stream, 30_000)
    started = time.thread_time()
    for payload in payloads:
        msgspec.msgpack.decode(payload)
    return block_count / (time.thread_time() - started)


SHAPES = {
    "prefill in 8,192-token steps": {"turn_blocks": 512, "reply_blocks": 0, "turns": 2},
    "12k-token prompts, 350-token replies": {"turn_blocks": 750, "reply_blocks": 22, "turns": 1},
    "agent turns of 2k tokens, 200-token replies": {"turn_blocks": 128, "reply_blocks": 13, "turns": 12},
    "chats of 500 tokens, 250-token replies": {"turn_blocks": 32, "reply_blocks": 16, "turns": 1},
}


def main():
    print(
        "| Traffic | Blocks stored, and as many removed, a CPU second | Times the cost of decoding alone "
        "| p99 wait of other tasks | Bytes a block |\n|---|---|---|---|---|"
    )
    for name, shape in SHAPES.items():
        rate, wait_s = max(uvloop.run(follow(shape)) for _ in range(3))
        ratio = max(decoding_floor(shape) for _ in range(3)) / rate
        print(
            f"| {name} | {rate:,.0f} | {ratio:.1f} | {wait_s * 1e3:.1f} ms | {bytes_per_block(shape):.0f} |"
        )
    print("\n| A turn that adds 500 tokens | to 32k | to 320k |\n|---|---|---|")
    small, large = turn_costs_us(32_000), turn_costs_us(320_000)
    for name in small:
        print(f"| {name} | {small[name]:.0f} µs | {large[name]:.0f} µs |")


if __name__ == "__main__":
    main()
