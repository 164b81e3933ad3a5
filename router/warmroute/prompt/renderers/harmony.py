"""gpt-oss, through OpenAI's Harmony library. vLLM ignores this model's Jinja template, and so do we."""

import base64
import json
import os
import tempfile
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import openai_harmony as harmony  # type: ignore[import-untyped]
from openai_harmony import Message, Role

from warmroute.errors import RequestError, SetupError
from warmroute.pacing import pace
from warmroute.prompt.encoding.encoder import Markup, PromptEncoder, Segment
from warmroute.prompt.encoding.ids import Encoded
from warmroute.prompt.jinja.sandbox import to_json
from warmroute.prompt.messages.chat import Chat
from warmroute.prompt.model.vocabulary import Vocabulary
from warmroute.prompt.renderers.base import EncodeOptions, Format, library_errors
from warmroute.prompt.tokenizers.ranks import BYTE_OF_CHARACTER
from warmroute.request import JsonObject

_RANK_COUNT = 199_998
_MARKERS = "<|start|><|channel|><|message|><|end|><|call|>"
# The preambles that the library writes are cached, up to this number and size.
_KEPT_PREAMBLES, _LONGEST_KEPT_PREAMBLE_CHARS = 32, 128 * 1024


class _Header(NamedTuple):
    role: str
    channel: str | None = None
    function: str | None = None  # the one that is called, or that answers


_Turn = tuple[_Header, str]


class HarmonyFormat(Format):
    """The library writes the preamble (system and developer messages). Our cached encoder does the rest."""

    def __init__(self, vocabulary: Vocabulary, encoder: PromptEncoder, defaults: JsonObject) -> None:
        self._encoding = _load_encoding(vocabulary)
        self._encoder = encoder
        self._defaults = defaults
        self._kept_preamble = lru_cache(_KEPT_PREAMBLES)(self._preamble)
        self._markers: list[int] = self._encoding.encode(_MARKERS, allowed_special="all")
        nothing = harmony.Conversation.from_messages([])
        self._opener = tuple(self._encoding.render_conversation_for_completion(nothing, Role.ASSISTANT))

    def encode(self, chat: Chat, options: EncodeOptions) -> Encoded:
        if chat.continue_final_message and (
            chat.messages[-1]["role"] != "assistant" or "tool_calls" in chat.messages[-1]
        ):
            problem = "gpt-oss can continue only an assistant message without tool calls."
            raise RequestError(problem, param="continue_final_message")
        with library_errors("Harmony"):
            segments = self._segments(chat)
        if chat.continue_final_message:
            segments.pop()
        elif chat.add_generation_prompt:
            segments.append(self._opener)
        return self._encoder.encode_segments(segments, options.limit, writes_json=options.writes_json)

    def _segments(self, chat: Chat) -> list[Segment | Markup]:
        has_instructions = chat.messages[0]["role"] == "system"
        instructions = chat.messages[0]["content"] if has_instructions else ""
        effort = (self._defaults | chat.arguments).get("reasoning_effort") or "medium"
        inputs = to_json([f"{datetime.now(UTC):%Y-%m-%d}", effort, instructions, chat.tools])
        preamble = self._kept_preamble if len(inputs) <= _LONGEST_KEPT_PREAMBLE_CHARS else self._preamble
        segments: list[Segment | Markup] = [preamble(inputs)]
        turns = _turns(chat.messages[has_instructions:], is_open=chat.continue_final_message)
        for header, text in _without_old_analysis(list(turns)):
            pace()
            opening, closing_id = self._frame(header)
            segments += (opening, text, closing_id)
        return segments

    def _preamble(self, inputs: str) -> Markup:
        date, effort, instructions, tools = json.loads(inputs)
        system = harmony.SystemContent.new().with_conversation_start_date(date)
        system = system.with_reasoning_effort(harmony.ReasoningEffort(str(effort).capitalize()))
        messages = [Message.from_role_and_content(Role.SYSTEM, system)]
        if instructions or tools:
            messages.append(_developer_message(instructions, tools))
        return tuple(self._encoding.render_conversation(harmony.Conversation.from_messages(messages)))

    def _frame(self, header: _Header) -> tuple[Markup, int]:
        """Returns the header before a message's text, and the id after it.

        Versions of the library put `to=` in different places. We put it where the model's own template does.
        """
        start, channel, message, end, call = self._markers
        name = f"functions.{header.function}"
        if header.role == "tool":
            return (start, name, " to=assistant", channel, "commentary", message), end
        if header.function is not None:
            return (start, "assistant", f" to={name}", channel, "commentary", " json", message), call
        return (start, header.role, *((channel, header.channel) if header.channel else ()), message), end


