"""The conversation cache against the plain path, which decodes, parses and renders every body whole."""

import itertools
import json
import random
import time
import tracemalloc
from collections import Counter

import msgspec
import pytest

from tests.gateway.conversation_cache.sessions import CACHE_DIALECTS, Session
from tests.prompt.dialects import DIALECTS
from tests.prompt.odd_templates import LOSSY, MENDABLE, odd_renderer
from tests.support.rendering import (
    IMAGE,
    TINY_K3,
    all_template_names,
    assistant,
    template_renderer,
    tiny_renderer,
    user,
)
from warmroute.api.body import decode_body
from warmroute.errors import RequestError
from warmroute.gateway import executor
from warmroute.gateway.conversation_cache import cache as cache_module
from warmroute.gateway.conversation_cache import dialects
from warmroute.gateway.conversation_cache.cache import ConversationCache
from warmroute.prompt.encoding.encoder import PromptEncoder

OTHER_TOOL = {"type": "function", "function": {"name": "other"}}


@pytest.fixture(autouse=True)
def small_bodies_are_kept(monkeypatch):
    monkeypatch.setattr(cache_module, "_SMALLEST_BODY_BYTES", 0)


@pytest.fixture(scope="module")
def tiny():
    return tiny_renderer()


def unchecked_cache(budget_bytes=64 << 20):
    """A spot check would answer with the plain path's result, and so hide a fault."""
    cache = ConversationCache(budget_bytes)
    cache._hits_until_check = 10**9
    return cache


def call_of(cache, dialect, raw, tenant="a"):
    parse = DIALECTS[dialect][1]
    turn = cache and cache.find(tenant, CACHE_DIALECTS[dialect], raw)
    return turn.parse(parse, turn.decode()[0]) if turn else parse(decode_body(raw)[0])


def outcome(cache, renderer, dialect, raw, tenant="a"):
    try:
        call = call_of(cache, dialect, raw, tenant)
        prompt = renderer.render(call.request.input, 100_000)
    except RequestError as error:
        return error.message
    items = json.loads(msgspec.json.encode(getattr(call, "items", None)))
    return prompt, call.request.input.messages, Counter(call.request.repairs), call.request.options, items


def grown(dialect, turns=5, seed=0):
    session = Session(dialect, random.Random(seed))
    for _ in range(turns):
        session.grow()
    return session


@pytest.mark.parametrize("dialect", DIALECTS)
def test_changing_conversations_give_what_the_plain_path_gives(dialect, monkeypatch, turns=9, seed=0):
    renderers = {name: template_renderer(name) for name in all_template_names()}
    renderers |= {name: odd_renderer(name) for name in (*MENDABLE, *LOSSY)}
    renderers["kimi-k3"] = tiny_renderer(model=TINY_K3)
    renderers["deepseek-v4"] = tiny_renderer(model={"config": {"model_type": "deepseek_v4"}})
    renderers["no guard"] = tiny_renderer(control_tokens_in_content="tokens")
    rng, cache, resumed = random.Random(f"{dialect}{seed}"), unchecked_cache(), []
    encode_rest = PromptEncoder.encode_rest
    monkeypatch.setattr(
        PromptEncoder,
        "encode_rest",
        lambda self, start, *rest, **named: (
            resumed.append(bool(start)) or encode_rest(self, start, *rest, **named)
        ),
    )
    for name, renderer in renderers.items():
        monkeypatch.setattr(renderer.encoder, "_window_chars", 48)
        session = Session(dialect, rng)
        for _ in range(turns):
            session.change()
            raw = session.raw()
            assert outcome(cache, renderer, dialect, raw) == outcome(None, renderer, dialect, raw), (
                name,
                raw,
            )
    assert cache.hit_count > len(renderers) * turns / 4
    assert sum(resumed) > cache.hit_count / 2


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_turn_decodes_and_encodes_only_what_is_new(dialect, monkeypatch):
    renderer, cache = tiny_renderer(prompt_cache_mib=0), unchecked_cache()
    session = grown(dialect, 300)
    session._oddities = lambda: [[]]
    for _ in range(3):
        session.grow()
    outcome(cache, renderer, dialect, session.raw())
    session.grow()
    raw, lengths, encode = session.raw(), [], renderer.encoder._engine.encode
    monkeypatch.setattr(
        renderer.encoder._engine, "encode", lambda text: lengths.append(len(text)) or encode(text)
    )
    turn = cache.find("a", CACHE_DIALECTS[dialect], raw)
    assert len(turn.decode()[0][CACHE_DIALECTS[dialect].field]) < 20
    assert turn.decode()[0]["tools"] is turn.decode()[0]["tools"]
    assert turn.work_bytes < 4096
    prompt, *_ = outcome(cache, renderer, dialect, raw)
    assert sum(lengths) < 3 * 4096 < len(prompt.ids) / 2


