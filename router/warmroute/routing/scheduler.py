"""Decides where each request goes, and when. Pure: time is an argument, so replay runs this very code."""

from collections.abc import Sequence
from operator import attrgetter
from random import Random

from warmroute.errors import Fault, RequestError
from warmroute.routing import admission
from warmroute.routing.cache.index import CacheIndex
from warmroute.routing.cost import CostModel
from warmroute.routing.job import Job
from warmroute.routing.lease import Cost, Demand, Lease
from warmroute.routing.load import LoadTracker
from warmroute.routing.peers import PeerReport, Peers
from warmroute.routing.queue import WaitQueue
from warmroute.routing.shortlist import shortlist
from warmroute.routing.target import Target

__all__ = ["POLL_INTERVAL_S", "Cost", "Job", "Lease", "Scheduler", "Target"]

POLL_INTERVAL_S = 0.05
# How many jobs at the head of the queue are looked at again when a target opens.
_REVIEW_DEPTH = 4
# A fleet that has run nothing for this long holds no job back.
_IDLE_S = 1.0
_DEFERRED_REVIEW_S = 0.5
_total_s = attrgetter("total_s")

Outcome = tuple[Job, Lease | RequestError]


class Scheduler:
    def __init__(
        self,
        *,
        policy: str = "warmroute",
        max_wait_s: float = 120.0,
        max_queue_length: int = 2048,
        seed: int | None = None,
    ) -> None:
        self.policy = policy
        self.max_queue_length = max_queue_length
        self._targets: list[Target] = []
        self._available: list[Target] = []
        self._ledger = LoadTracker()
        self._peers = Peers(self._ledger)
        self._model = CostModel(self._ledger.lineage, self._ledger.speeds, Random(seed))
        self._queue = WaitQueue(max_wait_s)
        self._displaced: dict[Job, RequestError] = {}
        self._were_open: set[Target] = set()
        self._queued_s: dict[Target, float] = {}  # the prefill that waits for each target
        self._turn = 0
        self._now = 0.0
        self._expire_at = 0.0

    @property
    def targets(self) -> Sequence[Target]:
        return self._targets

    @property
    def queue_length(self) -> int:
        """The jobs whose outcome a later `poll` will give."""
        return len(self._queue.demands) + len(self._displaced)

    @property
    def max_wait_s(self) -> float:
        return self._queue.max_wait_s

    @max_wait_s.setter
    def max_wait_s(self, seconds: float) -> None:
        self._queue.max_wait_s = seconds

    def add_target(self, worker: str, rank: int | None, index: CacheIndex) -> Target:
        target = Target(worker, rank, index, self._ledger.speeds)
        self._targets.append(target)
        self._fleet_changed()
        return target

    def remove_target(self, target: Target) -> None:
        """Its open leases stay valid, and are released as usual."""
        self._targets.remove(target)
        target.available = False
        target.memory.limit_idle(0)
        self._fleet_changed()

    def set_available(self, target: Target, available: bool) -> None:
        if target.available != available:
            target.available = available
            self._fleet_changed()

    def submit(self, job: Job, now: float) -> Lease | None:
        """A lease, or None if the job was queued: then `poll` gives its outcome."""
        self._advance(now)
        targets = self._eligible(job)
        if not targets:
            raise _unavailable()
        demand = self._ledger.arrive(job, now)
        if self.policy == "round_robin":
            return self._take_turns(demand, targets, now)
        if not self._queue.demands:
            self._queued_s = {}
        costs = self._costs(demand, targets, self._queued_s, now)
        lease = self._consider(demand, costs, self._ahead_of(demand, costs, now), now)
        if lease is None:
            self._enqueue(demand, now)
        return lease

    def withdraw(self, job: Job) -> None:
        """Takes a job out of the queue. Does nothing if it is not there."""
        self._displaced.pop(job, None)
        if demand := self._queue.demands.get(job):
            self._drop(demand, self._now)

    def poll(self, now: float) -> list[Outcome]:
        """The jobs that leave the queue now. Call it after every change, and each POLL_INTERVAL_S."""
        if not self._queue.demands and not self._displaced:
            return []
        self._advance(now)
        outcomes: list[Outcome] = list(self._displaced.items())
        self._displaced.clear()
        open_targets = {target for target in self._available if admission.is_open(target, now)}
        reviews = 0 if open_targets <= self._were_open else _REVIEW_DEPTH
        ahead_s: dict[Target, float] = {}
        deferred = 0
        overdue_at = now - self._queue.max_wait_s + POLL_INTERVAL_S
        for demand in self._queue.in_order(now):
            assert demand.choice is not None
            target = demand.choice.target
            due = now >= demand.review_at or demand.arrived_at <= overdue_at
            if demand.deferred and not due:
                # The first in line look for memory often, and the rest ever less often.
                deferred += 1
                due = now - demand.reviewed_at >= _DEFERRED_REVIEW_S * deferred
            elif not due:
                its_turn = target in open_targets and target not in ahead_s
                due = reviews > 0 or (its_turn and admission.has_room(demand, target, now))
            if due and (outcome := self._review(demand, ahead_s, now)):
                outcomes.append((demand.job, outcome))
                if isinstance(outcome, Lease) and not admission.is_open(outcome.target, now):
                    open_targets.discard(outcome.target)
            elif not demand.deferred:
                reviews -= 1
                _count_ahead(demand, ahead_s)
        self._were_open, self._queued_s = open_targets, ahead_s
        return outcomes

    def first_token(self, lease: Lease, now: float) -> None:
        if lease.charge.first_token_at is None and not lease.released:
            lease.target.note_first_token(lease.charge, now)

    def release(
        self, lease: Lease, now: float, *, ran: bool, output_tokens: int = 0, cached_tokens: int | None = None
    ) -> None:
        """`ran` says whether the worker computed the prompt."""
        self._ledger.close(lease, now, ran=ran, output_tokens=output_tokens, cached_tokens=cached_tokens)
        lease.target.inflight -= 1
        self._peers.note_closed(lease, ran=ran)

    def report_load(self, target: Target, now: float, *, running: int, waiting: int, kv_usage: float) -> None:
        target.note_report(now, running, waiting, kv_usage)

    def export(self, now: float) -> PeerReport:
        """Our open requests, for the other replicas. Block keys go into one report only."""
        self._advance(now)
        block_sizes = {target.index.block_tokens for target in self._targets}
        return self._peers.export(block_sizes, now)

    def absorb(self, peer_id: str, report: PeerReport, now: float) -> None:
        self._peers.absorb(peer_id, report, self._targets, now)

    def forget_peer(self, peer_id: str, now: float) -> None:
        self._peers.forget(peer_id, now)

    def _fleet_changed(self) -> None:
        self._available = [target for target in self._targets if target.available]
        self._model.target_count = max(len(self._available), 1)
        if self._targets:
            fleet_tokens = sum(target.memory.capacity_tokens for target in self._targets)
            block_tokens = self._targets[0].index.block_tokens
            self._ledger.lineage.resize(block_tokens, fleet_tokens, self._model.target_count)
        for demand in self._queue.demands.values():
            demand.review_at = float("-inf")

    def _advance(self, now: float) -> None:
        self._now = now
        if now >= self._expire_at:
            self._expire_at = now + 0.25
            self._peers.expire(now)
            ledger = self._ledger
            ledger.lineage.pauses.set_horizon(admission.HORIZON_FACTOR * ledger.speeds.cold_prompt_s)
            for target in self._targets:
                target.refresh(now)

    def _eligible(self, job: Job) -> list[Target]:
        targets = self._available
        if job.excluded:
            targets = [target for target in targets if target.worker not in job.excluded]
        if job.allowed is not None:
            targets = [target for target in targets if target.worker in job.allowed]
        return targets

    def _take_turns(self, demand: Demand, targets: list[Target], now: float) -> Lease:
        chosen = targets[self._turn % len(targets)]
        self._turn += 1
        candidates = list(dict.fromkeys([chosen, *shortlist(demand, targets, {})]))
        costs = self._model.costs(demand, candidates, 0, now)
        return self._dispatch(demand, costs[0], costs, now)

    def _costs(
        self, demand: Demand, targets: list[Target], queued_s: dict[Target, float], now: float
    ) -> list[Cost]:
        return self._model.costs(demand, shortlist(demand, targets, queued_s), len(self._queue.demands), now)

    def _ahead_of(self, demand: Demand, costs: list[Cost], now: float) -> dict[Target, float]:
        ahead_s: dict[Target, float] = {}
        if self._queued_s:
            self._queue.rank(demand, min(costs, key=_total_s).prefill_s)
            for earlier in self._queue.ahead_of(demand, now):
                if not earlier.deferred:
                    _count_ahead(earlier, ahead_s)
        return ahead_s

    def _consider(
        self, demand: Demand, costs: list[Cost], ahead_s: dict[Target, float], now: float
    ) -> Lease | None:
        """Dispatches the job to its cheapest target, or notes what it waits for."""
        for cost in costs if ahead_s else ():
            cost.wait_s += ahead_s.get(cost.target, 0.0)
            cost.total_s += ahead_s.get(cost.target, 0.0)
        best = min(costs, key=_total_s)
        waited_s = now - demand.arrived_at
        if waited_s + POLL_INTERVAL_S >= self._queue.max_wait_s:
            return self._dispatch(demand, best, costs, now)
        patience_s = self._patience_s(demand, best, now) if best.eviction_s else 0.0
        demand.deferred = waited_s < patience_s
        if (
            not demand.deferred
            and best.target not in ahead_s
            and admission.has_room(demand, best.target, now)
        ):
            return self._dispatch(demand, best, costs, now)
        demand.choice, demand.reviewed_at = best, now
        delay_s = patience_s - waited_s if demand.deferred else best.wait_s / 2
        demand.review_at = now + max(delay_s, 2 * POLL_INTERVAL_S)
        self._queue.rank(demand, best.prefill_s)
        return None

    def _patience_s(self, demand: Demand, cost: Cost, now: float) -> float:
        ledger = self._ledger
        if not ledger.open_count and (demand.choice is None or now - ledger.idle_since > _IDLE_S):
            return 0.0
        prefill_share = ledger.speeds.prefilling_targets(now) / self._model.target_count
        return admission.patience_s(demand, cost, ledger.lineage.pauses, prefill_share, now)

    def _review(
        self, demand: Demand, ahead_s: dict[Target, float], now: float
    ) -> Lease | RequestError | None:
        targets = self._eligible(demand.job)
        if not targets:
            self._drop(demand, now)
            return _unavailable()
        lease = self._consider(demand, self._costs(demand, targets, ahead_s, now), ahead_s, now)
        if lease is not None:
            self._queue.remove(demand)
        return lease

    def _dispatch(self, demand: Demand, cost: Cost, costs: list[Cost], now: float) -> Lease:
        lease = self._ledger.open(demand, cost.target, cost.cached_tokens, now)
        lease.costs = costs
        lease.best_cached_tokens = max([each.cached_tokens for each in costs])
        cost.target.inflight += 1
        self._model.note_placement(cost)
        self._peers.note_opened(lease)
        self._queue.note_served(demand.job.tenant, cost.prefill_s)
        return lease

    def _enqueue(self, demand: Demand, now: float) -> None:
        if len(self._queue.demands) >= self.max_queue_length and not demand.job.is_retry:
            displaced = self._queue.displaced_by(demand.job)
            if displaced is None:
                self._ledger.abandon(demand, now)
                raise self._overloaded(now)
            self._displaced[displaced.job] = self._overloaded(now)
            self._drop(displaced, now)
        self._queue.add(demand)
        if not demand.deferred:
            _count_ahead(demand, self._queued_s)

    def _drop(self, demand: Demand, now: float) -> None:
        self._queue.remove(demand)
        self._ledger.abandon(demand, now)

    def _overloaded(self, now: float) -> RequestError:
        longest_wait_s = now - next(iter(self._queue.demands.values())).arrived_at
        return RequestError(
            "All workers are busy and the router's queue is full. Try again shortly.",
            Fault.OVERLOADED,
            retry_after_s=min(max(longest_wait_s, 1.0), 60.0),
        )


def _count_ahead(demand: Demand, ahead_s: dict[Target, float]) -> None:
    assert demand.choice is not None
    target = demand.choice.target
    ahead_s[target] = ahead_s.get(target, 0.0) + demand.choice.prefill_s


def _unavailable() -> RequestError:
    return RequestError("No worker can take this request now.", Fault.UNAVAILABLE, retry_after_s=1.0)