def _developer_message(instructions: str, tools: list[JsonObject] | None) -> Message:
    content = harmony.DeveloperContent.new()
    if instructions:
        content = content.with_instructions(instructions)
    if tools:
        functions = [tool["function"] for tool in tools]
        content = content.with_function_tools(
            [
                harmony.ToolDescription.new(each["name"], each["description"] or "", each["parameters"])
                for each in functions
            ]
        )
    return Message.from_role_and_content(Role.DEVELOPER, content)


def _turns(messages: list[JsonObject], *, is_open: bool) -> Iterator[_Turn]:
    names: dict[str, str] = {}
    pending: Iterator[str] = iter(())
    for message in messages:
        text = message["content"]
        if message["role"] == "assistant":
            calls = message.get("tool_calls", ())
            names.update((call["id"], call["function"]["name"]) for call in calls)
            pending = iter([call["function"]["name"] for call in calls])
            yield from _assistant_turns(message, is_open=is_open and message is messages[-1])
        elif message["role"] == "tool":
            name = names.get(message.get("tool_call_id", ""), next(pending, ""))
            yield _Header("tool", "commentary", name), text
        elif message["role"] == "user":
            yield _Header("user"), text
        else:
            yield _Header("developer"), text and f"# Instructions\n\n{text}"


def _assistant_turns(message: JsonObject, *, is_open: bool) -> Iterator[_Turn]:
    calls = message.get("tool_calls", ())
    if calls and message["content"]:
        yield _Header("assistant", "commentary"), message["content"]
    if message.get("reasoning"):
        yield _Header("assistant", "analysis"), message["reasoning"]
    for call in calls:
        yield _Header("assistant", "commentary", call["function"]["name"]), call["function"]["arguments"]
    if not calls and (message["content"] or (is_open and not message.get("reasoning"))):
        yield _Header("assistant", "final"), message["content"]


def _without_old_analysis(turns: list[_Turn]) -> list[_Turn]:
    """Drops the reasoning before the last final answer, as the model was trained."""
    last_final = max((at for at, (header, _) in enumerate(turns) if header.channel == "final"), default=-1)
    return [turn for at, turn in enumerate(turns) if at > last_final or turn[0].channel != "analysis"]


def _load_encoding(vocabulary: Vocabulary) -> harmony.HarmonyEncoding:
    """Gives the library the model's own ranks, which it would otherwise download. It checks their hash."""
    if vocabulary.size <= _RANK_COUNT:
        raise SetupError("the vocabulary is not gpt-oss's")
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TIKTOKEN_ENCODINGS_BASE=folder):
        with (Path(folder) / "o200k_base.tiktoken").open("wb") as ranks:
            for rank in range(_RANK_COUNT):
                token = vocabulary.token_text(rank).translate(BYTE_OF_CHARACTER).encode("latin-1", "replace")
                ranks.write(b"%s %d\n" % (base64.b64encode(token), rank))
        try:
            return harmony.load_harmony_encoding(harmony.HarmonyEncodingName.HARMONY_GPT_OSS)
        except harmony.HarmonyError as error:
            raise SetupError("the vocabulary is not gpt-oss's") from error
