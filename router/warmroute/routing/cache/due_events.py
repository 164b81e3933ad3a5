"""The events that a worker owes for the requests it has finished, and whether it has stopped sending them."""

from msgspec import Struct

from warmroute.routing.cache.claim import Claim
from warmroute.routing.cache.groups import CacheLayout

_IN_TRANSIT_S = 1.0  # events may arrive this long after their request's reply
# Events count as stopped when this many requests, over this long, have stored blocks unannounced.
_SILENT_REQUESTS = 3
_SILENT_S = 5.0


class Footprint(Struct, gc=False):
    """What a request did to the cache beyond its prompt. Its reply can overtake the events that say so."""

    ended_at: float = 0.0
    reply_blocks: int = 0
    ends_in_partial_block: bool = False
    copied_last_block: bool = False  # the whole prompt was cached, so its last block was computed again
    last_step_allocated: bool = False  # its last decode step began a new block
    announced_after: int = 0  # the count of announced blocks once all of its events are in

    def due_blocks(self, announced_total: int) -> int:
        return max(self.announced_after - announced_total, 0)

    def unreported_blocks(self, announced_total: int) -> int:
        """Blocks that the request took, and that neither its prompt nor the events so far account for."""
        due = self.due_blocks(announced_total)
        partial = self.ends_in_partial_block and (due > 0 or self.last_step_allocated)
        return min(due, self.reply_blocks + self.copied_last_block) + partial

    def announced_once_in(self, announced_total: int, now: float) -> int:
        """The count of announced blocks, with those that are still on their way."""
        is_recent = now - self.ended_at < _IN_TRANSIT_S
        return max(self.announced_after, announced_total) if is_recent else announced_total


def footprint_of(
    claim: Claim, layout: CacheLayout, found_blocks: int, output_tokens: int, now: float
) -> Footprint:
    """`found_blocks` are those of the prompt that the GPU had."""
    prompt_tokens = claim.prefix.token_count
    prompt_blocks = prompt_tokens // layout.block_tokens
    # The last token sampled is never computed.
    computed_tokens = prompt_tokens + max(output_tokens - 1, 0)
    full_blocks, rest = divmod(computed_tokens, layout.block_tokens)
    footprint = Footprint(now, reply_blocks=full_blocks - prompt_blocks, ends_in_partial_block=rest > 0)
    if claim.prefix.exact:
        hashed_tokens = min(computed_tokens, prompt_tokens + output_tokens - layout.lookahead_tokens)
        stored_blocks = (hashed_tokens - hashed_tokens % layout.step_tokens) // layout.block_tokens
        footprint.announced_after = claim.announced_before + stored_blocks - found_blocks
        footprint.copied_last_block = claim.matched_blocks == prompt_blocks == found_blocks + 1
        footprint.last_step_allocated = rest == 1 and output_tokens > 1
    return footprint


class Silence(Struct, gc=False):
    has_lasted: bool = False
    requests: int = 0
    since: float = 0.0

    def note_request(self, now: float) -> None:
        if not self.requests:
            self.since = now
        self.requests += 1
        self.has_lasted = self.requests >= _SILENT_REQUESTS and now - self.since >= _SILENT_S

    def end(self) -> None:
        self.requests, self.has_lasted = 0, False
