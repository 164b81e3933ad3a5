"""Finds where each of a client's messages starts in a prompt's ids, whatever the format."""

from __future__ import annotations

import math
from array import array
from collections.abc import Container, Iterator
from itertools import islice

from warmroute.prompt.encoding.encoder import PromptEncoder
from warmroute.prompt.messages.content import text_of_part, without_billing_header
from warmroute.request import JsonObject

_SAMPLE_CHARS = 64
# A message's header, such as <|im_start|>user, starts within this many tokens before its text.
_HEADER_TOKENS = 12
_MAX_HITS = 32
_MAX_MISSED_TOKENS = 4_000_000  # the budget for searches that find nothing, over all messages


class MessageOffsets:
    """Looks for each message's first words, preferably just after a control token."""

    def __init__(self, ids: array[int], control_ids: Container[int], encoder: PromptEncoder) -> None:
        self._ids = ids
        self._raw = ids.tobytes()
        self._control_ids = control_ids
        self._encoder = encoder

    def message_starts(self, messages: list[JsonObject], most_sought: int | None = None) -> list[int]:
        """Returns a token offset for each message. One that is not found gets the offset of the next.

        To bound the time, about `most_sought` are searched for: the first half of that number in order, and
        the rest evenly spaced over the remaining messages.
        """
        half = len(messages) if most_sought is None else most_sought // 2
        step = math.ceil((len(messages) - half) / half) if len(messages) > half > 0 else 1
        end = len(self._ids)
        starts: list[int | None] = []
        cursor = missed_tokens = 0
        for index, message in enumerate(messages):
            if index > half and (len(messages) - 1 - index) % step:
                starts.append(None)
                continue
            body = (
                self._find(_first_text(message), cursor, end) if missed_tokens < _MAX_MISSED_TOKENS else None
            )
            if body is None:
                missed_tokens += end - cursor
                starts.append(None)
                continue
            reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
            start, _ = self._find(reasoning, cursor, body[1]) or body
            starts.append(start)
            cursor = body[1] + 1
        filled = [end := end if start is None else start for start in reversed(starts)]
        return [0, *reversed(filled[:-1])]

    def _find(self, text: str, start: int, end: int) -> tuple[int, int] | None:
        """Returns the token offsets of the header before this text, and of the text itself."""
        first = None
        for hit in islice(self._hits(text, start, end), _MAX_HITS):
            for at in range(hit - 1, max(hit - _HEADER_TOKENS, start) - 1, -1):
                if self._ids[at] in self._control_ids:
                    return at, hit
            first = first or (hit, hit)
        return first

    def _hits(self, text: str, start: int, end: int) -> Iterator[int]:
        sample = text[:_SAMPLE_CHARS]
        if len(text) > _SAMPLE_CHARS:  # half a word has other tokens than the whole
            sample = sample.rpartition(" ")[0] or sample
        if not sample.strip():
            return
        ids = self._encoder.encode_segments([sample.strip()]).ids
        # The tokens at either end may have merged with their neighbours.
        skipped = 1 if len(ids) > 3 else 0
        needle, size = ids[skipped : len(ids) - skipped][:8].tobytes(), ids.itemsize
        at = (start + skipped) * size - 1
        while (at := self._raw.find(needle, at + 1, end * size)) >= 0:
            if at % size == 0:
                yield at // size - skipped


def _first_text(message: JsonObject) -> str:
    content = message.get("content")
    for part in [content] if isinstance(content, str) else content or ():
        if text := without_billing_header(text_of_part(part) or ""):
            return text
    calls = message.get("tool_calls")
    name: str = calls[0]["function"]["name"] if calls else ""
    return name
