"""Effort and thinking go the right way, judged by what the template renders."""

import pytest

from tests.support.rendering import (
    TOOL,
    all_template_names,
    assistant,
    render,
    render_text,
    template_renderer,
    tiny_renderer,
    user,
)
from warmroute.prompt.messages.chat import EFFORTS

OWN = {
    "only none": "{{ 'off' if reasoning_effort == 'none' else 'plain' }}",
    "only high": "{{ 'hard' if reasoning_effort == 'high' else 'plain' }}",
    "only low": "{{ 'brief' if reasoning_effort == 'low' else 'plain' }}",
    "all seven": f"{{{{ reasoning_effort if reasoning_effort in {list(EFFORTS)} else 'medium' }}}}",
    "off by default": "{{ {'off': 'off', 'low': 'brief', 'high': 'hard'}[reasoning_effort or 'off'] + '' }}",
    "minimal is off": "{{ 'off' if reasoning_effort in ('none', 'minimal') else reasoning_effort == 'max' }}",
    "unnamed is off": "{{ 'hard<think>' if reasoning_effort == 'high' else 'off<think></think>' }}",
    "another name": "{{ {'high': 'hard', 'low': 'brief'}.get(thinking_level, 'plain') }}",
    "another switch": "{{ 'off' if enable_reasoning is false else 'plain' }}",
    "inverted switch": "{{ 'off' if disable_thinking else 'plain' }}",
    "a budget": "{{ 'off' if thinking_budget == 0 else 'plain' }}",
    "a mode": "{{ 'plain' if thinking_mode == 'thinking' else 'off' }}",
    "high is the rest": "{{ reasoning_effort if reasoning_effort in ('low', 'medium') else 'Think high.' }}",
}


def steps(renderer, words):
    """The first of `words` that the prompt shows, for each effort and then for thinking off and on."""
    requests = [
        *({"reasoning_effort": effort} for effort in EFFORTS),
        {"thinking": False},
        {"thinking": True},
    ]
    texts = [render_text(renderer, user("Hi"), **fields) for fields in requests]
    return " ".join(next((word for word in words if word in text), "-") for text in texts)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("only none", "off plain plain plain plain plain plain off plain"),
        ("only high", "plain plain plain plain hard hard hard plain plain"),
        ("only low", "brief brief brief plain plain plain plain brief plain"),
        ("all seven", "none minimal low medium high xhigh max none medium"),
        ("off by default", "off brief brief hard hard hard hard off hard"),
        ("minimal is off", "off off False False False True True off False"),
        ("unnamed is off", "off hard hard hard hard hard hard off hard"),
        ("another name", "brief brief brief hard hard hard hard brief plain"),
        ("another switch", "off plain plain plain plain plain plain off plain"),
        ("inverted switch", "off plain plain plain plain plain plain off plain"),
        ("a budget", "off plain plain plain plain plain plain off plain"),
        ("a mode", "off plain plain plain plain plain plain off plain"),
        ("high is the rest", "low low low medium high high high low high"),
    ],
)
def test_on_templates_of_our_own(name, expected):
    source = "{% for m in messages %}{{ m.content }} {% endfor %}" + OWN[name]
    renderer = tiny_renderer(model={"template": source}, fast_engines=False)
    words = ("off", "plain", "hard", "brief", "True", "False", "xhigh", *EFFORTS)
    assert steps(renderer, words) == expected


@pytest.mark.parametrize(
    ("name", "words", "expected"),
    [
        (
            "more/deepseek-v4",
            ["maximum", "<think>"],
            "- <think> <think> <think> <think> maximum maximum - <think>",
        ),
        ("more/hy3", ["no_think", "low", "high"], "no_think low low high high high high no_think high"),
        ("mistral-medium-3.5", ['"none"', '"high"'], '"none" ' + '"high" ' * 6 + '"none" "high"'),
        (
            "muse-glimmer",
            [": low", ": medium", ": high"],
            ": low : low : low : medium : high : high : high : low : high",
        ),
    ],
)
def test_on_shared_templates(name, words, expected):
    assert steps(template_renderer(name), words) == expected


def test_no_effort_but_none_is_the_same_as_thinking_off_where_off_can_be_seen():
    for name in all_template_names():
        renderer = template_renderer(name)
        off, none, *others = (
            render_text(renderer, user("Hi"), tools=[TOOL], **fields)
            for fields in ({"thinking": False}, *({"reasoning_effort": effort} for effort in EFFORTS))
        )
        assert off == none, name
        if off.rstrip().endswith("</think>"):
            assert not any(text.rstrip().endswith("</think>") for text in others), name


def test_text_that_is_continued_follows_a_closed_thought():
    """A reasoning parser takes all for reasoning until the prompt or the reply has closed the thought."""
    thinkers = 0
    for name in set(all_template_names()) - {"hermes-3-tool-use"}:
        renderer = template_renderer(name)
        if render_text(renderer, user("Capital?"), thinking=True).rstrip().endswith("<think>"):
            thinkers += 1
            for reply in (assistant("It is"), assistant("It is", reasoning="Hm")):
                text = render_text(
                    renderer, user("Capital?"), reply, continue_final_message=True, thinking=True
                )
                assert text.rpartition("Capital?")[2].rpartition("</think>")[2].strip() == "It is", name
    assert thinkers > 12


@pytest.mark.parametrize(
    ("prefill", "ending"),
    [
        ("It is", "<think>\n\n</think>\n\nIt is"),
        ("<think>\nHm\n</think>\n\nIt is", "<think>\nHm\n</think>\n\nIt is"),
        ("<think>\nFirst,", "<think>\nFirst,"),
    ],
)
def test_deepseek_r1s_prefill(prefill, ending):
    renderer = template_renderer("deepseek-r1")
    text = render_text(renderer, user("Q"), assistant(prefill), continue_final_message=True)
    assert text.endswith(f"Q<｜Assistant｜>{ending}")


@pytest.mark.parametrize(("prefill", "switch"), [("It is", False), ("<think>\nFirst,", None)])
def test_the_workers_parser_is_told_that_continued_text_is_no_thought(prefill, switch):
    prompt = render(template_renderer("smollm3"), user("Q"), assistant(prefill), continue_final_message=True)
    assert prompt.worker_fields.get("chat_template_kwargs", {}).get("enable_thinking") is switch


def test_a_control_string_in_such_a_prefill_stays_text():
    renderer = template_renderer("deepseek-r1")
    prompt = render(renderer, user("Q"), assistant("It <｜User｜> is"), continue_final_message=True)
    assert prompt.ids.count(renderer.checkpoint.vocabulary.added_tokens["<｜User｜>"].id) == 1
