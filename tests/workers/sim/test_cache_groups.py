"""The simulated engine's cache groups, against recordings of real vLLM and against its scheduler."""

import json
import lzma
from array import array
from collections import Counter
from pathlib import Path
from random import Random
from types import SimpleNamespace

import msgspec
import pytest

from tests.support.newest_vllm import Layout
from tests.support.piped_engine import piped_engine
from warmroute.errors import SetupError
from warmroute_workers.sim.engine import Engine
from warmroute_workers.sim.engine_request import EngineRequest
from warmroute_workers.sim.layouts import layout_text, parse_layout
from warmroute_workers.sim.server.events import as_vllm, block_hashes

CAPTURES = Path(__file__).parents[1] / "captures" / "hybrid"


def run(engine, prompt, reply=(300,)):
    """Returns the request's cached tokens, and each step's events."""
    owner = SimpleNamespace(ids=array("I", [*prompt, *reply]), adapter=None, salt=None, weights=None)
    request = EngineRequest(len(prompt), len(reply), block_hashes(owner, engine.layout), owner)
    engine.add(request)
    batches = []
    while engine.busy:
        step = engine.step()
        batches.append([each for event in step.events for each in as_vllm(event, engine.layout)])
        if step.load:
            engine.finish_load(step.load)
    return request.cached_tokens, list(filter(None, batches))


class Renamer:
    """Hashes are opaque, so each is replaced by its order of appearance."""

    def __init__(self):
        self._names = {None: None}

    def __call__(self, batches):
        return [[self._renamed(event) for event in batch] for batch in batches]

    def _renamed(self, event):
        hashes = [event.get("parent_block_hash"), *event["block_hashes"]]
        parent, *names = [self._names.setdefault(each, len(self._names)) for each in hashes]
        return event | {"parent_block_hash": parent, "block_hashes": names}


def recording(name):
    """The number of blocks, and each request with its batches of events."""
    meta, *lines = map(json.loads, lzma.decompress((CAPTURES / f"{name}.jsonl.xz").read_bytes()).splitlines())
    requests = []
    for line in lines:
        if line["kind"] == "request":
            requests.append(SimpleNamespace(**line, batches=[]))
        else:
            requests[-1].batches.append([event for event in line["payload"][1] if "block_hashes" in event])
    return int(meta["cache_config_info"]["num_gpu_blocks"]), requests


@pytest.mark.parametrize(
    ("name", "layout"), [("state-0.36.0", "3xstate,full,block=64"), ("eagle-0.36.0", "full,drafter")]
)
def test_recorded_hits_and_events(name, layout):
    block_count, requests = recording(name)
    engine, ours, theirs = Engine(parse_layout(layout, 32), block_count=block_count), Renamer(), Renamer()
    for each in requests:
        cached_tokens, batches = run(engine, each.prompt, each.output)
        assert (cached_tokens, ours(batches)) == (each.cached_tokens, theirs(each.batches)), each.name


@pytest.mark.parametrize(
    ("name", "layout", "hits_since_0_36"),
    [
        ("window-0.32.0", "3xwindow=128,full", {"whole blocks, extended": 224}),
        ("state-0.32.0", "3xstate,full,block=64", {"next turn, reply kept": 896}),
        ("state-partial-0.32.0", "3xstate,full,block=128,unit=32", {"next turn, reply kept": 1792}),
    ],
)
def test_hits_recorded_on_real_models(name, layout, hits_since_0_36):
    """vLLM 0.32 kept no checkpoint at a prompt's very end, and no state at a reply's last boundary."""
    block_count, requests = recording(name)
    engine = Engine(parse_layout(layout, 32), block_count=block_count)
    hits = {each.name: run(engine, each.prompt, each.output)[0] for each in requests}
    assert hits == {each.name: each.cached_tokens for each in requests} | hits_since_0_36


def test_the_tier_takes_the_recorded_blocks_and_states():
    def in_tier(batches):
        events = [event for batch in batches for event in batch if event["medium"] == "CPU"]
        return Counter((e["group_idx"], e["block_size"], *e["token_ids"]) for e in events)

    block_count, requests = recording("state-cpu-tier-0.32.0")
    engine = Engine(parse_layout("3xstate,full", 64), block_count=block_count, tier_blocks=1000)
    for each in requests:
        if each.name != "next turn, reply kept":  # 0.32 had no state for the reply, and so computed more
            assert in_tier(run(engine, each.prompt, each.output)[1]) == in_tier(each.batches), each.name


@pytest.mark.parametrize(
    ("layout", "hit"),
    [("3xstate,full", 1472), ("window=128,full", 1472), ("3xstate,full,unit=16", 1488)],
)
def test_a_tier_and_a_pull_serve_only_where_there_is_a_checkpoint(layout, hit):
    source, puller = (Engine(parse_layout(layout, 64), block_count=99, tier_blocks=99) for _ in range(2))
    prompt = list(range(1500))
    extended, parted = [*prompt, *range(100)], [*prompt[:900], *range(700)]
    run(source, prompt)
    assert source.reset_cache()
    for ids, expected in (parted, 0), (extended, hit):
        owner = SimpleNamespace(ids=array("I", ids), adapter=None, salt=None, weights=None)
        request = EngineRequest(len(ids), 1, block_hashes(owner, source.layout), owner)
        reach = source.cache.tier_reach(request.block_hashes, len(ids), 0)
        puller.receive(request, 0, reach)
        assert reach == puller.local_tokens(request) == expected
    assert run(source, extended)[0] == run(puller, extended)[0] == hit


