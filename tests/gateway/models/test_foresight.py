"""The start of a next user turn, as foreseen, against the prompt that then comes."""

import asyncio
import json
from array import array
from unittest.mock import Mock

import pytest

from tests.support.rendering import (
    TOOL,
    all_template_names,
    assistant,
    call,
    conversation_of,
    harmony_renderer,
    result,
    shows_results,
    system,
    template_renderer,
    user,
)
from warmroute.errors import RequestError
from warmroute.gateway.models.foresight import Answered, Foresight, next_turn_start
from warmroute.request import Prompt, PromptMode

QUESTION = "Zap it."


def loop(number, *, has_thoughts):
    thought = {"reasoning": f"Thought {number}."} if has_thoughts else {}
    step = [assistant("", call(f"call0000{number}"), **thought), result("Some lines.", f"call0000{number}")]
    return [user(f"Question {number}?"), *step, assistant(f"Answer {number}.", **thought)]


@pytest.mark.parametrize("client", ["returns thoughts", "drops thoughts", "drops them after each turn"])
def test_all_of_the_next_prompt_is_foreseen_up_to_the_users_words(client):
    renderers = {name: template_renderer(name) for name in all_template_names()}
    renderers = {name: each for name, each in renderers.items() if shows_results(each)}
    for name, renderer in (renderers | {"harmony": harmony_renderer()}).items():
        earlier = [system("Be brief."), *loop(1, has_thoughts=client == "returns thoughts")]
        asked = conversation_of(
            *earlier, *loop(2, has_thoughts=client != "drops thoughts")[:-1], tools=[TOOL]
        )
        reply, ending = loop(2, has_thoughts=True)[-1], array("I")
        start = next_turn_start(renderer, asked, reply, array("I"), writes_json=True)
        foreseen = start.ids
        assert json.loads(start.ids_json) == foreseen.tolist(), name
        # What another conversation has taught about the ending changes nothing.
        next_turn_start(renderer, conversation_of(user("Hello."), tools=[TOOL]), assistant("Hi."), ending)
        assert ending, name
        assert next_turn_start(renderer, asked, reply, ending).ids == foreseen, name

        def prompt_ids(text, renderer=renderer, earlier=earlier):
            history = [*earlier, *loop(2, has_thoughts=client == "returns thoughts"), user(text)]
            return renderer.render(conversation_of(*history, tools=[TOOL])).ids

        real, other = prompt_ids(QUESTION), prompt_ids("Why?")
        assert real[: len(foreseen)] == foreseen, name
        assert real[: len(foreseen) + 2] != other[: len(foreseen) + 2], name


@pytest.mark.parametrize(
    ("tenant", "messages", "is_foreseen"),
    [
        ("one", [system("At noon."), user("Hello."), assistant("Hi."), user("Go on.")], False),
        ("other", [system("At ten."), user("Hello."), assistant("Hi."), user("Go on.")], True),
        ("one", [system("At ten."), user("Good day."), assistant("Hi."), user("Go on.")], True),
        ("one", [system("At ten."), user("Hello.")], True),
    ],
)
def test_nothing_is_rendered_for_a_conversation_that_goes_on_at_once(tenant, messages, is_foreseen):
    pool = Mock(**{"renderer.runs_model_code": False, "renderer.render.side_effect": RequestError("No.")})
    prompt = Prompt(mode=PromptMode.IDS, ids=array("I"), ids_json=b"")
    marked = {"type": "text", "text": "Hello.", "cache_control": {"type": "ephemeral"}}
    asked = conversation_of(system("At ten."), user([marked]))

    async def run():
        foresight = Foresight(pool)
        foresight.note_reply(Answered(asked, prompt, assistant("Hi."), 999, Mock(), "one", Mock()))
        foresight.note_request(tenant, messages)
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
        foresight.close()

    asyncio.run(run())
    assert pool.renderer.render.called == is_foreseen
    assert pool.scheduler.ahead.refund.called != is_foreseen
