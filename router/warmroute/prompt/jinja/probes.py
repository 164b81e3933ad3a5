"""Makes a first guess at a template's traits, by rendering small conversations with it.

Their texts are words like Alpha and Bravo, which are easy to find in the output.
"""

import re
from collections.abc import Callable
from datetime import UTC, datetime
from os.path import commonprefix

from warmroute.errors import RequestError
from warmroute.prompt.jinja.template import ChatTemplate
from warmroute.prompt.messages.chat import EFFORTS, TemplateTraits
from warmroute.prompt.messages.content import as_parts, text_part
from warmroute.request import JsonObject

HARMONY_EFFORTS = ("low", "medium", "high")
SAMPLE_TOOL: JsonObject = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": 'Finds a word, such as "é" or a<b & c.',
        "parameters": {
            "type": "object",
            "properties": {
                "word": {"type": "string", "description": "The word."},
                "count": {"type": "integer", "description": "How many senses."},
            },
            "required": ["word"],
        },
    },
}
_THOUGHT: JsonObject = dict.fromkeys(("reasoning", "reasoning_content", "thinking"), "Hm")
_NOW = datetime(2025, 1, 1, tzinfo=UTC)

_Render = Callable[..., str]


def probe_text(template: ChatTemplate, messages: list[JsonObject], **arguments: object) -> str:
    """Renders with the reference engine, at a fixed date. Returns "" if the template raises an error."""
    try:
        return template.reference_text(probe_variables(messages, arguments), _NOW)
    except RequestError:
        return ""


def probe_variables(messages: list[JsonObject], arguments: JsonObject) -> JsonObject:
    return {"messages": messages, "tools": None, "documents": None, "add_generation_prompt": True} | arguments


def find_traits(template: ChatTemplate) -> TemplateTraits:
    """The traits that fitting.py and thinking.py start from.

    Each probe that renders also serves to check the template's fast, marked form against the reference.
    """
    samples: list[JsonObject] = []

    def render(messages: list[JsonObject], **arguments: object) -> str:
        if needs_parts:
            messages = [message | {"content": as_parts(message["content"])} for message in messages]
        if text := probe_text(template, messages, **arguments):
            samples.append(probe_variables(messages, arguments))
        return text

    needs_parts = False
    listed = render([{"role": "user", "content": [text_part("Alpha"), text_part("Bravo")]}])
    takes_parts = in_order(listed, "Alpha", "Bravo") and "'Alpha'" not in listed
    needs_parts = takes_parts and "Alpha" not in render([_message("user", "Alpha")])
    has_developer_role = quotes(template.source, "developer")
    arguments, call_id = _call_shape(render)
    tool_turn = _tool_turn(arguments, call_id)
    roles = ("system", "developer") if has_developer_role else ("system",)
    traits = TemplateTraits(
        has_developer_role=has_developer_role,
        inline_roles=frozenset(role for role in roles if _shows_in_place(render, role, tool_turn)),
        no_user_after=_no_user_after(render, tool_turn),
        parallel_calls=_takes_parallel_calls(render, tool_turn),
        empty_replies=_takes_empty_reply(render, {}),
        reasoning_alone=_takes_empty_reply(render, _THOUGHT),
        text_beside_reasoned_calls=_takes_text_beside_reasoned_calls(render, tool_turn),
        media_in_results=not takes_parts or _shows_media_in_results(render, tool_turn),
        content="parts" if needs_parts else "either" if takes_parts else "string",
        arguments="string" if isinstance(arguments, str) else "object",
        short_call_ids=len(call_id) == 9,
        efforts=_efforts(render, template),
        thinking_switches=("enable_thinking", *({"thinking"} & template.variables)),
        has_thinking_mode="thinking_mode" in template.variables and quotes(template.source, "disabled"),
    )
    reasoned = _message("assistant", "Bravo") | _THOUGHT
    for thinking in (True, False):
        switches = dict.fromkeys(traits.thinking_switches, thinking)
        render([_message("user", "Alpha"), reasoned, *tool_turn], tools=[SAMPLE_TOOL], **switches)
        render([_message("user", "Alpha"), reasoned], add_generation_prompt=False, **switches)
    template.verify(samples)
    return traits


def _message(role: str, text: str) -> JsonObject:
    return {"role": role, "content": text}


def in_order(text: str, *words: str) -> bool:
    places = [text.find(word) for word in words]
    return min(places) >= 0 and places == sorted(places)


def quotes(source: str, word: str) -> bool:
    """Whether the template's source has the word as a string literal."""
    return f'"{word}"' in source or f"'{word}'" in source


