"""The index beside the newest vLLM's own scheduler, for each kind of cache."""

import pytest

from tests.support.conversations import forking_turns
from tests.support.kv_events import MODEL, prefix_of
from tests.support.newest_vllm import LAYOUTS
from tests.support.piped_engine import piped_engine
from warmroute.fleet.engines.vllm.events import decode_batch_lazily
from warmroute.routing.cache.groups import CacheGroup, CacheLayout
from warmroute.routing.cache.index import CacheIndex

pytestmark = pytest.mark.vllm

_STATES = LAYOUTS["qwen"]._replace(block_tokens=64)
_PARTIAL = _STATES._replace(match_unit=16)
SHAPES = {
    "plain": (LAYOUTS["plain"]._replace(block_tokens=32), 70),
    "window": (LAYOUTS["gemma"]._replace(block_tokens=32, window_tokens=100), 300),
    "chunked": (LAYOUTS["chunked"]._replace(block_tokens=32, window_tokens=128), 250),
    "state": (_STATES, 90),
    "partial blocks": (_PARTIAL, 120),
    "partial blocks as on a GPU": (_PARTIAL._replace(checkpoint_alignment=16), 120),
    "drafter": (LAYOUTS["eagle"]._replace(block_tokens=32), 70),
    "drafter and partial blocks": (_PARTIAL._replace(has_drafter=True), 150),
    "drafter and window": (LAYOUTS["gpt-oss"]._replace(block_tokens=32, has_drafter=True), 180),
}


@pytest.fixture(scope="module")
def engine():
    with piped_engine() as engine:
        yield engine


@pytest.mark.parametrize("name", SHAPES)
def test_every_sequential_prediction_is_exact_through_forks_edits_and_evictions(engine, name):
    layout, blocks = SHAPES[name]
    engine.start(layout, blocks=blocks, context_tokens=1280, max_step_tokens=512)
    told = CacheLayout((CacheGroup("full", layout.block_tokens),), layout.match_unit or 0)
    index = CacheIndex(
        MODEL, layout.block_tokens, blocks, True, layout=told, chunk_tokens=layout.window_tokens
    )
    pairs, removals = [], 0
    for now, (prompt, reply) in enumerate(forking_turns(1, 250)):
        claim = index.dispatched(prefix_of(prompt), now)
        cached_tokens, payloads = engine.run(prompt, reply)
        for payload in payloads:
            index.apply(decode_batch_lazily(payload).events, now)
            removals += payload.count(b"BlockRemoved")
        index.settled(claim, now, ran=True, cached_tokens=cached_tokens, output_tokens=len(reply))
        pairs.append((now, claim.hit.tokens, cached_tokens))
    assert [pair for pair in pairs if pair[1] != pair[2]] == []
    assert removals > blocks and len({cached_tokens for _, _, cached_tokens in pairs}) > 8
