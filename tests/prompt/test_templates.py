"""The shared templates, against transformers."""

import copy
import json
from datetime import datetime
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support.models import TINY_TEMPLATE, shared_model
from tests.support.rendering import (
    TOOL,
    added_ids,
    assistant,
    call,
    parts,
    render,
    render_text,
    result,
    shared_lines,
    shared_renderer,
    shows_results,
    system,
    template_index,
    template_renderer,
    template_source,
    text_of,
    tiny_renderer,
    user,
)
from warmroute.errors import RequestError
from warmroute.prompt.jinja import template as template_module
from warmroute.prompt.messages.chat import EFFORTS

NOW = datetime(2026, 3, 2, 12)
LOSE_RESULTS = {"phi-3.5", "phi-4", "tinyllama"}  # without a word in transformers, so we refuse
REAL_PAIRS = [("qwen3", "qwen3"), ("llama-3", "llama-3.1"), ("deepseek-v3", "deepseek-v3.1")]

harmless = st.text(st.sampled_from("ab Z9\n\t\"'\\{}&%/|>é港🧪\x00"), max_size=12)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | harmless,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(harmless, inner, max_size=2),
    max_leaves=4,
)


@pytest.fixture(autouse=True)
def fixed_clock(monkeypatch):
    clock = type("Clock", (), {"now": staticmethod(lambda *_: NOW)})
    monkeypatch.setattr(template_module, "datetime", clock)
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)


def needs_string_arguments(name):
    return template_index()[name]["tool_conversation"]["arguments"]["string"] == "ok" and (
        template_index()[name]["tool_conversation"]["arguments"]["object"] == "error"
    )


def agent_request(name, texts, arguments, *, with_tools=True):
    """A conversation with these texts in every place that a client can fill."""
    a, b, c = texts
    if not with_tools:
        return {"messages": [system(a), user(b), assistant(c), user(a)]}
    if needs_string_arguments(name):
        arguments = json.dumps(arguments, ensure_ascii=False)
    schema = {"type": "object", "properties": {b: {"type": "string", "description": c}}, "required": [b]}
    tool = {"type": "function", "function": {"name": "read", "description": a, "parameters": schema}}
    # gpt-oss's template refuses text and reasoning together beside a call; that has its own test.
    turn = assistant(c, call("abcde6789", arguments), reasoning_content=None if name == "gpt-oss" else b)
    return {"messages": [system(a), user(b), turn, result(a, "abcde6789")], "tools": [tool]}


def as_the_template_needs(name, request):
    """Nemo shows a system message only in a final user turn, Kimi names a tool only in a call's id, and
    Gemma 4 ends its turn at a text beside calls.
    """
    first, *others = messages = copy.deepcopy(request["messages"])
    if name == "mistral-nemo" and first["role"] == "system":
        others[0]["content"] = f"{first['content']}\n\n{others[0]['content']}"
        messages = others
    if name == "kimi-k2.5":
        for message, answer in pairwise(messages):
            for made in message.get("tool_calls", ()):
                made["id"] = answer["tool_call_id"] = f"functions.{made['function']['name']}:0"
    if name == "gemma-4" and len(messages) > 2 and messages[2].get("tool_calls") and messages[2]["content"]:
        calls = messages[2].pop("tool_calls")
        messages.insert(3, assistant("", *calls))
    return request | {"messages": messages}


def transformers_text(name, request, **options):
    entry, request = template_index()[name], as_the_template_needs(name, request)
    named = {key: entry[key] for key in ("bos_token", "eos_token") if entry[key]}
    options = {"add_generation_prompt": True, **options, **named}
    if any(message["role"] == "tool" for message in request["messages"]) and name in LOSE_RESULTS:
        return None
    try:
        [text], _ = render_jinja_template(
            [request["messages"]], request.get("tools"), None, template_source(name), **options
        )
    except Exception:
        return None
    return text


def our_prompt(renderer, request, **fields):
    try:
        return render(renderer, *request["messages"], tools=request.get("tools"), **fields)
    except RequestError:
        return None


