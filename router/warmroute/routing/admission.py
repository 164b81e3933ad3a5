"""When a job should go: now, or after waiting in the router where its turn and target can still change."""

from math import exp

from warmroute.routing.estimates.pauses import Pauses
from warmroute.routing.lease import Cost, Demand
from warmroute.routing.target import STEP_TOKENS, Target

# A target gets its next prompt this long before it is expected to run dry.
_LEAD_S = 0.1
# Cold work is held back only if at least this share of what it would evict is wanted again soon.
_LIVE_SHARE = 0.1
_SPARE_SHARE = 0.05
# Memory is kept through a pause of up to this many times what a usual prompt takes to recompute.
HORIZON_FACTOR = 10.0
# A job waits for memory up to this many times as long as its victims would take to recompute.
_PATIENCE = 3000.0
_COLD_SHARE = 0.2
_HOLD_S = 25.0
_LEAST_HOLD_S = 34.0
_HOLD_WINDOW_S = 60.0
_NEW_FACTOR = 1.1


class Hold:
    """The longest that a job waits to spare others' memory. It follows the load.

    Each job that is let in evicts about as much as it brings. A hold in proportion to the tokens that wait
    lets them in at a steady rate, so that swapping conversations takes a bounded share of the fleet's time.
    """

    def __init__(self) -> None:
        self._excess = 0.0

    def note_queue(self, excess: float, elapsed_s: float) -> None:
        """`excess` is the waiting prompts' tokens, over the fleet's GPU memory."""
        self._excess += (excess - self._excess) * (1 - exp(-elapsed_s / _HOLD_WINDOW_S))

    def longest_s(self, demand: Demand) -> float:
        hold_s = _LEAST_HOLD_S + _HOLD_S * self._excess**3
        return hold_s if demand.is_under_way else hold_s * _NEW_FACTOR


def is_open(target: Target, now: float) -> bool:
    """Whether the target would start on another prompt about at once."""
    if target.sequences >= target.slots.limit(now):
        return False
    if not target.prefilling:
        return True
    if target.backed_up and target.prefilling >= max(target.sequences // 8, 2):
        return False
    return target.prefill_backlog_tokens < STEP_TOKENS or target.backlog_s(now) < _LEAD_S


def has_room(demand: Demand, target: Target, now: float) -> bool:
    return not target.sequences or (is_open(target, now) and _fits(demand, target, now))


def can_go(demand: Demand, cost: Cost, now: float) -> bool:
    """Whether every target of the plan has room."""
    if cost.first_leg is None:
        return has_room(demand, cost.target, now)
    return has_room(demand, cost.first_leg.target, now) and (
        not cost.target.sequences or _fits(demand, cost.target, now)
    )


def _fits(demand: Demand, target: Target, now: float) -> bool:
    job = demand.job
    # Sent before the KV that it counts on has come, it would compute that itself.
    if target.incoming and target.awaited_s(job, now) is not None:
        return False
    return target.has_slot(job, now) and not target.shortfall_tokens(demand)


def patience_s(
    demand: Demand,
    cost: Cost,
    pauses: Pauses,
    prefill_share: float,
    now: float,
    turn_pauses: Pauses | None = None,
) -> float:
    """How long the job should wait rather than evict paused conversations.

    `prefill_share` is the part of the fleet's time that goes to prompts. While it is small, recomputing
    an evicted conversation delays nobody much, and costs less than waiting would.
    """
    if demand.job.is_retry or not demand.job.priority:
        return 0.0
    prompt_tokens = demand.job.prefix.token_count
    new_tokens = prompt_tokens - cost.cached_tokens
    if prefill_share <= _SPARE_SHARE or new_tokens <= _COLD_SHARE * prompt_tokens:
        return 0.0
    evicted = cost.target.evicted_tokens(new_tokens)
    turn_chance = turn_pauses.resume_chance if turn_pauses else None
    live_tokens = cost.target.memory.wanted_part(
        evicted, pauses.resume_chance, now, demand.visit.tip, turn_chance
    )
    live_share = live_tokens / new_tokens
    return _PATIENCE * cost.prefill_s * (live_share - _LIVE_SHARE) * (prefill_share - _SPARE_SHARE)
