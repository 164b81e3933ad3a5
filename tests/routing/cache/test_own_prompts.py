"""Events of our own prompts are recognised without decoding, and look-alikes are not."""

import random

import pytest

from tests.support.kv_events import MODEL, payload_of, prefix_of, stored
from warmroute.fleet.engines.vllm.events import decode_batch_lazily
from warmroute.routing.cache.event_reader import EventReader
from warmroute.routing.cache.groups import CacheLayout
from warmroute.routing.cache.layout_reader import LayoutReader

BLOCK = 16
IDS = random.Random(0).choices([5, 200, 300, 70_000, 150_000], k=6400)


def announce(reader, ids, first_block, stop_block, handle_base=0, **fields):
    handles = range(handle_base + first_block, handle_base + stop_block)
    event = stored(
        handles, ids[first_block * BLOCK : stop_block * BLOCK], handles[0] - 1 if first_block else None
    )
    reader.read(decode_batch_lazily(payload_of(event | fields)).events, 0)


def held(reader, prefix):
    return reader.tree.match(prefix.keys(BLOCK), {})


@pytest.fixture
def reader():
    return EventReader(MODEL, LayoutReader(CacheLayout.plain(BLOCK), 0), 1000, tier_blocks=0)


def test_each_chunk_of_a_prefill_is_recognised(reader):
    prefix = prefix_of([*IDS, 1], salt="tenant")
    reader.expect("other", prefix_of(IDS))
    reader.expect("ours", prefix)
    announce(reader, IDS, 0, 100, extra_keys=[["tenant"], *[None] * 99])
    announce(reader, IDS, 100, 300)
    announce(reader, IDS, 300, 400)
    assert reader.recognised_total == held(reader, prefix) == 400


@pytest.mark.parametrize("position", [0, 17, 3333, 6380, 6399])
def test_a_prompt_that_differs_in_one_id_is_filed_as_itself(reader, position):
    theirs = [*IDS[:position], IDS[position] + 1, *IDS[position + 1 :]]
    reader.expect("ours", prefix_of(IDS))
    announce(reader, theirs, 0, 400)
    assert (held(reader, prefix_of(theirs)), held(reader, prefix_of(IDS))) == (400, position // BLOCK)


@pytest.mark.parametrize("extra_key", ["salt", ["image", 0]])
def test_the_same_ids_under_a_salt_or_with_an_image_are_not_ours(reader, extra_key):
    reader.expect("ours", prefix_of(IDS))
    announce(reader, IDS, 0, 400, extra_keys=[[extra_key]])
    assert reader.recognised_total == held(reader, prefix_of(IDS)) == 0


@pytest.mark.parametrize("garbage", [-1, 2**32, "five", None, [1]])
def test_an_event_with_a_garbled_id_is_left_out(reader, garbage):
    reader.expect("ours", prefix_of(IDS))
    announce(reader, [*IDS[:50], garbage, *IDS[51:]], 0, 400)
    assert len(reader.tree) == 0
