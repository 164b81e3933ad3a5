"""Ways to grow: a CPU tier, and the same traffic with twice the users."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from random import Random

from msgspec.structs import replace

from warmroute_workers.replay.workload import Conversation, Piece, Turn

TIER_FACTOR = 2  # a CPU tier that is worth trying holds this many times the GPU's cache
# A start that so many conversations share, such as a system prompt, is shared by the new users too.
_COMMON_SHARE = 0.02
_COMMON_COUNT = 3
_LONGEST_LAG_S = 60.0


def doubled(conversations: Sequence[Conversation], seed: int) -> list[Conversation]:
    """Each conversation and a twin with tokens of its own, which starts a little later."""
    reaches: defaultdict[int, list[int]] = defaultdict(list)
    for conversation in conversations:
        ends: dict[int, int] = {}
        for end, stream in _all_pieces(conversation):
            ends[stream] = max(end, ends.get(stream, 0))
        for stream, end in ends.items():
            reaches[stream].append(end)
    count = max(round(_COMMON_SHARE * len(conversations)), _COMMON_COUNT)
    common_to = {stream: sorted(ends)[-count] for stream, ends in reaches.items() if len(ends) >= count}
    shift = max(reaches) + 1

    def twin_pieces(pieces: tuple[Piece, ...]) -> Iterator[Piece]:
        start = 0
        for end, stream in pieces:
            if (common_end := min(common_to.get(stream, 0), end)) > start:
                yield common_end, stream
            if common_end < end:
                yield end, stream + shift
            start = end

    def twin_turn(turn: Turn) -> Turn:
        pieces, echoed = tuple(twin_pieces(turn.pieces)), tuple(twin_pieces(turn.echoed))
        return replace(turn, pieces=pieces, echoed=echoed, subagents=tuple(map(twin, turn.subagents)))

    def twin(conversation: Conversation, lag_s: float = 0.0) -> Conversation:
        return Conversation(conversation.start_s + lag_s, list(map(twin_turn, conversation.turns)))

    random, most_lag_s = Random(seed), min(conversations[-1].start_s / 20, _LONGEST_LAG_S)
    twins = [twin(each, random.uniform(0, most_lag_s)) for each in conversations]
    return sorted([*conversations, *twins], key=lambda each: each.start_s)


def _all_pieces(conversation: Conversation) -> Iterator[Piece]:
    for turn in conversation.turns:
        yield from (*turn.pieces, *turn.echoed)
        for subagent in turn.subagents:
            yield from _all_pieces(subagent)
