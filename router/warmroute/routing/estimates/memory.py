"""One target's KV memory by age: what requests hold, and what the next allocation would evict.

KV events carry no recency, so this follows vLLM's least-recently-freed order from our own dispatches.
A slower tier holds a copy of what the GPU does, so the capacity here is that of the largest tier.
"""

from collections import deque
from collections.abc import Callable

from warmroute.routing.estimates.lineage import Cohort, Copy, Span

# Cached tokens are aged in about this many groups. More tells their age better, and costs CPU.
_COHORTS = 32

# The chance that a cohort is wanted again, as of a time.
Chance = Callable[[Cohort, float], float]


class KvMemory:
    def __init__(self, capacity_tokens: int) -> None:
        self.capacity_tokens = capacity_tokens
        self.held_tokens = 0
        self.idle_tokens = 0
        self._cohorts: deque[Cohort] = deque()

    @property
    def oldest_freed_at(self) -> float:
        """Sorts targets by the memory that they can spare: the emptiest first, then the longest idle."""
        blank = self.capacity_tokens - self.held_tokens - self.idle_tokens
        if 4 * blank > self.capacity_tokens:
            return -1e9 - blank
        return self._cohorts[0].freed_at if self._cohorts else float("inf")

    def held_part(self, span: Span) -> int:
        """The tokens on the path to `span` that running requests hold already."""
        tokens = 0
        while span.parent is not None:
            copy = span.copies.get(self)
            if copy is not None and copy.holders:
                tokens += copy.tokens
            span = span.parent
        return tokens

    def hold(self, span: Span, block_tokens: int, extra_tokens: int, checkpoint_tokens: int = 0) -> None:
        """Holds the path to `span` for a request.

        `extra_tokens` are freed at the release. `checkpoint_tokens` stay cached with the prompt's end.
        """
        self.held_tokens += extra_tokens
        while span.parent is not None:
            copy = span.copies.get(self)
            if copy is None:
                copy = span.copies[self] = Copy()
            if copy.holders:
                self.held_tokens -= copy.tokens
            elif copy.cohort is not None:
                revived = min(copy.tokens, copy.cohort.tokens)
                copy.cohort.tokens -= revived
                self.idle_tokens -= revived
            copy.holders += 1
            copy.tokens, checkpoint_tokens = len(span.keys) * block_tokens + checkpoint_tokens, 0
            self.held_tokens += copy.tokens
            span = span.parent
        self._evict(self.held_tokens + self.idle_tokens - self.capacity_tokens)

    def release(
        self, span: Span, extra_tokens: int, now: float, *, cached: bool, turn_ended: bool = False
    ) -> None:
        self.held_tokens -= extra_tokens
        cohort = self._newest_cohort(now, turn_ended)
        while span.parent is not None:
            copy = span.copies[self]
            copy.holders -= 1
            if not copy.holders:
                self.held_tokens -= copy.tokens
                copy.cohort = cohort if cached else None
                if cached:
                    cohort.tokens += copy.tokens
                    self.idle_tokens += copy.tokens
            span = span.parent

    def wanted_part(self, tokens: int, chance: Chance, now: float, spared: Span | None = None) -> float:
        """Of the `tokens` that have been idle longest, how many are expected to be wanted again.

        The path to `spared` is passed over, since a job does not evict its own hit.
        """
        own_tokens: dict[Cohort, int] = {}
        while spared is not None:
            if (copy := spared.copies.get(self)) and copy.cohort and not copy.holders:
                own_tokens[copy.cohort] = own_tokens.get(copy.cohort, 0) + copy.tokens
            spared = spared.parent
        wanted = 0.0
        for cohort in self._cohorts:
            evictable = cohort.tokens - own_tokens.get(cohort, 0) if own_tokens else cohort.tokens
            if evictable > 0:
                share = chance(cohort, now)
                if cohort.awaited_tokens:
                    share += (1 - share) * min(cohort.awaited_tokens / evictable, 1.0)
                if evictable >= tokens:
                    return wanted + tokens * share
                wanted += evictable * share
                tokens -= evictable
        return wanted

    def await_path(self, span: Span) -> list[tuple[Cohort, int]]:
        """Marks the idle tokens on the path to `span` as surely wanted. The caller takes the marks off."""
        marks = []
        while span.parent is not None:
            if (copy := span.copies.get(self)) and copy.cohort and not copy.holders:
                copy.cohort.awaited_tokens += copy.tokens
                marks.append((copy.cohort, copy.tokens))
            span = span.parent
        return marks

    def limit_idle(self, tokens: int) -> None:
        """Catches up with a cache that has lost blocks in some other way, such as a reset."""
        self._evict(self.idle_tokens - tokens)

    def _newest_cohort(self, now: float, turn_ended: bool) -> Cohort:
        cohorts = self._cohorts
        if cohorts and not cohorts[-1].tokens:
            cohorts.pop()
        elif cohorts:
            # Replies that ended a turn and those that called a tool fill separate cohorts.
            newest = cohorts[-1 if cohorts[-1].turn_ended == turn_ended or len(cohorts) == 1 else -2]
            if (
                newest.turn_ended == turn_ended
                and newest.tokens * _COHORTS < self.capacity_tokens
                and (now - newest.freed_at) * _COHORTS <= now - cohorts[0].freed_at + 1
            ):
                return newest
        if len(cohorts) > 4 * _COHORTS:
            cohorts = self._cohorts = deque(cohort for cohort in cohorts if cohort.tokens)
        cohorts.append(Cohort(now, 0, turn_ended))
        return cohorts[-1]

    def _evict(self, tokens: int) -> None:
        while tokens > 0 and self._cohorts:
            oldest = self._cohorts[0]
            evicted = min(tokens, oldest.tokens)
            oldest.tokens -= evicted
            self.idle_tokens -= evicted
            tokens -= evicted
            if not oldest.tokens:
                self._cohorts.popleft()
