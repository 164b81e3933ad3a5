"""A reply that speaks of the tags of a thought loses no text, and a thought left in a reply is still one."""

import pytest

from tests.support.rendering import (
    all_template_names,
    assistant,
    render,
    render_text,
    template_renderer,
    user,
)

MENTIONS = (
    "Alpha: the </think> tag ends it. Omega",
    "Alpha: strip `</think>` and `</think>` again. Omega",
    'Alpha: text.split("</think>")[-1]. Omega',
    "Alpha: it writes <think>this</think> first. Omega",
    "Alpha:\n<think>\nan example\n</think>\nOmega",
)


def after(renderer, reply):
    return render_text(renderer, user("Hi"), reply, user("Go on"))


@pytest.mark.parametrize("mention", MENTIONS)
def test_a_mention_is_shown_as_any_text_is(mention):
    for name in set(all_template_names()) - {"hermes-3-tool-use"}:
        renderer = template_renderer(name)
        for shape in (
            assistant,
            lambda text: assistant(text, reasoning="Hm"),
            lambda text: assistant(f"<think>\nHm\n</think>\n\n{text}"),
            lambda text: assistant([{"type": "text", "text": "First."}, {"type": "text", "text": text}]),
        ):
            expected = after(renderer, shape("PLAIN")).replace("PLAIN", mention)
            assert after(renderer, shape(mention)) == expected, name
        assert renderer.fallback_count == 0, name


@pytest.mark.parametrize(
    "thought",
    [
        "<think>\nHm\n</think>\n\n",
        "Hm\n</think>\n\n",
        "Hm.</think>",
        "<think> Hm </think>",
        "Hm `</think>`\n</think>",
    ],
)
def test_a_thought_in_a_past_reply_is_still_left_out(thought):
    renderer = template_renderer("qwen3")
    assert after(renderer, assistant(f"{thought}Done.")) == after(renderer, assistant("Done."))


def test_a_mention_is_no_control_token():
    renderer = template_renderer("qwen3")
    closing = renderer.checkpoint.vocabulary.added_tokens["</think>"].id
    assert closing not in render(renderer, user("Hi"), assistant(MENTIONS[0]), user("Go on")).ids