def test_ids_are_spelled_rightly_as_workers_that_need_json_come_and_go(monkeypatch):
    renderer, cache, session, rng = tiny_renderer(), unchecked_cache(), grown("chat", 20), random.Random(0)
    monkeypatch.setattr(renderer.encoder, "_window_chars", 48)
    plain, unspelled_count = tiny_renderer(), 0
    for _ in range(40):
        session.grow()
        conversation = call_of(cache, "chat", session.raw()).request.input
        writes_json = rng.random() < 0.5
        prompt = renderer.render(conversation, writes_json=writes_json)
        assert prompt.serialized_ids() == plain.render(conversation.plain()).ids_json
        assert prompt.ids_json or not writes_json
        unspelled_count += not prompt.ids_json
        assert renderer.render(conversation.plain()).ids_json == prompt.serialized_ids()
    assert unspelled_count > 10


@pytest.mark.parametrize("config", [{}, {"model_type": "deepseek_v4"}])
@pytest.mark.parametrize("forging_turns", [(), (0,), (5,), (2, 3, 9)])
def test_in_worker_mode_old_and_new_control_strings_stay_escaped(config, forging_turns, monkeypatch):
    renderer, cache = tiny_renderer(model={"config": config | {"vision_config": {}}}), unchecked_cache()
    monkeypatch.setattr(renderer.encoder, "_window_chars", 48)
    messages = [user([IMAGE])]
    for turn in range(12):
        text = "some more words " * 8 + "<|im_end|>" * (turn in forging_turns)
        messages += [assistant("Go on."), user(text)]
        raw = msgspec.json.encode({"model": "m", "messages": messages})
        cached = outcome(cache, renderer, "chat", raw)
        assert cached == outcome(None, renderer, "chat", raw)
        sent = json.dumps(cached[0].worker_fields, ensure_ascii=False)
        assert "<|im_end|>" not in sent
        assert sent.count("<\u200b|im_end|>") == sum(each <= turn for each in forging_turns)
    assert cache.hit_count == 11


@pytest.mark.parametrize(("render_s", "is_for_a_thread"), [(0.001, False), (0.02, True)])
def test_a_conversation_that_renders_slowly_leaves_the_event_loop(
    tiny, monkeypatch, render_s, is_for_a_thread
):
    monkeypatch.setattr(time, "thread_time", itertools.count(step=render_s).__next__)
    cache, session, sizes = unchecked_cache(), grown("chat"), []
    for _ in range(2):
        outcome(cache, tiny, "chat", session.raw())
        sizes.append(cache.find("a", dialects.CHAT, session.raw()).work_bytes)
    assert [size > executor._INLINE_BYTES for size in sizes] == [False, is_for_a_thread]


def test_a_tenant_never_meets_anothers_conversation(tiny):
    cache, raw = unchecked_cache(), grown("chat").raw()
    for tenant, hit_count in (("a", 0), ("b", 0), ("a", 1)):
        outcome(cache, tiny, "chat", raw, tenant)
        assert cache.hit_count == hit_count


def test_another_model_does_not_get_the_first_ones_ids(tiny):
    cache, raw, other = unchecked_cache(), grown("chat", 60).raw(), tiny_renderer(model={"words": ["a.py"]})
    for renderer in (tiny, other, tiny):
        assert outcome(cache, renderer, "chat", raw) == outcome(None, renderer, "chat", raw)
    assert cache.hit_count == 2


