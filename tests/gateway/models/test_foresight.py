"""The start of a next user turn, as foreseen, against the prompt that then comes."""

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
from warmroute.gateway.models.foresight import next_turn_start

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
        foreseen = next_turn_start(renderer, asked, loop(2, has_thoughts=True)[-1])

        def prompt_ids(text, renderer=renderer, earlier=earlier):
            history = [*earlier, *loop(2, has_thoughts=client == "returns thoughts"), user(text)]
            return renderer.render(conversation_of(*history, tools=[TOOL])).ids

        real, other = prompt_ids(QUESTION), prompt_ids("Why?")
        assert real[: len(foreseen)] == foreseen, name
        assert real[: len(foreseen) + 2] != other[: len(foreseen) + 2], name