def agent_traffic(seed, block_tokens, count):
    """Conversations under a few system prompts that go on, fork, are edited and are sent again."""
    chance = Random(seed)

    def words(most):
        return [chance.randrange(256) for _ in range(chance.randint(1, most))]

    systems, histories = [words(6 * block_tokens) for _ in range(3)], []
    for _ in range(count):
        kinds = ["new", "turn", "turn without the reply", "fork", "edit", "again"]
        [kind] = chance.choices(kinds, [2, 10, 3, 2, 2, 1]) if histories else ["new"]
        at = chance.randrange(-min(len(histories), 5), 0) if histories else 0
        before, reply = histories[at] if histories else ([], [])
        if kind == "new" or len(before) > 25 * block_tokens:
            prompt = chance.choice(systems) + words(4 * block_tokens)
        elif kind == "again":
            prompt = before
        elif kind == "edit":
            prompt = before[: chance.randrange(len(before))] + words(2 * block_tokens)
        else:
            prompt = before + reply * (kind != "turn without the reply") + words(2 * block_tokens)
        if kind != "again" and chance.random() < 0.2:  # at a boundary, or just after one
            prompt += [7] * (-len(prompt) % block_tokens + chance.randrange(2))
        if kind.startswith("turn"):
            del histories[at]
        histories.append((prompt, words(chance.choice([2, 2 * block_tokens]))))
        yield histories[-1]


STATES = ("state",) * 3 + ("full",)
REAL_LAYOUTS = {
    "full,block=16": Layout(("full",), 16),
    "full,block=16,drafter": Layout(("full",), 16, has_drafter=True),
    "3xstate,full,block=16": Layout(STATES, 16),
    "3xstate,full,block=64,unit=16": Layout(STATES, 64, match_unit=16),
    "window=40,full,block=16": Layout(("window", "full"), 16, window_tokens=40),
    "3xwindow=64,full,block=16": Layout(("window",) * 3 + ("full",), 16, window_tokens=64),
    "3xchunked=64,full,block=16": Layout(("chunked",) * 3 + ("full",), 16, window_tokens=64),
    # The drafter's layer joins the group of full attention, so the other kind needs two layers as well.
    "state,full,block=16,drafter": Layout(("state", "state", "full"), 16, has_drafter=True),
    "state,full,block=64,unit=16,drafter": Layout(("state", "state", "full"), 64, None, 16, True),
    "window=40,full,block=16,drafter": Layout(("window", "window", "full"), 16, 40, has_drafter=True),
    "state,window=40,full,block=16": Layout(("state", "window", "full"), 16, window_tokens=40),
}


@pytest.fixture(scope="module")
def real():
    with piped_engine() as engine:
        yield engine


@pytest.mark.vllm
@pytest.mark.parametrize("text", REAL_LAYOUTS)
def test_hits_and_events_are_those_of_the_newest_vllm(real, text):
    layout = parse_layout(text, 16)
    size = layout.block_tokens
    block_count, context_tokens, step_tokens = 120, 32 * size, 6 * size + 5
    stated = real.start(
        REAL_LAYOUTS[text], blocks=block_count, context_tokens=context_tokens, max_step_tokens=step_tokens
    )
    engine = Engine(layout, block_count=block_count, max_step_tokens=step_tokens)
    assert stated == engine.cache.needs.stated_tokens(block_count, context_tokens)
    ours, theirs, seen = Renamer(), Renamer(), Counter()
    for number, (prompt, reply) in enumerate(agent_traffic(0, size, 400)):
        real_cached, payloads = real.run(prompt, reply)
        real_batches = [msgspec.msgpack.decode(payload)[1] for payload in payloads]
        cached_tokens, batches = run(engine, prompt, reply)
        assert (cached_tokens, ours(batches)) == (real_cached, theirs(real_batches)), f"request {number}"
        seen.update([cached_tokens > 0, *(event["type"] for batch in batches for event in batch)])
    assert min(seen[True], seen["BlockRemoved"]) > 200


@pytest.mark.parametrize(
    "text", ["qwen,unit=64,drafter", "kimi-k3", "gemma", "llama4", "window=128@4,full@256"]
)
def test_a_layout_is_read_back_from_its_text(text):
    layout = parse_layout(text, 16)
    assert parse_layout(layout_text(layout), layout.block_tokens) == layout


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("qwen3", "does not know 'qwen3'"),
        ("window=0,full", "does not know 'window=0'"),
        ("3xstate", "needs a full group"),
        ("state@32,full", "one size"),
        ("chunked=40,full", "whole number of blocks"),
        ("gpt-oss,unit=16", "needs state groups"),
        ("qwen,unit=100", "divisor of the block size, which is 1088"),
    ],
)
def test_an_impossible_layout_is_refused(text, problem):
    with pytest.raises(SetupError, match=problem):
        parse_layout(text, 16)
