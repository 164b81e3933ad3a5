"""Tells a thought that a client has left in an assistant's text from a mere mention of its tags.

Many templates cut such a text at every closing tag, and keep only the last piece.
"""

import re
import secrets

from warmroute.prompt.messages.content import Content
from warmroute.request import JsonObject

OPENING, CLOSING = "<think>", "</think>"
SEPARATOR = f"^{secrets.randbelow(10**18):018d}^"  # printable, caseless and without spaces, as the mark is

# A model ends its thought on a new line or right after its last word. It names the tag as one names a word.
_UNQUOTED_CLOSING = re.compile(r"""(?<![ \t`(])(?!(?<=")</think>"|(?<=')</think>')</think>""")


def with_closing_tag(messages: list[JsonObject]) -> list[int]:
    """The places of the assistant messages that spell it."""
    return [
        at
        for at, message in enumerate(messages)
        if message["role"] == "assistant"
        and (
            CLOSING in content
            if type(content := message.get("content")) is str
            else any(CLOSING in part.get("text", "") for part in content or ())
        )
    ]


def with_mentions_hidden(content: Content) -> Content:
    """A wedge in every tag but those of a thought that opens the content."""
    if isinstance(content, str):
        return _hidden_after_thought(content)
    return [
        part | {"text": (_hidden if at else _hidden_after_thought)(part["text"])} if "text" in part else part
        for at, part in enumerate(content)
    ]


def _hidden_after_thought(text: str) -> str:
    start = text.index(OPENING) + len(OPENING) if text.lstrip().startswith(OPENING) else 0
    found = _UNQUOTED_CLOSING.search(text, start)
    end = found.start() if found else text.find(CLOSING) if start else -1
    if end < 0 or (not start and OPENING in text[:end]):
        return _hidden(text)
    return text[:start] + _hidden(text[start:end]) + CLOSING + _hidden(text[end + len(CLOSING) :])


def _hidden(text: str) -> str:
    return text.replace(OPENING, f"<{SEPARATOR}{OPENING[1:]}").replace(CLOSING, f"<{SEPARATOR}{CLOSING[1:]}")
