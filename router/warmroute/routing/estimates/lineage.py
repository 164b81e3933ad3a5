"""A radix tree of the fleet's recent prompts: which ones continue a conversation, and which share a start.

The index knows what each worker has cached. This tree knows how prompts are used, wherever they ran.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from itertools import islice

from msgspec import Struct

from warmroute.routing.estimates.pauses import Pauses

# With more idle spans, a conversation is recognised after a longer pause, at the cost of memory.
_MAX_IDLE_SPANS = 16_384
# How many idle spans a fit of the pauses looks at. More gives a better fit, at the cost of CPU.
_REFIT_SAMPLE = 256
_NEVER = 1 << 62


class Cohort(Struct, eq=False, gc=False):
    """Cached tokens that one target's requests stopped using at about the same time."""

    freed_at: float
    tokens: int = 0
    turn_ended: bool = False  # their replies called no tool, so a person is next
    awaited_tokens: int = 0  # the part that queued requests count on


class Copy(Struct, eq=False):
    """A span in one target's memory: held by running requests, or idle in a cohort."""

    tokens: int = 0
    holders: int = 0
    cohort: Cohort | None = None


class Span(Struct, eq=False):
    """A run of blocks, `start` to `end`, inside which no two known prompts part."""

    parent: "Span | None"
    start: int
    end: int
    keys: Sequence[int]
    # From this block on, the path grew turn by turn, so it is one conversation's history.
    history_from: int = _NEVER
    children: dict[int, "Span"] = {}
    copies: dict[object, Copy] = {}
    users: int = 0
    first_seen_at: float = 0.0
    idle_since: float = 0.0  # zero until it has first been idle
    # A fading count of the prompts that came this way, as of visit number `counted_at`.
    visits: float = 0.0
    counted_at: int = 0
    first_visit: int = 0
    turn_ended: bool = False  # as of its last reply


class PrefixPath(Struct):
    """Where one prompt lies in the tree."""

    tip: Span
    known_tokens: int  # how much of it earlier prompts had
    common: Span | None  # the end of a start that many unrelated prompts share
    common_share: float  # their share of recent prompts
    has_many_siblings: bool  # several prompts part where it leaves the tree, so it is no next turn


