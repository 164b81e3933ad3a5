"""A tool call's arguments: JSON text that the model may not have finished."""

import copy
import re

from warmroute.api.body import decode_body
from warmroute.errors import RequestError
from warmroute.request import JsonObject

_SIGNIFICANT = re.compile(r'["\\{}\[\]\x00-\x1f]')


class Arguments:
    """Follows the text as it streams, to know at any point whether its JSON is closed."""

    __slots__ = ("_depth", "_escaped_at", "_in_string", "has_begun")

    def __init__(self) -> None:
        self.has_begun = False
        self._depth = 0
        self._in_string = False
        self._escaped_at = -1  # where in the next fragment an escaped character stands

    @property
    def is_open(self) -> bool:
        return self._in_string or self._depth > 0

    @property
    def is_closed(self) -> bool:
        return self.has_begun and not self.is_open

    def add(self, fragment: str) -> str:
        """Takes the next fragment. Returns it with raw control characters in strings escaped."""
        mended = _SIGNIFICANT.sub(self._step, fragment)
        self._escaped_at = max(self._escaped_at - len(fragment), -1)
        return mended

    def would_close(self, fragment: str) -> bool:
        """vLLM's XML parsers close a cut call's JSON in the last event, and a client would then run it."""
        trial = copy.copy(self)
        trial.add(fragment)
        return trial.is_closed and not self.is_closed

    def _step(self, match: re.Match[str]) -> str:
        character = match[0]
        if match.start() == self._escaped_at:
            return character
        if character == '"':
            self._in_string = not self._in_string
        elif not self._in_string:
            self._depth += (character in "{[") - (character in "}]")
            self.has_begun |= self._depth > 0
        elif character == "\\":
            self._escaped_at = match.end()
        elif character < " ":
            return f"\\u{ord(character):04x}"
        return character


def parse_object(text: str) -> JsonObject | None:
    try:
        return decode_body(text.encode())[0]
    except RequestError:
        return None