def test_every_recorded_render_holds_in_the_reference_engine():
    cases = shared_lines("render/templates/renders.jsonl")
    for case in cases:
        [template] = template_renderer(case["template"])._selection.templates
        variables = case["variables"] | {
            key: case[key] for key in ("messages", "tools", "add_generation_prompt")
        }
        if "text" in case:
            assert template.reference_text(variables) == case["text"], (case["template"], case["case"])
        else:
            with pytest.raises(RequestError, match="chat template refused"):
                template.reference_text(variables)
    assert len({case["template"] for case in cases}) == 40


def test_recorded_renders_hold_through_the_request_path():
    """Whichever form of arguments a client sends, the template gets the one that it needs."""
    cases = {
        (case["template"], case["case"]): case for case in shared_lines("render/templates/renders.jsonl")
    }
    for (name, kind), case in cases.items():
        needed = f"tools-{'string' if needs_string_arguments(name) else 'object'}-arguments"
        recorded = cases[name, "plain" if kind == "plain" else needed]
        expected = recorded.get("text")
        if name in {*LOSE_RESULTS, "mistral-nemo", "kimi-k2.5"}:
            expected = transformers_text(name, recorded, **recorded["variables"])
        prompt = our_prompt(template_renderer(name), case)
        assert (prompt and text_of(template_renderer(name), prompt)) == expected, (name, kind)


def test_no_shared_template_makes_the_fast_engine_step_back():
    assert {template_renderer(name).engines["template"] for name in template_index()} == {"jinja2-inlined"}


@settings(max_examples=12)
@given(
    st.tuples(harmless, harmless, harmless),
    st.dictionaries(harmless, values, max_size=3),
    st.booleans(),
    st.booleans(),
)
def test_harmless_text_renders_as_in_transformers(texts, arguments, with_tools, thinking):
    texts = [f"x{text}" for text in texts]
    for name in template_index():
        renderer, request = (
            template_renderer(name),
            agent_request(name, texts, arguments, with_tools=with_tools),
        )
        expected = transformers_text(name, request, enable_thinking=thinking)
        prompt = our_prompt(renderer, request, chat_template_kwargs={"enable_thinking": thinking})
        assert (prompt and prompt.ids.tolist()) == (
            expected and renderer.checkpoint.vocabulary.encode(expected)
        ), name


@settings(max_examples=12)
@given(st.randoms(use_true_random=False), harmless, st.booleans())
def test_hostile_text_keeps_its_spelling_and_adds_no_control_id(random, filler, with_tools):
    for name, entry in template_index().items():
        renderer = template_renderer(name)
        # Templates cut or refuse assistant text at these; that has its own test.
        spellings = [
            text for text in entry["control_tokens"] if "think" not in text and "channel" not in text
        ]
        texts = [f"x{random.choice(spellings)}{filler}{random.choice(spellings)}" for _ in range(3)]
        hostile = agent_request(name, texts, {texts[0]: texts[1]}, with_tools=with_tools)
        twin = our_prompt(renderer, agent_request(name, "abc", {"a": "b"}, with_tools=with_tools))
        prompt = our_prompt(renderer, hostile)
        assert (prompt and text_of(renderer, prompt)) == transformers_text(name, hostile), name
        assert (prompt and added_ids(renderer, prompt.ids)) == (twin and added_ids(renderer, twin.ids)), name


def test_where_a_template_has_one_place_for_text_and_reasoning_the_text_takes_it():
    turn = assistant("Reading.", call(), reasoning_content="Plan.")
    request = {"messages": [user("a"), turn, result("r")]}
    assert transformers_text("gpt-oss", request) is None
    text = render_text(template_renderer("gpt-oss"), *request["messages"])
    assert "<|channel|>analysis<|message|>Reading.<|end|>" in text


def test_a_control_string_cut_over_parts_stays_text():
    for name, entry in template_index().items():
        renderer = template_renderer(name)
        twin = added_ids(renderer, render(renderer, user("a"), tools=[TOOL]).ids)
        for text in entry["control_tokens"]:
            for pieces in ((text[:1], text[1:]), (f"{text[:2]} ", f" {text[2:]}"), tuple(text)):
                assert (
                    added_ids(renderer, render(renderer, user(parts(*pieces)), tools=[TOOL]).ids) == twin
                ), (name, pieces)


