"""Tells reasoning that a client left in an assistant's text from a mere mention of <think> or </think>.

Many templates drop all text before the last </think>, which would lose part of a reply that mentions the tag.
So we put a separator into each mention before rendering, and remove it from the output.
"""

import re
import secrets

from warmroute.prompt.messages.content import Content
from warmroute.request import JsonObject

OPENING, CLOSING = "<think>", "</think>"
SEPARATOR = f"^{secrets.randbelow(10**18):018d}^"  # survives tojson, upper and trim, as a mark does

# The tag that ends reasoning follows a line break or a word directly. A mention follows a space or a bracket,
# or stands in quotes.
_UNQUOTED_CLOSING = re.compile(r"""(?<![ \t`(])(?!(?<=")</think>"|(?<=')</think>')</think>""")


def with_closing_tag(messages: list[JsonObject]) -> list[int]:
    """The indexes of the assistant messages whose text contains </think>."""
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
    """Puts the separator into every tag, except the pair around reasoning at the start of the content."""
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
