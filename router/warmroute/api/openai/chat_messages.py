"""The forms of a chat message that templates do not know, rewritten into those that they do."""

from typing import Any

from warmroute.api.transcript import Part, StandaloneText, chat_content, decode_file
from warmroute.request import JsonObject

THOUGHT_TYPES = ("thinking", "reasoning")


def plain_message(message: JsonObject) -> JsonObject:
    """A copy, in which a refusal and a text file are content, and a reply's thinking is its reasoning."""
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
    """Mistral's form is a list of text parts."""
    if isinstance(thought, list):
        return "".join(map(_text_of, thought))
    if isinstance(thought, dict):
        return _text_of(thought.get("text"))
    return thought if isinstance(thought, str) else ""


def _file_parts(part: JsonObject) -> list[Part]:
    """The renderer puts a note in the place of a file that is not text."""
    file = part.get("file")
    if not isinstance(file, dict) or not isinstance(data := file.get("file_data"), str):
        return [part]
    name = file.get("filename") if isinstance(file.get("filename"), str) else None
    text = decode_file(data, name)
    return [part] if text is None else [StandaloneText(piece) for piece in (name, text) if piece]
