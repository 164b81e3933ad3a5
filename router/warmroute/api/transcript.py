"""Builds chat messages from Anthropic's content blocks, or from the items of the Responses API."""

import base64
import mimetypes

import msgspec

from warmroute.api import provider_state
from warmroute.api.encoded import inward_call_id, restore_reasoning
from warmroute.api.json_size import check_call_arguments
from warmroute.request import JsonObject

Part = str | JsonObject  # a text, or a media part in chat's shape

_TEXT_MEDIA_TYPES = ("text/", "application/json", "application/xml")


class StandaloneText(str):
    """A text, such as a document, that needs line breaks around it, since many templates add none."""

    __slots__ = ()


class MarkedText(str):
    """A text with Anthropic's `cache_control`, without which some upstreams cache nothing."""

    cache_control: object


class Transcript:
    """Collects messages. Adjacent reasoning, text and calls become one assistant message."""

    def __init__(self) -> None:
        self._messages: list[JsonObject] = []
        self._reasoning: list[str] = []
        self._texts: list[list[str]] = []  # one list per text part; a call or reasoning may have split it
        self._calls: list[JsonObject] = []
        self._details: list[JsonObject] = []  # what a provider needs back with the message
        self._extra_content: object = None  # and with the next call
        self._follows_text = False

    def add_message(self, role: str, parts: list[Part]) -> None:
        self._end_turn()
        self._messages.append({"role": role, "content": chat_content(parts)})

    def add_result(self, call_id: str, parts: list[Part]) -> None:
        self._end_turn()
        self._messages.append(
            {"role": "tool", "tool_call_id": inward_call_id(call_id), "content": chat_content(parts)}
        )

    def extend_result(self, parts: list[Part]) -> None:
        """Adds to the result that was added last."""
        content = self._messages[-1]["content"]
        self._messages[-1]["content"] = chat_content(
            [*([content] if isinstance(content, str) else content), *parts]
        )

    def add_text(self, text: str) -> None:
        if self._follows_text or not self._texts:
            self._texts.append([text])
        else:
            self._texts[-1].append(text)
        self._follows_text = True

    def add_reasoning(self, encoded: str | None, visible: str, repairs: list[str]) -> None:
        """`encoded` is what the client has kept for us, and `visible` what it could read."""
        if encoded and encoded.startswith(provider_state.PREFIX):
            if state := provider_state.decode_provider_state(encoded):
                self._details += state.reasoning_details
                self._extra_content = state.extra_content
            else:
                repairs.append("broken_signature")
        elif text := restore_reasoning(encoded, visible, repairs):
            self._reasoning.append(text)
            self._follows_text = False

    def add_call(self, call_id: str, name: str, arguments: object) -> None:
        """`arguments` may be text or an object. The renderer parses it, and repairs it if it is broken."""
        function = {"name": name, "arguments": arguments}
        self._calls.append({"id": inward_call_id(call_id), "type": "function", "function": function})
        if self._extra_content:
            self._calls[-1]["extra_content"], self._extra_content = self._extra_content, None
        self._follows_text = False

    def messages(self) -> list[JsonObject]:
        self._end_turn()
        check_call_arguments(self._messages)
        return self._messages

    def _end_turn(self) -> None:
        details, self._details, self._extra_content = self._details, [], None
        if not (self._texts or self._calls or self._reasoning):
            return
        message: JsonObject = {"role": "assistant", "content": None}
        if self._texts:
            message["content"], self._texts = chat_content(list(map("".join, self._texts))), []
        if self._reasoning:
            message["reasoning"], self._reasoning = "".join(self._reasoning), []
        if self._calls:
            message["tool_calls"], self._calls = self._calls, []
        if details:
            message["reasoning_details"] = details
        self._messages.append(message)


def json_text(value: object) -> str:
    """JSON on one line, with spaces after commas and colons, as models write it."""
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()


def tool_announcement(tool: JsonObject) -> str:
    """Defines a tool in mid-conversation. Adding it to the tool list would lose the cached prefix."""
    return f"This tool can now be called: {json_text(tool['function'])}"


def image_part(url: str, detail: str | None = None) -> JsonObject:
    """Chat has fewer levels of `detail` than Responses, and "high" is its finest."""
    asked = {} if detail in (None, "auto") else {"detail": "low" if detail == "low" else "high"}
    return {"type": "image_url", "image_url": {"url": url, **asked}}


def with_cache_marker(parts: list[Part], cache_control: object) -> list[Part]:
    """Puts a block's marker on its last part, if that is plain text."""
    if not (cache_control and parts and type(parts[-1]) is str):
        return parts
    marked = MarkedText(parts[-1])
    marked.cache_control = cache_control
    return [*parts[:-1], marked]


def left_out(what: str, repairs: list[str]) -> str:
    """A note in place of content that we cannot read, so that the model does not imagine it."""
    repairs.append("unreadable_file")
    return StandaloneText(f"[{what} was left out: this server cannot read it.]")


def decode_document(media_type: str, data: str) -> str | None:
    """The text of a base64 document, if it is text."""
    if not media_type.startswith(_TEXT_MEDIA_TYPES):
        return None
    try:
        return base64.b64decode(data).decode("utf-8-sig")
    except ValueError:
        return None


def decode_file(file_data: str, filename: str | None) -> str | None:
    """The text of OpenAI's `file_data`: a data URL, or bare base64 whose type is in the file's name."""
    header, is_url, data = file_data.partition(";base64,")
    if is_url:
        return decode_document(header.removeprefix("data:"), data)
    return decode_document(mimetypes.guess_type(filename or "")[0] or "", file_data) or None


def chat_content(parts: list[Part]) -> str | list[JsonObject]:
    """The `content` of a chat message: a string for a single text, and otherwise a list of parts."""
    if len(parts) == 1 and type(parts[0]) is str:
        return parts[0]
    if StandaloneText in map(type, parts):
        return chat_content(_with_line_breaks(parts))
    return [_text_part(part) if isinstance(part, str) else part for part in parts] or ""


def _with_line_breaks(parts: list[Part]) -> list[Part]:
    """Joins each standalone text to the texts beside it, with line breaks between them."""
    runs: list[list[str] | JsonObject] = []
    for part in parts:
        if not isinstance(part, str):
            runs.append(part)
        elif runs and isinstance(runs[-1], list) and StandaloneText in (type(part), type(runs[-1][-1])):
            runs[-1].append(part)
        else:
            runs.append([part])
    return ["\n".join(run) if isinstance(run, list) else run for run in runs]


def _text_part(text: str) -> JsonObject:
    if isinstance(text, MarkedText):
        return {"type": "text", "text": str(text), "cache_control": text.cache_control}
    return {"type": "text", "text": text}
