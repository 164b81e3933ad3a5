"""KV from another worker: which peer to pull a prefix from, and whether another should compute the prompt."""

from collections.abc import Sequence
from operator import attrgetter

from msgspec import Struct

from warmroute.routing.cache.claim import Hit
from warmroute.routing.estimates.speeds import prefill_work
from warmroute.routing.estimates.transfers import TransferSpeeds
from warmroute.routing.job import Job
from warmroute.routing.lease import Cost, Demand
from warmroute.routing.target import Target

# A shorter prompt shares an engine step with the running streams, and hardly stalls them.
_LEAST_SPLIT_TOKENS = 1024
# Seconds charged for each running stream that a second of local prefill stalls. More evens the gaps between
# tokens, at the price of a queue at the prefill workers.
_SPLIT_STALL_WEIGHT = 0.2
# A cold prompt is charged this much more, for the streams that will start during its prefill. It must
# outweigh the copy, or an idle fleet would leave its prefill workers unused.
_COLD_STALL_WEIGHT = 0.5
# At most this many workers are compared as the source of a pull, since each costs a walk of its index.
_LENDERS_ASKED = 3
_total_s = attrgetter("total_s")


class Lender(Struct):
    source: Target
    start_tokens: int  # it can serve this part of the prompt
    end_tokens: int


def can_pull(target: Target, source: Target) -> bool:
    return target is not source and target.capabilities.peer_pull and _same_kv_format(target, source)


class Moves:
    def __init__(self, transfers: TransferSpeeds) -> None:
        self._transfers = transfers
        self.has_lenders = False
        self.has_prefillers = False
        self._non_serving_lenders: list[Target] = []  # draining and prefill workers, which get no costs
        self._prefillers: list[Target] = []
        self._stand_ins: list[Target] = []  # workers that serve replies and could also prefill

    def survey(self, targets: Sequence[Target]) -> None:
        lenders = [target for target in targets if target.capabilities.peer_pull]
        self._non_serving_lenders = [
            each for each in lenders if each.draining or each.capabilities.role == "prefill"
        ]
        self._prefillers = [
            each for each in targets if each.available and each.capabilities.role == "prefill"
        ]
        self._stand_ins = [each for each in targets if each.available and each.capabilities.role == "both"]
        self.has_lenders = len(lenders) > 1
        self.has_prefillers = bool(self._prefillers or self._stand_ins)

    def lender(
        self, job: Job, now: float, start_tokens: int | None, targets: Sequence[Target], hits: Sequence[Hit]
    ) -> Lender | None:
        """The peer that holds most of the prompt.

        Only a CPU tier can be pulled from, and checking one takes a look-up for each block. So without the
        puller's `start_tokens` this gives a quick estimate, which assumes that the tier holds the peer's
        whole hit.
        """
        prefix = job.prefix
        reaches = {target: hit.tokens for target, hit in zip(targets, hits, strict=True)}
        least = min(reaches.values()) if start_tokens is None else start_tokens
        for target in self._non_serving_lenders:
            reaches[target] = target.index.hit(prefix).tokens
        sources = [
            target
            for target, tokens in reaches.items()
            if tokens > least and target.capabilities.peer_pull and _may_serve(target, job, now)
        ]
        # A source that is still receiving or computing prompts may not have stored this one yet.
        sources.sort(key=lambda each: (-reaches[each], bool(each.incoming), each.prefill_work, each.lent))
        if start_tokens is None:
            return Lender(sources[0], 0, reaches[sources[0]]) if sources else None
        offers = [
            Lender(each, least, each.index.pullable_tokens(prefix, least))
            for each in sources[:_LENDERS_ASKED]
        ]
        return max(offers, key=attrgetter("end_tokens"), default=None)

    def split(
        self,
        demand: Demand,
        local: Cost,
        costs: Sequence[Cost],
        ahead_s: dict[Target, float],
        always: bool,
        now: float,
    ) -> Cost | None:
        """The cheapest way to have another worker compute the prompt, if that beats `local`."""
        job = demand.job
        new_tokens = job.prefix.token_count - local.cached_tokens
        if not always and new_tokens < _LEAST_SPLIT_TOKENS:
            return None
        # Workers that also serve replies gain nothing by computing each other's prompts, unless told to.
        prefillers = self._prefillers or (self._stand_ins if always else ())
        legs = [
            self._first_leg(demand, each, ahead_s, now) for each in prefillers if _may_serve(each, job, now)
        ]
        for first_leg in sorted(legs, key=_total_s):
            splits = [
                self._second_leg(demand, first_leg, cost, now)
                for cost in costs
                if _can_hand_over(first_leg.target, cost.target)
            ]
            if splits:
                best = min(splits, key=_total_s)
                return best if always or best.total_s < local.total_s + _stall_s(local, new_tokens) else None
        return None

    def _first_leg(self, demand: Demand, target: Target, ahead_s: dict[Target, float], now: float) -> Cost:
        prefix = demand.job.prefix
        hit = target.index.hit(prefix)
        load_s = self._transfers.load_s(hit)
        prefill_s = load_s + prefill_work(hit.tokens, prefix.token_count) * target.prefill.unit_s
        wait_s = target.backlog_s(now) + ahead_s.get(target, 0.0)
        return Cost(
            target, hit.tokens, wait_s, prefill_s, 0.0, 0.0, 0.0, 0.0, wait_s + prefill_s, None, load_s
        )

    def _second_leg(self, demand: Demand, first_leg: Cost, local: Cost, now: float) -> Cost:
        target, prefix = local.target, demand.job.prefix
        transfer_s = (
            prefix.token_count - target.index.cached_tokens(prefix)
        ) * self._transfers.hand_over.token_s
        wait_s = max(first_leg.wait_s, target.backlog_s(now) - first_leg.prefill_s)
        if target.sequences:
            wait_s += target.room_wait_s(demand, demand.output_tokens * target.decode.unit_s, now)
        prefill_s = first_leg.prefill_s + transfer_s
        shared_s = local.decode_s, local.eviction_s, local.crowding_s
        total_s = wait_s + prefill_s + sum(shared_s)
        return Cost(
            target,
            first_leg.cached_tokens,
            wait_s,
            prefill_s,
            0.0,
            *shared_s,
            total_s,
            first_leg.target,
            transfer_s,
            first_leg,
        )


def _stall_s(local: Cost, new_tokens: int) -> float:
    """What computing the prompt beside running streams costs them. A cold one counts those to come, too."""
    target = local.target
    weight = _SPLIT_STALL_WEIGHT * (target.sequences + target.foreign_requests)
    if new_tokens > local.cached_tokens:
        weight += _COLD_STALL_WEIGHT
    return weight * (local.prefill_s - local.transfer_s)


def _may_serve(source: Target, job: Job, now: float) -> bool:
    return source.is_trusted(now) and (job.allowed is None or source.worker in job.allowed)


def _can_hand_over(source: Target, target: Target) -> bool:
    return (
        target.capabilities.role in ("both", "decode")
        and target.worker != source.worker
        and _same_kv_format(target, source)
    )


def _same_kv_format(target: Target, source: Target) -> bool:
    return (
        target.capabilities.kv_format == source.capabilities.kv_format
        and target.index.block_tokens == source.index.block_tokens
    )
