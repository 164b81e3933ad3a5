"""Traffic without text: which prompts share which tokens, and when they are sent."""

from array import array
from collections.abc import Iterable, Sequence
from itertools import count
from math import inf

from msgspec import Struct
from msgspec.structs import replace

# The tokens up to this position come from this stream. A stream stands for its own tokens and for all
# before them, so two prompts are equal up to a position if both have the same stream there.
Piece = tuple[int, int]
_POSITION_BITS = 24


class Rewrite(Struct, frozen=True):
    """A turn's prompt and reply, as the template will show them once a user speaks again."""

    pieces: tuple[Piece, ...]
    parting_tokens: int  # where the tool loop began
    loop_steps: int  # the replies since then


class Turn(Struct, frozen=True):
    pieces: tuple[Piece, ...]
    output_tokens: int
    pause_s: float = 0.0  # after the reply to the turn before
    finish_reason: str | None = None  # "tool_calls" or "stop", where the trace tells
    # These run side by side, each from its `start_s` after the reply. The next turn waits for them all.
    subagents: tuple["Conversation", ...] = ()
    # The prompt with as much of the reply as the next prompt repeats, where the trace tells.
    echoed: tuple[Piece, ...] = ()
    rewrite: Rewrite | None = None  # see thoughts.py

    @property
    def prompt_tokens(self) -> int:
        return self.pieces[-1][0]

    def shrunk(self, factor: float) -> "Turn":
        pieces, echoed = (
            tuple((max(round(end / factor), 1), stream) for end, stream in each)
            for each in (self.pieces, self.echoed)
        )
        output_tokens = max(round(self.output_tokens / factor), 1)
        return replace(self, pieces=pieces, echoed=echoed, output_tokens=output_tokens)


class Conversation(Struct, frozen=True):
    """Each turn waits for the reply to the one before."""

    start_s: float
    turns: list[Turn]


class Streams:
    """Numbers the streams of one workload."""

    def __init__(self) -> None:
        self._numbers = count(1)
        self._known: dict[object, int] = {}

    def fresh(self) -> int:
        return next(self._numbers)

    def named(self, name: object) -> int:
        if name not in self._known:
            self._known[name] = self.fresh()
        return self._known[name]


class TracePrefix:
    """A turn's prompt as the router's index sees it.

    As in the engine, a block that spans several `hash_tokens` goes by the key of its last.
    """

    __slots__ = ("_hash_tokens", "_keys", "_pieces", "token_count")
    exact = True

    def __init__(self, turn: Turn, hash_tokens: int = 0) -> None:
        self._hash_tokens = hash_tokens
        self.token_count = turn.prompt_tokens
        self._pieces = turn.pieces
        self._keys: dict[int, array[int]] = {}

    def head(self, token_count: int) -> "TracePrefix":
        return TracePrefix(Turn(cut_pieces(self._pieces, token_count), 1), self._hash_tokens)

    def keys(self, block_tokens: int, lookahead_tokens: int = 0) -> "array[int]":
        """A trace does not say at which token two prompts part, so a drafter's lookahead changes no key."""
        keys = self._keys.get(block_tokens)
        if keys is None:
            count = block_tokens // (self._hash_tokens or block_tokens)
            if count > 1:
                keys = self.keys(self._hash_tokens)[count - 1 :: count]
            else:
                keys = block_keys(self._pieces, block_tokens)
            self._keys[block_tokens] = keys
        return keys


def block_keys(pieces: Iterable[Piece], block_tokens: int) -> "array[int]":
    keys = array("Q")
    for end, stream in pieces:
        # The multiplier scatters the keys over hash tables.
        base = (stream << _POSITION_BITS) + stream * 7919
        keys.extend(range(base + len(keys), base + end // block_tokens))
    return keys


def cut_pieces(pieces: Iterable[Piece], tokens: int) -> tuple[Piece, ...]:
    """The first so many tokens."""
    kept = []
    for end, stream in pieces:
        kept.append((min(end, tokens), stream))
        if end >= tokens:
            break
    return tuple(kept)


def count_turns(conversations: Iterable[Conversation]) -> int:
    return sum(1 + count_turns(turn.subagents) for each in conversations for turn in each.turns)


def first_starts(
    conversations: Sequence[Conversation], speed: float, concurrency: int | None, longest_ramp_s: float = inf
) -> list[float]:
    """When the conversations start that do not wait for another to end."""
    if concurrency is None:
        return [conversation.start_s / speed for conversation in conversations]
    # Spread over the longest pause, so that the first turns do not all come at once.
    ramp_s = max((turn.pause_s for each in conversations for turn in each.turns[1:]), default=0.0)
    ramp_s = min(ramp_s, longest_ramp_s)
    return [ramp_s * number / concurrency for number in range(min(concurrency, len(conversations)))]


def reshape(
    conversations: Iterable[Conversation],
    *,
    shrink: float = 1.0,
    context_tokens: int,
    max_pause_s: float,
    max_requests: int | None = None,
) -> tuple[list[Conversation], int]:
    """The traffic as it will be sent, and how many turns were left out for exceeding the context."""
    too_long, room = 0, inf if max_requests is None else max_requests

    def fitted(conversation: Conversation) -> Conversation:
        nonlocal too_long, room
        turns = []
        for original in conversation.turns:
            turn = original if shrink == 1 else original.shrunk(shrink)
            if turn.prompt_tokens + turn.output_tokens > context_tokens:
                too_long += 1 + count_turns(turn.subagents)
            elif room > 0:
                room -= 1
                subagents = tuple(each for each in map(fitted, turn.subagents) if each.turns)
                turns.append(replace(turn, pause_s=min(turn.pause_s, max_pause_s), subagents=subagents))
        return Conversation(conversation.start_s, turns)

    reshaped = []
    for conversation in map(fitted, conversations):
        if conversation.turns:
            reshaped.append(conversation)
        if room <= 0:
            break
    return reshaped, too_long
