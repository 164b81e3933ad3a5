"""Where a job should go: the seconds that it would cost, itself and others, on each target.

docs/routing.md explains the terms, and docs/contributing.md says which weights matter most in replay.
"""

from collections.abc import Callable, Sequence
from random import Random

from warmroute.routing.cache.claim import Hit
from warmroute.routing.estimates.lineage import Lineage
from warmroute.routing.estimates.speeds import DECODE_DOUBLING_TOKENS, FleetSpeeds, prefill_work
from warmroute.routing.estimates.transfers import TransferSpeeds
from warmroute.routing.lease import Cost, Demand
from warmroute.routing.moves import Lender, can_pull
from warmroute.routing.target import Target

# Seconds charged for each running request that a second of prefill stalls. It is far below 1, because the
# prefill stalls some worker wherever it runs. A higher weight avoids busy workers, and loses cache hits.
_STALL_WEIGHT = 0.05
# The share of a reply's expected time that counts. A higher one evens out batches, and delays first tokens.
_DECODE_WEIGHT = 0.15
# The share of a new conversation's prefill that is charged for a full target, and for each conversation
# that has just begun there. A higher one spreads conversations more evenly, and copies their shared starts.
_CROWDING_WEIGHT = 0.1
# A pulled conversation leaves a copy behind, which pushes paused ones out of the tier. So each second of the
# pull is charged this many times more, and once more for each running request that their prefill will stall.
# With a lower weight, a full fleet moves conversations for each small gap between its queues.
_PULL_WEIGHT = 2.0
# A conversation leaves the target that has its cache only to gain at least this much. This margin and the
# next guard against rough estimates, and were not tuned.
_MOVE_S = 0.1
# If the target that has its cache is idle, a conversation leaves only for one this many times cheaper.
_IDLE_HOME_FACTOR = 4.0
# A pull that would save less than this is not worth the risk that its source fails.
_LEAST_PULL_GAIN_S = 0.005


