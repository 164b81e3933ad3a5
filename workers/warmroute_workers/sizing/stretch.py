"""The busiest part of traffic that would take too long to simulate whole."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from msgspec import Struct

from warmroute_workers.replay.workload import Conversation, Turn

# A turn is sent when the reply before it has ended, which only a simulation can time exactly.
_REPLY_TOKEN_S = 0.012
_MOST_REQUESTS = 8000  # `plan` and `report` each make about nine runs, which take most of a minute
_SHORTEST_S = 60.0


class Stretch(Struct):
    conversations: list[Conversation]  # timed from its start
    start_s: float  # in the whole traffic
    duration_s: float

    @property
    def note(self) -> str:
        return (
            f"Only the busiest {self.duration_s / 60:.0f} minutes were simulated, from minute "
            f"{self.start_s / 60:.0f}. For all of the traffic, give --requests a large number."
        )


def busiest_stretch(conversations: Sequence[Conversation]) -> Stretch | None:
    """The stretch with the most prompt tokens a second. None if the traffic is short enough as it is."""
    timed = [list(_timed_turns(each)) for each in conversations]
    sent = sorted((at_s, turn.prompt_tokens) for turns in timed for at_s, turn in turns)
    if len(sent) <= _MOST_REQUESTS:
        return None
    tokens_before = [0, *accumulate(tokens for _, tokens in sent)]

    def length_s(first: int) -> float:
        return max(sent[first + _MOST_REQUESTS][0] - sent[first][0], _SHORTEST_S)

    def tokens_per_s(first: int) -> float:
        return (tokens_before[first + _MOST_REQUESTS] - tokens_before[first]) / length_s(first)

    first = max(range(len(sent) - _MOST_REQUESTS), key=tokens_per_s)
    start_s, duration_s = sent[first][0], length_s(first)
    inside = [[(at_s, turn) for at_s, turn in turns if 0 <= at_s - start_s < duration_s] for turns in timed]
    cut = [Conversation(turns[0][0] - start_s, [turn for _, turn in turns]) for turns in inside if turns]
    return Stretch(sorted(cut, key=lambda each: each.start_s), start_s, duration_s)


def _timed_turns(conversation: Conversation) -> Iterator[tuple[float, Turn]]:
    at_s = conversation.start_s - conversation.turns[0].pause_s
    for turn in conversation.turns:
        at_s += turn.pause_s
        yield at_s, turn
        at_s += turn.output_tokens * _REPLY_TOKEN_S
