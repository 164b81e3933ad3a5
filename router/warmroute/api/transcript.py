"""Chat messages, built from the blocks or items of another dialect."""

import base64

import msgspec

from warmroute.api.sealed import inward_call_id
from warmroute.request import JsonObject

Part = str | JsonObject  # a text, or a media part in chat's shape

_TEXT_MEDIA_TYPES = ("text/", "application/json", "application/xml")


class _Turn:
    """What the assistant wrote between two messages of others."""

    __slots__ = ("calls", "follows_text", "reasoning", "texts")

    def __init__(self) -> None:
        self.reasoning: list[str] = []
        self.texts: list[list[str]] = []  # each text in the pieces that calls or reasoning cut it into
        self.calls: list[JsonObject] = []
        self.follows_text = False

    def message(self) -> JsonObject:
        content = _content(["".join(pieces) for pieces in self.texts]) if self.texts else None
        message: JsonObject = {"role": "assistant", "content": content}
        if self.reasoning:
            message["reasoning"] = "".join(self.reasoning)
        if self.calls:
            message["tool_calls"] = self.calls
        return message


class Transcript:
    """Adjacent reasoning, text and calls make one assistant turn, as the model wrote them."""

    def __init__(self) -> None:
        self._messages: list[JsonObject] = []
        self._turn: _Turn | None = None

    def add_message(self, role: str, parts: list[Part]) -> None:
        self._end_turn()
        self._messages.append({"role": role, "content": _content(parts)})

    def add_result(self, call_id: str, parts: list[Part]) -> None:
        self._end_turn()
        self._messages.append(
            {"role": "tool", "tool_call_id": inward_call_id(call_id), "content": _content(parts)}
        )

    def add_text(self, text: str) -> None:
        turn = self._turn = self._turn or _Turn()
        if turn.follows_text or not turn.texts:
            turn.texts.append([])
        turn.texts[-1].append(text)
        turn.follows_text = True

    def add_reasoning(self, text: str) -> None:
        if text:
            turn = self._turn = self._turn or _Turn()
            turn.reasoning.append(text)
            turn.follows_text = False

    def add_call(self, call_id: str, name: str, arguments: object) -> None:
        function = {
            "name": name,
            "arguments": arguments if isinstance(arguments, str) else json_text(arguments),
        }
        turn = self._turn = self._turn or _Turn()
        turn.calls.append({"id": inward_call_id(call_id), "type": "function", "function": function})
        turn.follows_text = False

    def messages(self) -> list[JsonObject]:
        self._end_turn()
        return self._messages

    def _end_turn(self) -> None:
        if self._turn:
            self._messages.append(self._turn.message())
            self._turn = None


def json_text(value: object) -> str:
    """Spaced as models write it, since some templates keep the text of a call's arguments."""
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()


def image_part(url: str) -> JsonObject:
    return {"type": "image_url", "image_url": {"url": url}}


def left_out(what: str, repair: str, repairs: list[str]) -> str:
    """The note that stands where something unusable was, so that the model does not imagine it."""
    repairs.append(repair)
    return f"[{what} was left out: this server cannot read it.]"


def decode_document(media_type: str, data: str) -> str | None:
    """The text of a base64 document, if it is text."""
    if not media_type.startswith(_TEXT_MEDIA_TYPES):
        return None
    try:
        return base64.b64decode(data).decode("utf-8-sig")
    except ValueError:
        return None


def _content(parts: list[Part]) -> str | list[JsonObject]:
    if len(parts) == 1 and isinstance(parts[0], str):
        return parts[0]
    return [_text_part(part) if isinstance(part, str) else part for part in parts] or ""


def _text_part(text: str) -> JsonObject:
    return {"type": "text", "text": text}
