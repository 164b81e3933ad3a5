"""The cached conversations, found by the bytes that a body's list of messages begins with."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Hashable

import msgspec

from warmroute.gateway.conversation_cache.dialects import Context
from warmroute.prompt.incremental.state import RenderState
from warmroute.request import JsonObject

# Many conversations begin alike, so an entry is filed under a sample of bytes from near its end. The sample
# ends at a multiple of _STEP_BYTES, so that a lookup has few places to try.
_STEP_BYTES = 1024
_SAMPLE_BYTES = 256
_MOST_PER_KEY = 16
_LARGEST_SHARE = 4  # one conversation may take a quarter of the budget
_ENTRY_BYTES = 4096  # the objects around the parts that are measured

_Key = tuple[Hashable, int, bytes]


class Entry(msgspec.Struct, eq=False, kw_only=True):
    """A conversation up to its cut: the start of the last assistant turn, which clients no longer change."""

    raw: memoryview  # the items before the cut as they were sent, each with the comma after it
    context: Context
    tools: object  # those of the context, decoded
    messages: list[JsonObject]  # what the dialect made of those items
    replayed: list[JsonObject]  # the items among them that are not plain
    repairs: Counter[str]  # the repairs that the plain items needed
    value_count: int
    size_bytes: int  # of everything but `memory`
    memory: RenderState | None = None


class Table:
    """The least recently used entries are dropped first. Threads may share it."""

    def __init__(self, budget_bytes: int) -> None:
        self.largest_bytes = budget_bytes // _LARGEST_SHARE
        self.used_bytes = 0
        self._budget_bytes = budget_bytes
        self._lock = threading.Lock()
        self._filed: dict[_Key, tuple[Entry, ...]] = {}
        self._by_age: OrderedDict[Entry, tuple[_Key, int]] = OrderedDict()

    def find(self, scope: Hashable, body: bytes, start: int) -> Entry | None:
        """The longest entry that the body repeats from `start` on, byte for byte."""
        for depth in range((len(body) - start) // _STEP_BYTES * _STEP_BYTES, -1, -_STEP_BYTES):
            sample = body[start + max(depth - _SAMPLE_BYTES, 0) : start + depth]
            filed = self._filed.get((scope, depth, sample))
            if filed and (repeated := [entry for entry in filed if body.startswith(entry.raw, start)]):
                return max(repeated, key=lambda entry: len(entry.raw))
        return None

    def put(self, scope: Hashable, entry: Entry, replaced: Entry | None) -> None:
        depth = len(entry.raw) // _STEP_BYTES * _STEP_BYTES
        key = (scope, depth, entry.raw[max(depth - _SAMPLE_BYTES, 0) : depth].tobytes())
        size_bytes = _ENTRY_BYTES + entry.size_bytes + (entry.memory.size_bytes if entry.memory else 0)
        with self._lock:
            if replaced and replaced in self._by_age:
                self._remove(replaced)
            for duplicate in [other for other in self._filed.get(key, ()) if other.raw == entry.raw]:
                self._remove(duplicate)
            if size_bytes > self.largest_bytes:
                return
            if len(filed := self._filed.get(key, ())) == _MOST_PER_KEY:
                self._remove(filed[0])
            self._filed[key] = (*self._filed.get(key, ()), entry)
            self._by_age[entry] = key, size_bytes
            self.used_bytes += size_bytes
            while self.used_bytes > self._budget_bytes:
                self._remove(next(iter(self._by_age)))

    def _remove(self, entry: Entry) -> None:
        key, size_bytes = self._by_age.pop(entry)
        self.used_bytes -= size_bytes
        if others := tuple(other for other in self._filed[key] if other is not entry):
            self._filed[key] = others
        else:
            del self._filed[key]
