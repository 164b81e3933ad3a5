"""When a job should go: now, or after waiting in the router where its turn and target can still change."""

from warmroute.routing.cost import memory_shortfall
from warmroute.routing.job import Cost, Demand
from warmroute.routing.target import Target

# An engine computes fewer prompt tokens than this in one step, so there is no order to choose among them.
_STEP_TOKENS = 4096
# A target gets its next prompt this long before it is expected to run dry.
_LEAD_S = 0.1
# Cold work is held back only if at least this share of what it would evict is wanted again soon.
_WANTED_SHARE = 0.5
# A job waits for memory up to this many times as long as its victims would take to recompute.
_PATIENCE = 20.0
_COLD_SHARE = 0.5


def is_open(target: Target, now: float) -> bool:
    """Whether the target would start on another prompt about at once."""
    if not target.prefilling:
        return True
    if target.backed_up and target.prefilling >= max(target.sequences // 8, 2):
        return False
    return target.prefill_backlog_tokens < _STEP_TOKENS or target.backlog_s(now) < _LEAD_S


def has_room(demand: Demand, target: Target, now: float) -> bool:
    return not target.sequences or (is_open(target, now) and not memory_shortfall(demand, target))


def patience_s(demand: Demand, cost: Cost, wanted_tokens: float) -> float:
    """How long the job should wait rather than evict `wanted_tokens` of paused conversations."""
    prompt_tokens = demand.job.prefix.token_count
    new_tokens = prompt_tokens - cost.cached_tokens
    if new_tokens < _COLD_SHARE * prompt_tokens or not demand.job.priority:
        return 0.0
    excess = (wanted_tokens / new_tokens - _WANTED_SHARE) / (1 - _WANTED_SHARE)
    return _PATIENCE * cost.prefill_s * excess
