"""The blocks that one request holds in one cache group, and which of them it leaves cached.

Before each step, a table gives back what the request no longer reads, gets blocks for the new tokens, and
gives hashes to those that are worth keeping. Blocks are numbered from the start of the prompt.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from msgspec import Struct

from warmroute.routing.cache.groups import CacheGroup, CacheLayout
from warmroute_workers.sim.block_pool import Block, BlockPool, Stored
from warmroute_workers.sim.engine_request import EngineRequest


class Prompt(Struct, gc=False):
    """What the tables of one request share. Positions are in tokens."""

    request: EngineRequest
    layout: CacheLayout
    hash_tokens: int
    hit_tokens: int
    junction: int  # how far full attention matched, if that is further than the hit; otherwise 0
    resumed_at: int  # the hit, with what is loaded from the CPU tier or a prefill worker
    last_unit: int  # the last position with a hash that the same prompt could hit again

    @property
    def checkpoints(self) -> set[int]:
        """The boundaries at which window and state groups keep what a hit needs."""
        ends = self.last_unit, self.request.prompt_tokens, self.junction
        return {end - end % self.layout.boundary_tokens for end in ends}

    def hash_at(self, position: int) -> int:
        return self.request.block_hashes[position // self.hash_tokens - 1]


def whole_block_hashes(hashes: Sequence[int], hash_tokens: int, group: CacheGroup) -> Sequence[int]:
    """One hash for each of the group's blocks: the last of those that fall in it."""
    count = group.block_tokens // hash_tokens
    return hashes if count == 1 else hashes[count - 1 :: count]


def first_read_block(group: CacheGroup, computed_tokens: int) -> int:
    """The first block that a request still reads once it has computed `computed_tokens`."""
    if group.kind == "full":
        return 0
    if group.kind == "chunked":
        return (computed_tokens - computed_tokens % group.span_tokens) // group.block_tokens
    reach_tokens = 1 if group.kind == "state" else group.span_tokens - 1
    return max(computed_tokens - reach_tokens, 0) // group.block_tokens


class Table(ABC):
    """It begins by holding `hits`, the cached blocks that the group has for the prompt."""

    def __init__(self, pool: BlockPool, number: int, prompt: Prompt, hits: list[Block]) -> None:
        self._pool, self._number, self._prompt = pool, number, prompt
        self._group = group = prompt.layout.groups[number]
        self._size = group.block_tokens
        self._hashes = whole_block_hashes(prompt.request.block_hashes, prompt.hash_tokens, group)
        self._draft_tokens = prompt.layout.lookahead_tokens  # a drafter needs room beyond each step's tokens
        # A cached partial block must not be written to, so the request works on a copy of it.
        self._copied: list[Block] = []
        self._hold(hits)

    @abstractmethod
    def _hold(self, hits: list[Block]) -> None: ...

    def drop_unread(self, computed_tokens: int) -> None:  # noqa: B027  (full attention reads every block)
        """Frees the blocks that a request no longer reads."""

    @abstractmethod
    def missing_blocks(self, start: int, end: int) -> int:
        """How many more it needs to compute these tokens. Changes nothing."""

    @abstractmethod
    def extend(self, start: int, end: int) -> None:
        """Takes the missing blocks, which the caller has allocated."""

    @abstractmethod
    def cache(self, end: int, hashed_tokens: int) -> None:
        """Gives hashes to the blocks that a later hit could use, before a step that ends at `end`."""

    @abstractmethod
    def release(self) -> None: ...

    def release_copied(self) -> None:
        if self._copied:
            self._pool.release(self._copied)
            self._copied = []

    def _partial_event(self) -> Stored:
        prompt = self._prompt
        unit = prompt.last_unit // prompt.hash_tokens - 1
        return Stored(prompt.request, unit, [prompt.hash_at(prompt.last_unit)], self._number, True)