class Lineage:
    def __init__(self) -> None:
        self.pauses = Pauses()  # after a tool call, or for an unknown reason
        self.turn_pauses = Pauses()  # after a reply that ended its turn
        self.block_tokens = 0
        self._root = Span(None, 0, 0, ())
        self._idle: OrderedDict[Span, None] = OrderedDict()
        self._blocks = 0
        self._max_blocks = 0
        self._target_count = 1
        self._fade = 0.0
        self._visit_count = 0
        self._next_refit = 0

    def resize(self, block_tokens: int, fleet_tokens: int, target_count: int) -> None:
        """Fits the tree to the fleet. It remembers more than the fleet caches, so as to see long pauses.

        The first block size given stays, because the keys in the tree depend on it.
        """
        self.block_tokens = self.block_tokens or block_tokens
        self._max_blocks = 4 * fleet_tokens // self.block_tokens
        self._target_count = target_count
        self._fade = 1 - 1 / (32 * max(target_count, 1))

    def enter(self, keys: Sequence[int], now: float) -> PrefixPath:
        """Adds a prompt and marks its path as in use until `leave`."""
        self._visit_count += 1
        if self._visit_count >= self._next_refit:
            self._refit(now)
        span, common, share, forks, length = self._root, None, 0.0, 0, len(keys)
        while span.end < length and (child := span.children.get(keys[span.end])):
            span = self._matching_part(child, keys)
            self._use(span, now)
            forks = len(span.children) + (span.end < length and keys[span.end] not in span.children)
            # A common start: several prompts part here, and more of them come than one target's fair share.
            if (
                forks > 2
                and span.end <= span.history_from
                and self._frequency(span) * self._target_count > 1.5
            ):
                common, share = span, self._frequency(span)
        known_tokens = span.end * self.block_tokens
        if span.end < length:
            span = self._extend(span, keys, now)
        return PrefixPath(span, known_tokens, common, share, forks > 2)

    def enter_foreseen(self, keys: Sequence[int], now: float) -> PrefixPath:
        """Like `enter` for a prompt that no client has sent. Its new blocks get a span of their own."""
        span = self._root
        while span.end < len(keys) and (child := span.children.get(keys[span.end])):
            span = self._matching_part(child, keys)
            self._idle.pop(span, None)
            span.users += 1
        known_tokens = span.end * self.block_tokens
        if span.end < len(keys):
            span = self._branch(span, keys, now)
        return PrefixPath(span, known_tokens, None, 0.0, False)

    def share(self, span: Span) -> None:
        """Marks a path that is in use as used once more, until another `leave`."""
        while span.parent is not None:
            span.users += 1
            span = span.parent

    def leave(self, span: Span, now: float, turn_ended: bool = False) -> None:
        # Children go idle before their parents, so the longest idle span is always a leaf.
        while span.parent is not None:
            span.users -= 1
            if not span.users:
                span.idle_since, span.turn_ended = now, turn_ended
                self._idle[span] = None
            span = span.parent
        while self._idle and (self._blocks > self._max_blocks or len(self._idle) > _MAX_IDLE_SPANS):
            self._forget(self._idle.popitem(last=False)[0], now)

    def return_chance(self, cohort: Cohort, now: float) -> float:
        return self._pauses_of(cohort).return_chance(now - cohort.freed_at)

    def resume_chance(self, cohort: Cohort, now: float) -> float:
        return self._pauses_of(cohort).resume_chance(now - cohort.freed_at)

    def _pauses_of(self, tokens: Span | Cohort) -> Pauses:
        return self.turn_pauses if tokens.turn_ended else self.pauses

    def _frequency(self, span: Span) -> float:
        """The share of recent prompts that have this span.

        Prompts from before it was first seen do not count, so that a new system prompt soon spreads.
        """
        prompts = self._visit_count - span.first_visit + 2  # one extra, so that a single visit is not 100%
        return span.visits * (1 - self._fade) / (1 - self._fade**prompts)

    def _use(self, span: Span, now: float) -> None:
        if not span.users:
            self._idle.pop(span, None)
            tokens = len(span.keys) * self.block_tokens
            self._pauses_of(span).note_return(now - span.idle_since, tokens, resumed=len(span.children) <= 2)
        span.users += 1
        span.visits = span.visits * self._fade ** (self._visit_count - span.counted_at) + 1
        span.counted_at = self._visit_count

    def _matching_part(self, span: Span, keys: Sequence[int]) -> Span:
        """The span itself if the prompt covers it, else its shared start, split off."""
        low, high = span.start + 1, min(span.end, len(keys))
        if span.keys[high - 1 - span.start] == keys[high - 1]:
            return span if high == span.end else self._split(span, high)
        # Keys are chained, so once they differ they go on differing.
        end = bisect_left(range(high), True, low, key=lambda at: span.keys[at - span.start] != keys[at])
        return self._split(span, end)

    def _split(self, span: Span, at: int) -> Span:
        """Returns the new first half. `span` stays the second, since requests point at it."""
        assert span.parent is not None
        length = at - span.start
        head = Span(
            span.parent,
            span.start,
            at,
            span.keys[:length],
            span.history_from if span.history_from < at else _NEVER,
            children={span.keys[length]: span},
            users=span.users,
            first_seen_at=span.first_seen_at,
            idle_since=span.idle_since,
            visits=span.visits,
            counted_at=span.counted_at,
            first_visit=span.first_visit,
            turn_ended=span.turn_ended,
        )
        for memory, copy in span.copies.items():
            tokens = min(copy.tokens, length * self.block_tokens)
            head.copies[memory] = Copy(tokens, copy.holders, copy.cohort)
            copy.tokens -= tokens
        span.parent.children[span.keys[0]] = head
        span.parent, span.start, span.keys = head, at, span.keys[length:]
        return head

    def _extend(self, span: Span, keys: Sequence[int], now: float) -> Span:
        if span.parent is not None and not span.children and span.users == 1:
            self._blocks += len(keys) - span.end
            span.history_from = min(span.history_from, span.end)
            span.keys, span.end = keys[span.start :], len(keys)
            return span
        return self._branch(span, keys, now)

    def _branch(self, span: Span, keys: Sequence[int], now: float) -> Span:
        self._blocks += len(keys) - span.end
        leaf = Span(span, span.end, len(keys), keys[span.end :], span.history_from, first_seen_at=now)
        leaf.users, leaf.visits = 1, 1.0
        leaf.counted_at = leaf.first_visit = self._visit_count
        span.children[keys[span.end]] = leaf
        return leaf

    def _forget(self, span: Span, now: float) -> None:
        assert span.parent is not None
        del span.parent.children[span.keys[0]]
        self._blocks -= len(span.keys)
        self._pauses_of(span).note_lost(now - span.idle_since, len(span.keys) * self.block_tokens)

    def _refit(self, now: float) -> None:
        self._next_refit = self._visit_count + 4 + min(len(self._idle) // 2, 2 * _REFIT_SAMPLE)
        stride = len(self._idle) // _REFIT_SAMPLE + 1
        weight = stride * self.block_tokens
        ages: dict[Pauses, list[tuple[float, int]]] = {self.pauses: [], self.turn_pauses: []}
        for span in islice(self._idle, 0, None, stride):
            ages[self._pauses_of(span)].append((now - span.idle_since, len(span.keys) * weight))
        for pauses, still_idle in ages.items():
            pauses.refit(still_idle, 2 * self._max_blocks * self.block_tokens)
