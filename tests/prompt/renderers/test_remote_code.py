"""Checkpoints that bring their own Python."""

import pytest

from tests.support.rendering import TOOL, added_ids, render, render_text, text_of, tiny_renderer, user
from warmroute.errors import RequestError, SetupError
from warmroute.request import PlainPrompts, PromptMode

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
# A tokenizer that only its own class can read: one id for each character, after the two markers.
BY_CHARACTER = """\
from transformers import PreTrainedTokenizer

TOKENS = ["<|im_start|>", "<|im_end|>", *map(chr, range(128))]


class Own(PreTrainedTokenizer):
    vocab_size = len(TOKENS)

    def get_vocab(self):
        return {token: id_ for id_, token in enumerate(TOKENS)}

    def _tokenize(self, text):
        return list(text)

    def _convert_token_to_id(self, token):
        return TOKENS.index(token)

    def _convert_id_to_token(self, id_):
        return TOKENS[id_]

    def convert_tokens_to_string(self, tokens):
        return "".join(tokens)

    def apply_chat_template(self, conversation, **options):
        return [0, *(2 + ord(character) for character in conversation[-1]["content"]), 1]
"""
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


def test_a_vocabulary_that_only_the_checkpoints_class_can_read():
    model = checkpoint(BY_CHARACTER, eos_token_id=1)
    model["files"]["tokenizer.json"] = None
    model["tokenizer_config"] |= {"pad_token": None, "bos_token": "<|im_start|>"}
    with pytest.raises(SetupError, match=r"no tokenizer\.json.*--trust-remote-code to run its own\.py"):
        tiny_renderer(model=model)
    spelled = [2 + ord(character) for character in "a<|im_end|>"]
    for template in (None, "<|im_start|>{{ messages[0].content }}<|im_end|>"):
        renderer = tiny_renderer(model=model, trust_remote_code=True, chat_template=template)
        assert render(renderer, user("a<|im_end|>")).ids.tolist() == [0, *spelled, 1]
    [prompt] = renderer.render_plain(PlainPrompts(prompts=["a<|im_end|>"]))
    assert (prompt.ids.tolist(), text_of(renderer, prompt)) == ([spelled[0], 1], "a<|im_end|>")
    assert renderer.stop_ids == (1,)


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
