"""Requests made of real text: the source of Python's standard library."""

import functools
import json
import random
import sysconfig
from pathlib import Path
from typing import NamedTuple

import msgspec

from tests.benchmarks.overhead.contenders import MODEL, OURS, TOKENIZING
from warmroute.api.encoded import encode_reasoning
from warmroute.prompt.encoding.encoder import PromptEncoder
from warmroute.prompt.model.checkpoint import load_checkpoint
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


class AgentSession:
    """A coding agent's conversation, as Claude Code sends it over Messages, and the same as chat."""

    def __init__(self, text, token_count=140_000, step_count=120, images=()):
        """The images, as content blocks, are in the first user's message."""
        self._images = images
        self._text = text
        self._system = text(3000)
        field = {"type": "string", "description": "What it is for."}
        schema = {"type": "object", "properties": dict.fromkeys(("path", "pattern", "command"), field)}
        self._tools = [
            {"name": f"tool_{n}", "description": text(300), "input_schema": schema} for n in range(20)
        ]
        self._steps = []
        for _ in range(step_count):
            self.step((token_count - 11_000) // step_count - 60)

    def step(self, result_tokens=360):
        """A thought, a call and its result: some 500 tokens. A user's turn comes every 25 steps."""
        number, text = len(self._steps), self._text
        asked = text(60) if number % 25 == 0 else None
        self._steps.append(
            (asked, text(80), f"call_{number}", {"path": f"src/{number}.py"}, text(result_tokens))
        )

    def bodies(self, **fields):
        """By the name of the router that takes it. vllm-router refuses tools unless it may leave them out."""
        smg, vllm_router = TOKENIZING
        return {
            OURS: self._as_messages(fields),
            smg: self._as_chat(fields),
            vllm_router: self._as_chat(fields | {"tool_choice": "none"}),
        }

    def _as_messages(self, fields):
        messages = []
        for asked, thought, call_id, arguments, result in self._steps:
            if asked:
                messages += [_message("assistant", "Done.")] * bool(messages) + [_message("user", asked)]
            thinking = {"type": "thinking", "thinking": thought, "signature": encode_reasoning(thought)}
            call = {"type": "tool_use", "id": call_id, "name": "tool_0", "input": arguments}
            answer = {"type": "tool_result", "tool_use_id": call_id, "content": result}
            messages += [_message("assistant", [thinking, call]), _message("user", [answer])]
        if self._images:
            messages[0] = _message("user", [{"type": "text", "text": messages[0]["content"]}, *self._images])
        answer["cache_control"] = {"type": "ephemeral"}  # it moves on with each turn
        return body(
            MESSAGES,
            messages,
            system=self._system,
            tools=self._tools,
            thinking={"type": "adaptive"},
            **fields,
        )

    def _as_chat(self, fields):
        messages = [_message("system", self._system)]
        for asked, thought, call_id, arguments, result in self._steps:
            if asked:
                messages += [_message("assistant", "Done.")] * (len(messages) > 1) + [_message("user", asked)]
            call = {
                "id": call_id,
                "type": "function",
                "function": {"name": "tool_0", "arguments": json.dumps(arguments)},
            }
            messages.append(_message("assistant", "") | {"reasoning_content": thought, "tool_calls": [call]})
            messages.append(_message("tool", result) | {"tool_call_id": call_id})
        functions = [
            {"name": t["name"], "description": t["description"], "parameters": t["input_schema"]}
            for t in self._tools
        ]
        return body(
            CHAT, messages, tools=[{"type": "function", "function": each} for each in functions], **fields
        )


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

    def agent_turns(self, count=25):
        """The same turns for each router. A user's turn falls among them."""
        session, turns = AgentSession(self.text, 140_000 - count * 250), []
        for _ in range(count + 1):
            session.step()
            turns.append(session.bodies())
        return {
            name: Batch(
                MESSAGES if name == OURS else CHAT, [turns[0][name]], [turn[name] for turn in turns[1:]]
            )
            for name in turns[0]
        }

    def cold_prompts(self, count=4):
        return Batch(CHAT, [], [body(CHAT, self.conversation(27_000)) for _ in range(count)])

    def new_last_lines(self, count=8):
        document = self.text(31_000)
        bodies = [body(CHAT, [_message("user", f"{document}\n{self.text(15)}")]) for _ in range(count + 1)]
        return Batch(CHAT, bodies[:1], bodies[1:])

    def streams(self, path, token_count, count=32, **fields):
        messages = ([_message("user", self.text(40))] for _ in range(count))
        return [body(path, each, stream=True, max_tokens=token_count, **fields) for each in messages]