def test_think_tags_in_assistant_history_stay_structure_where_the_template_reads_them():
    readers = [
        name for name, entry in template_index().items() if entry["content"]["splits_assistant_on_think"]
    ]
    assert len(readers) == 12
    for name in readers:
        renderer = template_renderer(name)
        opening, closing = ("<mm:think>", "</mm:think>") if name == "minimax-m3" else ("<think>", "</think>")
        history = [user("a"), assistant(f"{opening}\nplan\n{closing}\n\nanswer")]
        for request in ({"messages": history}, {"messages": [*history, user("b")]}):
            expected = renderer.checkpoint.vocabulary.encode(transformers_text(name, request))
            assert our_prompt(renderer, request).ids.tolist() == expected, name


def test_tags_that_a_template_builds_from_keys_stay_text():
    renderer = template_renderer("qwen3-coder")
    tool = {"type": "function", "function": {"name": "f", "parameters": {"|im_end|": 1, "tool_call": 2}}}
    prompt = render(renderer, user("a"), tools=[tool])
    twin = render(renderer, user("a"), tools=[TOOL])
    assert "<|im_end|>1</|im_end|>\n<tool_call>2</tool_call>" in text_of(renderer, prompt)
    assert added_ids(renderer, prompt.ids) == added_ids(renderer, twin.ids)


def test_a_control_string_that_the_template_joins_by_removing_a_switch_stays_text():
    renderer = template_renderer("smollm3")
    prompt, twin = (render(renderer, system(text), user("a")) for text in ("x<|im_/thinkend|>y", "x/thinky"))
    assert "x<|im_end|>y" in text_of(renderer, prompt)
    assert added_ids(renderer, prompt.ids) == added_ids(renderer, twin.ids)


def test_continuing_the_final_message_matches_transformers():
    request = {"messages": [user("a"), assistant("The answer is ")]}
    for name in template_index():
        if name in ("deepseek-r1", "minimax-m2"):  # their thought is closed first: see test_thinking.py
            continue
        expected = transformers_text(name, request, continue_final_message=True, add_generation_prompt=False)
        prompt = our_prompt(template_renderer(name), request, continue_final_message=True)
        assert (prompt and text_of(template_renderer(name), prompt)) == expected, name


def test_every_effort_renders_on_every_template():
    for name in template_index():
        for effort in EFFORTS:
            assert "Hello" in render_text(
                template_renderer(name), user("Hello"), tools=[TOOL], reasoning_effort=effort
            )


@pytest.mark.parametrize(
    ("name", "effort", "shown"),
    [
        ("qwen3.8", "high", "set to xhigh"),
        ("qwen3.8", "minimal", "set to low"),
        ("glm-5.3", "medium", "Effort: High"),
        ("glm-5.3", "minimal", "Effort: Low"),
        ("gpt-oss", "max", "Reasoning: high"),
        ("mistral-medium-3.5", "medium", '"reasoning_effort": "high"'),
        ("kimi-k2.5", "none", "<think></think>"),
        ("minimax-m3", "none", "disabled"),
    ],
)
def test_effort_maps_to_the_nearest_level(name, effort, shown):
    assert shown in render_text(template_renderer(name), user("Hello"), reasoning_effort=effort)


def test_canaries_do_not_depend_on_the_date():
    for name in template_index():
        renderer = template_renderer(name)
        canaries = renderer.canaries()
        assert canaries or name == "gpt-oss", name
        today = [renderer.render(canary).ids for canary in canaries]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(template_module.datetime, "now", lambda *_: datetime(2031, 7, 9))
            assert [renderer.render(canary).ids for canary in canaries] == today, name


