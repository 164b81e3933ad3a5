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

from tests.support.kv_events import MODEL, payload_of, prefix_of, removed, stored
from warmroute.fleet.engines.vllm.events import decode_batch, decode_batch_lazily
from warmroute.fleet.events.feed import EventFeed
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
            index = CacheIndex(MODEL, BLOCK_TOKENS, capacity_blocks, True)
            feeds.append(EventFeed(index, endpoint, None, "", decode_batch_lazily))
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


def cold_prompt(block_count=1700):
    """A prompt of ours, its events for chunks of 8,192 tokens, and those of a self-describing CPU tier."""
    ids, handles = TOKENS[: block_count * BLOCK_TOKENS], [random.getrandbits(64) for _ in range(block_count)]

    def event(start, stop, **fields):
        tokens = ids[start * BLOCK_TOKENS : stop * BLOCK_TOKENS]
        return stored(handles[start:stop], tokens, handles[start - 1] if start else None, **fields)

    chunks = [range(start, min(start + 512, block_count)) for start in range(0, block_count, 512)]
    on_gpu = [payload_of(event(each.start, each.stop, extra_keys=[None] * len(each))) for each in chunks]
    in_tier = [payload_of(*(event(at, at + 1, medium="CPU") for at in each)) for each in chunks]
    return prefix_of([*ids, 0]), on_gpu, in_tier


def cold_prompt_ms():
    """Reading its events with the prompt recognised, the same without, and reading the tier's."""
    prefix, on_gpu, in_tier = cold_prompt()

    def cpu_ms(decode, *stages):
        index = CacheIndex(MODEL, BLOCK_TOKENS, H100_BLOCKS, True)
        index.dispatched(prefix, 0)
        for payloads in stages:
            started = time.thread_time()
            for payload in payloads:
                index.apply(decode(payload).events, 0)
        return (time.thread_time() - started) * 1e3

    kinds = (decode_batch_lazily, on_gpu), (decode_batch, on_gpu), (decode_batch_lazily, on_gpu, in_tier)
    return list(map(median, zip(*([cpu_ms(*kind) for kind in kinds] for _ in range(51)), strict=True)))


SHAPES = {
    "12k-token prompts, 350-token replies": {"turn_blocks": 750, "reply_blocks": 22, "turns": 1},
    "agent turns of 2k tokens, 200-token replies": {"turn_blocks": 128, "reply_blocks": 13, "turns": 6},
    "500-token chats, 250-token replies": {"turn_blocks": 32, "reply_blocks": 16, "turns": 1},
}


def row(what, measured, unit):
    print(f"| {what} | {measured:.3g} {unit} |")


def main():
    gc.freeze()  # these two as in a router process
    gc.set_threshold(20_000, 20, 50)
    pauses_s = []
    for name, shape in SHAPES.items():
        rates, waits_s = zip(*(uvloop.run(follow(shape)) for _ in range(ROUNDS)), strict=True)
        pauses_s.append(median(waits_s))
        what = f"Following {BUSY_BLOCKS_PER_S:,} blocks stored and as many removed a second: {name}"
        row(what, BUSY_BLOCKS_PER_S / median(rates), "cores")
    row("Memory for a block in the index", max(map(bytes_per_block, SHAPES.values())), "bytes")
    what = f"p99 wait of a token behind {WORKERS} backlogs of events"
    row(what, max(pauses_s) * 1e3, "ms")
    recognised_ms, decoded_ms, tier_ms = cold_prompt_ms()
    row("The events of a cold 27k-token prompt that this router sent", recognised_ms, "ms")
    row("The same with its ids decoded and hashed", decoded_ms, "ms")
    row("The CPU tier's events for that prompt", tier_ms, "ms")


if __name__ == "__main__":
    main()
