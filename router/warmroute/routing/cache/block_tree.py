"""The blocks in one cache, as a radix tree whose nodes stand in vLLM's eviction order.

A node is a run of consecutive blocks. Keys are chained, so one table finds every run by its first key
and a run needs no links to its children. A conversation stays one run however many turns it has:

    [system prompt | conversation B ...]        A branched off here earlier, and is found
                    [conversation A ...]        by the key of its own first block

Using part of a run splits it, and the unused tail keeps its old place in the eviction order.
"""

from __future__ import annotations

import itertools
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from warmroute.routing.cache.keys import block_key

Handle = int | bytes  # the worker's own hash of a block, opaque to us

# A block's state is one byte: the number of copies that events have announced, or one of these.
_ABSENT = 0
ASSUMED = 254  # we sent it, and no event has named it
ALIAS = 255  # stands for tokens that the worker rendered itself, which events name differently
_MAX_COPIES = 253

# Tables for bytes.translate, which changes the states of many blocks at once: each maps a state to its
# successor.
_ADD_COPY = bytes([*range(1, _MAX_COPIES + 1), _MAX_COPIES, 1, 1])
_KEEP_ANNOUNCED = bytes([*range(_MAX_COPIES + 1), _ABSENT, _ABSENT])
_DROP_SPARE_COPY = bytes([_ABSENT, 1, *range(1, _MAX_COPIES), ASSUMED, ALIAS])
_FILL_ABSENT = {state: bytes([state, *range(1, 256)]) for state in (ASSUMED, ALIAS)}
# A stored block shows that its ancestors were just used. They move to the end of the eviction order at most
# this often, because doing so for every decoded block would waste CPU.
_REFRESH_INTERVAL_S = 1.0
_NEAR_END_BLOCKS = 64
_MIN_BULK_EVICTION = 16


class Run:
    __slots__ = ("age_key", "handles", "keys", "last_branch", "parent", "states", "used_at")

    def __init__(self, keys: array[int], handles: list[Handle | None], states: bytearray) -> None:
        self.keys = keys
        self.handles = handles
        self.states = states
        self.parent: Handle | None = None
        self.last_branch = 1  # the offset of the last split, where the next prompt is likely to part too
        self.age_key = 0  # its key in `BlockTree._by_age`, which the tail inherits at a split
        self.used_at = 0.0

    def shared(self, keys: Sequence[int], depth: int, offset: int = 0) -> int:
        """Where this run parts from `keys`, given that its block `offset` is `keys[depth]`."""
        own, shift = self.keys, depth - offset
        low, high = offset + 1, min(len(own), len(keys) - shift)
        if own[high - 1] == keys[high - 1 + shift]:
            return high
        at = self.last_branch
        if low <= at < high and own[at - 1] == keys[at - 1 + shift] and own[at] != keys[at + shift]:
            return at
        while low < high:
            middle = (low + high) // 2
            if own[middle] == keys[middle + shift]:
                low = middle + 1
            else:
                high = middle
        return low

    def offset_of(self, handle: Handle) -> int:
        """The block's position in this run. The search starts at the end, which most events name."""
        handles = self.handles
        if handles[-1] == handle:
            return len(handles) - 1
        stop, length = len(handles), _NEAR_END_BLOCKS
        while stop > length and handle not in handles[stop - length : stop]:
            stop, length = stop - length, 2 * length
        return handles.index(handle, max(stop - length, 0), stop)


