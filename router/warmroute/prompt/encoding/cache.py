"""Encoded stretches of text, kept within a budget of bytes."""

import sys
import threading
from collections.abc import Hashable

# Some ids in two forms: the bytes of an array("I"), and JSON numbers with a comma after each (or b"").
Fragment = tuple[bytes, bytes]

_ENTRY_OVERHEAD_BYTES = 320  # the objects' headers, and the dictionary's slot


class FragmentCache:
    """An approximate LRU with two generations. When the young one fills half the budget, the old is dropped.

    An entry that is used moves to the young one, where a hit takes one lookup, with no lock or bookkeeping.
    """

    def __init__(self, budget_bytes: int) -> None:
        self._generation_bytes = budget_bytes // 2
        self._lock = threading.Lock()
        self._young: dict[Hashable, Fragment] = {}
        self._old: dict[Hashable, Fragment] = {}
        self._young_bytes = self._old_bytes = 0

    @property
    def used_bytes(self) -> int:
        return self._young_bytes + self._old_bytes

    def get(self, key: Hashable) -> Fragment | None:
        fragment = self._young.get(key)
        if fragment is None and (fragment := self._old.get(key)) is not None:
            self.put(key, fragment)
        return fragment

    def put(self, key: Hashable, fragment: Fragment) -> None:
        size = _ENTRY_OVERHEAD_BYTES + _key_bytes(key) + len(fragment[0]) + len(fragment[1])
        with self._lock:
            if size > self._generation_bytes or key in self._young:
                return
            if self._old.pop(key, None) is not None:
                self._old_bytes -= size
            if self._young_bytes + size > self._generation_bytes:
                self._old, self._old_bytes = self._young, self._young_bytes
                self._young, self._young_bytes = {}, 0
            self._young[key] = fragment
            self._young_bytes += size


def _key_bytes(key: object) -> int:
    if isinstance(key, str):
        # Not getsizeof, which grows when a library asks the string for its UTF-8 form, which it then keeps.
        return len(key) if key.isascii() else 8 * len(key)
    return sys.getsizeof(key) + (sum(map(_key_bytes, key)) if isinstance(key, tuple) else 0)
