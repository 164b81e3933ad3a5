"""In a large fleet, the few targets worth a full cost: the warmest, the least busy and the emptiest."""

from collections.abc import Sequence
from operator import attrgetter

from warmroute.routing.lease import Demand
from warmroute.routing.target import Target

_SMALL_FLEET = 8  # up to this size, a shortlist would hold about every target
# How many of each kind are costed. More finds the best target more surely, and costs CPU for each request.
_WARMEST_COUNT = 3
_LEAST_BUSY_COUNT = 4
_EMPTIEST_COUNT = 2
_oldest_freed_at = attrgetter("memory.oldest_freed_at")


def shortlist(demand: Demand, targets: Sequence[Target], ahead_s: dict[Target, float]) -> Sequence[Target]:
    if len(targets) <= _SMALL_FLEET:
        return targets
    by_load = _by_load(targets, ahead_s)
    chosen = _warm(demand, by_load) + by_load[:_LEAST_BUSY_COUNT]
    chosen += sorted(by_load[_LEAST_BUSY_COUNT : len(by_load) // 2], key=_oldest_freed_at)[:_EMPTIEST_COUNT]
    return list(dict.fromkeys(chosen))


def _by_load(targets: Sequence[Target], ahead_s: dict[Target, float]) -> list[Target]:
    """Sorts the targets by their work in tokens. Of equals, the one that last got a new conversation comes
    last.
    """

    def load(target: Target) -> float:
        requests = target.sequences + target.foreign_requests
        return target.prefill_work + target.context_tokens / 8 + 512 * requests + 1e-9 * target.placed_at

    ranked = sorted(targets, key=load)
    if ahead_s:
        ranked.sort(key=lambda target: ahead_s.get(target, 0.0))
    return ranked


def _warm(demand: Demand, targets: list[Target]) -> list[Target]:
    """Those that ran the deepest parts of this prompt, and any whose index knows more than our history."""
    warm: list[Target] = []
    span = demand.prefix_path.tip
    while span.parent is not None and len(warm) < _WARMEST_COUNT:
        if copies := span.copies:
            warm += [target for target in targets if target.memory in copies and target not in warm]
        span = span.parent
    return warm[:_WARMEST_COUNT] + _beyond_history(demand, targets)


def _beyond_history(demand: Demand, targets: list[Target]) -> list[Target]:
    """Asks the indexes that hold more than we sent: after a restart, or beside other traffic."""
    prefix, known_tokens = demand.job.prefix, demand.prefix_path.known_tokens
    cached = {target: target.index.cached_tokens(prefix) for target in targets if target.has_unknown_blocks}
    warmer = [target for target, tokens in cached.items() if tokens > known_tokens]
    return sorted(warmer, key=cached.__getitem__, reverse=True)[:_WARMEST_COUNT]
