"""The fast engine and the marks step back, loudly, when they would change a prompt."""

from itertools import count

import pytest

from tests.support.rendering import (
    added_ids,
    assistant,
    call,
    render,
    render_text,
    text_of,
    tiny_renderer,
    user,
)
from warmroute.errors import RequestError
from warmroute.prompt.control import ControlStrings
from warmroute.prompt.jinja import inlined
from warmroute.prompt.jinja.inlined import InliningSandbox
from warmroute.prompt.jinja.metering import METER
from warmroute.prompt.jinja.sandbox import Sandbox
from warmroute.prompt.jinja.template import ChatTemplate

CONTROLS = ControlStrings(["<|a|>", "<|user|>", "[e~[", "§"])


def rendered(source, text="x", *, fast=True):
    template = ChatTemplate(source, CONTROLS, {"eos_token": "<|a|>"}, fast)
    variables = {"messages": [user(text)], "text": text}
    answer = template.render(variables)
    assert answer.text == template.reference_text(variables)
    return answer


@pytest.mark.parametrize(
    ("source", "text", "literal_at"),
    [
        ("<|a|>{{ text }}{{ eos_token }}", "<|a|>", [5]),
        ("{{ '<|' + messages[0].role + '|>' + text }}", "<|user|>", [8]),
        ("{{ text }}[e~[", "[e~", [0]),
        ("§{{ text }}§", "§", [1]),
        ("{{ text | lower }}", "<|A|>", [0]),
        ("{% set end = '<|a|>' %}{{ text.split(end) | join(end) }}", "x<|a|>y", []),
        (
            "{% set both = text ~ '<|a|>' %}{{ both.endswith('<|a|>') }}{{ both | replace('<|a|>', '-') }}",
            "x",
            [],
        ),
        ("{{ text == eos_token }}{{ eos_token | length }}{{ text in ['<|a|>'] }}", "<|a|>", []),
    ],
)
def test_only_the_templates_own_control_strings_are_markup(source, text, literal_at):
    assert list(rendered(source, text).literal_at) == literal_at


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages[0].missing is defined }}{{ messages[0]['missing'] | default(1) }}"
        "{{ messages[0].keys() | list }}",
        "{{ {'items': 1}['items'] }}{{ {'strip': 2}.strip }}"
        "{{ messages[0].get('x', 3) }}{{ text.split(sep='x') }}",
        "{% for loop_ in 'ab' %}{{ loop.previtem }}{{ loop.nextitem }}{{ loop.length }}{% endfor %}",
        "{% for n in [1, 2, 3] %}{{ loop.previtem }}{{ loop.nextitem }}{{ loop.first }}{{ loop.last }}"
        "{{ loop.revindex }}{{ loop['last'] }}{{ loop.cycle(1, 2) }}{{ loop.changed(n > 1) }}{% endfor %}",
        "{% for n in [1, 2, 3] if n != 3 %}{{ loop.last }}{{ loop.length }}{% else %}none{% endfor %}",
        "{% for n in [[[]], []] recursive %}{{ loop.depth }}{{ loop.last }}{{ loop(n) }}{% endfor %}",
        "{% macro m(a, b=2) %}{{ a }}{{ b }}{{ caller() }}{% endmacro %}"
        "{% for _ in 'a' %}{% call m(1) %}c{% endcall %}{% endfor %}",
        "{{ [1e21, 1e-7, 1.0, 10**30, none, (1,), {1: '\\x7f\\x00'}] | tojson }}"
        "{{ [{}, [], 'é'] | tojson }}{{ none }}",
        "{% set ns = namespace(a=none) %}{{ ns.a }}{{ ns.b is defined }}{{ text.__class__ }}{{ ns._x }}",
        "{% set ns = namespace({'a': 1}, self=2) %}{% set ns.b = [ns.a] %}{{ ns }}{{ ns['b'] }}{{ ns.self }}"
        "{{ ns.__dict__ }}{{ ns is mapping }}{{ ns is iterable }}",
    ],
)
def test_the_fast_engine_agrees_on_odd_templates(source):
    assert rendered(source) == rendered(source, fast=False)


@pytest.mark.parametrize(
    "source", ["{{ messages.append(1) }}", "{{ messages[0].pop('role') }}", "{{ messages.strip() }}"]
)
def test_the_fast_engine_is_still_a_sandbox(source):
    with pytest.raises(RequestError):
        ChatTemplate(source, CONTROLS, {}, fast=True).render({"messages": [user("a")]})


def test_a_fast_engine_that_differs_at_load_is_not_used(monkeypatch, caplog):
    monkeypatch.setattr(inlined, "_tojson", lambda value: "wrong")
    renderer = tiny_renderer()
    assert (renderer.engines["template"], renderer.fallback_count) == ("jinja2", 1)
    assert "differs from Jinja2" in caplog.text


def test_one_that_differs_in_service_is_caught_by_a_spot_check(monkeypatch, caplog):
    renderer = tiny_renderer()
    history = [user("<|im_end|>"), assistant("", call(arguments={"a": 1e21}))]
    right = render(renderer, *history).ids
    monkeypatch.setattr(inlined, "_is_plain", lambda value: True)
    prompts = [render(renderer, *history).ids for _ in range(256)]
    assert prompts[0] != right == prompts[-1]
    assert (renderer.engines["template"], renderer.fallback_count) == ("jinja2", 1)
    assert "differs from Jinja2" in caplog.text


def test_a_template_that_computes_its_markup_still_works_and_still_guards(caplog):
    renderer = tiny_renderer(chat_template="{{ '<|im_%s|>' % 'start' }}{{ messages[0].content }}")
    prompt = render(renderer, user("a <|im_end|> <"))
    assert (text_of(renderer, prompt), added_ids(renderer, prompt.ids)) == ("<|im_start|>a <|im_end|> <", [1])
    assert "cannot be marked" in caplog.text


def test_fast_engines_can_be_switched_off():
    slow = tiny_renderer(fast_engines=False)
    assert slow.engines["template"] == "jinja2"
    assert render_text(slow, user("a")) == render_text(tiny_renderer(), user("a"))


@pytest.mark.parametrize(
    ("body", "turn_count"),
    [
        ("{% if not ns.done %}{{ n }}{% set ns.done = n == 2 %}{% endif %}", 4),
        ("{% if ns.done %}{% elif n == 2 %}{% set ns.done = true %}{% else %}{{ n }}{% endif %}", 4),
        ("{% set m = n * 2 %}{% if not ns.done and m > 2 %}{{ m }}{% set ns.done = true %}{% endif %}", 4),
        ("{% if not ns.done or n == 7 %}{{ n }}{% set ns.done = true %}{% endif %}", 9),
        ("{% if not ns.done %}{% set ns.done = true %}{% else %}{{ n }}{% endif %}", 9),
        ("{% set ns.done = n is odd %}{% if not ns.done %}{{ n }}{% endif %}", 9),
        ("{% set ns = {'done': n is odd} %}{% if not ns.done %}{{ n }}{% endif %}", 9),
        ("{% if not loop.first %}{{ n }}{% endif %}", 9),
        ("{% if n.real %}{{ n }}{% endif %}", 9),
    ],
)
def test_the_fast_engine_leaves_only_a_loop_that_has_nothing_left_to_do(body, turn_count):
    source = f"{{% set ns = namespace(done=false) %}}{{% for n in range(9) %}}{body}{{% endfor %}}"
    meter = count()
    assert (
        InliningSandbox().from_string(source).render({METER: meter}) == Sandbox().from_string(source).render()
    )
    assert next(meter) == turn_count
