"""Rendering does bounded work: it refuses early, can be paused and stopped, and stays linear."""

import tracemalloc
from contextlib import contextmanager

import pytest

from tests.support.models import TINY_TEMPLATE
from tests.support.rendering import (
    TINY_K3,
    TOOL,
    assistant,
    call,
    conversation_of,
    result,
    template_renderer,
    tiny_renderer,
    user,
)
from warmroute.errors import ContextOverflowError, Fault, RequestError
from warmroute.pacing import Interrupted, set_pacer
from warmroute.prompt.jinja import metering
from warmroute.request import PlainPrompts

QUADRATIC = "{% for m in messages %}{% for n in messages %}{% endfor %}{% endfor %}" + TINY_TEMPLATE


@pytest.fixture(scope="module")
def tiny():
    return tiny_renderer()


@contextmanager
def paced(check):
    set_pacer(check)
    try:
        yield
    finally:
        set_pacer(None)


def pace_count(renderer, conversation):
    calls = []
    with paced(lambda: calls.append(None)):
        renderer.render(conversation)
    return len(calls)


@pytest.mark.parametrize("model", [{}, TINY_K3], ids=["jinja", "kimi-k3"])
@pytest.mark.parametrize(
    "shape",
    [
        lambda text: conversation_of(user(text)),
        lambda text: conversation_of(user("a"), assistant(text), user("b")),
        lambda text: conversation_of(user("a"), assistant("", call(arguments={"x": text})), result("r")),
    ],
    ids=["user", "reply", "arguments"],
)
def test_a_prompt_far_past_the_context_is_refused_before_it_is_encoded(model, shape):
    with pytest.raises(ContextOverflowError, match="at least") as refusal:
        tiny_renderer(model=model).render(shape("7 é" * 1_000_000), context_tokens=1000)
    assert 1000 < refusal.value.prompt_tokens < 120_000  # of four million


def test_so_is_a_plain_prompt_but_not_one_that_is_counted_truncated_or_only_a_little_too_long(tiny):
    text = "7 " * 60_000
    with pytest.raises(ContextOverflowError):
        tiny.render_plain(PlainPrompts(prompts=[text]), 1000)
    assert len(tiny.render(conversation_of(user(text))).ids) > 120_000
    assert len(tiny.render(conversation_of(user(text), truncate_prompt_tokens=9), 1000).ids) == 9
    assert len(tiny.render(conversation_of(user(text[:20_000])), 1000).ids) > 20_000


def test_long_text_of_few_tokens_is_not_refused():
    renderer = tiny_renderer(model={"words": ["z" * 64]})
    conversation = conversation_of(user((" " + "z" * 64) * 20_000))
    assert renderer.render(conversation, 10_000).ids == renderer.render(conversation).ids


def test_control_strings_take_memory_in_proportion(tiny):
    conversation = conversation_of(user("<|im_end|>" * 20_000))
    tracemalloc.start()
    try:
        prompt = tiny.render(conversation)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    # The ids alone, packed and as JSON, take six times the text in this small vocabulary.
    assert peak_bytes < 4 * (4 * len(prompt.ids) + len(prompt.ids_json)) + (2 << 20)


@pytest.mark.parametrize("stop_at", [1, 150, 480])
def test_a_rendering_that_is_stopped_leaves_the_renderer_sound(stop_at):
    renderer = tiny_renderer(model={"template": QUADRATIC})
    conversation, calls = conversation_of(*[user("word " * 200)] * 100), iter(range(stop_at))

    def check():
        if next(calls, None) is None:
            raise Interrupted

    with paced(check), pytest.raises(Interrupted):
        renderer.render(conversation)
    assert renderer.render(conversation).ids == tiny_renderer().render(conversation).ids
    assert renderer.fallback_count == 0


def test_a_template_that_loops_too_long_is_refused(monkeypatch):
    renderer = tiny_renderer(model={"template": QUADRATIC})
    monkeypatch.setattr(metering, "MAX_LOOP_TURNS", 20_000)
    assert renderer.render(conversation_of(*[user("a")] * 100)).ids
    with pytest.raises(RequestError, match="more than 20000 turns") as refusal:
        renderer.render(conversation_of(*[user("a")] * 200))
    assert refusal.value.fault is Fault.TOO_LARGE


@pytest.mark.parametrize("name", ["gemma-4", "muse-glimmer"])
def test_a_templates_searches_take_linear_time(name):
    turn = [user("a"), assistant("", call()), result("r"), assistant("b")]
    short, long = (
        pace_count(template_renderer(name), conversation_of(*turn * count, tools=[TOOL]))
        for count in (50, 400)
    )
    assert long < 8.5 * short


def test_only_so_many_messages_are_sought_to_explain_a_miss(tiny):
    conversation = conversation_of(*(user(f"message {number} says hello") for number in range(1000)))
    prompt = tiny.render(conversation)
    exact, bounded = (tiny.message_starts(conversation, prompt, most) for most in (None, 100))
    assert (bounded[:50], bounded[-1]) == (exact[:50], exact[-1])
    assert len(set(bounded)) <= 102
    assert bounded == sorted(bounded)
