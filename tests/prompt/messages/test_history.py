"""Normalization and repairs, seen in the rendered text."""

import copy
import json

import pytest

from tests.support.models import TINY_TEMPLATE
from tests.support.rendering import (
    IMAGE,
    TOOL,
    assistant,
    call,
    conversation_of,
    parts,
    render,
    render_text,
    result,
    system,
    text_of,
    tiny_renderer,
    user,
)
from warmroute.errors import RequestError

HEADER = "x-anthropic-billing-header: cc_version=9.9; cch=00001;"
FIRST_SYSTEM_ONLY = (
    "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('first only') }}{% endfor %}"
    + TINY_TEMPLATE
)
HOISTING = (
    "{% for m in messages if m.role == 'system' %}[{{ m.content }}]{% endfor %}"
    "{% for m in messages if m.role != 'system' %}{{ m.role }}: {{ m.content }};{% endfor %}"
)
BROKEN = {
    "broken_arguments": [user("a"), assistant("", call(arguments='{"dir": "sr')), result("r")],
    "orphaned_result": [user("a"), result("r", "gone")],
    "unsupported_media": [user("a"), assistant("", call()), result(parts("r", IMAGE))],
}


@pytest.fixture(scope="module")
def tiny():
    return tiny_renderer()


@pytest.mark.parametrize(
    "shape",
    [
        parts("Be brief."),
        ["Be brief."],
        parts("", "Be brief."),
        parts(HEADER, {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}),
        f"{HEADER}\nBe brief.",
        [{"type": "input_text", "text": "Be brief."}],
    ],
)
def test_equivalent_shapes_render_alike(tiny, shape):
    assert render(tiny, system(shape), user("a")).ids == render(tiny, system("Be brief."), user("a")).ids


def test_a_billing_header_goes_only_from_system_text(tiny):
    assert render(tiny, system(HEADER), user("a")).ids == render(tiny, user("a")).ids
    assert HEADER in render_text(tiny, user(HEADER))


def test_parts_are_joined_by_a_newline_and_null_is_empty(tiny):
    assert (
        render(tiny, user(parts("a", "b")), assistant(None)).ids
        == render(tiny, user("a\nb"), assistant("")).ids
    )


def test_reasoning_is_read_under_either_name(tiny):
    texts = {
        render_text(tiny, user("a"), assistant("b", **{key: "why"}))
        for key in ("reasoning", "reasoning_content")
    }
    assert len(texts) == 1
    assert "<think>\nwhy\n</think>" in texts.pop()


def test_tools_get_vllms_fields_and_keep_their_key_order(tiny):
    schema = {"zeta": 'a<b & "é"', "alpha": 1e21}
    tool = {"function": {"parameters": schema, "extra": 1, "name": "f"}, "cache_control": {}}
    shown = {"type": "function", "function": {"name": "f", "description": None, "parameters": schema}}
    assert json.dumps(shown, ensure_ascii=False) in render_text(tiny, user("a"), tools=[tool])


def test_developer_text_joins_the_leading_system_message(tiny):
    developer = {"role": "developer", "content": "b"}
    assert (
        render(tiny, system("a"), developer, user("c")).ids == render(tiny, system("a\n\nb"), user("c")).ids
    )


def test_a_later_system_message_stays_in_place_if_the_template_can_show_it(tiny):
    assert "r\n</tool_response><|im_end|>\n<|im_start|>system\nnote" in render_text(
        tiny, user("a"), assistant("", call()), result("r"), system("note")
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"model": {"template": FIRST_SYSTEM_ONLY}},
        {"model": {"template": HOISTING}},
        {"system_messages": "fold"},
    ],
)
def test_otherwise_it_joins_its_neighbour(settings):
    renderer = tiny_renderer(**settings)
    start, note = [system("s"), user("a")], system("note")
    for given, folded in [
        ([note], None),
        ([assistant("", call()), result("r"), note], [assistant("", call()), result("r\n\nnote")]),
        ([assistant("", call()), note, result("r")], [assistant("", call()), result("note\n\nr")]),
        ([assistant("b"), note, user("c")], [assistant("b"), user("note\n\nc")]),
        ([assistant("b"), note], [assistant("b"), user("note")]),
    ]:
        expected = [*start, *folded] if folded else [system("s"), user("a\n\nnote")]
        assert render(renderer, *start, *given).ids == render(renderer, *expected).ids


def test_keep_leaves_the_verdict_to_the_template():
    renderer = tiny_renderer(model={"template": FIRST_SYSTEM_ONLY}, system_messages="keep")
    with pytest.raises(RequestError, match="first only"):
        render(renderer, user("a"), system("note"))


def test_user_turns_merge_for_a_tool_template_that_demands_alternation():
    check = (
        "{% for m in messages if m.role == 'user' or m.role == 'assistant' and not m.tool_calls %}"
        "{% if (m.role == 'user') != loop.index is odd %}{{ raise_exception('alternate') }}{% endif %}"
        "{% endfor %}"
    )
    renderer = tiny_renderer(model={"template": check + TINY_TEMPLATE})
    given = [user("a"), user("b"), assistant("", call()), result("r"), user("c")]
    assert render(renderer, *given).ids == render(renderer, user("a\n\nb"), given[2], result("r\n\nc")).ids


@pytest.mark.parametrize(
    ("arguments", "shown", "repairs"),
    [
        ('{"b":1,"a":"\\u00e9"}', '{"b": 1, "a": "é"}', []),
        ({"b": 1}, '{"b": 1}', []),
        ("", "{}", []),
        (None, "{}", []),
        ('{"a": "\\ud83e"}', '{"a": "\ufffd"}', []),
        ('{"dir": "sr', '{"invalid_arguments": "{\\"dir\\": \\"sr"}', ["broken_arguments"]),
        ([1], '{"invalid_arguments": "[1]"}', ["broken_arguments"]),
        ('{"a":' + "[" * 300 + "]" * 300 + "}", '{"invalid_arguments": ', ["broken_arguments"]),
        ('{"a":' + "[" * 99999, '{"invalid_arguments": ', ["broken_arguments"]),
    ],
    ids=lambda value: str(value)[:16],
)
def test_past_arguments(tiny, arguments, shown, repairs):
    prompt = render(tiny, user("a"), assistant("", call(arguments=arguments)), result("r"))
    assert f'"arguments": {shown}' in text_of(tiny, prompt)
    assert prompt.repairs == repairs


def test_an_orphaned_result_becomes_user_text(tiny):
    expected = render(tiny, user("[Result of an earlier tool call]\n\nr\n\nnext"))
    assert render(tiny, result("r", "gone"), user("next")).ids == expected.ids


def test_media_for_a_text_model_becomes_a_note(tiny):
    assert "look\n[image omitted: this model cannot read it]" in render_text(tiny, user(parts("look", IMAGE)))


@pytest.mark.parametrize("kind", BROKEN)
def test_repairs_are_counted_leave_the_request_alone_and_are_refused_when_strict(tiny, kind):
    conversation = conversation_of(*BROKEN[kind], tools=[TOOL])
    before = copy.deepcopy(conversation)
    assert tiny.render(conversation).repairs == [kind]
    assert conversation == before
    with pytest.raises(RequestError, match=r"^messages\[[12]\] "):
        tiny_renderer(strict=True).render(conversation)