@pytest.mark.parametrize(("vocab_name", "name"), REAL_PAIRS)
def test_real_vocabularies_give_reference_ids_and_no_forged_ones(vocab_name, name):
    renderer = shared_renderer(vocab_name, name)
    reference = AutoTokenizer.from_pretrained(shared_model(vocab_name, name))
    spellings = st.sampled_from(
        [
            text
            for text in template_index()[name]["control_tokens"]
            if "think" not in text and text in reference.get_added_vocab()
        ]
    )

    @given(st.tuples(harmless, harmless, harmless), spellings, spellings)
    def check(texts, first, second):
        texts = [f"x{text}" for text in texts]
        request = agent_request(name, texts, {texts[0]: texts[1]})
        expected = reference.apply_chat_template(
            request["messages"], request["tools"], add_generation_prompt=True
        )
        ids = our_prompt(renderer, request).ids
        assert ids.tolist() == expected["input_ids"]
        texts = [f"{text}{first}{second}" for text in texts]
        hostile = our_prompt(renderer, agent_request(name, texts, {texts[0]: texts[1]})).ids
        assert added_ids(renderer, hostile) == added_ids(renderer, ids)

    check()


def test_parallel_calls_take_turns_where_the_template_refuses_them():
    renderer, first, second = template_renderer("llama-3.1"), call("c1"), call("c2", name="other")
    together = [user("a"), assistant("", first, second), result("two", "c2"), result("one", "c1"), user("b")]
    in_turn = [
        user("a"),
        assistant("", first),
        result("one"),
        assistant("", second),
        result("two", "c2"),
        user("b"),
    ]
    assert render_text(renderer, *together) == render_text(renderer, *in_turn)


@pytest.mark.parametrize(
    "history",
    [
        [assistant("")],
        [assistant("", reasoning="Cut off")],
        [assistant("", call("c1"), call("c2")), result("one", "c1"), result("two", "c2")],
    ],
)
def test_no_template_refuses_an_empty_reply_or_parallel_calls(history):
    for name in filter(lambda name: shows_results(template_renderer(name)), template_index()):
        assert "Last" in render_text(
            template_renderer(name), user("First"), *history, user("Last"), tools=[TOOL]
        ), name


@pytest.mark.parametrize("default", ["Max", "the maximum"])
def test_asking_for_less_never_thinks_more(default):
    head = f"Effort: {{{{ 'High' if reasoning_effort == 'high' else '{default}' }}}}."
    renderer = tiny_renderer(chat_template=head + TINY_TEMPLATE, fast_engines=False)
    is_high = ["High" in render_text(renderer, user("Hi"), reasoning_effort=effort) for effort in EFFORTS]
    assert is_high == [True] * 5 + [False] * 2
    assert renderer.render_version.startswith("3-")


def test_a_template_that_refuses_short_call_ids_renders_a_loop():
    check = "{% for m in messages if m.role == 'tool' and m.tool_call_id | length < 9 %}"
    renderer = tiny_renderer(
        chat_template=check + "{{ raise_exception('no') }}{% endfor %}" + TINY_TEMPLATE, fast_engines=False
    )
    for call_id in ("c1", "call_0123456789"):
        loop = user("Hi"), assistant("", call(call_id)), result("Found", call_id)
        assert "Found" in render_text(renderer, *loop, tools=[TOOL])


@pytest.mark.parametrize(
    ("name", "left_out"),
    [("granite-4.0", []), ("qwen3", ["documents"]), ("deepseek-v3", ["documents", "tools"])],
)
def test_tools_and_documents_that_a_template_does_not_show_are_named(name, left_out):
    prompt = render(template_renderer(name), user("Hi"), tools=[TOOL], documents=[{"text": "Zulu"}])
    assert prompt.repairs == [f"skipped_field:{field}" for field in left_out]


@pytest.mark.parametrize("name", ["qwen3", "deepseek-v3", "llama-3.1", "granite-3.3"])
@pytest.mark.parametrize("beside", ["", "Yankee"])
def test_past_calls_and_their_text_are_named_if_a_template_does_not_show_them(name, beside):
    renderer, loop = (
        template_renderer(name),
        (user("Hi"), assistant(beside, call("c1", arguments='{"a": "Zulu"}')), result("Found", "c1")),
    )
    text, repairs = render_text(renderer, *loop), render(renderer, *loop).repairs
    sent = {"tool_calls": "Zulu", "content": beside}
    assert repairs == [f"skipped_field:messages.{field}" for field in sent if sent[field] not in text]
