"""The prompts that a worker is running for us. Their events need not be decoded and hashed again."""

from __future__ import annotations

import sys
from array import array
from collections import deque
from collections.abc import Hashable, Iterator

import msgspec

from warmroute.routing.cache.keys import TokenPrefix

_ENDED_PROMPTS_KEPT = 4
_MOST_COMPARISONS = 2  # of whole events; beyond that, decoding is cheaper
_LIST_16 = 0xDC  # msgpack's header for a list of up to 65,535 items
# msgpack writes an id as a marker and its low bytes, big-endian. Without the markers and the zeros, a list
# equals our packed ids, and no Python int is made. Ids that differ only in such bytes pass as equal,
# which could cost a prediction but never changes what a worker runs.
_FILLER = b"\x00\xcc\xcd\xce"


class _Prompt(msgspec.Struct, gc=False):
    prefix: TokenPrefix
    next_block: int  # where its next event should start


class OwnPrompts:
    def __init__(self) -> None:
        self._open: dict[Hashable, _Prompt] = {}
        self._ended: deque[_Prompt] = deque(maxlen=_ENDED_PROMPTS_KEPT)

    def __iter__(self) -> Iterator[TokenPrefix]:
        return (prompt.prefix for prompt in (*self._ended, *self._open.values()))

    def add(self, claim: Hashable, prefix: TokenPrefix, cached_blocks: int) -> None:
        self._open[claim] = _Prompt(prefix, cached_blocks)

    def end(self, claim: Hashable, *, events_due: bool) -> None:
        prompt = self._open.pop(claim, None)
        if prompt and events_due:
            self._ended.append(prompt)

    def keys_of(
        self, encoded: bytes, parent_key: int, block_count: int, block_tokens: int
    ) -> array[int] | None:
        """The keys of the blocks after `parent_key`, if a prompt has the ids of this msgpack list there."""
        theirs, comparisons = None, 0
        for prompt, start in self._candidates(parent_key, block_count, block_tokens):
            prefix, stop = prompt.prefix, start + block_count
            theirs = theirs or encoded[3 if encoded[0] == _LIST_16 else 5 :].translate(None, _FILLER)
            last_block = prefix.ids_between((stop - 1) * block_tokens, stop * block_tokens)
            if not theirs.endswith(_without_filler(last_block)):
                continue
            if theirs == _without_filler(prefix.ids_between(start * block_tokens, stop * block_tokens)):
                prompt.next_block = stop
                return prefix.keys(block_tokens)[start:stop]
            if (comparisons := comparisons + 1) == _MOST_COMPARISONS:
                break
        return None

    def _candidates(
        self, parent_key: int, block_count: int, block_tokens: int
    ) -> Iterator[tuple[_Prompt, int]]:
        """The prompts that an event may belong to, each with the block at which the event would start.

        An event goes on from the prompt's last event, or reaches the prompt's end, or starts the prompt.
        """
        for prompt in (*self._open.values(), *self._ended):
            keys = prompt.prefix.keys(block_tokens)
            last_start = len(keys) - block_count
            for start in prompt.next_block, last_start, 0:
                if (
                    0 <= start <= last_start
                    and (keys[start - 1] if start else prompt.prefix.root) == parent_key
                ):
                    yield prompt, start
                    break


def _without_filler(ids: array[int]) -> bytes:
    """Our ids in the form that a msgpack list of them has once `_FILLER` is taken out. Changes `ids`."""
    if sys.byteorder == "little":
        ids.byteswap()
    return ids.tobytes().translate(None, _FILLER)