class FullTable(Table):
    _partial: Block | None = None  # the block of the prompt's last unit, until it fills up

    def _hold(self, hits: list[Block]) -> None:
        hit_tokens, last_unit = self._prompt.hit_tokens, self._prompt.last_unit
        self._pool.hold(hits)
        if len(hits) * self._size > hit_tokens:
            self._copied.append(hits.pop())
        self._blocks, self._allocated = hits, len(hits)
        self._keeps_partial = last_unit % self._size > 0 and last_unit >= hit_tokens

    def missing_blocks(self, start: int, end: int) -> int:
        return max(-(-(end + self._draft_tokens) // self._size) - self._allocated, 0)

    def extend(self, start: int, end: int) -> None:
        self._allocated += self.missing_blocks(start, end)

    def cache(self, end: int, hashed_tokens: int) -> None:
        first = len(self._blocks)
        if hashes := self._hashes[first : hashed_tokens // self._size]:
            if self._partial:  # it has filled up
                self._pool.remove_hashes(self._number, [self._partial])
                self._partial, self._keeps_partial = None, True
            self._blocks += self._pool.store(Stored(self._prompt.request, first, hashes, self._number))
        if self._keeps_partial and hashed_tokens >= self._prompt.last_unit:
            self._keeps_partial = False
            if (number := self._prompt.last_unit // self._size) < len(self._blocks):
                self._pool.store_inside(self._blocks[number], self._partial_event())
            else:
                [self._partial] = self._pool.store(self._partial_event())

    def release(self) -> None:
        blocks = [*self._blocks, self._partial] if self._partial else self._blocks
        self._pool.release(blocks, self._allocated - len(blocks))


class WindowTable(Table):
    """For sliding windows and for chunks, which hold only their latest blocks."""

    def _hold(self, hits: list[Block]) -> None:
        hit_tokens, computed_tokens = self._prompt.hit_tokens, self._prompt.resumed_at
        first, end = first_read_block(self._group, computed_tokens), -(-hit_tokens // self._size)
        if hit_tokens % self._size and computed_tokens > hit_tokens:  # the load replaces a partial block
            first = max(first, end)
        numbered = enumerate(hits, end - len(hits))
        read = {number: block for number, block in numbered if number >= first}
        self._pool.hold(list(read.values()))
        self._slots: dict[int, Block | None] = dict(read)  # None for a block without a hash
        self._announced_blocks = max(hit_tokens // self._size, first_read_block(self._group, computed_tokens))

    def drop_unread(self, computed_tokens: int) -> None:
        first = first_read_block(self._group, computed_tokens)
        self._free([number for number in self._slots if number < first])

    def missing_blocks(self, start: int, end: int) -> int:
        return len(self._missing(start, end))

    def extend(self, start: int, end: int) -> None:
        self._slots.update(dict.fromkeys(self._missing(start, end)))

    def cache(self, end: int, hashed_tokens: int) -> None:
        span = range(self._announced_blocks, hashed_tokens // self._size)
        if span:
            self._announced_blocks = span.stop
            ends = {at for each in self._prompt.checkpoints for at in self._group.needed_ends(each)}
            keeps_all = self._group.kind == "chunked"
            self._store(span, {n for n in span if keeps_all or (n + 1) * self._size in ends})

    def release(self) -> None:
        self._free(list(self._slots))

    def _missing(self, start: int, end: int) -> list[int]:
        stop = -(-(end + self._draft_tokens) // self._size)
        return [n for n in range(first_read_block(self._group, start), stop) if n not in self._slots]

    def _store(self, span: range, wanted: set[int]) -> None:
        kept = sorted(wanted & self._slots.keys())
        hashes, skipped = [self._hashes[number] for number in kept], sorted(set(span).difference(kept))
        event = Stored(self._prompt.request, span.start, hashes, self._number, False, skipped)
        self._slots.update(zip(kept, self._pool.store(event), strict=True))

    def _free(self, numbers: list[int]) -> None:
        blocks = [block for number in sorted(numbers) if (block := self._slots.pop(number))]
        self._pool.release(blocks, len(numbers) - len(blocks))


class StateTable(WindowTable):
    """A block holds the recurrent state after its last token, so only a step that ends there fills it."""

    latest_checkpoint = 0  # the position of the last state that the request has cached
    _draft_blocks = 0

    def drop_unread(self, computed_tokens: int) -> None:
        first, kept = first_read_block(self._group, computed_tokens), self._reply_block(computed_tokens)
        self._free([number for number in self._slots if number < first and number != kept])
        if computed_tokens % self._size and (partial := self._slots.get(first)):
            self._copied.append(partial)
            del self._slots[first]

    def missing_blocks(self, start: int, end: int) -> int:
        return super().missing_blocks(start, end) + self._draft_tokens - self._draft_blocks

    def extend(self, start: int, end: int) -> None:
        super().extend(start, end)
        self._draft_blocks = self._draft_tokens

    def cache(self, end: int, hashed_tokens: int) -> None:
        super().cache(end, hashed_tokens)
        number, rest = divmod(end, self._size)
        if rest and end == self._prompt.last_unit == hashed_tokens:
            [self._slots[number]] = self._pool.store(self._partial_event())
            self.latest_checkpoint = end

    def release(self) -> None:
        number = self._reply_block(self._prompt.request.computed_tokens)
        if number in self._slots and self._slots[number] is None and number < len(self._hashes):
            self._store(range(number, number + 1), {number})
        super().release()
        self._pool.release([], self._draft_blocks)

    def _reply_block(self, computed_tokens: int) -> int:
        """The state at the reply's last boundary, which is cached when the request ends. -1 without one."""
        number = computed_tokens // self._size - 1
        return number if number >= self._prompt.request.prompt_tokens // self._size else -1

    def _missing(self, start: int, end: int) -> list[int]:
        numbers = {(position - 1) // self._size for position in (start, end) if position}
        return sorted(numbers - self._slots.keys())

    def _store(self, span: range, wanted: set[int]) -> None:
        super()._store(span, wanted)
        ends = [(number + 1) * self._size for number in wanted & self._slots.keys()]
        self.latest_checkpoint = max([self.latest_checkpoint, *ends])


TABLES: dict[str, type[Table]] = {
    "full": FullTable,
    "window": WindowTable,
    "chunked": WindowTable,
    "state": StateTable,
}
