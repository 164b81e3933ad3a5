"""A prompt that extends sampled ids is never wrong, on any template.

The oracle is the ordinary render, in which every text has a mark. The tail must be the end of that render,
from the id that closes the reply on, with all of the new messages and nothing else.
"""

import functools
import json
import random
import re
import shutil
from array import array
from pathlib import Path

import msgspec
import pytest
from tokenizers import Tokenizer

from tests.support.models import tiny_model
from tests.support.rendering import (
    TOOL,
    all_template_names,
    assistant,
    call,
    conversation_of,
    harmony_renderer,
    renderer_for,
    result,
    shared_renderer,
    system,
    template_renderer,
    user,
)
from warmroute.errors import RequestError
from warmroute.prompt.extension import find_tail
from warmroute.prompt.renderer import Renderer

# What the models' generation_config.json files name, where the tiny vocabulary has only the template's EOS.
STOP_STRINGS = (
    "<\uff5cend▁of▁sentence\uff5c>",
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|eom|>", "<end_of_turn>", "<turn|>"),
    *(
        "<|tool_response>",
        "<|return|>",
        "<|call|>",
        "[e~[",
        "<|role_end|>",
        "</assistant>",
        "<|end_of_text|>",
    ),
)
OWN_STOP_STRINGS = {"glm": ("<|user|>", "<|observation|>"), "phi": ("<|end|>",)}
MISSING_EOS = {"more/laguna": "</assistant>", "more/hy3": "<\uff5chy_eos:opensource\uff5c>"}
NATIVE = {
    "harmony": harmony_renderer,
    "kimi-k3": functools.partial(shared_renderer, "kimi"),
    "mistral": functools.partial(shared_renderer, "tekken"),
}
NAMES = [*all_template_names(), *NATIVE]
KINDS = ("chat", "call", "calls", "call, then user", "system")
START_ANEW = {
    # Each call gets a turn of its own.
    **dict.fromkeys(
        ("llama-3.1", "llama-3.2", "llama-3.3", "more/llama-3.1-json", "gpt-oss", "harmony"), ("calls",)
    ),
    # The tools move to the last user message.
    **dict.fromkeys(("mistral-nemo", "mistral"), ("chat", "system")),
    # A later system message repeats the tools, or replaces the default one at the start.
    **dict.fromkeys(("more/olmo-3-instruct", "muse-glimmer"), ("system",)),
}
MARK = re.compile(r"T\d+X")


def with_eos(renderer, text):
    folder = Path(shutil.copytree(renderer.settings.model, f"{renderer.settings.model}-with-eos"))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([text])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": tokenizer.token_to_id(text)}))
    return renderer_for(folder)


@functools.cache
def renderer_named(name):
    plain = NATIVE[name]() if name in NATIVE else template_renderer(name)
    if name in MISSING_EOS:
        plain = with_eos(plain, MISSING_EOS[name])
    added = plain.checkpoint.vocabulary.added_tokens
    strings = [*STOP_STRINGS, *OWN_STOP_STRINGS.get(name[:3], ())]
    if name == "muse-glimmer":  # there it ends a thought or a call, and the reply goes on
        strings.remove("<|eom|>")
    if name in ("kimi-k3", "mistral"):
        return plain
    stop_ids = (*plain.stop_ids, *(added[each].id for each in strings if each in added))
    return Renderer(plain.settings, msgspec.structs.replace(plain.checkpoint, stop_ids=stop_ids))


def exchange(kind, generator, marks, id_form):
    """A reply and the messages after it. Each text has a mark of its own."""

    def text():
        return f"T{next(marks)}X" + generator.choice(
            ["", " and more", "\n\nsecond line", " é€", " <|im_end|>"]
        )

    thought = {"reasoning": text()} if generator.random() < 0.5 else {}
    if kind in ("chat", "system"):
        return assistant(text(), **thought), [user(text()), *[system(text())] * (kind == "system")]
    ids = [id_form.format(next(marks)) for _ in range(2 if kind == "calls" else 1)]
    said = text() if generator.random() < 0.5 else ""
    reply = assistant(said, *(call(each, json.dumps({"path": text()})) for each in ids), **thought)
    return reply, [*(result(text(), each) for each in ids), *[user(text())] * (kind == "call, then user")]


