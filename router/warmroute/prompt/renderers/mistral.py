"""Repositories in Mistral's own format, through mistral-common."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.protocol.instruct.validator import ValidationMode
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from warmroute.errors import SetupError
from warmroute.prompt.encoding.encoder import Segment
from warmroute.prompt.encoding.ids import Encoded
from warmroute.prompt.messages.chat import Chat
from warmroute.prompt.renderers.base import EncodeOptions, Format, library_errors
from warmroute.request import JsonObject

_FIRST_WITH_REASONING = 13
_FIRST_WITH_EFFORT = 15


class MistralFormat(Format):
    def __init__(self, tokenizer_file: Path) -> None:
        try:
            self._tokenizer: Any = MistralTokenizer.from_file(str(tokenizer_file), mode=ValidationMode.test)
        except Exception as error:
            raise SetupError(f"mistral-common cannot read {tokenizer_file.name}") from error
        self._version = int(self._tokenizer.instruct_tokenizer.tokenizer.version.value.removeprefix("v"))

    def encode(self, chat: Chat, options: EncodeOptions) -> Encoded:
        effort = chat.arguments.get("reasoning_effort") if self._version >= _FIRST_WITH_EFFORT else None
        messages = [self._shaped(message) for message in chat.messages if not _is_empty_reply(message)]
        tools = chat.tools and [_tool(tool["function"]) for tool in chat.tools]
        with library_errors("mistral-common"):
            request: Any = ChatCompletionRequest.from_openai(
                messages, tools, chat.continue_final_message, reasoning_effort=effort
            )
            return Encoded.of(self._tokenizer.encode_chat_completion(request).tokens)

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


def _is_empty_reply(message: JsonObject) -> bool:
    """The library refuses an empty reply, so a history that has one could never be continued."""
    return message["role"] == "assistant" and not message["content"] and "tool_calls" not in message


def _tool(function: JsonObject) -> JsonObject:
    described = {"description": function["description"] or "", "parameters": function["parameters"] or {}}
    return {"type": "function", "function": {"name": function["name"], **described}}
