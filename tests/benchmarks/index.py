"""What the cache index costs in time and memory. Prints rows of docs/benchmarks.md.

    python -m tests.benchmarks.index

Times are the event loop's CPU time, as the median of three rounds. Events have vLLM 0.35's encoding and
16-token blocks, and reach 64 full caches through real ZMQ sockets.
"""

import asyncio
import gc
import random
import tempfile
import time
import tracemalloc
from collections import deque
from statistics import median

import uvloop
import zmq

from tests.support.kv_events import MODEL, payload_of, removed, stored
from warmroute.fleet.events.feed import EventFeed
from warmroute.routing.cache.events import decode_batch
from warmroute.routing.cache.index import CacheIndex

BLOCK_TOKENS = 16
H100_BLOCKS = 29_205  # Llama-3.1-8B
WORKERS = 64
BUSY_BLOCKS_PER_S = 150_000
STEPS_PER_S = 100
BATCH_BLOCKS = BUSY_BLOCKS_PER_S / WORKERS / STEPS_PER_S  # an engine sends a batch a step
ROUNDS = 3
TOKENS = random.Random(0).choices(range(150_000), k=1 << 20)


def batches(capacity_blocks, *, turn_blocks, reply_blocks, turns):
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
            if batched >= BATCH_BLOCKS:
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


SHAPES = {
    "12k-token prompts, 350-token replies": {"turn_blocks": 750, "reply_blocks": 22, "turns": 1},
    "agent turns of 2k tokens, 200-token replies": {"turn_blocks": 128, "reply_blocks": 13, "turns": 6},
    "500-token chats, 250-token replies": {"turn_blocks": 32, "reply_blocks": 16, "turns": 1},
}


def row(what, measured, unit, at_most):
    verdict = "met" if measured <= at_most else "**missed**"
    print(f"| {what} | {measured:.3g} {unit} | at most {at_most}: {verdict} |")


def main():
    gc.freeze()  # these two as in a router process
    gc.set_threshold(20_000, 20, 50)
    pauses_s = []
    for name, shape in SHAPES.items():
        rates, waits_s = zip(*(uvloop.run(follow(shape)) for _ in range(ROUNDS)), strict=True)
        pauses_s.append(median(waits_s))
        what = f"Following {BUSY_BLOCKS_PER_S:,} blocks stored and as many removed a second: {name}"
        row(what, BUSY_BLOCKS_PER_S / median(rates), "cores", 1)
    row("Memory for a block in the index", max(map(bytes_per_block, SHAPES.values())), "bytes", 200)
    what = f"p99 wait of a token behind {WORKERS} backlogs of events, against one engine step"
    row(what, max(pauses_s) * 1e3, "ms", 1000 // STEPS_PER_S)


if __name__ == "__main__":
    main()
