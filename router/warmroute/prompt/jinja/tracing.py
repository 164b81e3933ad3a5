"""Puts numbered tags on a chat's texts, to see in a template's output what has become of each."""

import enum
import re
import secrets
from collections import Counter
from typing import NamedTuple

from warmroute.prompt.messages.content import text_part
from warmroute.prompt.messages.places import place_of
from warmroute.request import JsonObject

# A tag has only digits, so that escaping or a change of case leaves it alone. It is random, so that no
# content holds it.
_TAG_PREFIX = f"{secrets.randbelow(9 * 10**11) + 10**11}"
_TAG = re.compile(rf"{_TAG_PREFIX}(\d{{7}})")
_PRINTED_AS_LIST = re.compile(r"""text\\?['"]: ?\\?['"]\Z""")


class FlawKind(enum.Enum):
    LOST = "leaves out"
    LISTED = "prints as a list of parts"
    REPEATED = "repeats"
    MOVED = "moves"


class Flaw(NamedTuple):
    kind: FlawKind
    place: str

    def describe(self) -> str:
        name = {"call": "assistant", "tool": "tool result", "later system": "system"}.get(self.place)
        return f"{self.kind.value} {name or self.place} text"


class Trace:
    """Render `messages`, which are the given ones with tags, and pass the output to `flaws`."""

    def __init__(self, messages: list[JsonObject]) -> None:
        self._places: list[str] = []  # the place of each tag's message, by tag number
        self._in_lists: set[int] = set()
        self.messages = [
            self._tagged(message, place_of(message, index)) for index, message in enumerate(messages)
        ]

    def flaws(self, text: str) -> list[Flaw]:
        """A missing text beside a call is not a flaw, since some models were trained without it."""
        found = [(int(match[1]), match.start()) for match in _TAG.finditer(text)]
        counts = Counter(tag for tag, _ in found)
        flaws = [
            Flaw(FlawKind.REPEATED if counts[tag] else FlawKind.LOST, place)
            for tag, place in enumerate(self._places)
            if counts[tag] != 1 and not self._may_lack(tag, counts)
        ]
        latest = -1
        for tag, at in found:
            if tag in self._in_lists and _PRINTED_AS_LIST.search(text[max(at - 12, 0) : at]):
                flaws.append(Flaw(FlawKind.LISTED, self._places[tag]))
            if tag < latest and counts[tag] == 1 and self._places[tag] != "call":
                flaws.append(Flaw(FlawKind.MOVED, self._places[tag]))
            if self._places[tag] != "call":
                latest = max(latest, tag)
        return flaws

    def _may_lack(self, tag: int, counts: Counter[int]) -> bool:
        """Text beside a call may be left out only whole: after one part is shown, the next must be too."""
        follows_shown_part = tag - 1 in self._in_lists and self._places[tag - 1] == "call" and counts[tag - 1]
        return self._places[tag] == "call" and not counts[tag] and not follows_shown_part

    def _tagged(self, message: JsonObject, place: str) -> JsonObject:
        body = message["content"]
        if isinstance(body, str):
            return message | {"content": self._around(body, place)}
        first = len(self._places)
        body = [text_part(self._around(part["text"], place)) for part in body]
        self._in_lists.update(range(first, len(self._places)))
        return message | {"content": body}

    def _around(self, text: str, place: str) -> str:
        if not text or text.isspace():
            return text
        if place in ("assistant", "call"):  # templates cut reasoning out of these texts
            return self._new_tag(place)
        return self._new_tag(place) + text + self._new_tag(place)

    def _new_tag(self, place: str) -> str:
        self._places.append(place)
        return f"{_TAG_PREFIX}{len(self._places) - 1:07}"
