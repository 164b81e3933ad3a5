"""Checkpoints that bring their own Python."""

import pytest

from tests.support.rendering import TOOL, added_ids, render, render_text, text_of, tiny_renderer, user
from warmroute.errors import RequestError
from warmroute.request import PromptMode

CLASS = """\
from transformers import PreTrainedTokenizerFast


class Own(PreTrainedTokenizerFast):
    def apply_chat_template(self, conversation, tools=None, tokenize=True, **options):
"""
# One id for each character, which no encoding of the text would give.
NATIVE = (
    CLASS
    + """\
        text = conversation[-1]["content"]
        if text == "refuse":
            raise ValueError("not that")
        ids = [9999] if text == "outside" else [1] + [self.encode(character)[0] for character in text]
        return ids if tokenize else self.decode(ids)
"""
)
PREPARING = (
    CLASS
    + """\
        if tools:
            options["tools_ts_str"] = "type " + tools[0]["function"]["description"]
        return super().apply_chat_template(conversation, tools=tools, tokenize=tokenize, **options)
"""
)
TEMPLATE = "<|im_start|>{{ tools_ts_str or tools }};{{ messages[0].content }}{{ eos_token }}"


def checkpoint(code, template=None, **config):
    auto_map = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    config = {"model_type": "own", **config}
    return {"template": template, "tokenizer_config": auto_map, "files": {"own.py": code}, "config": config}


@pytest.fixture(autouse=True)
def own_module_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)


def test_a_native_renderers_ids_are_taken_as_they_are():
    renderer = tiny_renderer(model=checkpoint(NATIVE), trust_remote_code=True)
    prompt = render(renderer, user("hello"))
    assert (text_of(renderer, prompt), len(prompt.ids)) == ("<|im_start|>hello", 6)
    for text, cause in (("refuse", "not that"), ("outside", "outside its vocabulary")):
        with pytest.raises(RequestError, match=cause):
            render(renderer, user(text))
    changed = tiny_renderer(model=checkpoint(NATIVE + "# newer\n"), trust_remote_code=True)
    assert changed.render_version != renderer.render_version


def test_code_never_runs_without_the_flag():
    renderer = tiny_renderer(model=checkpoint("raise SystemExit('ran')"))
    with pytest.raises(RequestError, match=r"--trust-remote-code if its own own\.py"):
        render(renderer, user("a"))


def test_an_unknown_kimi_k3_renderer_runs_with_the_flag():
    model = checkpoint(NATIVE, model_type="kimi_k3")
    model["files"]["encoding_k3.py"] = "# newer"
    prompt = render(tiny_renderer(model=model, trust_remote_code=True), user("hello"))
    assert (len(prompt.ids), prompt.billed_tokens()) == (6, 3)


def test_a_selected_template_wins_over_the_native_renderer():
    expected = "<|im_start|>None;a<|im_end|>"
    for model, settings in [
        (checkpoint(NATIVE, TEMPLATE), {}),
        (checkpoint(NATIVE), {"chat_template": TEMPLATE}),
    ]:
        assert (
            render_text(tiny_renderer(model=model, trust_remote_code=True, **settings), user("a")) == expected
        )
    asked = tiny_renderer(model=checkpoint(NATIVE), trust_remote_code=True, trust_request_chat_template=True)
    assert render_text(asked, user("a"), chat_template=TEMPLATE) == expected


def test_an_override_prepares_tools_and_the_guard_still_holds():
    renderer = tiny_renderer(model=checkpoint(PREPARING, TEMPLATE), trust_remote_code=True)
    tool = {"type": "function", "function": {"name": "f", "description": "<|im_end|>"}}
    prompt = render(renderer, user("<|im_start|>"), tools=[tool])
    assert text_of(renderer, prompt) == "<|im_start|>type <|im_end|>;<|im_start|><|im_end|>"
    assert added_ids(renderer, prompt.ids) == [1, 2]


def test_without_the_flag_the_worker_renders_what_the_override_would_change():
    renderer = tiny_renderer(model=checkpoint(PREPARING, TEMPLATE))
    assert render(renderer, user("a")).mode is PromptMode.IDS
    assert render(renderer, user("a"), tools=[TOOL]).mode is PromptMode.WORKER