class BlockTree:
    def __init__(self) -> None:
        self._runs: dict[int, Run] = {}
        self._by_handle: dict[Handle, Run] = {}
        self._by_age: OrderedDict[int, Run] = OrderedDict()
        self._age_keys = itertools.count()
        self.announced = 0  # copies included
        self.assumed = 0
        self.aliases = 0

    def __len__(self) -> int:
        return self.announced + self.assumed + self.aliases

    def match(self, keys: Sequence[int], doomed: Mapping[Run, int]) -> int:
        """How many leading blocks are present. A run in `doomed` counts only up to that length."""
        depth, total, runs = 0, len(keys), self._runs
        while depth < total and (run := runs.get(keys[depth])):
            end = depth + len(run.keys)
            # Most runs on the way are whole and present, and every decision walks them for several workers.
            if (
                end <= total
                and run.keys[-1] == keys[end - 1]
                and _ABSENT not in run.states
                and run not in doomed
            ):
                depth = end
                continue
            shared = run.shared(keys, depth)
            kept = doomed.get(run, shared)
            hole = run.states.find(_ABSENT, 0, shared if shared < kept else kept)
            if hole >= 0 or kept < shared:
                return depth + (hole if hole >= 0 else kept)
            depth += shared
        return depth

    def handles_along(self, keys: Sequence[int]) -> list[Handle | None]:
        """The handles of a prompt's leading blocks, with None for a block that no event has named."""
        handles: list[Handle | None] = []
        for run, _, shared in self._path(keys):
            handles += run.handles[:shared]
        return handles

    def key_of(self, handle: Handle) -> int | None:
        run = self._by_handle.get(handle)
        return run.keys[run.offset_of(handle)] if run else None

    def keys_of(self, handles: Iterable[Handle]) -> dict[Handle | None, int]:
        """The key of each known handle, and of some others. Quick for many blocks near a run's end."""
        wanted = set(handles)
        keys: dict[Handle | None, int] = {}
        for run, count in Counter(map(self._by_handle.get, wanted)).items():
            length = count
            while run and len(wanted.intersection(run.handles[-length:])) < count:
                length *= 2
            if run:
                keys.update(zip(run.handles[-length:], run.keys[-length:], strict=True))
        return keys

    def place_of(self, handle: Handle) -> tuple[Run, int] | None:
        run = self._by_handle.get(handle)
        return (run, run.offset_of(handle)) if run else None

    def blocks_outliving(self, keys: Sequence[int], depth: int) -> int:
        """How many blocks would be evicted after `keys[depth]`, which must be present."""
        [(own, offset, _)] = self._spans(keys, depth, depth + 1)
        newer = itertools.takewhile(lambda run: run is not own, reversed(self._by_age.values()))
        return offset + sum(len(run.keys) for run in newer)

    def assume(self, keys: Sequence[int], state: int, now: float) -> None:
        """Note that a prompt is being used, and give its missing blocks the `state`."""
        runs: list[Run] = []
        depth = 0
        while depth < len(keys):
            if run := self._runs.get(keys[depth]):
                count = run.shared(keys, depth)
                if count < len(run.keys):
                    self._split(run, count)
                if _ABSENT in run.states:
                    self._translate(run, 0, count, _FILL_ABSENT[state])
                runs.append(run)
            else:
                count = self._count_unknown(keys, depth)
                runs = runs or [self._new_run(keys[depth])]
                self._grow(runs[-1], keys[depth : depth + count], [None] * count, state)
            depth += count
        self._touch(reversed(runs), now)

    def touch(self, keys: Sequence[int], now: float) -> None:
        self._touch(reversed([run for run, _, _ in self._path(keys)]), now)

    def withdraw(self, keys: Sequence[int], start: int) -> None:
        """Take back what was only assumed, from block `start` on."""
        self._translate_path(keys, start, len(keys), _KEEP_ANNOUNCED)

    def drop_spare_copies(self, keys: Sequence[int], start: int, stop: int) -> None:
        self._translate_path(keys, start, stop, _DROP_SPARE_COPY)

    def store(
        self, parent: Handle | None, handles: Sequence[Handle], keys: Sequence[int], now: float
    ) -> None:
        """Add one copy of each block. `parent` is None at the start of a prompt."""
        run = None if parent is None else self._by_handle.get(parent)
        offset = run.offset_of(parent) + 1 if run and parent is not None else 0
        done, moved = 0, False
        while done < len(keys):
            if run and offset < len(run.keys) and run.keys[offset] == keys[done]:
                count = run.shared(keys, done, offset) - offset
                self._confirm(run, offset, handles[done : done + count])
            elif child := self._runs.get(keys[done]):
                child.parent = handles[done - 1] if done else parent
                run, offset, count = child, 0, 0
            else:
                count = self._count_unknown(keys, done)
                if run is None:
                    run, moved = self._new_run(keys[done]), True
                elif offset < len(run.keys):
                    self._split(run, offset)
                    moved = True
                added = handles[done : done + count]
                self._grow(run, keys[done : done + count], added, 1)
                self._register(run, offset, added)
            done += count
            offset += count
        if run and (moved or now - run.used_at >= _REFRESH_INTERVAL_S):
            self._touch(self._with_ancestors(run), now)

    def append(self, parent: Handle | None, handle: Handle, tokens: bytes, now: float) -> bool:
        """A short cut for most events: one new block at the end of a run. False if `store` is needed."""
        by_handle = self._by_handle
        run = None if parent is None else by_handle.get(parent)
        if run is None or run.handles[-1] != parent or handle in by_handle:
            return False
        key = block_key(run.keys[-1], tokens)
        if key in self._runs:
            return False
        run.keys.append(key)
        run.handles.append(handle)
        run.states.append(1)
        by_handle[handle] = run
        self.announced += 1
        if now - run.used_at >= _REFRESH_INTERVAL_S:
            self._touch(self._with_ancestors(run), now)
        return True

    def evict(self, handles: Sequence[Handle]) -> None:
        """Take one copy of each block away. Unknown handles are ignored."""
        by_handle = self._by_handle
        if (self.assumed or self.aliases) and not by_handle.keys().isdisjoint(handles):
            self._expire_unannounced()
        bulk_count = self._evict_ends(handles) if len(handles) >= _MIN_BULK_EVICTION else 0
        for handle in handles[bulk_count:]:
            run = by_handle.get(handle)
            if run is None:
                continue
            self.announced -= 1
            own, states = run.handles, run.states
            if states[-1] == 1 and own[-1] == handle and len(own) > 1 and states[-2]:  # the usual case
                del by_handle[handle], own[-1], states[-1], run.keys[-1]
                continue
            offset = run.offset_of(handle)
            states[offset] -= 1
            if not states[offset]:
                del by_handle[handle]
                own[offset] = None
                self._trim(run)

    def is_assumed(self, keys: Sequence[int], depth: int) -> bool:
        return any(run.states[offset] == ASSUMED for run, offset, _ in self._spans(keys, depth, depth + 1))

    def name(self, keys: Sequence[int], depth: int, handle: Handle) -> None:
        """Give the block `keys[depth]` the handle that an event has revealed."""
        for run, offset, _ in self._spans(keys, depth, depth + 1):
            self._confirm(run, offset, [handle])

    def doomed(self, block_count: int) -> dict[Run, int]:
        """The runs that evicting `block_count` blocks would shorten, with the length that each would keep."""
        doomed = {}
        for run in self._by_age.values():
            if block_count <= 0:
                break
            size = len(run.states) - run.states.count(_ABSENT) - run.states.count(ALIAS)
            doomed[run] = len(run.states) - block_count if block_count < size else 0
            block_count -= size
        return doomed

    def shrink_to(self, block_count: int) -> None:
        """Evict as vLLM would: the least recently used run first, from its end."""
        while (excess := len(self) - block_count) > 0 and self._by_age:
            run = next(iter(self._by_age.values()))
            self._cut(run, max(len(run.keys) - excess, 0))

    def forget(self, key: int) -> None:
        """Drop the run that starts with `key`, if there is one."""
        if run := self._runs.get(key):
            self._cut(run, 0)

    def _evict_ends(self, handles: Sequence[Handle]) -> int:
        """Evicts the first handles for as long as they go backwards through runs. Returns their count."""
        done = 0
        while done < len(handles) and (run := self._by_handle.get(handles[done])):
            count = min(len(run.handles), len(handles) - done)
            if (
                run.states.count(1, -count) < count
                or run.handles[: -count - 1 : -1] != handles[done : done + count]
            ):
                break
            self._cut(run, len(run.keys) - count)
            done += count
        return done

    def _path(self, keys: Sequence[int]) -> Iterator[tuple[Run, int, int]]:
        """The runs along a prompt, each with its depth and the number of its blocks that are on the way."""
        depth = 0
        while depth < len(keys) and (run := self._runs.get(keys[depth])):
            shared = run.shared(keys, depth)
            yield run, depth, shared
            depth += shared

    def _with_ancestors(self, run: Run) -> Iterator[Run]:
        seen = set()  # garbled events can name a descendant as the parent
        ancestor: Run | None = run
        while ancestor and ancestor not in seen:
            seen.add(ancestor)
            yield ancestor
            ancestor = None if ancestor.parent is None else self._by_handle.get(ancestor.parent)

    def _touch(self, runs: Iterable[Run], now: float) -> None:
        for run in runs:
            run.used_at = now
            self._by_age.move_to_end(run.age_key)

    def _count_unknown(self, keys: Sequence[int], depth: int) -> int:
        """How many blocks from `depth` on precede the next known run, which has outlived its parent."""
        rest = keys[depth:]
        if self._runs.keys().isdisjoint(rest):
            return len(rest)
        return next(count for count, key in enumerate(rest) if key in self._runs)

    def _new_run(self, first_key: int) -> Run:
        run = self._runs[first_key] = Run(array("Q"), [], bytearray())
        self._add_as_newest(run)
        return run

    def _grow(self, run: Run, keys: Sequence[int], handles: Sequence[Handle | None], state: int) -> None:
        run.keys.extend(keys)
        run.handles += handles
        run.states += bytes((state,)) * len(keys)
        if state == ASSUMED:
            self.assumed += len(keys)
        elif state == ALIAS:
            self.aliases += len(keys)
        else:
            self.announced += len(keys)

    def _add_as_newest(self, run: Run) -> None:
        run.age_key = next(self._age_keys)
        self._by_age[run.age_key] = run

    def _split(self, run: Run, offset: int) -> None:
        """Move the blocks from `offset` on to a run of their own. The head is about to be used."""
        tail = Run(run.keys[offset:], run.handles[offset:], run.states[offset:])
        tail.parent, tail.age_key, tail.used_at = run.handles[offset - 1], run.age_key, run.used_at
        del run.keys[offset:], run.handles[offset:], run.states[offset:]
        run.last_branch = offset
        self._runs[tail.keys[0]] = self._by_age[tail.age_key] = tail
        self._by_handle.update({handle: tail for handle in tail.handles if handle is not None})
        self._add_as_newest(run)

    def _confirm(self, run: Run, offset: int, handles: Sequence[Handle]) -> None:
        """Adds an announced copy to blocks that the run already has, and gives them the event's handles."""
        stop = offset + len(handles)
        former = run.handles[offset:stop]
        if former.count(None) < len(former):
            for position, (old, new) in enumerate(zip(former, handles, strict=True), offset):
                if old is not None:
                    del self._by_handle[old]
                    # The block has a new hash, so no removal will reach the copies under its old one.
                    if old != new:
                        self.announced -= run.states[position]
                        run.states[position] = _ABSENT
        run.handles[offset:stop] = handles
        self._translate(run, offset, stop, _ADD_COPY)
        self._register(run, offset, handles)

    def _register(self, run: Run, offset: int, handles: Sequence[Handle]) -> None:
        """Makes the blocks from `offset` on findable by handle.

        A handle that already names another block is dropped, and its block counts as assumed.
        """
        entries = dict.fromkeys(handles, run)
        if len(entries) == len(handles) and self._by_handle.keys().isdisjoint(entries):
            self._by_handle.update(entries)
            return
        for position, handle in enumerate(handles, offset):
            if handle in self._by_handle:
                self.announced -= run.states[position]
                self.assumed += 1
                run.handles[position], run.states[position] = None, ASSUMED
            else:
                self._by_handle[handle] = run

    def _expire_unannounced(self) -> None:
        """Once an announced block is evicted, whatever is older than all announced blocks has gone too."""
        for run in list(itertools.takewhile(_is_unannounced, self._by_age.values())):
            self._cut(run, 0)

    def _spans(self, keys: Sequence[int], start: int, stop: int) -> list[tuple[Run, int, int]]:
        """Where the blocks `keys[start:stop]` are: runs, each with a start and a stop of its own."""
        return [
            (run, max(start - depth, 0), min(stop - depth, shared))
            for run, depth, shared in self._path(keys)
            if start < depth + shared and depth < stop
        ]

    def _translate_path(self, keys: Sequence[int], start: int, stop: int, table: bytes) -> None:
        for run, run_start, run_stop in self._spans(keys, start, stop):
            self._translate(run, run_start, run_stop, table)
            self._trim(run)

    def _translate(self, run: Run, start: int, stop: int, table: bytes) -> None:
        before = run.states[start:stop]
        run.states[start:stop] = after = before.translate(table)
        self._tally(before, -1)
        self._tally(after, 1)

    def _tally(self, states: bytearray, sign: int) -> None:
        """Adds these blocks to the totals by state, or with a `sign` of -1 subtracts them."""
        self.assumed += sign * states.count(ASSUMED)
        self.aliases += sign * states.count(ALIAS)
        self.announced += sign * sum(states.translate(_KEEP_ANNOUNCED))

    def _trim(self, run: Run) -> None:
        if not run.states[-1]:
            self._cut(run, len(run.states.rstrip(b"\0")))

    def _cut(self, run: Run, length: int) -> None:
        """Shortens a run to at most `length` blocks, and removes it if none is left."""
        length = len(run.states[:length].rstrip(b"\0"))
        if not length:
            del self._runs[run.keys[0]], self._by_age[run.age_key]
        self._tally(run.states[length:], -1)
        for handle in run.handles[length:]:
            if handle is not None:
                del self._by_handle[handle]
        del run.keys[length:], run.handles[length:], run.states[length:]


def _is_unannounced(run: Run) -> bool:
    return run.handles[-1] is None and not run.states.translate(_KEEP_ANNOUNCED).strip(b"\0")
