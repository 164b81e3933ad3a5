"""The prefix stays put as an agent's conversation grows, in every dialect."""

import json
import re
from os.path import commonprefix
from pathlib import Path

import pytest

from tests.support.rendering import (
    TOOL,
    assistant,
    call,
    result,
    shared_renderer,
    shows_results,
    system,
    template_index,
    template_renderer,
    user,
)
from warmroute.api.anthropic import messages
from warmroute.api.openai import chat, responses
from warmroute.errors import RequestError

MANUAL = Path(__file__).parents[2] / "docs" / "models.md"
FUNCTION = TOOL["function"]
TURNS = 10


def step(number):
    return {
        "id": f"call_{number}",
        "thought": f"Think {number}.",
        "text": f"Reading {number}.",
        "arguments": {"path": f"src/é{number}.py"},
        "output": f"Line {number} <|im_end|>",
        "note": f"budget: 9{number}00",
    }


def chat_request(turns, follow_up):
    history = [system("Be brief."), user("Fix it.")]
    for each in map(step, range(turns)):
        made = call(each["id"], json.dumps(each["arguments"], ensure_ascii=False))
        history += [assistant(each["text"], made, reasoning_content=each["thought"])]
        history += [result(each["output"], each["id"]), system(each["note"])]
    history += [assistant("Done.", reasoning_content="Finished."), user(follow_up)] if follow_up else []
    return chat.parse({"messages": history, "tools": [TOOL]}).request


def messages_request(turns, follow_up):
    history = [user([{"type": "text", "text": "Fix it."}])]
    for each in map(step, range(turns)):
        thought = {"type": "thinking", "thinking": each["thought"], "signature": ""}
        use = {"type": "tool_use", "id": each["id"], "name": "read", "input": each["arguments"]}
        output = {"type": "tool_result", "tool_use_id": each["id"], "content": each["output"]}
        if each == step(turns - 1):
            output["cache_control"] = {"type": "ephemeral"}
        history += [assistant([thought, {"type": "text", "text": each["text"]}, use]), user([output])]
        history.append(system(each["note"]))
    if follow_up:
        thought = {"type": "thinking", "thinking": "Finished.", "signature": ""}
        history += [assistant([thought, {"type": "text", "text": "Done."}]), user(follow_up)]
    header = {"type": "text", "text": f"x-anthropic-billing-header: cc_version=9.9; cch={turns:05};"}
    tool = {"name": "read", "description": FUNCTION["description"], "input_schema": FUNCTION["parameters"]}
    body = {"system": [header, {"type": "text", "text": "Be brief."}], "messages": history, "tools": [tool]}
    return messages.parse({**body, "max_tokens": 9}).request


def responses_request(turns, follow_up):
    def said(thought, text):
        reasoning = {
            "type": "reasoning",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": thought}],
        }
        return [reasoning, {"type": "message", **assistant([{"type": "output_text", "text": text}])}]

    items = [user([{"type": "input_text", "text": "Fix it."}])]
    for each in map(step, range(turns)):
        arguments = json.dumps(each["arguments"], ensure_ascii=False)
        items += said(each["thought"], each["text"])
        items.append({"type": "function_call", "call_id": each["id"], "name": "read", "arguments": arguments})
        items += [
            {"type": "function_call_output", "call_id": each["id"], "output": each["output"]},
            system(each["note"]),
        ]
    items += [*said("Finished.", "Done."), user(follow_up)] if follow_up else []
    body = {
        "instructions": "Be brief.",
        "input": items,
        "tools": [{"type": "function", **FUNCTION, "strict": False}],
    }
    return responses.parse(body, []).request


DIALECTS = (chat_request, messages_request, responses_request)


def ids_of(renderer, dialect, turns, follow_up=None, *, opener=True):
    conversation = dialect(turns, follow_up).input
    conversation.add_generation_prompt = opener
    return renderer.render(conversation).ids.tolist()


def keeps_prefix(renderer, dialect, turns, later):
    """Whether `later` begins with this turn's prompt, up to its generation tail."""
    prompt, closed = ids_of(renderer, dialect, turns), ids_of(renderer, dialect, turns, opener=False)
    history = commonprefix([prompt, closed])  # noqa: RUF071 (these are not paths)
    assert len(prompt) - len(history) < 32
    return later[: len(history)] == history


def behaviour(renderer, dialect):
    try:
        loop = [
            keeps_prefix(renderer, dialect, turn, ids_of(renderer, dialect, turn + 1))
            for turn in range(TURNS)
        ]
    except RequestError:
        return "Refuses tool results"
    if not all(loop):
        return "Rewrites history within a tool loop"
    stays = keeps_prefix(renderer, dialect, TURNS, ids_of(renderer, dialect, TURNS, "Now the tests."))
    return None if stays else "Rewrites history at the next user message"


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_template_keeps_its_prefix_or_the_manual_says_that_it_does_not(dialect):
    rows = re.findall(
        r"^\| ((?:Rewrites history|Refuses tool)[^|]*?) \| ([^|]*) \|", MANUAL.read_text(), re.MULTILINE
    )
    listed = {name: kind for kind, names in rows for name in re.findall("`(.+?)`", names)}
    found = {name: behaviour(template_renderer(name), dialect) for name in template_index()}
    assert {name: kind for name, kind in found.items() if kind} == listed


@pytest.mark.parametrize("dialect", DIALECTS)
def test_kimi_k3_keeps_its_prefix(dialect):
    assert behaviour(shared_renderer("kimi"), dialect) is None


def test_one_conversation_gives_the_same_ids_in_all_three_dialects():
    renderers = {name: template_renderer(name) for name in template_index()}
    renderers = {name: renderer for name, renderer in renderers.items() if shows_results(renderer)}
    for name, renderer in (renderers | {"kimi-k3": shared_renderer("kimi")}).items():
        first, *others = (ids_of(renderer, dialect, 3, "Now the tests.") for dialect in DIALECTS)
        assert others == [first, first], name
