"""Blocks in a worker's slower tiers, host memory and storage, as its events name them."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile

from warmroute.routing.cache.block_tree import Handle

CPU = "CPU"
STORAGE = "STORAGE"


class _Tier:
    """Flat tables, since a tier announces blocks in any order and often without a parent."""

    def __init__(self) -> None:
        self.keys: OrderedDict[Handle, int | None] = OrderedDict()  # None until the device names the block
        self.handles: dict[int, Handle] = {}
        # A hybrid model's checkpoints and partial blocks, each with the number of its group.
        self.checkpoints: OrderedDict[tuple[int, Handle], None] = OrderedDict()

    def __len__(self) -> int:
        return len(self.keys) + len(self.checkpoints)

    def add(self, keys: dict[Handle, int | None]) -> None:
        if self.keys.keys().isdisjoint(keys):
            self.keys.update(keys)
            self.handles.update({key: handle for handle, key in keys.items() if key is not None})
        else:
            for handle, key in keys.items():
                self.name(handle, key)

    def name(self, handle: Handle, key: int | None) -> None:
        if (former := self.keys.get(handle)) is not None and self.handles.get(former) == handle:
            del self.handles[former]
        self.keys[handle] = key
        if key is not None:
            self.handles[key] = handle

    def drop(self, handle: Handle) -> None:
        if (key := self.keys.pop(handle, None)) is not None and self.handles.get(key) == handle:
            del self.handles[key]


class OffloadedBlocks:
    """A tier moves whole chunks of one or more blocks. Its events may name only each chunk's last block."""

    def __init__(self, max_blocks: int) -> None:
        self._max_blocks = max_blocks
        self._cpu, self._storage = _Tier(), _Tier()
        self.named_every = 1  # events name one block in so many
        self.chunk_blocks = 1
        self.has_heard = False  # whether any tier has sent an event
        self.cpu_capacity_blocks = 0  # known once the tier has evicted
        self.unconfirmed: set[Handle] = set()  # handles whose keys are guessed or unknown
        self._before_reset: set[Handle] = set()
        self._checkpoints_before_reset: set[tuple[int, Handle]] = set()
        self._most_cpu_blocks = 0

    def __len__(self) -> int:
        cpu, storage = self._cpu.handles, self._storage.handles
        return len(storage) + (sum(key not in storage for key in cpu) if storage else len(cpu))

    def block_count(self, medium: str) -> int:
        return len(self._tier(medium)) * self.named_every

    def count_from(self, keys: Sequence[int], depth: int) -> int:
        """How many consecutive blocks of a prompt are here, from block `depth` on."""
        return _reach(keys, depth, self.named_every, self._holds) - depth

    def reach(self, keys: Sequence[int], depth: int, *, with_storage: bool) -> int:
        """Where the whole chunks end that the CPU tier holds from block `depth` on, or `depth`."""
        holds = self._holds if with_storage and self._storage.handles else self._cpu.handles.__contains__
        return _reach(keys, depth, self.chunk_blocks, holds)

    def handles_of(self, keys: Iterable[int]) -> list[Handle | None]:
        cpu, storage = self._cpu.handles, self._storage.handles
        return [cpu.get(key, storage.get(key)) for key in keys] if storage else list(map(cpu.get, keys))

    def has_checkpoint(self, group: int, handle: Handle | None, *, with_storage: bool) -> bool:
        entry = group, handle
        return entry in self._cpu.checkpoints or (with_storage and entry in self._storage.checkpoints)

    def store_checkpoints(self, medium: str, group: int, handles: Iterable[Handle]) -> None:
        checkpoints = self._tier(medium).checkpoints
        self.has_heard = True
        entries = dict.fromkeys((group, handle) for handle in handles)
        checkpoints.update(entries)
        self._checkpoints_before_reset.difference_update(entries)
        self._most_cpu_blocks = max(self._most_cpu_blocks, len(self._cpu))
        while len(checkpoints) > self._max_blocks:
            checkpoints.popitem(last=False)

    def remove_checkpoints(self, medium: str, group: int, handles: Iterable[Handle]) -> None:
        if medium == CPU:
            self.cpu_capacity_blocks = self._most_cpu_blocks * self.named_every
        for handle in handles:
            self._tier(medium).checkpoints.pop((group, handle), None)

    def key_of(self, handle: Handle) -> int | None:
        key = self._cpu.keys.get(handle)
        return self._storage.keys.get(handle) if key is None else key

    def store(self, medium: str, blocks: Iterable[tuple[Handle, int | None]]) -> None:
        tier = self._tier(medium)
        self.has_heard = True
        tier.add(dict(blocks))
        self._most_cpu_blocks = max(self._most_cpu_blocks, len(self._cpu))
        while len(tier.keys) > self._max_blocks:
            self.remove(medium, [next(iter(tier.keys))])

    def guess(self, medium: str, blocks: Iterable[tuple[Handle, int | None]]) -> None:
        """Blocks that the device has not announced. Their events lack the salt, so a key may be wrong."""
        blocks = [(handle, None if key is None or self._holds(key) else key) for handle, key in blocks]
        self.unconfirmed.update(handle for handle, _ in blocks)
        self.store(medium, blocks)

    def confirm(self, blocks: Iterable[tuple[Handle, int]]) -> None:
        """The true keys of blocks that were guessed at."""
        for handle, key in blocks:
            self.unconfirmed.discard(handle)
            for tier in self._cpu, self._storage:
                if handle in tier.keys:
                    tier.name(handle, key)

    def remove(self, medium: str, handles: Iterable[Handle]) -> None:
        tier = self._tier(medium)
        other = self._storage if tier is self._cpu else self._cpu
        if tier is self._cpu:
            self.cpu_capacity_blocks = self._most_cpu_blocks * self.named_every
        for handle in handles:
            tier.drop(handle)
            if handle not in other.keys:
                self.unconfirmed.discard(handle)
            if tier is self._cpu and handle in self._before_reset:  # so it outlived that reset
                self._before_reset = set()

    def note_reset(self) -> None:
        """One kind of reset empties the CPU tier and the other keeps it. Only later events tell which."""
        self._before_reset = set(self._cpu.keys)
        self._checkpoints_before_reset = set(self._cpu.checkpoints)

    def settle_reset(self, stored: Iterable[Handle]) -> None:
        """Drops the blocks from before a reset if one of them is stored again.

        The CPU tier never announces a chunk that it already holds, so such a store shows that the reset
        emptied it.
        """
        if self._before_reset and not self._before_reset.isdisjoint(stored):
            gone, self._before_reset = self._before_reset, set()
            for handle in gone:
                self._cpu.drop(handle)
            for entry in self._checkpoints_before_reset:
                self._cpu.checkpoints.pop(entry, None)
            self.unconfirmed -= gone.difference(self._storage.keys)

    def _tier(self, medium: str) -> _Tier:
        return self._cpu if medium == CPU else self._storage

    def _holds(self, key: int) -> bool:
        return key in self._cpu.handles or key in self._storage.handles


def _reach(keys: Sequence[int], depth: int, step: int, holds: Callable[[int], bool]) -> int:
    """Looks only at the last block of each `step` blocks."""
    start = depth - depth % step
    if start + step > len(keys) or not holds(keys[start + step - 1]):
        return depth
    return start + step * len(list(takewhile(holds, keys[start + step - 1 :: step])))
