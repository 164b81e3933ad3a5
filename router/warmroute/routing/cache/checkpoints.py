"""What a hybrid model's cache holds besides the whole blocks of its first full-attention group.

One prefix has one handle in all groups. So the other groups need no tree of their own: it is enough to
count their copies of each handle, and to ask the full-attention group for the handle at a position.
Two kinds of block end where that group has no boundary, and get their handles in another way:

- A partial block's event has only its last tokens. It is placed by the open prompt that ends in them.
- A window group may have smaller blocks. Each is found from the next one, as events list them in order.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from itertools import pairwise

from warmroute.routing.cache.block_tree import Handle
from warmroute.routing.cache.groups import CacheLayout
from warmroute.routing.cache.keys import Prefix, TokenPrefix, block_key

# The handle of a prompt's block that ends at a position, in a group with blocks of the given size.
HandleAt = Callable[[int, int], Handle | None]

_FEWEST_NAMES_TO_PRUNE = 1024
_NO_PARENT = 0  # the seed of a name that is made from a partial block's last tokens alone


class DeviceCheckpoints:
    """The copies of each block on the GPU, by the number of its group."""

    def __init__(self, max_blocks: int) -> None:
        self.copies: defaultdict[int, dict[Handle, int]] = defaultdict(dict)
        self._max_blocks = max_blocks

    def block_count(self, groups: Iterable[int]) -> int:
        return sum(len(self.copies[group]) for group in groups)

    def store(self, group: int, handles: Iterable[Handle]) -> None:
        copies = self.copies[group]
        for handle in handles:
            copies[handle] = copies.get(handle, 0) + 1
        # A group can only outgrow the pool if removal events were lost.
        while len(copies) > self._max_blocks:
            del copies[next(iter(copies))]

    def remove(self, group: int, handles: Iterable[Handle]) -> None:
        copies = self.copies.get(group, {})
        for handle in handles:
            if (count := copies.get(handle, 0)) > 1:
                copies[handle] = count - 1
            elif count:
                del copies[handle]

    def holds_anywhere(self, handle: Handle) -> bool:
        return any(handle in copies for copies in self.copies.values())


class InnerBlocks:
    """The handles of blocks that end inside a full-attention block. `is_cached` says which still matter."""

    def __init__(self, is_cached: Callable[[Handle], bool]) -> None:
        self._is_cached = is_cached
        self._partial: dict[int, Handle] = {}  # by our key for the prompt up to there
        self._unplaced: dict[int, Handle] = {}  # of other clients' prompts, by their last tokens
        self._is_placed: dict[Handle, bool] = {}  # for each partial block, whether it is in `_partial`
        self._previous: dict[Handle, Handle] = {}  # for each small block, the handle of the one before it
        self._prune_at = _FEWEST_NAMES_TO_PRUNE

    @property
    def partial_keys(self) -> Container[int] | None:
        """Our keys for the partial blocks, or None if some are known only by their last tokens."""
        return None if self._unplaced else self._partial

    def is_partial(self, handle: Handle) -> bool:
        return handle in self._is_placed

    def name_partial(self, handle: Handle, key: int) -> None:
        self._partial[key], self._is_placed[handle] = handle, True
        self._prune()

    def place_partial(self, handle: Handle, tokens: bytes, keys: Iterable[int]) -> None:
        """`keys` are those of the open prompts whose last unit has these tokens, the oldest first."""
        if self._is_placed.get(handle):
            return
        key = next((key for key in keys if key not in self._partial), None)
        if key is None:
            self._unplaced[block_key(_NO_PARENT, tokens)], self._is_placed[handle] = handle, False
            self._prune()
        else:
            self.name_partial(handle, key)

    def link(self, handles: Sequence[Handle]) -> None:
        """Note consecutive blocks of a group whose blocks are smaller than full attention's."""
        self._previous.update((handle, previous) for previous, handle in pairwise(handles))
        self._prune()

    def finder(
        self,
        prefix: Prefix,
        layout: CacheLayout,
        block_handles: Sequence[Handle | None],
        may_guess: Callable[[int], bool],
    ) -> HandleAt:
        """Returns a function that gives the handle of this prompt's block at a position.

        `block_handles` are those of the prompt's leading full-attention blocks. `may_guess` says at which
        positions a partial block may be taken for this prompt's by its last tokens alone.
        """
        size, unit, ahead = layout.block_tokens, layout.match_unit_tokens, layout.lookahead_tokens
        unit_keys = prefix.keys(unit, ahead) if unit else ()

        def handle_at(end: int, group_block_tokens: int) -> Handle | None:
            block, inside = divmod(end, size)
            if not inside:
                return block_handles[block - 1] if block <= len(block_handles) else None
            if group_block_tokens < size:
                handle = block_handles[block] if block < len(block_handles) else None
                for _ in range((size - inside) // group_block_tokens):
                    handle = None if handle is None else self._previous.get(handle)
                return handle
            if not 0 < unit <= end <= len(unit_keys) * unit:
                return None
            handle = self._partial.get(unit_keys[end // unit - 1])
            if handle is None and self._unplaced and isinstance(prefix, TokenPrefix):
                tokens = prefix.ids_between(end - unit + ahead, end + ahead).tobytes()
                guess = self._unplaced.get(block_key(_NO_PARENT, tokens))
                return guess if guess is not None and may_guess(end) else None
            return handle

        return handle_at

    def _prune(self) -> None:
        if len(self._is_placed) + len(self._previous) < self._prune_at:
            return
        cached = self._is_cached
        self._is_placed = {handle: placed for handle, placed in self._is_placed.items() if cached(handle)}
        self._partial = {key: handle for key, handle in self._partial.items() if handle in self._is_placed}
        self._unplaced = {key: handle for key, handle in self._unplaced.items() if handle in self._is_placed}
        self._previous = {handle: each for handle, each in self._previous.items() if cached(handle)}
        self._prune_at = 2 * (len(self._is_placed) + len(self._previous)) + _FEWEST_NAMES_TO_PRUNE


class ExpectedCheckpoints:
    """Where our own requests leave checkpoints, by our key for the prompt up to there.

    While a request is open this is all that we have, and afterwards it stands in where events are missing.
    """

    def __init__(self, max_count: int) -> None:
        self.open: Counter[int] = Counter()
        self.past: OrderedDict[int, None] = OrderedDict()
        self.latest: Sequence[int] = ()  # of the request that ended last, whose events may still be coming
        self._max_count = max_count

    def add(self, keys: Sequence[int]) -> None:
        self.open.update(keys)

    def end(self, keys: Sequence[int], *, ran: bool) -> None:
        for key in keys:
            if (count := self.open.pop(key, 0)) > 1:
                self.open[key] = count - 1
            if ran:
                self.remember(key)
        if ran:
            self.latest = keys

    def remember(self, key: int) -> None:
        self.past[key] = None
        self.past.move_to_end(key)
        if len(self.past) > self._max_count:
            self.past.popitem(last=False)
