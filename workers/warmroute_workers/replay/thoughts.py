"""Makes a workload behave as under a template that drops a tool loop's thoughts at the next user message.

Traces do not show thoughts. So each loop's tokens just differ, at equal length, from those that the next
user turn has in their place. Real histories also shrink by their thoughts.
"""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from warmroute_workers.replay.workload import Conversation, Piece, Rewrite, Streams, Turn, cut_pieces

_FIRST_STREAM = 1 << 34  # beyond those of any workload


def drop_thoughts(
    conversations: Iterable[Conversation], streams: Streams | None = None
) -> list[Conversation]:
    """A user turn is the first one, or follows a reply whose finish reason is "stop"."""
    streams = streams or Streams()
    return [replace(each, turns=list(_with_loops(each.turns, streams))) for each in conversations]


def _with_loops(turns: list[Turn], streams: Streams) -> Iterator[Turn]:
    loop = loop_steps = user_turn_tokens = 0
    seen: dict[int, int] = {}  # how far the conversation has gone in each stream
    for turn in turns:
        whole = turn.echoed or turn.pieces
        if not loop_steps:
            loop, user_turn_tokens, before_loop = streams.fresh(), turn.prompt_tokens, seen.copy()
        seen |= {stream: max(end, seen.get(stream, 0)) for end, stream in whole}
        # After a short request on the side, a client goes on with a history that no loop changes any more.
        start_tokens = max(user_turn_tokens, *(min(end, before_loop.get(at, 0)) for end, at in turn.pieces))
        # How much of the reply the next turn will repeat cannot be known yet, so all of it is foreseen.
        if whole[-1][0] < (reply_end := turn.prompt_tokens + turn.output_tokens):
            whole = (*whole, (reply_end, _FIRST_STREAM + streams.fresh()))
        yield replace(
            turn,
            pieces=_in_loop(turn.pieces, start_tokens, loop, streams),
            echoed=_in_loop(turn.echoed, start_tokens, loop, streams),
            subagents=tuple(drop_thoughts(turn.subagents, streams)),
            rewrite=Rewrite(whole, start_tokens, loop_steps),
        )
        loop_steps = 0 if turn.finish_reason == "stop" else loop_steps + 1


def _in_loop(pieces: tuple[Piece, ...], start_tokens: int, loop: int, streams: Streams) -> tuple[Piece, ...]:
    own = [(end, _FIRST_STREAM + streams.named((loop, at))) for end, at in pieces if end > start_tokens]
    return (*cut_pieces(pieces, start_tokens), *own)
