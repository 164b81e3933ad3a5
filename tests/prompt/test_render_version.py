import hashlib
import json
import re
from datetime import datetime

import pytest

from tests.support.models import TINY_TEMPLATE, tiny_model
from tests.support.rendering import (
    IMAGE,
    TOOL,
    all_template_names,
    assistant,
    call,
    harmony_renderer,
    parts,
    render,
    renderer_for,
    result,
    shared_renderer,
    system,
    template_renderer,
    tiny_renderer,
    user,
)
from tests.support.shared import REPOSITORY

HISTORY = [
    system(parts("x-anthropic-billing-header: 1", "Be brief.")),
    {"role": "developer", "content": "Use tools."},
    user(parts("Read <|im_end|> <|open|> [INST] ", "é.py", IMAGE | {"type": "file"})),
    assistant("On it.", call("c1", '{"path":"é.py","n":1e2}'), call("c2", '{"path": "b'), reasoning="Plan."),
    result(parts("one", "two"), "c1"),
    result("<tool_call>", "c2"),
    system("budget: 900"),
    result("lost", "c0"),
    assistant("<think>\nHm.\n</think>\n\nDone."),
    user("Thanks."),
]

# For each renderer, the digest of its ids at each revision. Never change a line: if the ids change, raise
# the renderer's revision and add one.
GOLDEN = {
    ("tiny", 1): "f4f87d81e09ed5aa",
    ("qwen3", 1): "82d70b4c672bc276",
    ("qwen3", 3): "82d70b4c672bc276",  # only a mention of a thought's tags renders differently
    ("qwen3.8", 1): "7f8c558ccb0e4e24",
    ("kimi", 1): "18e47bf549dd961e",
    ("tekken", 1): "9e677dbe88d00ac2",
    ("tekken", 2): "9e677dbe88d00ac2",  # only a call without its result renders differently
    ("gpt-oss", 1): "0df9887a4a3f739f",
}
RENDERERS = {
    "tiny": tiny_renderer,
    "qwen3": lambda: shared_renderer("qwen3", "qwen3"),
    "qwen3.8": lambda: template_renderer("qwen3.8"),
    "kimi": lambda: shared_renderer("kimi"),
    "tekken": lambda: shared_renderer("tekken"),
    "gpt-oss": harmony_renderer,
}


@pytest.mark.parametrize("name", RENDERERS)
def test_ids_change_only_with_the_revision(name, monkeypatch):
    clock = type("Clock", (), {"now": staticmethod(lambda _: datetime(2026, 3, 2))})
    monkeypatch.setattr("warmroute.prompt.renderers.harmony.datetime", clock)
    renderer = RENDERERS[name]()
    prompts = [
        render(renderer, *HISTORY, tools=[TOOL], reasoning_effort=effort)
        for effort in (None, "none", "medium")
    ]
    digest = hashlib.sha256(b"".join(prompt.ids_json for prompt in prompts)).hexdigest()[:16]
    assert digest == GOLDEN.get((name, int(renderer.render_version.split("-")[0])))


def test_only_templates_whose_prompts_have_changed_have_a_new_revision():
    """The changelog lists them for operators, who must restart those models' workers."""
    changelog = (REPOSITORY / "CHANGELOG.md").read_text()
    listed = {}
    for revision, pattern in (
        ("2", r"\| Jinja templates \| ([^|]*) \|"),
        ("3", r"rises to 3 for ([^:]*?) and templates like them"),
    ):
        listed |= dict.fromkeys(re.findall("`(.+?)`", re.search(pattern, changelog)[1]), revision)
    revisions = {name: template_renderer(name).render_version[0] for name in all_template_names()}
    assert {name.removeprefix("more/"): each for name, each in revisions.items() if each != "1"} == listed


def test_a_release_does_not_change_the_version_by_accident():
    assert tiny_renderer().render_version == "1-8c1e4023e2176d52"


def test_all_that_decides_ids_is_in_the_version():
    variants = [
        {},
        {"model": {"words": ["other"]}},
        {"model": {"template": TINY_TEMPLATE + "x"}},
        {"model": {"config": {"eos_token_id": [0, 2]}}},
        {"chat_template": "{{ bos_token }}"},
        {"chat_template": "{{ bos_token }}", "model": {"tokenizer_config": {"bos_token": "<|endoftext|>"}}},
        {"default_chat_template_kwargs": {"enable_thinking": False}},
        {"control_tokens_in_content": "tokens"},
        {"system_messages": "fold"},
    ]
    versions = {tiny_renderer(**variant).render_version for variant in variants}
    assert len(versions) == len(variants)
    assert all(re.fullmatch(r"\d+-[0-9a-f]{16}", version) for version in versions)


def test_nothing_else_is(tmp_path):
    folder = tiny_model(tmp_path / "saved on windows")
    for file in folder.iterdir():
        text = file.read_text("utf-8")
        text = json.dumps(json.loads(text), indent=3) if file.suffix == ".json" else text
        file.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    others = [
        renderer_for(folder),
        tiny_renderer(chat_template=TINY_TEMPLATE),
        tiny_renderer(chat_template=str(folder / "chat_template.jinja")),
        tiny_renderer(
            model={"template": None, "tokenizer_config": {"chat_template": TINY_TEMPLATE.rstrip()}}
        ),
        tiny_renderer(strict=True, fast_engines=False, prompt_cache_mib=0, served_model_name="other"),
    ]
    assert {renderer.render_version for renderer in others} == {tiny_renderer().render_version}
