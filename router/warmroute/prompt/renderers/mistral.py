"""Repositories in Mistral's own format, through mistral-common."""

from array import array
from collections.abc import Sequence
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import Any

from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.protocol.instruct.validator import ValidationMode
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from warmroute.errors import SetupError
from warmroute.pacing import pace
from warmroute.prompt.encoding.cache import Fragment
from warmroute.prompt.encoding.encoder import PromptEncoder, Segment
from warmroute.prompt.encoding.ids import Encoded, IdWriter, fragment_of
from warmroute.prompt.messages.chat import Chat
from warmroute.prompt.renderers.base import EncodeOptions, Format, library_errors
from warmroute.request import JsonObject

_FIRST_WITH_REASONING = 13
_FIRST_WITH_EFFORT = 15

_texts: ContextVar[list[str]] = ContextVar("texts")  # of the prompt that this thread is laying out


class MistralFormat(Format):
    """The library checks and lays out every prompt, and tokenizes each text that it has not seen before."""

    def __init__(self, tokenizer_file: Path, encoder: PromptEncoder) -> None:
        try:
            self._tokenizer: Any = MistralTokenizer.from_file(str(tokenizer_file), mode=ValidationMode.test)
        except Exception as error:
            raise SetupError(f"mistral-common cannot read {tokenizer_file.name}") from error
        self._version = int(self._tokenizer.instruct_tokenizer.tokenizer.version.value.removeprefix("v"))
        layout: Any = self._tokenizer.instruct_tokenizer
        self._tokenize = partial(layout.tokenizer.encode, bos=False, eos=False)
        layout.tokenizer.encode = _note_text
        layout.decode = lambda **_: ""  # it would decode the whole prompt, for a text that we do not read
        # Checking schemas is slow, so `encode` does it only for tools that the previous turn did not have.
        validator: Any = self._tokenizer._chat_completion_request_validator
        self._check_tools, validator._validate_tools = validator._validate_tools, lambda _: None
        self._encoder = encoder

    def encode(self, chat: Chat, options: EncodeOptions) -> Encoded:
        effort = chat.arguments.get("reasoning_effort") if self._version >= _FIRST_WITH_EFFORT else None
        messages = [self._shaped(message) for message in chat.messages if not _is_empty_reply(message)]
        tools = chat.tools and [_tool(tool["function"]) for tool in chat.tools]
        with library_errors("mistral-common"):
            request: Any = ChatCompletionRequest.from_openai(
                messages, tools, chat.continue_final_message, reasoning_effort=effort
            )
            options.memo.get("checked", chat.tools, lambda _: self._check_tools(request.tools or []))
            texts: list[str] = []
            noting = _texts.set(texts)
            try:
                frame = self._tokenizer.encode_chat_completion(request).tokens
            finally:
                _texts.reset(noting)
        writer = IdWriter(options.limit, writes_json=options.writes_json)
        for id_ in frame:
            if id_ < 0:
                writer.add(self._encoder.encode_with(self._tokenize, texts[~id_]))
            else:
                writer.add(_fragment(id_))
        return writer.finish()

    def reply_segments(self, chat: Chat, reasoning: str, content: str) -> Sequence[Segment] | None:
        return None if reasoning else [content]

    def suits_canary(self, chat: Chat) -> bool:
        return True

    def _shaped(self, message: JsonObject) -> JsonObject:
        shaped: JsonObject = {
            key: message[key] for key in ("role", "content", "tool_calls", "tool_call_id") if key in message
        }
        if message["role"] == "tool" and "name" in message:
            shaped["name"] = message["name"]
        if message.get("reasoning") and self._version >= _FIRST_WITH_REASONING:
            shaped["reasoning"] = message["reasoning"]
        if "tool_calls" in message and self._version < 7:
            shaped["content"] = None  # these versions have no place for text beside calls
        return shaped


def _note_text(text: str, bos: bool, eos: bool) -> list[int]:
    """Stands in for the library's tokenizer. The id `~index` holds the place of the text's ids."""
    assert not (bos or eos)
    pace()
    (texts := _texts.get()).append(text)
    return [-len(texts)]


@cache
def _fragment(control_id: int) -> Fragment:
    return fragment_of(array("I", [control_id]))


def _is_empty_reply(message: JsonObject) -> bool:
    """The library refuses an empty reply, so a history that has one could never be continued."""
    return message["role"] == "assistant" and not message["content"] and "tool_calls" not in message


def _tool(function: JsonObject) -> JsonObject:
    described = {"description": function["description"] or "", "parameters": function["parameters"] or {}}
    return {"type": "function", "function": {"name": function["name"], **described}}