def outcomes(name, seed):
    """For each turn of one conversation that can be rendered: its kind, and whether it was extended."""
    renderer, generator, marks = renderer_named(name), random.Random(seed), iter(range(100, 1000))
    decode = renderer.checkpoint.vocabulary.decode
    messages = [*[system("T1X")] * (seed % 2), user("T2X")]
    for kind in generator.sample(KINDS, len(KINDS)):
        reply, later = exchange(kind, generator, marks, "functions.read:{}" if "kimi" in name else "call00{}")
        conversation = conversation_of(*messages, reply, *later, tools=[TOOL])
        try:
            usual = renderer.render(conversation).ids
        except RequestError:
            continue
        tail = find_tail(renderer, conversation, len(messages), usual, last_sampled=0xFFFF_FFFF)
        yield kind, tail is not None
        if tail is not None:
            head, shown = usual[: -len(tail)], MARK.findall(decode(usual.tolist()))
            assert head + tail == usual
            # The tail has each new message that the render has, and nothing of the reply or before it.
            wanted = [mark for mark in shown if mark in json.dumps(later)]
            assert MARK.findall(decode(tail.tolist())) == wanted
            # It begins at the first id after the reply's last word with which a model can end.
            text = decode(head.tolist())
            rest = text[list(MARK.finditer(text))[-1].end() :].replace(" <|im_end|>", "", 1)
            if any(mark in json.dumps(reply) for mark in shown):
                assert not [each for each in renderer.stop_ids if decode([each]) in rest]
            assert find_tail(renderer, conversation, len(messages), usual, tail[0]) == tail[1:]
        messages += [reply, *later]


@pytest.mark.parametrize("name", NAMES)
def test_no_extension_is_wrong_and_only_known_turns_start_anew(name):
    started_anew = {
        kind for seed in range(4) for kind, is_extended in outcomes(name, seed) if not is_extended
    }
    assert started_anew == set(START_ANEW.get(name, ()))


def tail_text(name, reply, later, sampled):
    renderer = renderer_named(name)
    vocabulary, conversation = renderer.checkpoint.vocabulary, conversation_of(user("a"), reply, later)
    tail = find_tail(
        renderer, conversation, 1, renderer.render(conversation).ids, vocabulary.encode(sampled)[-1]
    )
    return vocabulary.decode(tail.tolist())


@pytest.mark.parametrize(
    ("name", "sampled", "start"),
    [
        ("qwen3", "<|im_end|>", "\n<|im_start|>user"),
        ("qwen3", "cut", "<|im_end|>\n<|im_start|>user"),
        ("glm-4.7", "<|user|>", "b<|assistant|>"),
        ("glm-4.7", "<|observation|>", "<|user|>b"),  # this stop id opens the next message
        ("llama-3.1", "<|eom_id|>", "<|start_header_id|>user"),
        ("harmony", "<|return|>", "<|start|>user"),  # history has <|end|> there
        ("harmony", "cut", "<|end|><|start|>user"),
    ],
)
def test_a_reply_is_closed_once(name, sampled, start):
    assert tail_text(name, assistant("x"), user("b"), sampled).startswith(start)


def test_a_template_that_moves_a_new_message_to_the_front_is_not_extended(tmp_path):
    template = (
        "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
        "{% for m in messages if m.role != 'system' %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
    )
    renderer = renderer_for(tiny_model(tmp_path, template=template), system_messages="keep")
    for later, is_extended in ([user("c")], True), ([system("rule"), user("c")], False):
        conversation = conversation_of(user("a"), assistant("b"), *later)
        tail = find_tail(renderer, conversation, 1, renderer.render(conversation).ids, 2)
        assert isinstance(tail, array) == is_extended
