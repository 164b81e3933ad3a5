"""Tells the control strings that a template writes from those that a client's text contains.

A control string is the text of a control token, such as <|im_end|>. If a client's copy became that token, a
tool result could end its own turn and forge the next. So we rewrite the template to put a secret "mark" after
the first character of each control string that it writes. Any control string without a mark in its output
then came from the client, however the template cut, joined or escaped the text. Such a "literal" is encoded
as ordinary text.
"""

import re
import secrets
from array import array
from collections.abc import Callable, Container, Iterable
from typing import Any

from warmroute.pacing import pace
from warmroute.prompt.encoding.splitter import any_of, search_paced
from warmroute.prompt.model.checkpoint import Checkpoint

# Added tokens of these shapes are always control strings. A model knows <think> even if its template never
# writes it.
MARKUP = re.compile(r"<[|｜][^<>\s]+>|<[^<>\s]+[|｜]>|</?(?:\w+:)?(?:think|tool_call|tool_response)>")


def find_control_strings(checkpoint: Checkpoint, template_sources: Iterable[str]) -> frozenset[str]:
    """The added tokens that are control strings. The `special` flag misses <tool_call> and <｜User｜>."""
    sources = "\n".join([*template_sources, *checkpoint.special_tokens.values()])
    return frozenset(
        text
        for text, token in checkpoint.vocabulary.added_tokens.items()
        if text.strip()
        and (token.special or token.id in checkpoint.stop_ids or MARKUP.fullmatch(text) or text in sources)
    )


class ControlStrings:
    def __init__(self, strings: Iterable[str], mark: str | None = None) -> None:
        self.strings = frozenset(strings)
        # Printable, caseless and without spaces, so that tojson, upper and trim leave it alone.
        self.mark = mark or f"~{secrets.randbelow(10**18):018d}~"
        self.beginnings = frozenset(text[:end] for text in self.strings for end in range(1, len(text)))
        self._longest = max(map(len, self.strings), default=0)
        # A marked control string of one character is still in one piece, so the pattern must exclude it.
        lone = [f"{re.escape(text)}(?!{self.mark})" for text in self.strings if len(text) == 1]
        longer = any_of(text for text in self.strings if len(text) > 1)
        self.pattern = re.compile("|".join([longer.pattern, *lone]))

    def marked(self, text: str) -> str:
        return self.pattern.sub(lambda found: found[0][0] + self.mark + found[0][1:], text)

    def unmarked(self, text: str) -> str:
        return "".join(text.split(self.mark))  # faster than replace, which searches twice

    def literal_offsets(self, marked_text: str) -> "array[int]":
        """Where control strings without a mark start, counted in the unmarked text."""
        offsets = array("Q")
        start = mark_count = 0
        found = search_paced(self.pattern, marked_text, 0)
        while found:
            mark_count += marked_text.count(self.mark, start, found.start())
            start = found.start()
            offsets.append(start - mark_count * len(self.mark))
            found = search_paced(self.pattern, marked_text, start + 1)
        return offsets

    def marked_offsets(self, marked_text: str) -> list[int]:
        """Where control strings with a mark start, counted in the unmarked text."""
        offsets = []
        length = 0
        for piece in marked_text.split(self.mark)[:-1]:
            length += len(piece)
            offsets.append(length - 1)
        return offsets

    def break_up(
        self, text: str, separator: str, *, keep: Container[str] = (), unfinished: bool = False
    ) -> str:
        """Inserts `separator` after the first character of each control string, except those in `keep`.

        With `unfinished`, also breaks up the start of a control string at the text's end, which more text
        could complete.
        """
        starts = []
        found = search_paced(self.pattern, text, 0)
        while found:
            if found[0] not in keep:
                starts.append(found.start())
            found = search_paced(self.pattern, text, found.start() + 1)
        if unfinished:
            end = len(text.rstrip())
            starts += [
                at for at in range(max(end - self._longest, 0), end) if text[at:end] in self.beginnings
            ]
        if not starts:
            return text
        cuts = [0, *(start + 1 for start in sorted(set(starts)))]
        return separator.join(
            text[left:right] for left, right in zip(cuts, [*cuts[1:], len(text)], strict=True)
        )


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of a JSON value with every string changed, keys included."""
    if isinstance(value, str):
        return change(value)
    pace()
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    if isinstance(value, dict):
        return {change(key): map_strings(item, change) for key, item in value.items()}
    return value
