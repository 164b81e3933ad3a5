"""Why a prompt's uncached tokens were uncached.

Earlier prompts are remembered as block keys, four bits of each token id and digests. No text is kept.
"""

from __future__ import annotations

import enum
import weakref
from array import array
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile
from operator import eq

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from warmroute.request import JsonObject
from warmroute.routing.cache.keys import TOKEN_BYTES, TokenPrefix, shared_blocks
from warmroute.routing.lease import Lease
from warmroute.routing.target import Target

_TAIL_TOKENS = 12  # a prompt's generation prompt, which the next turn may write differently
_OPENING_TOKENS = 32  # two conversations may start alike for this long
_TURNS_LOOKED_BACK = 3
_FINGERPRINT_CHARS = 256
_MAX_TURNS = 32_768
_MAX_INSTRUCTIONS = 16  # messages
_INSTRUCTING_ROLES = ("system", "developer")
_TRAIL_OVERHEAD_BYTES = 400
# Maps the low byte of a token id to its mark: four bits that tell most ids apart, and reveal no text.
_MARK_OF_BYTE = bytes(byte * 167 % 251 % 16 for byte in range(256))


class Cause(enum.StrEnum):
    NEW = "new"
    EVICTED = "evicted"  # from the device, by a worker without a CPU tier
    BUSY = "busy"  # another worker had it, and cost more all the same
    CHANGED = "changed"  # the client, or the template, changed earlier content
    TIER_EVICTED = "tier_evicted"  # from the CPU tier too
    LOST = "lost"  # the worker that had it was reset, restarted or drained, or is down
    MOVE_FAILED = "move_failed"  # it was to come from disk or from another worker, and did not
    CHECKPOINT = "checkpoint"  # full attention had it, and another cache group could not resume there


class Miss(Struct):
    tokens: dict[str, int]  # by cause, without zeros; they add up to the uncached tokens
    diverged_at_message: int | None = None


class _Home(Struct, gc=False):
    """Where a prompt ran."""

    target: weakref.ref[Target]
    reset_count: int

    def cause_of_miss(self) -> Cause:
        target = self.target()
        if target is None or not target.available:
            return Cause.LOST
        if target.index.reset_count != self.reset_count or target.index.has_spare_room:
            return Cause.LOST  # vLLM announces a reset late, and a cache with spare room cannot have evicted
        return Cause.TIER_EVICTED if target.index.has_cpu_tier else Cause.EVICTED


class _Trail(Struct, gc=False):
    """The blocks that one conversation added to earlier prompts. It is found by the key of the first."""

    keys: array[int]
    marks: bytearray  # four bits of each token id, to find where in a block two prompts part
    message_count: int  # of the prompt that ends it
    home: _Home | None = None


