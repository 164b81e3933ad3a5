"""vLLM's KV events, from their bytes into an index that holds a prompt, a tier and an open request."""

import json

import msgspec

from tests.support.kv_events import MODEL, capture, payload_of, prefix_of, stored
from tests.support.shared import REPOSITORY
from warmroute.fleet.engines.vllm.events import decode_batch, decode_batch_lazily
from warmroute.routing.cache.index import CacheIndex

WORDS = [
    *map(
        msgspec.msgpack.encode, ["BlockStored", "BlockRemoved", "AllBlocksCleared", "CPU", "STORAGE", "mamba"]
    ),
    *map(
        msgspec.msgpack.encode,
        ["extra_keys", "group_idx", "block_size", None, [], [[]], -1, 2**64 - 1, 1e308],
    ),
]
_IDS = list(range(1000, 1000 + 64 * 32))
_PROMPT = prefix_of([*_IDS, 0])


def seeds():
    frames = [line["frames"] for line in capture("routing/cache/captures/kv-events-0.32.0.jsonl")]
    tiers = (REPOSITORY / "tests/routing/cache/captures/cpu-disk-self-describing-0.32.0.jsonl").read_text()
    payloads = [line["payload"] for line in map(json.loads, tiers.splitlines()) if line["kind"] == "pub"]
    return [
        *(each[-1] for each in frames if each),
        *map(msgspec.msgpack.encode, payloads[:6] + payloads[-6:]),
        payload_of(stored(range(3, 65), _IDS[64:], 2), stored([4, 3], [], medium="CPU", block_size=0)),
        payload_of(list(stored([3], _IDS[64:96], 2).values()), ["BlockRemoved", [1, 2], "CPU"]),
    ]


def check(data):
    opening = payload_of(stored([1, 2], _IDS[:64]), stored([1, 2], _IDS[:64], medium="CPU"))
    for decode in decode_batch, decode_batch_lazily:
        if batch := decode(data):
            index = CacheIndex(MODEL, 32, 100, True)
            index.apply(decode(opening).events, 0)
            claim = index.dispatched(_PROMPT, 0)
            for now in 1, 2:  # a second time, it meets its own blocks
                index.apply(batch.events, now)
            index.settled(claim, 3, ran=True, cached_tokens=64)
            assert 0 <= index.hit(_PROMPT).tokens <= _PROMPT.token_count
            assert 0 <= index.pullable_tokens(_PROMPT) <= _PROMPT.token_count
            assert 0 <= index.block_count <= index.capacity_blocks
