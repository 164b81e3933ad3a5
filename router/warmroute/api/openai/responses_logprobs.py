"""Picks out the logprobs of the answer's text from those of reasoning, calls and the stop token."""

from itertools import accumulate

import msgspec
from msgspec import Struct

from warmroute.api.dialect import Encoder
from warmroute.api.wire import unreadable_reply
from warmroute.reply import Choice, Chunk

_REPLACEMENT_CHARACTER = "\ufffd".encode()  # stands for a token that is only part of a character


class Alternative(Struct):
    token: str
    logprob: float
    bytes: list[int] | None = None

    def __post_init__(self) -> None:
        if self.bytes is None:
            self.bytes = list(self.token.encode())


class Logprob(Alternative):
    top_logprobs: list[Alternative] = []


class _Logprobs(Struct):
    content: list[Logprob] | None = None


class _Choice(Struct):
    logprobs: _Logprobs | None = None


class _Event(Struct):
    choices: list[_Choice] = []


_decode_event = msgspec.json.Decoder(_Event).decode


class AnswerLogprobs:
    """Wraps an encoder. Matches each delta of text to its tokens, and appends their logprobs to `ready`."""

    def __init__(self, encoder: Encoder, ready: list[Logprob]) -> None:
        self._encoder = encoder
        self._ready = ready
        self._pending: list[Logprob] = []
        # Text of a token in `ready` that the worker has not sent yet, as it may start a stop string.
        self._surplus = b""
        self.start, self.keep_alive = encoder.start, encoder.keep_alive
        self.resumed, self.finish, self.fail = encoder.resumed, encoder.finish, encoder.fail

    def feed(self, payload: bytes, chunk: Chunk, first_index: int = 0) -> bytes:
        try:
            event = _decode_event(payload)
        except msgspec.DecodeError:
            raise unreadable_reply() from None
        for choice, written in zip(chunk.choices, event.choices, strict=True):
            self._pending += (written.logprobs and written.logprobs.content) or ()
            self._assign(choice)
        return self._encoder.feed(payload, chunk, first_index)

    def _assign(self, choice: Choice) -> None:
        if not (delta := choice.delta):
            return
        has_reasoning = bool(delta.reasoning or delta.reasoning_content)
        if delta.content:
            self._take(delta.content.encode(), has_reasoning, ends_in_token=_ends_in_token(choice))
        if delta.tool_calls or (has_reasoning and not delta.content):
            self._pending, self._surplus = [], b""

    def _take(self, text: bytes, follows_reasoning: bool, ends_in_token: bool) -> None:
        """Moves the tokens of `text` from `_pending` to `ready`, and drops the tokens before them."""
        if self._surplus.startswith(text):
            self._surplus = self._surplus[len(text) :]
            return
        text, self._surplus = text.removeprefix(self._surplus), b""
        pieces = [bytes(entry.bytes or ()) for entry in self._pending]
        if _REPLACEMENT_CHARACTER not in text:
            pieces = [piece.replace(_REPLACEMENT_CHARACTER, b"") for piece in pieces]
        joined, starts = b"".join(pieces), list(accumulate(map(len, pieces), initial=0))
        matches = [start for start in starts if joined.startswith(text, start)] or [joined.rfind(text)]
        if (start := matches[-1 if follows_reasoning else 0]) < 0:  # no match: take all pending tokens
            self._ready += self._pending[: len(self._pending) - ends_in_token]
            self._pending = []
            return
        end = start + len(text)
        count = sum(token_start < end for token_start in starts[:-1])
        self._ready += [
            entry
            for index, entry in enumerate(self._pending[:count])
            if starts[index] >= start or starts[index + 1] > start
        ]
        self._pending, self._surplus = self._pending[count:], joined[end : starts[count]]


def _ends_in_token(choice: Choice) -> bool:
    """Whether the last token is a stop token, which has a logprob but no text."""
    return choice.finish_reason == "stop" and not isinstance(choice.stop_reason, str)