class CostModel:
    def __init__(
        self, lineage: Lineage, speeds: FleetSpeeds, random: Random, transfers: TransferSpeeds
    ) -> None:
        self._transfers = transfers
        self._lineage = lineage
        self._speeds = speeds
        self._random = random.random
        self._placements = 0
        self.target_count = 1

    def costs(
        self,
        demand: Demand,
        targets: Sequence[Target],
        now: float,
        find_lender: Callable[[Sequence[Target], Sequence[Hit]], Lender | None] | None = None,
    ) -> list[Cost]:
        """On each target, the cheapest plan of one leg."""
        job = demand.job
        prefix = job.prefix
        prompt_tokens = prefix.token_count
        hits = [target.index.hit(prefix) for target in targets]
        lender = find_lender(targets, hits) if find_lender else None
        reaches = [hit.gpu_tokens + hit.cpu_tokens + hit.disk_tokens for hit in hits]
        best_cached = max(reaches)
        common_tokens, free_tokens = self._common_tokens(demand)
        # A prompt's home is the target that has cached most of it, beyond a start that many prompts share.
        has_home = best_cached > common_tokens
        move_s = _MOVE_S if has_home and not demand.prefix_path.has_many_siblings else 0.0
        least_work = prefill_work(max(best_cached, free_tokens), prompt_tokens)
        fleet_unit_s = self._speeds.prefill.unit_s
        crowding_unit_s = _CROWDING_WEIGHT * least_work * fleet_unit_s
        token_s = prefill_work(0, prompt_tokens) / max(prompt_tokens, 1) * fleet_unit_s
        output_tokens = demand.output_tokens
        return_chance = self._lineage.return_chance
        costs = []
        for target, hit, own_tokens in zip(targets, hits, reaches, strict=True):
            unit_s = target.prefill.unit_s
            start = own_tokens if own_tokens > free_tokens else free_tokens
            work = prefill_work(start, prompt_tokens)
            cached_tokens, source, pull_s = own_tokens, None, 0.0
            if (
                lender
                and lender.start_tokens <= own_tokens < lender.end_tokens
                and can_pull(target, lender.source)
            ):
                token_pull_s = self._transfers.peer.token_s
                rest = prefill_work(lender.end_tokens, prompt_tokens)
                saved_s = (prefill_work(own_tokens, prompt_tokens) - rest) * unit_s
                if saved_s - (lender.end_tokens - own_tokens) * token_pull_s > _LEAST_PULL_GAIN_S:
                    cached_tokens, source, work = lender.end_tokens, lender.source, min(work, rest)
                    pull_s = max(cached_tokens - start, 0) * token_pull_s
            transfer_s = pull_s + self._transfers.load_s(hit) if own_tokens > hit.gpu_tokens else pull_s
            computing_s = work * unit_s
            prefill_s = computing_s + transfer_s
            batch = target.sequences + target.foreign_requests
            context_tokens = target.context_tokens + target.foreign_tokens + prompt_tokens * (1 + batch)
            lifetime_s = output_tokens * target.decode.unit_s
            decode_s = _DECODE_WEIGHT * lifetime_s * (1 + context_tokens / DECODE_DOUBLING_TOKENS)
            wait_s = 0.0
            if batch:
                wait_s = target.backlog_s(now)
                if transfer_s and target.transfers_end_at > now + wait_s:
                    wait_s = target.transfers_end_at - now
                if target.incoming:
                    wait_s = max(wait_s, target.awaited_s(job, now) or 0.0)
                wait_s += target.room_wait_s(demand, lifetime_s, now)
            delay_s = computing_s * _STALL_WEIGHT * batch
            if work > least_work:
                # Prefill that another target's cache would have saved is pure waste, so it counts in full.
                delay_s += (1 + batch) * (work - least_work) * unit_s
            evicted = target.evicted_tokens(prompt_tokens - start + target.checkpoint_tokens(demand, 0))
            wanted = target.memory.wanted_part(evicted, return_chance, now) if evicted else 0.0
            eviction_s = token_s * wanted
            at_home = has_home and own_tokens == best_cached
            if move_s and not at_home:
                delay_s += (_PULL_WEIGHT + batch) * pull_s
                delay_s += move_s * (best_cached - max(own_tokens, common_tokens)) / prompt_tokens
            crowding_s = 0.0 if at_home else crowding_unit_s * self._crowding(target)
            total_s = wait_s + prefill_s + delay_s + decode_s + eviction_s + crowding_s
            if at_home and not batch:
                total_s = min(total_s, total_s / _IDLE_HOME_FACTOR + wait_s)
            costs.append(
                Cost(
                    target,
                    cached_tokens,
                    wait_s,
                    prefill_s,
                    delay_s,
                    decode_s,
                    eviction_s,
                    crowding_s,
                    total_s,
                    source,
                    transfer_s,
                )
            )
        return costs

    def note_placement(self, cost: Cost) -> None:
        if cost.crowding_s:
            target = cost.target
            target.placements = self._recent_placements(target) + 1
            self._placements += 1
            target.placed_at = self._placements

    def _recent_placements(self, target: Target) -> float:
        return target.placements * (1 - 0.5 / self.target_count) ** (self._placements - target.placed_at)

    def _crowding(self, target: Target) -> float:
        """Prefers empty targets, but not one that has just got new conversations.

        The random term keeps replicas from all picking the same target.
        """
        memory = target.memory
        fill = (memory.held_tokens + memory.idle_tokens) / memory.capacity_tokens
        return fill + self._recent_placements(target) + 0.01 * self._random()

    def _common_tokens(self, demand: Demand) -> tuple[int, int]:
        """The length of the start that the prompt shares with many others, and how much of it is not charged.

        Such a start should be cached on as large a share of the targets as it has of the traffic. Until it
        is, computing it on one more target serves later prompts, and is not counted as this job's cost.
        """
        common = demand.prefix_path.common
        if common is None:
            return 0, 0
        tokens = common.end * self._lineage.block_tokens
        copies = [copy.holders or (copy.cohort and copy.cohort.tokens) for copy in common.copies.values()]
        scarce = sum(map(bool, copies)) + 0.5 < demand.prefix_path.common_share * self.target_count
        return tokens, min(tokens, demand.job.prefix.token_count - 1) if scarce else 0
