"""Work done ahead: in a pause, a worker computes the prefix that a conversation's next turn will have.

    wants_forecast ──> foresee ──> next_pieces ──> end_piece ──> the real turn arrives, and ends
                                        ^──────────────┘

A *forecast* is such a prefix, on the target that ran the conversation. It is sent in *pieces*, each a longer
start of the prefix with a reply of one token, because an engine finishes a prompt that it has begun before
it starts a newcomer's, whatever their priority.

A piece is no part of its target's load, so no job waits for it or avoids its target. In return, it is sent
only to a target that has nothing else to compute.

A hybrid model can resume only at a checkpoint, and a prompt leaves one only at its end. So while a tool loop
runs, a forecast of one small piece keeps a checkpoint just past the place where the next user turn will part
from the loop. And a *primer* is a piece that a job sends before its own prompt: the start that it shares with
jobs that wait.
"""

from collections import OrderedDict, deque
from collections.abc import Container, Hashable, Iterable, Iterator
from typing import Any, Protocol, runtime_checkable

from msgspec import Struct

from warmroute.routing.cache.claim import Claim
from warmroute.routing.cache.keys import Prefix, shared_blocks
from warmroute.routing.estimates.lineage import Lineage, Span
from warmroute.routing.estimates.speeds import prefill_work
from warmroute.routing.job import Job
from warmroute.routing.lease import Cost, Lease
from warmroute.routing.target import STEP_TOKENS, Target

LEAST_TOKENS = 128  # to compute fewer saves less than the request for them costs
# A newcomer waits at most this long for a piece, unless the smallest takes longer. A step of fewer tokens is
# hardly quicker.
_PIECE_S = 0.1
_LEAST_PIECE_TOKENS = 512
# Each piece stalls the running replies, so none is sent while they hold the first share of a GPU's
# memory, or while prompts already take the second share of the fleet's time.
_BUSY_SHARE, _SPARE_SHARE = 0.3, 0.1
_FULL_SHARE = 0.9  # of a GPU's memory, which a prefix may fill together with the running requests
_LIVE_SHARE = 0.1  # it may evict tokens that are due back soon, up to this share of its own
_MOST_WAITING = 8  # forecasts for each target, since each keeps its ids in memory
_MOST_KEPT = 16_384
_KEPT_S = 3600.0  # a forecast that nobody has asked for by then was wasted
# A forecast costs its kind of client one credit, and earns `_REWARD` if it is used. So a kind keeps being
# served if a third come back. One without credit still gets a few, to find out whether it has changed.
_FIRST_CREDIT, _MOST_CREDIT, _REWARD, _CREDIT_PER_REFUSAL = 16.0, 64.0, 3.0, 1 / 32
_CHECKPOINT_COST = 1 / 16
# From 0.35, vLLM evicts a state first once its conversation is two requests further, so the first checkpoint
# is made after a loop's second request. It is renewed after every so many more, each time for one token.
_RENEWAL_STEPS = 4


@runtime_checkable
class DivisiblePrefix(Prefix, Protocol):
    def head(self, token_count: int) -> "DivisiblePrefix":
        """The prompt that consists of its first so many tokens."""


class Forecast(Struct, eq=False):
    client: Hashable
    target: Target
    prefix: DivisiblePrefix | None  # None once no more of it will be sent
    owner: Any
    made_at: float
    is_checkpoint: bool = False  # it is sent even if all is cached, which renews the checkpoint
    # The pieces that were sent reach from `start_tokens` to `end_tokens`.
    start_tokens: int = 0
    end_tokens: int = 0

    @property
    def sent_tokens(self) -> int:
        return self.end_tokens - self.start_tokens

    def stop(self) -> None:
        self.prefix = self.owner = None


class Piece(Struct, eq=False):
    """A request that the caller is to send. It is ended exactly once."""

    forecast: Forecast
    claim: Claim
    owner: Any  # as given with the forecast

    @property
    def target(self) -> Target:
        return self.forecast.target

    @property
    def prefix(self) -> Prefix:
        return self.claim.prefix


