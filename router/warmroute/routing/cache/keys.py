"""Block keys: the router's own name for a block of tokens together with all that precedes it."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from typing import Protocol

from xxhash import xxh3_64_intdigest

TOKEN_BYTES = array("I").itemsize
_SPAN_TOKENS = 2048
_SPAN_BYTES = 1260  # the keys of one span in 16-token blocks, with their cache entry

# A fleet serves one model, so its keys need no name. They outlast a rename, and replicas still agree on them.
ANY_MODEL = ""


def root_key(model: str, adapter: str | None, salt: str | None) -> int:
    """The key that comes before a prompt's first block. Like vLLM, it takes an empty salt for none."""
    return xxh3_64_intdigest(ascii((model, adapter or None, salt or None)).encode())


def block_key(parent: int, tokens: bytes) -> int:
    """What `chain_keys` gives for a single block, with none of its set-up."""
    return xxh3_64_intdigest(tokens, parent)


def chain_keys(parent: int, tokens: bytes, block_tokens: int) -> array[int]:
    """One key for each full block of the packed `tokens`, which follow the block keyed `parent`."""
    size = block_tokens * TOKEN_BYTES
    ends = range(size, len(tokens) + 1, size)
    return array("Q", [parent := xxh3_64_intdigest(tokens[end - size : end], parent) for end in ends])


def shared_blocks(own: Sequence[int], keys: Sequence[int], depth: int) -> int:
    """How far `own` equals `keys[depth:]`. Keys are chained, so once they differ they go on differing."""
    length = min(len(own), len(keys) - depth)
    if own[length - 1] == keys[depth + length - 1]:
        return length
    return bisect_left(range(length), True, key=lambda at: own[at] != keys[depth + at])


class Prefix(Protocol):
    """A prompt, as far as routing needs to know it."""

    @property
    def token_count(self) -> int: ...

    @property
    def exact(self) -> bool:
        """If not, the tokens only identify the prompt, and the worker executes others."""

    def keys(self, block_tokens: int, lookahead_tokens: int = 0) -> Sequence[int]:
        """An unsigned 64-bit key for each full block. Equal keys imply equal prompts up to there.

        With `lookahead_tokens`, a key also covers so many tokens after its block, as a drafter's cache does.
        """


class TokenPrefix:
    """A prompt's ids."""

    __slots__ = ("_cache", "_ids", "_keys", "exact", "root", "token_count")

    def __init__(self, cache: KeyCache, root: int, ids: array[int], exact: bool) -> None:
        self.root = root
        self.token_count = len(ids)
        self.exact = exact
        self._cache = cache
        self._ids = ids
        self._keys: dict[tuple[int, int], array[int]] = {}

    def keys(self, block_tokens: int, lookahead_tokens: int = 0) -> array[int]:
        keys = self._keys.get((block_tokens, lookahead_tokens))
        if keys is None:
            root, tokens = self.root, memoryview(self._ids).cast("B")
            # Each key must also cover the lookahead, so the first tokens go into the root and the blocks
            # shift.
            if ahead_bytes := lookahead_tokens * TOKEN_BYTES:
                root, tokens = block_key(root, bytes(tokens[:ahead_bytes])), tokens[ahead_bytes:]
            keys = self._keys[block_tokens, lookahead_tokens] = self._cache._chain(root, tokens, block_tokens)
        return keys

    def head(self, token_count: int) -> TokenPrefix:
        head = TokenPrefix(self._cache, self.root, self._ids[:token_count], self.exact)
        head._keys = {
            (block_tokens, lookahead_tokens): keys[: max(token_count - lookahead_tokens, 0) // block_tokens]
            for (block_tokens, lookahead_tokens), keys in self._keys.items()
        }
        return head

    def ids_between(self, start: int, stop: int) -> array[int]:
        return self._ids[start:stop]

    def tokens_from(self, position: int) -> bytes:
        """The ids from there on, packed."""
        return self._ids[position:].tobytes()


class KeyCache:
    """Remembers keys for spans of about 2,048 tokens, so that a repeated span costs one hash, and not one for
    each block.

    Threads may share it: each step on the table is atomic, and a lost entry is only computed again.
    """

    def __init__(self, max_bytes: int = 24 << 20) -> None:
        self._max_spans = max_bytes // _SPAN_BYTES
        self._spans: OrderedDict[int, array[int]] = OrderedDict()

    def prefix(self, root: int, ids: array[int], *, exact: bool = True) -> TokenPrefix:
        return TokenPrefix(self, root, ids, exact)

    def _chain(self, parent: int, tokens: memoryview, block_tokens: int) -> array[int]:
        span_bytes = max(_SPAN_TOKENS // block_tokens, 1) * block_tokens * TOKEN_BYTES
        spanned_bytes = len(tokens) - len(tokens) % span_bytes
        keys = array("Q")
        for start in range(0, spanned_bytes, span_bytes):
            keys += self._span_keys(parent, tokens[start : start + span_bytes], block_tokens)
            parent = keys[-1]
        keys += chain_keys(parent, bytes(tokens[spanned_bytes:]), block_tokens)
        return keys

    def _span_keys(self, parent: int, span: memoryview, block_tokens: int) -> array[int]:
        digest = xxh3_64_intdigest(span, parent ^ block_tokens)
        keys = self._spans.pop(digest, None) or chain_keys(parent, bytes(span), block_tokens)
        self._spans[digest] = keys
        if len(self._spans) > self._max_spans:
            self._spans.popitem(last=False)
        return keys