class Sighting(Struct):
    """How a prompt compared with earlier ones when it arrived."""

    prefix: TokenPrefix
    seen_tokens: int  # what would be cached if nothing were ever evicted
    parted_at: int  # its first token that no earlier prompt had
    previous_tokens: int = 0  # the length of a known turn of this conversation, which it fails to extend
    # If it parts from an earlier prompt halfway: the positions of its first user message and its last reply.
    history: tuple[int, int] | None = None
    # The number of its opening system messages, if they end like an earlier prompt's but differ before that.
    varied_instructions: int = 0
    former_home: _Home | None = None  # of the earlier prompt that it has most in common with
    home: _Home | None = None
    own_trail: _Trail | None = None
    moving_tokens: int = 0  # the hit that a read from disk, a pull or a hand-over was to give
    full_attention_tokens: int = 0  # how far a hit would have gone if no checkpoint were needed

    @property
    def may_have_changed(self) -> bool:
        """Whether earlier content may differ from what was sent before."""
        return bool(self.previous_tokens or self.history or self.varied_instructions)

    def note_placement(self, lease: Lease) -> None:
        """Call it for each worker that the prompt is sent to."""
        self.home = _Home(weakref.ref(lease.target), lease.target.index.reset_count)
        if self.own_trail:
            self.own_trail.home = self.home
        hits = [lease.claim.hit]
        former = self.former_home.target() if self.former_home else None
        if former and former is not lease.target and former.available and former.index.layout.is_hybrid:
            hits.append(former.index.hit(self.prefix))
        self.full_attention_tokens = max(
            (hit.tokens + hit.unserved_tokens for hit in hits if hit.unserved_tokens), default=0
        )
        if lease.plan or lease.claim.hit.disk_tokens:  # a load from the CPU tier fails only by eviction
            self.moving_tokens = lease.predicted_cached_tokens

    def explain(
        self, lease: Lease, prompt_tokens: int, cached_tokens: int, message_starts: list[int]
    ) -> Miss:
        """`message_starts`, the token at which each message starts, is needed only if `may_have_changed`."""
        covered = min(cached_tokens, prompt_tokens)
        gone = self.former_home.cause_of_miss() if self.former_home else Cause.EVICTED
        if self.home:  # a reset that was announced meanwhile came before this prompt
            self.home.reset_count = lease.target.index.reset_count
        # For each cause, the position up to which it explains the miss. Earlier causes take their tokens
        # first.
        reach = {Cause.MOVE_FAILED: self.moving_tokens, Cause.BUSY: covered}
        reach |= {Cause.CHECKPOINT: self.full_attention_tokens, gone: self.seen_tokens}
        if lease.best_cached_tokens > lease.predicted_cached_tokens:
            reach[Cause.BUSY] = lease.best_cached_tokens
        if not self.prefix.exact and cached_tokens > 0.9 * self.seen_tokens:
            reach[gone] = covered  # the worker counts other tokens than ours
        reach[Cause.CHANGED], message = self._change(max(covered, *reach.values()), message_starts)
        reach[Cause.NEW] = prompt_tokens
        tokens = {}
        for cause, end in reach.items():
            if (count := min(end, prompt_tokens) - covered) > 0:
                tokens[cause.value] = count
                covered += count
        return Miss(tokens, message if Cause.CHANGED in tokens else None)

    def _change(self, explained: int, starts: list[int]) -> tuple[int, int | None]:
        """How far the prompt would have been cached but for a change, and the message that has it."""
        message = max(bisect_right(starts, self.parted_at) - 1, 0)
        if self.previous_tokens > explained:
            return self.previous_tokens, message
        # A hit beyond the point where the prompts part shows that nothing changed: the previous turn went
        # through another replica, so we never saw it.
        if explained > self.parted_at:
            return 0, None
        if message < self.varied_instructions:
            return starts[self.varied_instructions], message
        if self.history:
            first_user, last_reply = self.history
            own_from = min(starts[first_user] + _OPENING_TOKENS, starts[first_user + 1])
            if own_from <= self.parted_at < starts[last_reply]:
                return starts[last_reply], message
        return 0, None


