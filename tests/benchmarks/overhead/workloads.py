"""Requests made of real text: the source of Python's standard library."""

import functools
import random
import sysconfig
from pathlib import Path
from typing import NamedTuple

import msgspec

from tests.benchmarks.overhead.contenders import MODEL
from warmroute.prompt.checkpoint import load_checkpoint
from warmroute.prompt.encoder import PromptEncoder
from warmroute.settings import RenderSettings

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
_MESSAGE_TOKENS = 250
_MARKUP_TOKENS = 5


class Batch(NamedTuple):
    path: str
    unmeasured: list[bytes]  # sent first, to fill the caches
    measured: list[bytes]


def body(path, messages, **fields):
    """One output token and no streaming, unless `fields` say otherwise."""
    fields = {"model": MODEL, "max_tokens": 1, **fields}
    if path == RESPONSES:
        fields["max_output_tokens"] = fields.pop("max_tokens")
        return msgspec.json.encode({**fields, "input": messages, "store": False})
    return msgspec.json.encode({**fields, "messages": messages})


def _message(role, content):
    return {"role": role, "content": content}


@functools.cache
def _source():
    library = Path(sysconfig.get_path("stdlib"))
    skipped = {"site-packages", "dist-packages", "test", "encodings"}
    paths = sorted(
        path for path in library.rglob("*.py") if skipped.isdisjoint(path.relative_to(library).parts)
    )
    random.Random(0).shuffle(paths)
    return "".join(path.read_text("utf-8", "replace") for path in paths)


class Workloads:
    """Each call gives new text. Once the source is used up it is read again, cut into other messages."""

    def __init__(self, model_folder):
        vocabulary = load_checkpoint(RenderSettings(model=str(model_folder))).vocabulary
        self._encoder = PromptEncoder(vocabulary, frozenset(), cache_bytes=0, fast=True)
        self._decode = vocabulary.decode
        self._at = 0

    def text(self, token_count):
        if self._at + 12 * token_count > len(_source()):
            self._at %= 997
        # Lengths in characters would not do: tables of numbers have four times the tokens of prose.
        ids = self._encoder.encode(_source()[self._at : self._at + 12 * token_count]).ids[:token_count]
        text = self._decode(ids)
        self._at += len(text)
        return text

    def conversation(self, token_count):
        count = token_count // _MESSAGE_TOKENS // 2 * 2 + 1
        roles = ("user", "assistant")
        return [_message(roles[n % 2], self.text(_MESSAGE_TOKENS - _MARKUP_TOKENS)) for n in range(count)]

    def short_chats(self, count=100):
        chats = [body(CHAT, [_message("user", self.text(190))]) for _ in range(count + 5)]
        return Batch(CHAT, chats[:5], chats[5:])

    def turns(self, path, token_count, count=20):
        """A conversation that grows by 500 tokens a turn, and has `token_count` at its middle."""
        messages = self.conversation(token_count + count * _MESSAGE_TOKENS)
        bodies = [
            body(path, messages[:end]) for end in range(len(messages) - 2 * count, len(messages) + 1, 2)
        ]
        return Batch(path, bodies[:1], bodies[1:])

    def cold_prompts(self, count=4):
        return Batch(CHAT, [], [body(CHAT, self.conversation(27_000)) for _ in range(count)])

    def new_last_lines(self, count=8):
        document = self.text(31_000)
        bodies = [body(CHAT, [_message("user", f"{document}\n{self.text(15)}")]) for _ in range(count + 1)]
        return Batch(CHAT, bodies[:1], bodies[1:])

    def streams(self, path, token_count, count=32, **fields):
        messages = ([_message("user", self.text(40))] for _ in range(count))
        return [body(path, each, stream=True, max_tokens=token_count, **fields) for each in messages]