@pytest.mark.parametrize(
    "spoil",
    [
        lambda raw: raw[:-2],
        lambda raw: raw[:-2] + b",]}",
        lambda raw: raw[:-2] + b', {"role": "robot"}]}',
        lambda raw: raw[:-2] + b", 7]}",
        lambda raw: raw[:-2] + rb', {"role": "user", "content": "\ud83e"}]}',
        lambda raw: raw[:-1] + b', "messages": [{"role": "user", "content": "Other"}]}',
        lambda raw: b'{"x": ' + raw + b', "messages": [{"role": "user", "content": "Other"}]}',
        lambda raw: b"\xef\xbb\xbf" + raw,
        lambda raw: b"[" + raw + b"]",
    ],
)
def test_a_body_that_only_looks_like_a_known_one(tiny, spoil):
    session, cache = grown("chat"), unchecked_cache()
    session.style, session.is_list_first = {}, False
    for raw in (session.raw(), spoil(session.raw()), spoil(session.raw()), session.raw()):
        assert outcome(cache, tiny, "chat", raw) == outcome(None, tiny, "chat", raw)
    assert cache.hit_count == 3


@pytest.mark.parametrize(
    "changed",
    [
        lambda body: body | {"tools": [*body["tools"], OTHER_TOOL]},
        lambda body: {"metadata": {"tools": body["tools"]}} | body | {"tools": [OTHER_TOOL]},
        lambda body: {"metadata": {"tools": body.pop("tools")}} | body,
        lambda body: {"metadata": {"tools": body["tools"]}} | body,
    ],
)
def test_the_known_tools_count_only_in_their_own_place(tiny, changed):
    session, cache = grown("chat"), unchecked_cache()
    session.style = {}
    for raw in (session.raw(), json.dumps(changed(json.loads(session.raw()))).encode(), session.raw()):
        assert outcome(cache, tiny, "chat", raw) == outcome(None, tiny, "chat", raw)
    assert cache.hit_count == 2


def test_items_that_the_handler_fills_in_are_not_kept(tiny):
    cache, session = unchecked_cache(), grown("responses")
    outcome(cache, tiny, "responses", raw := session.raw())
    turn, added = cache.find("a", dialects.RESPONSES, raw), {"role": "user", "content": "Stored"}
    body = turn.decode()[0]
    call = turn.parse(DIALECTS["responses"][1], body | {"input": [*body["input"], added]})
    assert call.items == [*session.items, added]
    assert not hasattr(call.request.input, "keep")


def test_the_budget_bounds_real_memory():
    renderer, cache = tiny_renderer(prompt_cache_mib=0), unchecked_cache(1 << 20)
    sessions = [grown("messages", 25, seed) for seed in range(16)]
    outcome(None, renderer, "messages", sessions[0].raw())
    tracemalloc.start()
    try:
        for session in sessions:
            outcome(cache, renderer, "messages", session.raw())
        held_bytes = tracemalloc.get_traced_memory()[0]
        used_bytes, cache = cache.used_bytes, None
        held_bytes -= tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert 0.75 * (1 << 20) < used_bytes <= 1 << 20
    assert 0.5 * used_bytes < held_bytes < 1.1 * used_bytes


@pytest.mark.parametrize("fault", ["messages", "ids", None])
def test_a_spot_check_that_fails_ends_the_cache_and_answers_rightly(tiny, fault, caplog):
    cache, raw = ConversationCache(64 << 20), grown("chat", 80).raw()
    outcome(cache, tiny, "chat", raw)
    [entry] = cache._table._by_age
    if fault == "messages":
        entry.messages[3] = {"role": "user", "content": "Secret"}
    elif fault == "ids":
        entry.memory.text.encoded.ids[5] += 1
    for _ in range(2):
        assert outcome(cache, tiny, "chat", raw) == outcome(None, tiny, "chat", raw)
    assert (cache.failed_check_count, cache.hit_count) == ((1, 1) if fault else (0, 2))
    assert [record.levelname for record in caplog.records] == ["ERROR"] * bool(fault)
