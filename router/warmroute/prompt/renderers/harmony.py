"""gpt-oss, through OpenAI's Harmony library. vLLM ignores this model's Jinja template, and so do we."""

import base64
import os
import tempfile
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from unittest import mock

import openai_harmony as harmony  # type: ignore[import-untyped]
from openai_harmony import Message, Role

from warmroute.errors import RequestError, SetupError
from warmroute.prompt.chat import Chat, Traits
from warmroute.prompt.encoder import Encoded, PromptEncoder
from warmroute.prompt.renderers.base import Format, Segment
from warmroute.prompt.vocabulary import Vocabulary
from warmroute.request import JsonObject

_RANK_COUNT = 199_998
_CALL_HEADER = "<|start|>assistant to=functions.f<|channel|>commentary json<|message|><|call|>"
_KEEP_ANALYSIS = harmony.RenderConversationConfig(auto_drop_analysis=False)

_Turn = tuple[Message, str]  # a message with no text, and its text


class HarmonyFormat(Format):
    """The library writes the preamble and all headers. Texts go through our encoder, for its cache."""

    def __init__(
        self, traits: Traits, vocabulary: Vocabulary, encoder: PromptEncoder, defaults: JsonObject
    ) -> None:
        self.traits = traits
        self._encoding = _load_encoding(vocabulary)
        self._body_id = vocabulary.added_tokens["<|message|>"].id
        self._encoder = encoder
        self._defaults = defaults
        if self._encoding.decode(self._encoding.render(_call_header("f"))) != _CALL_HEADER:
            raise SetupError("this version of the Harmony library writes calls otherwise than the model does")

    def encode(self, chat: Chat) -> Encoded:
        if chat.continue_final_message and (
            chat.messages[-1]["role"] != "assistant" or "tool_calls" in chat.messages[-1]
        ):
            problem = "gpt-oss can continue only an assistant message without tool calls."
            raise RequestError(problem, param="continue_final_message")
        try:
            turns = _without_old_analysis(list(self._turns(chat)))
            conversation = harmony.Conversation.from_messages([message for message, _ in turns])
            if chat.add_generation_prompt:
                ids = self._encoding.render_conversation_for_completion(
                    conversation, Role.ASSISTANT, _KEEP_ANALYSIS
                )
            else:
                ids = self._encoding.render_conversation(conversation, _KEEP_ANALYSIS)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in the library's Rust code is no Exception
            raise RequestError(f"Harmony refused the request: {error}", param="messages") from error
        texts = iter([text for _, text in turns])
        segments: list[Segment] = []
        for id_ in ids[:-1] if chat.continue_final_message else ids:
            segments.append(id_)
            if id_ == self._body_id and (text := next(texts)):
                segments.append(text)
        return self._encoder.encode_segments(segments)

    def _turns(self, chat: Chat) -> Iterator[_Turn]:
        effort = (self._defaults | chat.arguments).get("reasoning_effort") or "medium"
        system = harmony.SystemContent.new().with_conversation_start_date(f"{datetime.now(UTC):%Y-%m-%d}")
        system = system.with_reasoning_effort(harmony.ReasoningEffort(str(effort).capitalize()))
        yield Message.from_role_and_content(Role.SYSTEM, system), ""
        first, *rest = chat.messages
        instructions = first["content"] if first["role"] == "system" else ""
        if instructions or chat.tools:
            yield _developer_message(instructions, chat.tools), ""
        names: dict[str, str] = {}
        pending: Iterator[str] = iter(())
        for message in rest if first["role"] == "system" else chat.messages:
            if message["role"] == "assistant":
                calls = message.get("tool_calls", ())
                names.update((call["id"], call["function"]["name"]) for call in calls)
                pending = iter([call["function"]["name"] for call in calls])
                yield from _assistant_turns(
                    message, is_open=chat.continue_final_message and message is chat.messages[-1]
                )
            elif message["role"] == "tool":
                name = names.get(message.get("tool_call_id", ""), next(pending, ""))
                header = Message.from_author_and_content(
                    harmony.Author.new(Role.TOOL, f"functions.{name}"), ""
                )
                yield header.with_channel("commentary").with_recipient("assistant"), message["content"]
            elif message["role"] == "user":
                yield Message.from_role_and_content(Role.USER, ""), message["content"]
            else:
                yield _developer_message(message["content"], None), ""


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


def _assistant_turns(message: JsonObject, *, is_open: bool) -> Iterator[_Turn]:
    calls = message.get("tool_calls", ())
    if calls and message["content"]:
        yield _assistant_header("commentary"), message["content"]
    if message.get("reasoning"):
        yield _assistant_header("analysis"), message["reasoning"]
    for call in calls:
        yield _call_header(call["function"]["name"]), call["function"]["arguments"]
    if not calls and (message["content"] or (is_open and not message.get("reasoning"))):
        yield _assistant_header("final"), message["content"]


def _assistant_header(channel: str) -> Message:
    return Message.from_role_and_content(Role.ASSISTANT, "").with_channel(channel)


def _call_header(name: str) -> Message:
    return _assistant_header("commentary").with_recipient(f"functions.{name}").with_content_type("json")


def _without_old_analysis(turns: list[_Turn]) -> list[_Turn]:
    """The model keeps its reasoning only until it has given a final answer."""
    last_final = max((at for at, (header, _) in enumerate(turns) if header.channel == "final"), default=0)
    return [turn for at, turn in enumerate(turns) if at > last_final or turn[0].channel != "analysis"]


def _load_encoding(vocabulary: Vocabulary) -> harmony.HarmonyEncoding:
    """The library would download its ranks. It gets the model's own instead, and checks their hash."""
    if vocabulary.size <= _RANK_COUNT:
        raise SetupError("the vocabulary is not gpt-oss's")
    byte_of = _byte_alphabet()
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TIKTOKEN_ENCODINGS_BASE=folder):
        with (Path(folder) / "o200k_base.tiktoken").open("wb") as ranks:
            for rank in range(_RANK_COUNT):
                token = vocabulary.token_text(rank).translate(byte_of).encode("latin-1", "replace")
                ranks.write(b"%s %d\n" % (base64.b64encode(token), rank))
        try:
            return harmony.load_harmony_encoding(harmony.HarmonyEncodingName.HARMONY_GPT_OSS)
        except harmony.HarmonyError as error:
            raise SetupError("the vocabulary is not gpt-oss's") from error


def _byte_alphabet() -> dict[int, int]:
    """Byte-level BPE spells the bytes that do not print with the code points from 256 on."""
    unprintable = [*range(33), *range(127, 161), 173]
    return {256 + place: byte for place, byte in enumerate(unprintable)}