def _tool_turn(arguments: object, call_id: str) -> list[JsonObject]:
    call = {"id": call_id, "type": "function", "function": {"name": "look_up", "arguments": arguments}}
    return [
        _message("user", "Charlie"),
        _message("assistant", "") | {"tool_calls": [call]},
        _message("tool", "Delta") | {"tool_call_id": call_id},
    ]


def _call_shape(render: _Render) -> tuple[object, str]:
    """The first form of arguments (object or text) that is shown, with a call id that suits it.

    The id has nine characters if the template refuses a longer or a shorter one.
    """
    forms, usual_id = ({"word": "Echo"}, '{"word": "Echo"}'), "call_0123456789"
    for arguments in forms:
        for call_ids in ((usual_id, "c1"), ("abcde6789",), (usual_id,)):
            if all("Echo" in render(_tool_turn(arguments, each), tools=[SAMPLE_TOOL]) for each in call_ids):
                return arguments, call_ids[0]
    return forms[0], usual_id


def _shows_in_place(render: _Render, role: str, tool_turn: list[JsonObject]) -> bool:
    """Whether such a message stays where it is, wherever it stands, and a reply can still follow it."""
    head, note = _message("system", "Foxtrot"), _message(role, "Golf")
    question, answer = _message("user", "Alpha"), _message("assistant", "Bravo")
    if not in_order(render([head, note, question]), "Foxtrot", "Golf", "Alpha"):
        return False
    if not in_order(
        render([head, question, answer, note, _message("user", "Hotel")]), "Bravo", "Golf", "Hotel"
    ):
        return False
    for history, last_word in (([head, question], "Alpha"), ([head, *tool_turn], "Charlie")):
        before = render(history, tools=[SAMPLE_TOOL])
        after = render([*history, note], tools=[SAMPLE_TOOL])
        closed = render(history, tools=[SAMPLE_TOOL], add_generation_prompt=False)
        opener = before[len(commonprefix([before, closed])) :]  # noqa: RUF071 (these are not paths)
        if before and not (in_order(after, last_word, "Golf") and after.endswith(opener)):
            return False
    return True


def _no_user_after(render: _Render, tool_turn: list[JsonObject]) -> frozenset[str]:
    """The roles after which the template refuses a user message, as agents send them.

    A template that shows no tool calls is of no use to agents, so its refusals are left as they are.
    """
    if "Echo" not in render(tool_turn, tools=[SAMPLE_TOOL]):
        return frozenset()
    histories = (tool_turn[:1], tool_turn)
    question = _message("user", "Hotel")
    return frozenset(
        past[-1]["role"] for past in histories if not render([*past, question], tools=[SAMPLE_TOOL])
    )


def _takes_parallel_calls(render: _Render, tool_turn: list[JsonObject]) -> bool:
    question, call, result = tool_turn
    twice = call | {"tool_calls": call["tool_calls"] * 2}
    return bool(render([question, twice, result, result])) or not render(tool_turn)


def _takes_empty_reply(render: _Render, fields: JsonObject) -> bool:
    empty, usual = (
        render([_message("user", "Alpha"), _message("assistant", text) | fields, _message("user", "Hotel")])
        for text in ("", "Bravo")
    )
    return bool(empty) or not usual


def _takes_text_beside_reasoned_calls(render: _Render, tool_turn: list[JsonObject]) -> bool:
    question, call, result = tool_turn
    both = call | {"content": "Bravo", "thinking": "Hm"}
    return bool(render([question, both, result])) or not render(tool_turn)


def _shows_media_in_results(render: _Render, tool_turn: list[JsonObject]) -> bool:
    *call, result = tool_turn
    without, shown = (
        render([*call, result | {"content": parts}])
        for parts in ([text_part("Delta")], [text_part("Delta"), {"type": "image"}])
    )
    return shown != without and "Delta" in shown and not re.search("[\"']Delta", shown)


def _efforts(render: _Render, template: ChatTemplate) -> tuple[str, ...]:
    """The effort levels that the template knows: those that give a text of their own, or that it names."""
    if "reasoning_effort" not in template.variables:
        return EFFORTS
    if "<|channel|>" in template.source:
        return HARMONY_EFFORTS  # gpt-oss prints any word, and was trained on three
    texts = {
        level: render(
            [_message("user", "Alpha")], reasoning_effort=level, enable_thinking=True, thinking=True
        )
        for level in EFFORTS
    }
    alike = list(texts.values()).count
    levels = [
        level
        for level, text in texts.items()
        if text and (alike(text) == 1 or quotes(template.source, level))
    ]
    return tuple(levels) or EFFORTS
