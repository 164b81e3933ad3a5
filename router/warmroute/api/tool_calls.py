"""Follows a streamed tool call, so that a call which the token limit cut off is never shown as whole.

vLLM's parsers for XML-style calls write the JSON themselves, and close it in the stream's last event even if
the model was cut off. A client would then run half a command. So a last fragment that closes the JSON is
held back until the usage shows whether the reply reached its limit.
"""

import copy
import re

from warmroute.api.body import decode_body
from warmroute.errors import RequestError
from warmroute.reply import ToolCallDelta
from warmroute.request import JsonObject

_SIGNIFICANT = re.compile(r'["\\{}\[\]\x00-\x1f]')


class StreamedCall:
    def __init__(self) -> None:
        self.id = ""
        self.name = ""
        self.held_fragment = ""
        # How far the JSON of the arguments has come.
        self._has_begun = False
        self._depth = 0
        self._in_string = False
        self._escaped_at = -1  # the offset in the next fragment of a character that a backslash escapes

    @property
    def is_open(self) -> bool:
        return self._in_string or self._depth > 0

    @property
    def is_closed(self) -> bool:
        return self._has_begun and not self.is_open

    def note(self, delta: ToolCallDelta, is_last: bool) -> str:
        """Records the id and name. Returns the fragment of arguments to `add`, unless that is held back."""
        self.id = self.id or delta.id or ""
        if delta.function is None:
            return ""
        fragment = delta.function.arguments or ""
        if is_last and self.name and self._would_close(fragment):
            self.held_fragment = fragment
            return ""
        self.name = self.name or delta.function.name or ""
        return fragment

    def release(self) -> str:
        """Gives up the fragment that was held back, if any."""
        fragment, self.held_fragment = self.held_fragment, ""
        return fragment

    def add(self, fragment: str) -> str:
        """Takes a fragment of the arguments. Returns it with control characters in strings escaped."""
        repaired = _SIGNIFICANT.sub(self._step, fragment)
        self._escaped_at = max(self._escaped_at - len(fragment), -1)
        return repaired

    def _would_close(self, fragment: str) -> bool:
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
            self._has_begun |= self._depth > 0
        elif character == "\\":
            self._escaped_at = match.end()
        elif character < " ":
            return f"\\u{ord(character):04x}"
        return character


def parse_object(text: str) -> JsonObject | None:
    """Returns None unless the text is a JSON object."""
    try:
        return decode_body(text.encode())[0]
    except RequestError:
        return None
