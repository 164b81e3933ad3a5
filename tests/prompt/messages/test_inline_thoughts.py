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
    "Alpha re.compile(r'.*?</think>') strips it. Omega",
    "Alpha\n```\nreasons\n</think>\n\nanswer\n```\nOmega",
    "Alpha, it ends with:\n</think>\nOmega",
    "Alpha: sed 's/.*</think>//' or x</think>y. Omega",
    "Alpha: the <think> tag begins it. Omega",
    "Alpha `<mm:think>` and:\n</mm:think>\nOmega",
    "Alpha <channel|> closes what <|channel> opens. Omega",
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
    renderer = template_renderer("qwen3.5")  # its prompt opens the thought
    assert after(renderer, assistant(f"{thought}Done.")) == after(renderer, assistant("Done."))
    is_kept = "Hm" in after(template_renderer("qwen3"), assistant(f"{thought}Done."))
    assert is_kept != thought.startswith("<think>")


@pytest.mark.parametrize(
    ("name", "thought"),
    [("minimax-m3", "<mm:think>Hm</mm:think>"), ("gemma-4", "<|channel>thought\nHm\n<channel|>")],
)
def test_a_thought_in_other_tags_is_still_one(name, thought):
    renderer = template_renderer(name)
    as_field = render(renderer, user("Hi"), assistant("Done.", reasoning="Hm"), user("Go on"))
    assert render(renderer, user("Hi"), assistant(f"{thought}Done."), user("Go on")).ids == as_field.ids


def test_a_mention_is_no_control_token():
    renderer = template_renderer("qwen3")
    closing = renderer.checkpoint.vocabulary.added_tokens["</think>"].id
    assert closing not in render(renderer, user("Hi"), assistant(MENTIONS[0]), user("Go on")).ids


def test_a_mention_in_a_continued_message_is_shown_as_any_text_is():
    for name in set(all_template_names()) - {"hermes-3-tool-use"}:
        mention, plain = (
            render_text(template_renderer(name), user("Hi"), assistant(text), continue_final_message=True)
            for text in (MENTIONS[3], "PLAIN")
        )
        assert mention == plain.replace("PLAIN", MENTIONS[3]), name