class WorkAhead:
    def __init__(self, lineage: Lineage) -> None:
        self.tokens = {"used": 0, "wasted": 0}
        self._lineage = lineage
        self._credit: dict[Hashable, float] = {}
        self._waiting: dict[Target, deque[Forecast]] = {}
        # By the first key that no earlier prompt had, at which a span of the lineage starts. Oldest first.
        self._unclaimed: OrderedDict[int, Forecast] = OrderedDict()

    @property
    def has_work(self) -> bool:
        return bool(self._waiting)

    def wants_forecast(self, client: Hashable) -> bool:
        """Whether to foresee the next turn of this kind of client. Ask once for each turn's last reply."""
        credit = self._credit.get(client, _FIRST_CREDIT)
        self._credit[client] = credit - 1 if credit >= 1 else credit + _CREDIT_PER_REFUSAL
        return credit >= 1

    def wants_checkpoint(self, client: Hashable, target: Target, loop_steps: int) -> bool:
        """The same for a reply that calls a tool, after so many others since the last user message."""
        if not (target.index.layout.is_hybrid and loop_steps % _RENEWAL_STEPS == 1):
            return False
        credit = self._credit.get(client, _FIRST_CREDIT)
        self._credit[client] = credit - _CHECKPOINT_COST * (credit >= 1)
        return credit >= 1

    def foresee(
        self, client: Hashable, prefix: DivisiblePrefix, target: Target, owner: Any, now: float
    ) -> None:
        forecast = Forecast(client, target, prefix, owner, now)
        if self._register(forecast, prefix):
            self._enqueue(forecast)
        else:
            self.refund(client)

    def refund(self, client: Hashable) -> None:
        """A forecast was wanted, but the real turn has come first."""
        self._reward(client, 1.0)

    def keep_checkpoint(
        self,
        client: Hashable,
        prefix: DivisiblePrefix,
        parting_tokens: int,
        target: Target,
        owner: Any,
        now: float,
    ) -> None:
        """`prefix` is the history so far as it will be rewritten, which is from `parting_tokens` on."""
        layout = target.index.layout
        position = parting_tokens - parting_tokens % layout.step_tokens + layout.step_tokens
        if position <= layout.reusable_tokens(prefix.token_count):
            head = _head_that_keeps(prefix, position, target)
            forecast = Forecast(client, target, head, owner, now, is_checkpoint=True)
            self._register(forecast, head)
            self._enqueue(forecast)

    def primer(self, job: Job, cost: Cost, waiting: Iterable[Job], now: float) -> Claim | None:
        """Claims the new start that a job shares with waiting ones, if they would compute it again."""
        prefix, target = job.prefix, cost.target
        if not target.index.layout.is_hybrid or cost.source is not None or not job.may_move:
            return None
        if not isinstance(prefix, DivisiblePrefix):
            return None
        index, step = target.index, target.index.layout.step_tokens
        keys = prefix.keys(step)
        others = [other for each in waiting if keys and each is not job and (other := each.prefix.keys(step))]
        position = step * max([shared_blocks(other, keys, 0) for other in others], default=0)
        hit = index.hit(prefix)
        # Where full attention has the start already, vLLM keeps a checkpoint at its end unasked.
        is_new = position - hit.tokens - hit.unserved_tokens >= STEP_TOKENS
        if not is_new or position >= index.layout.reusable_tokens(prefix.token_count):
            return None
        return index.dispatched(_head_that_keeps(prefix, position, target), now)

    def end_primer(self, lease: Lease, now: float, *, ran: bool, cached_tokens: int | None = None) -> None:
        """The lease's own prompt is sent next. Does nothing if it has no primer."""
        if (primer := lease.primer) is not None:
            lease.primer = None
            lease.target.index.settled(primer, now, ran=ran, cached_tokens=cached_tokens, output_tokens=1)
            if ran:
                lease.ahead_tokens = lease.predicted_cached_tokens - primer.hit.tokens
                self.tokens["used"] += lease.ahead_tokens

    def next_pieces(self, awaited: Container[Target], prefill_share: float, now: float) -> list[Piece]:
        """One piece for each target that can take one. Queued jobs wait for the `awaited` targets.

        `prefill_share` is the part of the fleet's time that goes to prompts.
        """
        pieces = []
        for target, waiting in list(self._waiting.items()):
            may_send = target not in awaited and _is_free(target, prefill_share, now)
            while waiting and (may_send or not target.available):
                if piece := self._next_piece(waiting[0], now):
                    pieces.append(piece)
                    break
                waiting.popleft().stop()
            if not waiting:
                del self._waiting[target]
        return pieces

    def end_piece(self, piece: Piece, now: float, *, ran: bool, cached_tokens: int | None = None) -> None:
        target, claim = piece.target, piece.claim
        target.ahead_tokens = 0
        target.index.settled(claim, now, ran=ran, cached_tokens=cached_tokens, output_tokens=1)
        if not ran:
            piece.forecast.end_tokens = max(claim.hit.tokens, piece.forecast.start_tokens)
        if not ran or (cached_tokens is not None and _has_lost(target, claim.hit.tokens, cached_tokens)):
            piece.forecast.stop()

    def note_arrival(self, tip: Span) -> None:
        """A client's prompt has come. What is left of its forecast, it computes itself."""
        for key in self._keys_on(tip):
            self._unclaimed[key].stop()

    def note_answer(self, tip: Span, cached_tokens: int) -> int:
        """Returns how many of an answered prompt's cached tokens were computed ahead for it."""
        ahead_tokens = 0
        for key in list(self._keys_on(tip)):
            forecast = self._unclaimed.pop(key)
            sent_tokens = forecast.sent_tokens
            used_tokens = min(max(cached_tokens - forecast.start_tokens, 0), sent_tokens)
            self._reward(forecast.client, _REWARD * used_tokens / sent_tokens if sent_tokens else 1.0)
            self.tokens["wasted"] += sent_tokens - used_tokens
            ahead_tokens += used_tokens
            if used_tokens:  # an earlier forecast gets no credit for what a later one computed
                cached_tokens = forecast.start_tokens
        self.tokens["used"] += ahead_tokens
        return ahead_tokens

    def expire(self, now: float) -> None:
        while self._unclaimed:
            key, oldest = next(iter(self._unclaimed.items()))
            if now - oldest.made_at < _KEPT_S and len(self._unclaimed) <= _MOST_KEPT:
                break
            self._unclaimed.pop(key).stop()
            self.tokens["wasted"] += oldest.sent_tokens

    def _keys_on(self, span: Span) -> Iterator[int]:
        while self._unclaimed and span.parent is not None:
            if span.keys[0] in self._unclaimed:
                yield span.keys[0]
            span = span.parent

    def _reward(self, client: Hashable, credit: float) -> None:
        self._credit[client] = min(self._credit[client] + credit, _MOST_CREDIT)

    def _register(self, forecast: Forecast, prefix: Prefix) -> bool:
        """Makes sure that its real turn is recognised. False if earlier prompts had all of its blocks."""
        lineage = self._lineage
        keys = prefix.keys(lineage.block_tokens)
        path = lineage.enter_foreseen(keys, forecast.made_at)
        lineage.leave(path.tip, forecast.made_at, turn_ended=True)
        known_blocks = path.known_tokens // lineage.block_tokens
        if known_blocks < len(keys):
            self._unclaimed[keys[known_blocks]] = forecast
        return known_blocks < len(keys)

    def _enqueue(self, forecast: Forecast) -> None:
        waiting = self._waiting.setdefault(forecast.target, deque())
        waiting.append(forecast)
        if len(waiting) > _MOST_WAITING:
            waiting.popleft().stop()

    def _next_piece(self, forecast: Forecast, now: float) -> Piece | None:
        """None if the forecast is complete, or is given up."""
        prefix, target = forecast.prefix, forecast.target
        if prefix is None or not target.available:
            return None
        layout, hit_tokens = target.index.layout, target.index.hit(prefix).tokens
        start, last = max(hit_tokens, forecast.end_tokens), layout.reusable_tokens(prefix.token_count)
        end = min(start + _piece_tokens(target, start), last)
        if forecast.is_checkpoint:
            is_worthwhile = last - end <= layout.boundary_tokens
            end = last
        else:
            is_worthwhile = last - start >= (1 if forecast.sent_tokens else LEAST_TOKENS)
        if not is_worthwhile or _has_lost(target, start, hit_tokens):
            return None
        if not self._has_memory(target, last, last - start, now):
            return None
        if not forecast.sent_tokens:
            forecast.start_tokens = start
            self._count_as_cached(prefix, target, now)
        forecast.end_tokens, head = end, _head_that_keeps(prefix, end, target)
        target.note_piece(head.token_count, end - start)
        piece = Piece(forecast, target.index.dispatched(head, now), forecast.owner)
        if end == last:
            forecast.stop()
        return piece

    def _has_memory(self, target: Target, tokens: int, new_tokens: int, now: float) -> bool:
        """Whether they fit beside the running requests, and evict no conversation that is due back."""
        memory = target.memory
        if memory.held_tokens + target.foreign_tokens + tokens > _FULL_SHARE * target.gpu_tokens:
            return False
        evicted_tokens = target.evicted_tokens(new_tokens)
        live_tokens = memory.wanted_part(evicted_tokens, self._lineage.resume_chance, now)
        return live_tokens <= _LIVE_SHARE * new_tokens

    def _count_as_cached(self, prefix: Prefix, target: Target, now: float) -> None:
        lineage = self._lineage
        tip = lineage.enter_foreseen(prefix.keys(lineage.block_tokens), now).tip
        target.memory.hold(tip, lineage.block_tokens, 0)
        target.memory.release(tip, 0, now, cached=True, turn_ended=True)
        lineage.leave(tip, now, turn_ended=True)


