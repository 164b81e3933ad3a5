"""When a job should go: now, or after waiting in the router where its turn and target can still change."""

from math import exp, inf

from warmroute.routing.estimates.memory import Chance
from warmroute.routing.lease import Cost, Demand
from warmroute.routing.target import STEP_TOKENS, Target

# docs/contributing.md says which of these values matter most in replay.

# A target gets its next prompt this long before its present ones should end. With less lead the worker
# idles between prompts. With more, the order of jobs is fixed earlier.
_LEAD_S = 0.1
# A job is held only if more than this share of its prompt is uncached. A lower share would hold turns that
# are nearly warm, and a higher one would let each turn evict the next.
_COLD_SHARE = 0.3
# A job is also held only if more than `_LIVE_SHARE` of what it would evict is wanted again soon, and prefill
# takes more than `_SPARE_SHARE` of the fleet's time. So a fleet with room to spare holds nothing.
_LIVE_SHARE = 0.1
_SPARE_SHARE = 0.1
# A paused conversation's memory is protected for this many times what a usual prompt takes to recompute.
# A larger factor makes others wait for clients that are slow to come back.
HORIZON_FACTOR = 10.0
# Seconds of hold for each second of the job's prefill, scaled by how far both shares above are exceeded.
_HOLD_FACTOR = 3000.0
# The longest hold is `_BASE_HOLD_S + _OVERLOAD_HOLD_S * overload**3`, where the overload is the waiting
# prompts' tokens over the fleet's GPU memory. Longer holds improve the mean latency, and worsen its tail.
_BASE_HOLD_S = 34.0
_OVERLOAD_HOLD_S = 32.0
# The overload is averaged over this long, so that one burst does not lengthen holds.
_HOLD_WINDOW_S = 60.0
# A new conversation has nobody waiting in the middle of a task, so it is held this many times as long.
_NEW_CONVERSATION_FACTOR = 1.1


class Hold:
    """The longest that a job waits to spare others' memory. It follows the load.

    Each job that is let in evicts about as much as it brings. The more tokens wait, the longer each
    must, or swapping conversations would take all of the fleet's time.
    """

    def __init__(self) -> None:
        self._overload = 0.0

    def note_queue(self, excess: float, elapsed_s: float) -> None:
        """`excess` is the waiting prompts' tokens, over the fleet's GPU memory."""
        self._overload += (excess - self._overload) * (1 - exp(-elapsed_s / _HOLD_WINDOW_S))

    def longest_s(self, demand: Demand) -> float:
        hold_s = _BASE_HOLD_S + _OVERLOAD_HOLD_S * self._overload**3
        return hold_s if demand.is_under_way else hold_s * _NEW_CONVERSATION_FACTOR


def is_open(target: Target, now: float) -> bool:
    """Whether the target would start on another prompt about at once."""
    if target.sequences >= target.slots.sure and target.sequences >= target.slots.limit(now):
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


def may_wait_there(demand: Demand, cost: Cost, now: float) -> bool:
    """Whether the job should join the worker's own queue, because no slot would ever look free from here.

    That happens when each freed slot is taken at once: by jobs of a lower class that were sent at their
    longest wait, by another replica's jobs, or by the waiting choices of a request with a large `n`.
    """
    job, target = demand.job, cost.target
    slots = target.slots
    passes_choices = job.priority < slots.last_priority and target.sequences > (slots.told or inf)
    if not (target.overflow or target.peer_inflight or passes_choices) or cost.first_leg is not None:
        return False
    if any(priority <= job.priority for priority in target.overflow):
        return False
    if target.incoming and target.awaited_s(job, now) is not None:
        return False
    return bool(target.overflow) or not target.has_slot(job, now)


def _fits(demand: Demand, target: Target, now: float) -> bool:
    job = demand.job
    # Sent before the KV that it counts on has come, it would compute that itself.
    if target.incoming and target.awaited_s(job, now) is not None:
        return False
    return target.has_slot(job, now) and not target.shortfall_tokens(demand)


def patience_s(demand: Demand, cost: Cost, resume_chance: Chance, prefill_share: float, now: float) -> float:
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
    new_tokens += cost.target.checkpoint_tokens(demand, 0)
    evicted = cost.target.evicted_tokens(new_tokens)
    live_tokens = cost.target.memory.wanted_part(evicted, resume_chance, now, demand.prefix_path.tip)
    live_share = live_tokens / new_tokens
    return _HOLD_FACTOR * cost.prefill_s * (live_share - _LIVE_SHARE) * (prefill_share - _SPARE_SHARE)
