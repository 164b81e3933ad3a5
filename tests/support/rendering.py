"""Renderers and conversations for the tests of prompts."""

import atexit
import functools
import json
import shutil
import tempfile
from pathlib import Path

from tests.support.models import shared_model, tiny_model
from tests.support.shared import shared_path
from warmroute.api.openai import chat
from warmroute.prompt.control import MARKUP
from warmroute.prompt.model.checkpoint import load_checkpoint
from warmroute.prompt.renderer import load_renderer
from warmroute.settings import RenderSettings

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
TOOL = {
    "type": "function",
    "function": {
        "name": "read",
        "description": "Reads a file.",
        "parameters": {
            "type": "object",
            "properties": {"path": {"type": "string", "description": "Which file."}},
            "required": ["path"],
        },
    },
}
_K3_MARKERS = ("<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>")
TINY_K3 = {  # arguments for `tiny_model`
    "template": None,
    "config": {"model_type": "kimi_k3", "vocab_size": None},
    "tokenizer_config": {
        "added_tokens_decoder": {
            str(692 + at): {"content": text, "special": False} for at, text in enumerate(_K3_MARKERS)
        }
    },
}


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, *calls, **fields):
    return {
        "role": "assistant",
        "content": content,
        **({"tool_calls": list(calls)} if calls else {}),
        **fields,
    }


def call(call_id="c1", arguments='{"path": "a.py"}', name="read"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(content, call_id="c1"):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def parts(*texts):
    return [{"type": "text", "text": text} if isinstance(text, str) else text for text in texts]


def conversation_of(*messages, **fields):
    """Through the chat dialect, as a client's request comes."""
    return chat.parse({"messages": list(messages), **fields}).request.input


def render(renderer, *messages, **fields):
    return renderer.render(conversation_of(*messages, **fields))


def text_of(renderer, prompt):
    return renderer.checkpoint.vocabulary.decode(prompt.ids.tolist())


def render_text(renderer, *messages, **fields):
    return text_of(renderer, render(renderer, *messages, **fields))


def added_ids(renderer, ids):
    added = {token.id for text, token in renderer.checkpoint.vocabulary.added_tokens.items() if text.strip()}
    return [id_ for id_ in ids if id_ in added]


def shows_results(renderer):
    return renderer._selection.with_tools.traits.shows_results


def checkpoint_for(model, **settings):
    return load_checkpoint(RenderSettings(model=str(model), **settings))


def renderer_for(folder, **settings):
    return load_renderer(RenderSettings(model=str(folder), **settings))


def tiny_renderer(*, model=(), **settings):
    """`model` holds arguments for `tiny_model`."""
    return renderer_for(tiny_model(tempfile.mkdtemp(dir=_scratch()), **dict(model)), **settings)


@functools.cache
def shared_renderer(vocab_name, template_name=None):
    """Without the fast tokenizer, which takes seconds to load and has its own tests."""
    return renderer_for(shared_model(vocab_name, template_name), fast_engines=False)


@functools.cache
def harmony_renderer():
    folder = shutil.copytree(shared_model("gpt-oss", "gpt-oss"), _scratch() / "harmony", symlinks=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt_oss", "eos_token_id": 200002}))
    return renderer_for(folder, fast_engines=False)


def shared_lines(relative):
    return [json.loads(line) for line in shared_path(relative).read_text("utf-8").split("\n") if line]


@functools.cache
def template_index():
    return {
        entry["name"]: entry for entry in json.loads(shared_path("render/templates/index.json").read_bytes())
    }


@functools.cache
def all_template_names():
    """Those of the index, and those in more/, which have no recorded renders."""
    more = sorted(shared_path("render/templates/more").glob("*.jinja"))
    return [*template_index(), *(f"more/{file.stem}" for file in more)]


def template_source(name):
    return shared_path(f"render/templates/{name}.jinja").read_text("utf-8")


@functools.cache
def template_renderer(name):
    """A shared template on the tiny vocabulary, with that template's control strings as added tokens."""
    entry = template_index().get(name) or {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "control_tokens": MARKUP.findall(template_source(name)),
        "not_flagged_special": None,
    }
    named = {key: entry[key] for key in ("bos_token", "eos_token")}
    folder = tiny_model(
        _scratch() / name, template=template_source(name), tokenizer_config=named, config={"vocab_size": None}
    )
    definition = json.loads((folder / "tokenizer.json").read_bytes())
    known = definition["model"]["vocab"]
    new = sorted({*entry["control_tokens"], *filter(None, named.values())} - known.keys())
    for id_, text in enumerate(new, len(known)):
        special = text not in (entry["not_flagged_special"] or ())
        definition["added_tokens"].append(
            definition["added_tokens"][0] | {"id": id_, "content": text, "special": special}
        )
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return renderer_for(folder)


@functools.cache
def _scratch():
    folder = Path(tempfile.mkdtemp(prefix="warmroute-renderers-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
