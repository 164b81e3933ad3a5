"""Rewrites the parts of a chat message that chat templates do not know."""

from typing import Any

from warmroute.api.transcript import Part, StandaloneText, chat_content, decode_file
from warmroute.request import JsonObject

THOUGHT_TYPES = ("thinking", "reasoning")


def plain_message(message: JsonObject) -> JsonObject:
    """Returns a copy in which refusals and text files are content, and thinking parts are `reasoning`."""
    content, is_reply = message.get("content"), message["role"] == "assistant"
    parts: list[Part] = []
    thoughts = [message.get("reasoning_content") or message.get("reasoning")]
    for part in content if isinstance(content, list) else filter(None, [content]):
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in THOUGHT_TYPES:
            text = _text_of(part.get(kind) or part.get("text"))
            (thoughts if is_reply else parts).append(text)
        elif kind == "file":
            parts += _file_parts(part)
        else:
            parts.append(part["text"] if kind == "text" else part)
    if is_reply and (refusal := message.get("refusal")) and refusal not in parts:
        parts.append(refusal)
    plain = {**message, "content": chat_content(parts)}
    if any(thoughts[1:]):
        plain.pop("reasoning_content", None)
        distinct = dict.fromkeys(filter(None, thoughts))  # some clients send it as a field and as a part
        plain["reasoning"] = "\n".join(distinct)
    return plain


def _text_of(thought: Any) -> str:
    """The text of a thinking part, which Mistral's API gives as a list of text parts."""
    if isinstance(thought, list):
        return "".join(map(_text_of, thought))
    if isinstance(thought, dict):
        return _text_of(thought.get("text"))
    return thought if isinstance(thought, str) else ""


def _file_parts(part: JsonObject) -> list[Part]:
    """A text file's name and text. Any other file is left for the renderer to replace with a note."""
    file = part.get("file")
    if not isinstance(file, dict) or not isinstance(data := file.get("file_data"), str):
        return [part]
    name = file.get("filename") if isinstance(file.get("filename"), str) else None
    text = decode_file(data, name)
    return [part] if text is None else [StandaloneText(piece) for piece in (name, text) if piece]