class MissAnalyst:
    """One model's recent prompts, bounded in bytes."""

    def __init__(self, max_bytes: int = 48 << 20) -> None:
        self._free_bytes = max_bytes
        self._block_tokens = 0
        self._trails: OrderedDict[int, _Trail] = OrderedDict()
        self._turn_tokens: OrderedDict[int, int] = OrderedDict()  # by the fingerprint of a turn's ending
        # A digest of each system prompt, by the digest of its last characters.
        self._instructions: OrderedDict[int, int] = OrderedDict()

    def observe(self, lease: Lease, messages: Sequence[JsonObject] = ()) -> Sighting:
        """Call it once for each prompt, when it is first placed."""
        prefix = lease.job.prefix
        assert isinstance(prefix, TokenPrefix)
        size = self._block_tokens = self._block_tokens or lease.target.index.block_tokens
        keys = prefix.keys(size)
        depth, trail, offset = self._follow(keys)
        marks = prefix.tokens_from(depth * size)[::TOKEN_BYTES].translate(_MARK_OF_BYTE)
        known_marks = trail.marks[offset * size : (offset + 1) * size + _TAIL_TOKENS] if trail else b""
        alike = sum(takewhile(bool, map(eq, marks[:size], known_marks)))
        layout, parted_at = lease.target.index.layout, depth * size + alike
        hittable_tokens = min(
            depth * size,
            max(parted_at - layout.lookahead_tokens, 0),
            layout.reusable_tokens(prefix.token_count),
        )
        sighting = Sighting(prefix, hittable_tokens - hittable_tokens % layout.step_tokens, parted_at)
        if messages:
            leaves_halfway = len(known_marks) - alike > _TAIL_TOKENS
            extended_count = trail.message_count if trail and not leaves_halfway else 0
            self._compare_turns(sighting, messages, extended_count, leaves_halfway)
            if not extended_count:
                self._compare_instructions(sighting, messages)
        sighting.former_home = trail.home if trail else None
        sighting.own_trail = self._remember(keys[depth:], marks, trail, offset, len(messages))
        return sighting

    def _follow(self, keys: Sequence[int]) -> tuple[int, _Trail | None, int]:
        """How many blocks are known, the trail that has the last of them, and how many of them it has."""
        depth, offset, path = 0, 0, []
        while depth < len(keys) and (trail := self._trails.get(keys[depth])):
            path.append(keys[depth])
            offset = shared_blocks(trail.keys, keys, depth)
            depth += offset
        for key in reversed(path):
            self._trails.move_to_end(key)
        return depth, self._trails[path[-1]] if path else None, offset

    def _compare_turns(
        self, sighting: Sighting, messages: Sequence[JsonObject], extended_count: int, leaves_halfway: bool
    ) -> None:
        root, count = sighting.prefix.root, len(messages)
        ending = _fingerprint(root, messages, count)
        replies = _last_replies(messages)  # an earlier turn's prompt ended before each of them
        if replies and extended_count not in (count, replies[0]):
            endings = [ending, *(_fingerprint(root, messages, reply) for reply in replies)]
            previous_tokens = next(filter(None, map(self._turn_tokens.get, endings)), 0)
            if previous_tokens > sighting.parted_at + _TAIL_TOKENS:
                sighting.previous_tokens = previous_tokens
            first_user = next((at for at, each in enumerate(messages) if each.get("role") == "user"), count)
            if leaves_halfway and first_user < replies[0]:
                sighting.history = first_user, replies[0]
        self._turn_tokens.pop(ending, None)
        self._turn_tokens[ending] = sighting.prefix.token_count
        if len(self._turn_tokens) > _MAX_TURNS:
            self._turn_tokens.popitem(last=False)

    def _compare_instructions(self, sighting: Sighting, messages: Sequence[JsonObject]) -> None:
        """Finds a clock or a name in a long system prompt, even if no conversation has a second turn."""
        opening = messages[: min(len(messages) - 1, _MAX_INSTRUCTIONS)]
        instructions = list(takewhile(lambda each: each.get("role") in _INSTRUCTING_ROLES, opening))
        text = "\0".join([text for message in instructions for text in _texts(message)])
        if len(text) < 2 * _FINGERPRINT_CHARS:
            return
        ending, whole = (_digest(part, sighting.prefix.root) for part in (text[-_FINGERPRINT_CHARS:], text))
        if self._instructions.pop(ending, whole) != whole:
            sighting.varied_instructions = len(instructions)
        self._instructions[ending] = whole
        if len(self._instructions) > _MAX_TURNS:
            self._instructions.popitem(last=False)

    def _remember(
        self, new_keys: array[int], marks: bytes, trail: _Trail | None, offset: int, message_count: int
    ) -> _Trail | None:
        """Returns the trail that the prompt ends, if it ends one."""
        if trail and offset == len(trail.keys):
            self._free_bytes += _size(trail)
            trail.keys += new_keys
            trail.marks[offset * self._block_tokens :] = marks
            trail.message_count = message_count
        elif new_keys:
            trail = self._trails[new_keys[0]] = _Trail(new_keys, bytearray(marks), message_count)
        else:
            return None
        self._free_bytes -= _size(trail)
        while self._free_bytes < 0:
            self._free_bytes += _size(self._trails.popitem(last=False)[1])
        return trail


def _size(trail: _Trail) -> int:
    return _TRAIL_OVERHEAD_BYTES + len(trail.marks) + len(trail.keys) * trail.keys.itemsize


def _last_replies(messages: Sequence[JsonObject]) -> list[int]:
    replies: list[int] = []
    for at in range(len(messages) - 1, 0, -1):
        if messages[at].get("role") == "assistant":
            replies.append(at)
            if len(replies) == _TURNS_LOOKED_BACK:
                break
    return replies


def _fingerprint(root: int, messages: Sequence[JsonObject], count: int) -> int:
    """Identifies a turn by the last two of its `count` messages, whatever has changed before them."""
    words = []
    for message in messages[max(count - 2, 0) : count]:
        if message.get("role") not in _INSTRUCTING_ROLES:
            words += [text[-_FINGERPRINT_CHARS:] for text in _texts(message)]
            words.append(str(message.get("tool_call_id")))
    return _digest("\0".join(words), root)


def _texts(message: JsonObject) -> list[str]:
    content = message.get("content")
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    return [text for text in texts if isinstance(text, str)]


def _digest(text: str, root: int) -> int:
    return xxh3_64_intdigest(text.encode(errors="replace"), root)
