"""When a job should go: now, or after waiting in the router where its turn and target can still change."""

from warmroute.routing.estimates.pauses import Pauses
from warmroute.routing.lease import Cost, Demand
from warmroute.routing.target import Target

# An engine computes fewer prompt tokens than this in one step, so there is no order to choose among them.
_STEP_TOKENS = 4096
# A target gets its next prompt this long before it is expected to run dry.
_LEAD_S = 0.1
# Cold work is held back only if at least this share of what it would evict is wanted again soon.
_LIVE_SHARE = 0.25
_SPARE_SHARE = 0.05
# Memory is kept through a pause of up to this many times what a usual prompt takes to recompute.
HORIZON_FACTOR = 10.0
# A job waits for memory up to this many times as long as its victims would take to recompute.
_PATIENCE = 3000.0
_COLD_SHARE = 0.35


def is_open(target: Target, now: float) -> bool:
    """Whether the target would start on another prompt about at once."""
    if not target.prefilling:
        return True
    if target.backed_up and target.prefilling >= max(target.sequences // 8, 2):
        return False
    return target.prefill_backlog_tokens < _STEP_TOKENS or target.backlog_s(now) < _LEAD_S


def has_room(demand: Demand, target: Target, now: float) -> bool:
    return not target.sequences or (is_open(target, now) and not target.shortfall_tokens(demand))


def patience_s(demand: Demand, cost: Cost, pauses: Pauses, prefill_share: float, now: float) -> float:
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
    live_share = (
        cost.target.memory.wanted_part(evicted, pauses.resume_chance, now, demand.visit.tip) / new_tokens
    )
    return _PATIENCE * cost.prefill_s * (live_share - _LIVE_SHARE) * (prefill_share - _SPARE_SHARE)
