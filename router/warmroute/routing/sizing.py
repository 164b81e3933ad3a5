"""How many workers the traffic needs, and what it would cost to lose one."""

from collections.abc import Sequence
from math import ceil, exp
from statistics import fmean

from warmroute.routing.estimates.lineage import Lineage
from warmroute.routing.estimates.memory import Chance, KvMemory
from warmroute.routing.estimates.speeds import DECODE_DOUBLING_TOKENS, FleetSpeeds, prefill_work
from warmroute.routing.lease import Demand
from warmroute.routing.target import Target

# How full a fleet of the wanted size is. The rest takes bursts, and growth while a new worker starts.
_MEMORY_FILL = 0.75
_COMPUTE_FILL = 0.7
# Demand is averaged over this long, and a queue should clear in this time. A shorter window would follow
# bursts, and a longer one would scale up late.
_WINDOW_S = 60.0
# Cached tokens that no conversation is expected back for still count this much.
_STALE_WORTH = 0.05


class Sizing:
    def __init__(self, lineage: Lineage, speeds: FleetSpeeds) -> None:
        self._lineage = lineage
        self._speeds = speeds
        self._attending_targets = 0.0

    def note_load(self, targets: Sequence[Target], elapsed_s: float) -> None:
        """Averages the time spent on attention, the only part of decoding that more workers would share."""
        attending = sum(
            [each.context_tokens / (each.context_tokens + DECODE_DOUBLING_TOKENS) for each in targets]
        )
        self._attending_targets += (attending - self._attending_targets) * (1 - exp(-elapsed_s / _WINDOW_S))

    def wanted_workers(self, targets: Sequence[Target], waiting: Sequence[Demand], now: float) -> int:
        """The most that memory, compute or slots ask for, and at least one."""
        if not targets:
            return 1
        needs = (
            self._for_memory(targets, waiting, now) / _MEMORY_FILL,
            self._for_compute(targets, waiting, now) / _COMPUTE_FILL,
            _for_running(targets, waiting),
        )
        ranks = len(targets) / len({target.worker for target in targets})
        return max(ceil(max(needs) / ranks), 1)

    def loss_cost_s(self, target: Target, now: float) -> float:
        """The seconds of prefill that would be repeated if this target's cache were lost."""
        memory, index = target.memory, target.index
        wanted_tokens = _live_tokens(memory, self._lineage.return_chance, now)
        cached_tokens = max(index.gpu_tokens, index.cpu_tier_tokens)
        tokens = wanted_tokens + _STALE_WORTH * max(cached_tokens - wanted_tokens, 0)
        usual_tokens = max(int(self._speeds.prompt_tokens), 1000)
        return tokens * prefill_work(0, usual_tokens) / usual_tokens * self._speeds.prefill.unit_s

    def _for_memory(self, targets: Sequence[Target], waiting: Sequence[Demand], now: float) -> float:
        """Live conversations: those that run, those that wait, and those expected back soon."""
        tokens = sum(_live_tokens(target.memory, self._lineage.resume_chance, now) for target in targets)
        tokens += sum(
            each.job.prefix.token_count - each.choice.cached_tokens for each in waiting if each.choice
        )
        return tokens / fmean(target.memory.capacity_tokens for target in targets)

    def _for_compute(self, targets: Sequence[Target], waiting: Sequence[Demand], now: float) -> float:
        prefilling = self._speeds.prefilling_targets(now)
        decoding_share = max(1 - prefilling / len(targets), 0.0)
        queued_s = sum(each.choice.prefill_s for each in waiting if each.choice)
        return prefilling + self._attending_targets * decoding_share + queued_s / _WINDOW_S


def _live_tokens(memory: KvMemory, chance: Chance, now: float) -> float:
    return memory.held_tokens + memory.wanted_part(memory.idle_tokens, chance, now)


def _for_running(targets: Sequence[Target], waiting: Sequence[Demand]) -> float:
    """To run all open requests at once, each needs its place on a GPU, and a slot."""
    tokens = sum(each.memory.held_tokens for each in targets) + sum(
        each.job.prefix.token_count for each in waiting
    )
    need = tokens / fmean(target.gpu_tokens for target in targets)
    slots = [target.slots.told for target in targets if target.slots.told]
    sequences = sum(target.sequences for target in targets) + len(waiting)
    return max(need, sequences / fmean(slots)) if slots else need