def _head_that_keeps(prefix: DivisiblePrefix, position: int, target: Target) -> DivisiblePrefix:
    """The shortest prompt that makes `position` a hit. A prompt's last token never is one."""
    return prefix.head(position + max(target.index.layout.lookahead_tokens, 1))


def _is_free(target: Target, prefill_share: float, now: float) -> bool:
    """Whether it computes no prompt, runs few replies, and would have a slot left for a newcomer."""
    is_computing = target.prefilling or target.ahead_tokens or target.foreign_waiting or target.backed_up
    if is_computing or target.memory.held_tokens + target.foreign_tokens > _BUSY_SHARE * target.gpu_tokens:
        return False
    has_slots = target.sequences + 1 < target.slots.limit(now)
    return not target.sequences or (has_slots and prefill_share < _SPARE_SHARE)


def _has_lost(target: Target, expected_tokens: int, cached_tokens: int) -> bool:
    """If earlier pieces are gone, the next would have to compute them all again in one go."""
    return expected_tokens - cached_tokens > max(2 * target.index.layout.boundary_tokens, _LEAST_PIECE_TOKENS)


def _piece_tokens(target: Target, start_tokens: int) -> int:
    step, sample = target.index.layout.step_tokens, _LEAST_PIECE_TOKENS
    token_work = (prefill_work(start_tokens, start_tokens + sample) - prefill_work(0, 0)) / sample
    tokens = max(int((_PIECE_S / target.prefill.unit_s - prefill_work(0, 0)) / token_work), sample)
    return max(tokens - tokens % step, step)
