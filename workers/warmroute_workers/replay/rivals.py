"""Other routers' published placement rules, at their defaults, each with what its real version knows.

These are our readings of the rules, not their authors' code. All dispatch at once and break ties at
random. Where a real one works from scraped metrics, it gets them here with no delay.
"""

from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Container, Sequence
from random import Random
from typing import ClassVar, Protocol

from msgspec import Struct

from warmroute_workers.sim.block_pool import CacheEvent, Removed, Stored, TierRemoved, TierStored


class Gauges(Protocol):
    """What a worker's /metrics show."""

    @property
    def kv_usage(self) -> float: ...

    @property
    def waiting(self) -> Sequence[object]: ...


class FleetFacts(Struct):
    worker_count: int
    block_tokens: int
    capacity_blocks: int
    prefill_tokens_per_s: float
    gauges: Sequence[Gauges] = ()
    tier_blocks: int = 0

    @property
    def retained_blocks(self) -> int:
        """What an operator would give as the cache's size. A tier holds a copy of what the GPU does."""
        return max(self.capacity_blocks, self.tier_blocks)


class Placement(Struct):
    worker: int
    keys: Sequence[int]
    new_tokens: int  # not yet computed


class Rival:
    """Counts each worker's open requests, and the uncached tokens sent to it and not yet computed."""

    # Whether it needs KV events or metrics, and not just its own history.
    watches_workers: ClassVar[bool] = False

    def __init__(self, fleet: FleetFacts, seed: int) -> None:
        self._fleet = fleet
        self._random = Random(seed)
        self._workers = range(fleet.worker_count)
        self._open = [0] * fleet.worker_count
        self._queued_tokens = [0] * fleet.worker_count

    def place(self, keys: Sequence[int], prompt_tokens: int) -> Placement:
        block_tokens = self._fleet.block_tokens
        new_tokens = [prompt_tokens - int(blocks * block_tokens) for blocks in self._matches(keys)]
        scores = self._scores(keys, prompt_tokens, new_tokens)
        lowest = min(scores)
        worker = self._random.choice([worker for worker in self._workers if scores[worker] == lowest])
        self._open[worker] += 1
        self._queued_tokens[worker] += new_tokens[worker]
        self._placed(worker, keys)
        return Placement(worker, keys, new_tokens[worker])

    def first_token(self, placement: Placement) -> None:
        self._queued_tokens[placement.worker] -= placement.new_tokens
        placement.new_tokens = 0

    def finish(self, placement: Placement) -> None:
        self._open[placement.worker] -= 1

    def note_events(self, worker: int, events: list[CacheEvent]) -> None:
        pass

    def _matches(self, keys: Sequence[int]) -> Sequence[float]:
        return [0] * len(self._workers)

    def _scores(self, keys: Sequence[int], prompt_tokens: int, new_tokens: list[int]) -> Sequence[float]:
        """One for each worker; the lowest wins."""
        raise NotImplementedError

    def _placed(self, worker: int, keys: Sequence[int]) -> None:
        pass


class RoundRobin(Rival):
    _last = -1

    def _scores(self, keys: Sequence[int], prompt_tokens: int, new_tokens: list[int]) -> Sequence[float]:
        return [(worker - self._last - 1) % len(self._workers) for worker in self._workers]

    def _placed(self, worker: int, keys: Sequence[int]) -> None:
        self._last = worker


class LeastLoaded(Rival):
    def _scores(self, keys: Sequence[int], prompt_tokens: int, new_tokens: list[int]) -> Sequence[float]:
        return self._open


class SGLang(Rival):
    """The longest match in its history if that is over 30% of the prompt, unless loads are far apart."""

    def __init__(self, fleet: FleetFacts, seed: int) -> None:
        super().__init__(fleet, seed)
        self._sent: list[set[int]] = [set() for _ in self._workers]

    def _matches(self, keys: Sequence[int]) -> list[int]:
        return [_leading(keys, sent) for sent in self._sent]

    def _scores(self, keys: Sequence[int], prompt_tokens: int, new_tokens: list[int]) -> Sequence[float]:
        least, most, fewest_new = min(self._open), max(self._open), min(new_tokens)
        if (most - least > 64 and most > 1.5 * least) or fewest_new >= 0.7 * prompt_tokens:
            return self._open
        return [self._open[each] if new_tokens[each] == fewest_new else most + 1 for each in self._workers]

    def _placed(self, worker: int, keys: Sequence[int]) -> None:
        self._sent[worker].update(keys)


class AffinityGate(Rival):
    """llm-d's default: workers with 80% of the prompt, unless 18 s behind; then the least queued work."""

    def __init__(self, fleet: FleetFacts, seed: int) -> None:
        super().__init__(fleet, seed)
        self._sent: list[OrderedDict[int, None]] = [OrderedDict() for _ in self._workers]

    def _matches(self, keys: Sequence[int]) -> list[int]:
        return [_leading(keys, sent) for sent in self._sent]

    def _scores(self, keys: Sequence[int], prompt_tokens: int, new_tokens: list[int]) -> Sequence[float]:
        queued = self._queued_tokens
        scores: list[float] = [queued[worker] + new_tokens[worker] for worker in self._workers]
        # The share is of full blocks, so a prompt's last few tokens do not count against a worker.
        most_new = prompt_tokens - 0.8 * len(keys) * self._fleet.block_tokens
        warm = [queued[worker] for worker in self._workers if new_tokens[worker] <= most_new]
        cold = [queued[worker] for worker in self._workers if new_tokens[worker] > most_new]
        if not warm or not cold or min(warm) - min(cold) > 18 * self._fleet.prefill_tokens_per_s:
            return scores
        return [scores[each] if new_tokens[each] <= most_new else float("inf") for each in self._workers]

    def _placed(self, worker: int, keys: Sequence[int]) -> None:
        sent = self._sent[worker]
        for key in reversed(keys):
            sent[key] = None
            sent.move_to_end(key)
        while len(sent) > self._fleet.retained_blocks:
            sent.popitem(last=False)


