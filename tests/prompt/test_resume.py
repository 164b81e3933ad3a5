import json

import pytest

from tests.support.models import TINY_TEMPLATE
from tests.support.rendering import (
    added_ids,
    conversation_of,
    template_renderer,
    text_of,
    tiny_renderer,
    user,
)
from warmroute.request import PlainPrompts


@pytest.fixture(scope="module")
def tiny():
    return tiny_renderer()


def resumed_text(renderer, reasoning, content, **fields):
    conversation = conversation_of(user("a"), **fields)
    prompt = renderer.render(conversation)
    resumed = renderer.resume(conversation, prompt, reasoning, content)
    if resumed is None:
        return None
    assert resumed.ids[: len(prompt.ids)] == prompt.ids
    assert json.loads(resumed.ids_json) == resumed.ids.tolist()
    text = text_of(renderer, resumed)
    assert added_ids(renderer, resumed.ids) == added_ids(
        renderer, renderer.checkpoint.vocabulary.encode(text)
    )
    return text.removeprefix(text_of(renderer, prompt))


@pytest.mark.parametrize(
    ("reasoning", "content", "expected"),
    [
        ("", "", ""),
        ("", " Half a 🧪 ", " Half a 🧪 "),
        ("I plan", "", "<think>\nI plan"),
        ("I plan.", "Half", "<think>\nI plan.\n</think>\n\nHalf"),
        ("\nI plan.\n", "\n\nHalf", "<think>\nI plan.\n</think>\n\nHalf"),
        ("", "text <tool_call>", None),
        ("the </think> tag", "", None),
        ("", "half a character \ufffd", None),
    ],
)
def test_a_reply_goes_on_from_what_the_client_has(tiny, reasoning, content, expected):
    assert resumed_text(tiny, reasoning, content) == expected


def test_a_prompt_that_opens_the_reasoning():
    renderer = template_renderer("qwen3.5")
    assert resumed_text(renderer, "I plan.", "Half") == "I plan.\n</think>\n\nHalf"
    assert resumed_text(renderer, "", "Half") is None


def test_reasoning_that_the_template_has_no_markup_for():
    renderer = tiny_renderer(chat_template=TINY_TEMPLATE.replace("if message.reasoning_content", "if false"))
    assert resumed_text(renderer, "I plan.", "") is None


def test_not_in_worker_mode(tiny):
    assert resumed_text(tiny, "", "Half", echo=True) is None


def test_a_completion(tiny):
    [prompt] = tiny.render_plain(PlainPrompts(prompts=["the quick"]))
    assert text_of(tiny, tiny.resume(None, prompt, "", " brown")) == "the quick brown"