class _EventFed(Rival):
    watches_workers = True
    tier_credit: ClassVar[float] = 1.0  # what a block in the CPU tier is worth, beside one on the GPU

    def __init__(self, fleet: FleetFacts, seed: int) -> None:
        super().__init__(fleet, seed)
        self._copies: list[Counter[int]] = [Counter() for _ in self._workers]
        self._tiers: list[set[int]] = [set() for _ in self._workers]

    def note_events(self, worker: int, events: list[CacheEvent]) -> None:
        for event in events:
            if isinstance(event, Stored):
                self._copies[worker].update(event.hashes)
            elif isinstance(event, Removed):
                _count_down(self._copies[worker], event.hashes)
            elif isinstance(event, TierStored):
                self._tiers[worker].update(event.hashes)
            elif isinstance(event, TierRemoved):
                self._tiers[worker].difference_update(event.hashes)

    def _matches(self, keys: Sequence[int]) -> Sequence[float]:
        on_gpu = [_leading(keys, copies) for copies in self._copies]
        return [
            blocks + self.tier_credit * _leading(keys[blocks:], tier) if tier else blocks
            for blocks, tier in zip(on_gpu, self._tiers, strict=True)
        ]


class Dynamo(_EventFed):
    """The blocks to prefill, queued ones included, plus the distinct blocks that would be active."""

    tier_credit = 0.75

    def __init__(self, fleet: FleetFacts, seed: int) -> None:
        super().__init__(fleet, seed)
        self._active: list[Counter[int]] = [Counter() for _ in self._workers]

    def finish(self, placement: Placement) -> None:
        super().finish(placement)
        _count_down(self._active[placement.worker], placement.keys)

    def _scores(self, keys: Sequence[int], prompt_tokens: int, new_tokens: list[int]) -> Sequence[float]:
        return [
            (queued + new) / self._fleet.block_tokens + len(active) + len(keys) - _leading(keys, active)
            for queued, new, active in zip(self._queued_tokens, new_tokens, self._active, strict=True)
        ]

    def _placed(self, worker: int, keys: Sequence[int]) -> None:
        self._active[worker].update(keys)


class LMetric(_EventFed):
    """Tokens to prefill times batch size. vllm-router's kv_aware policy is this rule too."""

    def _scores(self, keys: Sequence[int], prompt_tokens: int, new_tokens: list[int]) -> Sequence[float]:
        loads = zip(self._queued_tokens, new_tokens, self._open, strict=True)
        return [(queued + new) * (batch + 1) for queued, new, batch in loads]


class WeightedBlend(_EventFed):
    """llm-d's earlier default: prefix 3, queue 2, KV use 2, and 2 for taking turns at cold prompts."""

    tier_credit = 0.8

    def __init__(self, fleet: FleetFacts, seed: int) -> None:
        super().__init__(fleet, seed)
        self._cold_order = list(self._workers)  # the first has waited longest for a cold prompt
        self._is_cold = False

    def _scores(self, keys: Sequence[int], prompt_tokens: int, new_tokens: list[int]) -> Sequence[float]:
        waiting = [len(gauges.waiting) for gauges in self._fleet.gauges]
        spread = max(max(waiting) - min(waiting), 1)
        matchable_tokens = max(len(keys), 1) * self._fleet.block_tokens
        scores = [
            3 * (new - prompt_tokens) / matchable_tokens + 2 * queue / spread + 2 * gauges.kv_usage
            for new, queue, gauges in zip(new_tokens, waiting, self._fleet.gauges, strict=True)
        ]
        self._is_cold = min(new_tokens) == prompt_tokens
        if self._is_cold:
            for position, worker in enumerate(self._cold_order):
                scores[worker] += 2 * position / max(len(scores) - 1, 1)
        return scores

    def _placed(self, worker: int, keys: Sequence[int]) -> None:
        if self._is_cold:
            self._cold_order.remove(worker)
            self._cold_order.append(worker)


RIVALS: dict[str, type[Rival]] = {
    "round_robin": RoundRobin,
    "least_loaded": LeastLoaded,
    "sglang": SGLang,
    "dynamo": Dynamo,
    "lmetric": LMetric,
    "llmd_blend": WeightedBlend,
    "llmd_gate": AffinityGate,
}


def _leading(keys: Sequence[int], held: Container[int]) -> int:
    """How many leading keys are held. Blocks are evicted tail first, so a search can find the edge."""
    if not keys or keys[0] not in held:
        return 0
    if len(keys) == 1 or keys[1] not in held:
        return 1
    return bisect_left(keys, True, 2, key=lambda key: key not in held)


def _count_down(counts: Counter[int], keys: Sequence[int]) -> None:
    for key in keys:
        if (count := counts.pop(key)) > 1:
            counts[key] = count - 1
