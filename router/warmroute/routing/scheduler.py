"""Decides where each request goes, and when.

The scheduler is pure: it has no socket, clock or log, and takes the time as an argument. So replay runs this
very code. One request passes through these objects:

    Job      what the gateway asks for: a prompt's block keys, a priority and a tenant
    Demand   the job from its arrival on, with its place among earlier prompts and its expected reply
    Cost     what the job would cost on one target (a worker's rank), in seconds: its own wait and prefill,
             the delay to others, and the cache that it would evict
    Lease    its place on the cheapest target. The gateway releases it exactly once
    Charge   the lease's entry in the target's load, which later costs take into account
    Claim    the lease's entry in the target's cache index, which counts the prompt as cached from now on

    submit ──> cost on each target ──> may it go now? ── yes ──> Lease ──> first_token ──> release
                      ^                      │ no
                      └────── poll ───── the queue

Choosing a target and charging it are one step, so two jobs never both count on the same free room.

A job waits here, and not in a worker's own queue, because here its turn and its target can still change.
It waits for one of two reasons. Either its cheapest target is busy with other prompts, or the job is
*held*: it is cold, and would evict conversations that are about to come back (see admission.py).
No job waits longer than `max_wait_s`.

A target with nothing else to compute may get a prefix that no client has sent yet (see ahead.py).
"""

from collections.abc import Sequence
from itertools import islice
from operator import attrgetter
from random import Random

from warmroute.errors import Fault, RequestError
from warmroute.routing import admission
from warmroute.routing.ahead import Piece
from warmroute.routing.cache.index import CacheIndex
from warmroute.routing.capabilities import Capabilities
from warmroute.routing.cost import CostModel
from warmroute.routing.job import NORMAL_PRIORITY, Job
from warmroute.routing.lease import Cost, Demand, Lease
from warmroute.routing.load import LoadTracker
from warmroute.routing.moves import Moves
from warmroute.routing.peers import PeerReport, Peers
from warmroute.routing.plan import Planner
from warmroute.routing.queue import WaitQueue, count_ahead
from warmroute.routing.shortlist import shortlist
from warmroute.routing.sizing import Sizing
from warmroute.routing.target import Target

# How often waiting jobs are looked at when nothing else happens. A shorter interval costs more CPU.
POLL_INTERVAL_S = 0.05
# How many jobs at the head of the queue are looked at again when a target opens.
_REVIEW_DEPTH = 4
# A fleet that has run nothing for this long holds no job back.
_IDLE_S = 1.0
# How often the first held job looks for memory. A shorter interval ends needless holds sooner, for more CPU.
_HELD_REVIEW_S = 0.5
# How often the fleet's estimates are refreshed, which takes a pass over all targets.
_REFRESH_S = 0.25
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
        prefill_split: str = "auto",
        prefill_ahead: bool = True,
    ) -> None:
        self.policy = policy
        self.prefill_split = prefill_split
        self.prefill_ahead = prefill_ahead
        self.max_queue_length = max_queue_length
        self._targets: list[Target] = []
        self._available: list[Target] = []
        self._serving: list[Target] = []  # the available ones, without those that only prefill
        self._load = LoadTracker()
        self.ahead = self._load.ahead
        self._peers = Peers(self._load)
        self._model = CostModel(self._load.lineage, self._load.speeds, Random(seed), self._load.transfers)
        self._moves = Moves(self._load.transfers)
        self._planner = Planner(self._model, self._moves)
        self._is_shared = False  # whether there are tenants or classes, so that the order of requests matters
        self._queue = WaitQueue(max_wait_s)
        self._hold = admission.Hold()
        self._sizing = Sizing(self._load.lineage, self._load.speeds)
        self._displaced: dict[Job, RequestError] = {}
        self._were_open: set[Target] = set()
        self._queued_s: dict[Target, float] = {}  # the prefill that waits for each target
        self._turn = 0
        self._now = 0.0
        self._next_refresh_at = 0.0

    @property
    def targets(self) -> Sequence[Target]:
        return self._targets

    @property
    def queue_length(self) -> int:
        """The jobs whose outcome a later `poll` will give."""
        return len(self._queue.demands) + len(self._displaced)

    @property
    def works_ahead(self) -> bool:
        """Whether to prefill ahead, which helps only if the next turn is computed where its cache is."""
        return self.prefill_ahead and self.policy != "round_robin" and self.prefill_split != "always"

    @property
    def max_wait_s(self) -> float:
        return self._queue.max_wait_s

    @max_wait_s.setter
    def max_wait_s(self, seconds: float) -> None:
        self._queue.max_wait_s = seconds

    def add_target(self, worker: str, rank: int | None, index: CacheIndex) -> Target:
        target = Target(worker, rank, index, self._load.speeds)
        self._targets.append(target)
        self._fleet_changed()
        return target

    def remove_target(self, target: Target) -> None:
        """Its open leases stay valid, and are released as usual."""
        self._targets.remove(target)
        target.available = target.draining = False
        target.memory.limit_idle(0)
        self._fleet_changed()

    def set_available(self, target: Target, available: bool) -> None:
        if target.available != available:
            target.available = available
            self._fleet_changed()

    def set_capabilities(self, target: Target, capabilities: Capabilities) -> None:
        if target.capabilities != capabilities or not target.described:
            target.capabilities, target.described = capabilities, True
            self._fleet_changed()

    def set_draining(self, target: Target, draining: bool) -> None:
        """A draining target is unavailable, but its peers may still pull from it."""
        if target.draining != draining:
            target.draining = draining
            self._fleet_changed()

    def set_doubted(self, target: Target, doubted: bool) -> None:
        """No KV is moved from a target in doubt, since a request that names a dead source waits long."""
        target.doubted = doubted

    def submit(self, job: Job, now: float) -> Lease | None:
        """A lease, or None if the job was queued: then `poll` gives its outcome."""
        self._advance(now)
        if not self._is_shared and (job.tenant or job.priority != NORMAL_PRIORITY):
            self._is_shared = True
            self._fleet_changed()
        targets = self._eligible(job)
        if not targets:
            raise _unavailable()
        demand = self._load.arrive(job, now)
        if self.policy == "round_robin":
            return self._take_turns(demand, targets, now)
        if not self._queue.demands:
            self._queued_s = {}
        costs = self._planner.costs(demand, targets, self._queued_s, now)
        lease = self._consider(demand, costs, self._ahead_of(demand, costs, now), now)
        if lease is None:
            self._enqueue(demand, now)
        return lease

    def expected_wait_s(self, job: Job) -> float:
        """A queued job's expected wait, or 0 while the fleet's speed is still a guess."""
        choice = self._queue.demands[job].choice
        return choice.wait_s if choice and self._load.speeds.prefill.samples else 0.0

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
        for demand in self._queue.arrived_by(now - self._queue.max_wait_s + POLL_INTERVAL_S):
            if outcome := self._review(demand, self._queued_s, now):
                outcomes.append((demand.job, outcome))
        if not self._serving:
            for demand in list(self._queue.demands.values()):
                self._drop(demand, now)
                outcomes.append((demand.job, _unavailable()))
        while self._review_front(outcomes, now):
            pass
        return outcomes

    def next_pieces(self, now: float) -> list[Piece]:
        """The work to do ahead now. Call it after each `poll`, new forecast and end of a piece."""
        if not (self.ahead.has_work and self.works_ahead):
            return []
        self._advance(now)
        if any(demand.is_held for demand in self._queue.demands.values()):  # memory is short everywhere
            return []
        prefill_share = self._load.speeds.prefilling_targets(now) / self._model.target_count
        return self.ahead.next_pieces(self._queued_s if self._queue.demands else (), prefill_share, now)

    def first_token(self, lease: Lease, now: float) -> None:
        if lease.charge.first_token_at is None and not lease.released:
            self._load.first_token(lease, now)

    def prefilled(self, lease: Lease, now: float, cached_tokens: int | None = None) -> None:
        """The first leg of the lease's split has answered, and the second is sent now."""
        if (first_leg := lease.open_first_leg) is not None:
            self._load.first_token(first_leg, now)
            self._end_first_leg(lease, now, ran=True, cached_tokens=cached_tokens)
            self._load.start_second_leg(lease, now)

    def drop_move(self, lease: Lease, now: float, failed: bool = False) -> None:
        """The target computes the prompt after all. If the move `failed`, its source cools down."""
        if lease.plan is not None and not lease.released:
            self._end_first_leg(lease, now, ran=False)
            self._load.drop_move(lease, now, failed=failed)

    def release(
        self,
        lease: Lease,
        now: float,
        *,
        ran: bool,
        output_tokens: int = 0,
        cached_tokens: int | None = None,
        finish_reason: str | None = None,
    ) -> None:
        """`ran` says whether the worker computed the prompt. A first leg that is still open ends too."""
        self.ahead.end_primer(lease, now, ran=False)
        if lease.plan is not None:
            self._end_first_leg(lease, now, ran=False)
        if self._queue.demands and lease.target.sequences >= lease.target.slots.limit(now):
            self._queue.note_scarce_slot(now)
        ended = finish_reason == "stop"
        self._load.close(
            lease, now, ran=ran, output_tokens=output_tokens, cached_tokens=cached_tokens, turn_ended=ended
        )
        lease.target.inflight -= 1
        self._peers.note_closed(lease, ran=ran)
        self._queue.note_running(lease.job.tenant, -lease.job.choice_count)

    def report_load(self, target: Target, now: float, *, running: int, waiting: int, kv_usage: float) -> None:
        target.note_report(now, running, waiting, kv_usage)

    def wanted_workers(self, now: float) -> int:
        """How many workers like today's the traffic of all replicas needs, prefill workers aside."""
        self._advance(now)
        targets = [target for target in self._targets if target.capabilities.role != "prefill"]
        return self._sizing.wanted_workers(targets, list(self._queue.demands.values()), now)

    def loss_cost_s(self, worker: str, now: float) -> float:
        """The seconds of computing that it would cost to lose this worker's cache."""
        self._advance(now)
        return sum(self._sizing.loss_cost_s(each, now) for each in self._targets if each.worker == worker)

    def export(self, now: float) -> PeerReport:
        """Our open requests, for the other replicas. Block keys go into one report only."""
        self._advance(now)
        return self._peers.export(self._targets, now)

    def absorb(self, peer_id: str, report: PeerReport, now: float) -> None:
        self._peers.absorb(peer_id, report, self._targets, now)

    def forget_peer(self, peer_id: str, now: float) -> None:
        self._peers.forget(peer_id, now)

    def _fleet_changed(self) -> None:
        self._available = [target for target in self._targets if target.available]
        self._serving = [target for target in self._available if target.capabilities.role != "prefill"]
        self._model.target_count = max(len(self._serving), 1)
        self._queue.front_length = 32 + 8 * len(self._serving)
        self._moves.survey(self._targets)
        for target in self._targets:
            told = target.capabilities.max_sequences or None
            target.slots.describe(told, probed=self._is_shared and target.described and told is None)
        self._resize_lineage()
        for demand in self._queue.demands.values():
            demand.review_at = float("-inf")

    def _resize_lineage(self) -> None:
        if self._targets:
            # The lineage remembers four times this many tokens. To bound its memory, a tier counts half,
            # and only up to seven times the GPU.
            fleet_tokens = sum(
                (each.gpu_tokens + min(each.memory.capacity_tokens, 7 * each.gpu_tokens)) // 2
                for each in self._targets
            )
            block_tokens = self._targets[0].index.block_tokens
            self._load.lineage.resize(block_tokens, fleet_tokens, self._model.target_count)

    def _advance(self, now: float) -> None:
        self._now = now
        if now >= self._next_refresh_at:
            load = self._load
            elapsed_s = now - self._next_refresh_at + _REFRESH_S
            load.transfers.fade(elapsed_s)
            gpu_tokens = sum([target.gpu_tokens for target in self._serving])
            self._hold.note_queue(self._queue.prompt_tokens / max(gpu_tokens, 1), elapsed_s)
            self._next_refresh_at = now + _REFRESH_S
            self._peers.expire(now)
            self.ahead.expire(now)
            for pauses in load.lineage.pauses, load.lineage.turn_pauses:
                pauses.set_horizon(admission.HORIZON_FACTOR * load.speeds.cold_prompt_s)
            for target in self._targets:
                target.refresh(now)
            self._sizing.note_load(self._serving, elapsed_s)
            self._resize_lineage()

    def _review_front(self, outcomes: list[Outcome], now: float) -> bool:
        """Try to dispatch the jobs at the front of the queue.

        Returns True if the front has changed and needs another pass.
        """
        open_targets = {target for target in self._available if admission.is_open(target, now)}
        reviews = 0 if open_targets <= self._were_open else _REVIEW_DEPTH
        ahead_s: dict[Target, float] = {}
        held_count, decided = 0, len(outcomes)
        front = self._queue.front(now)
        has_more = len(front) < len(self._queue.demands)
        for demand in front:
            choice = demand.choice
            assert choice is not None
            due = now >= demand.review_at
            if demand.is_held and not due:
                # The first held job looks for memory often, and each later one less often.
                held_count += 1
                due = now - demand.reviewed_at >= _HELD_REVIEW_S * held_count
            elif not due:
                target = choice.prefill_target
                due = reviews > 0 or (
                    target not in ahead_s
                    and (
                        (target in open_targets and admission.can_go(demand, choice, now))
                        or admission.may_wait_there(demand, choice, now)
                    )
                )
            if due and (outcome := self._review(demand, ahead_s, now)):
                outcomes.append((demand.job, outcome))
                open_targets = {target for target in open_targets if admission.is_open(target, now)}
                if open_targets and self._queue.tenant_count > 1:
                    return True  # its tenant has had a turn, which changes the order
            elif not demand.is_held:
                reviews -= 1
                count_ahead(demand, ahead_s)
        self._were_open, self._queued_s = open_targets, ahead_s
        return has_more and bool(open_targets) and len(outcomes) > decided

    def _eligible(self, job: Job) -> list[Target]:
        targets = self._serving
        if job.excluded:
            targets = [target for target in targets if target.worker not in job.excluded]
        if job.allowed is not None:
            targets = [target for target in targets if target.worker in job.allowed]
        return targets

    def _take_turns(self, demand: Demand, targets: list[Target], now: float) -> Lease:
        chosen = targets[self._turn % len(targets)]
        self._turn += 1
        candidates = list(dict.fromkeys([chosen, *shortlist(demand, targets, {})]))
        costs = self._model.costs(demand, candidates, now)
        return self._dispatch(demand, costs[0], costs, now)

    def _ahead_of(self, demand: Demand, costs: list[Cost], now: float) -> dict[Target, float]:
        ahead_s: dict[Target, float] = {}
        if self._queued_s:
            self._queue.rank(demand, min(costs, key=_total_s).prefill_s)
            for earlier in self._queue.ahead_of(demand, now):
                if not earlier.is_held:
                    count_ahead(earlier, ahead_s)
        return ahead_s

    def _consider(
        self, demand: Demand, costs: list[Cost], ahead_s: dict[Target, float], now: float
    ) -> Lease | None:
        """Dispatches the job to its cheapest target, or notes what it waits for."""
        best = self._planner.one_leg(demand, costs, ahead_s, now)
        waited_s = now - demand.arrived_at
        is_overdue = waited_s + POLL_INTERVAL_S >= self._queue.max_wait_s
        patience_s = self._patience_s(demand, best, now) if best.eviction_s and not is_overdue else 0.0
        demand.is_held = waited_s < patience_s
        if split := self._planner.two_legs(demand, best, costs, ahead_s, self.prefill_split, now):
            costs, best = [*costs, split], split
        is_first = not demand.is_held and best.prefill_target not in ahead_s
        if is_first and admission.can_go(demand, best, now):
            return self._dispatch(demand, best, costs, now)
        if is_overdue or (is_first and admission.may_wait_there(demand, best, now)):
            lease = self._dispatch(demand, best, costs, now)
            lease.target.note_overflow(lease.charge, demand.job.priority)
            return lease
        demand.choice, demand.reviewed_at = best, now
        if not demand.is_held:
            # The cached tokens that the job waits for now count as wanted, however long they have been idle.
            demand.awaited = best.target.memory.await_path(demand.prefix_path.tip)
        delay_s = patience_s - waited_s if demand.is_held else best.wait_s / 2
        demand.review_at = now + max(delay_s, 2 * POLL_INTERVAL_S)
        self._queue.rank(demand, best.prefill_s)
        return None

    def _patience_s(self, demand: Demand, cost: Cost, now: float) -> float:
        load = self._load
        if not load.open_count and (demand.choice is None or now - load.idle_since > _IDLE_S):
            return 0.0
        prefill_share = load.speeds.prefilling_targets(now) / self._model.target_count
        patience_s = admission.patience_s(demand, cost, load.lineage.resume_chance, prefill_share, now)
        # The hold ends in time for the job to have had its turn by the longest wait.
        return min(patience_s, self._hold.longest_s(demand), self._queue.max_wait_s - cost.wait_s)

    def _review(
        self, demand: Demand, ahead_s: dict[Target, float], now: float
    ) -> Lease | RequestError | None:
        targets = self._eligible(demand.job)
        if not targets:
            self._drop(demand, now)
            return _unavailable()
        demand.stop_awaiting()
        lease = self._consider(demand, self._planner.costs(demand, targets, ahead_s, now), ahead_s, now)
        if lease is not None:
            self._queue.remove(demand)
        return lease

    def _dispatch(self, demand: Demand, cost: Cost, costs: list[Cost], now: float) -> Lease:
        if cost.first_leg is None:
            primer = None
            if self._queue.demands and self.works_ahead:  # first, so that the lease's own claim counts on it
                waiting = islice(self._queue.demands, self._queue.front_length)
                primer = self.ahead.primer(demand.job, cost, waiting, now)
            lease = self._load.open(demand, cost.target, cost.cached_tokens, now, cost.source)
            if primer is not None:
                lease.primer, lease.predicted_cached_tokens = primer, lease.claim.hit.tokens
        else:
            lease = self._load.open_split(demand, cost, now)
            first_leg = lease.open_first_leg
            assert first_leg is not None
            first_leg.target.inflight += 1
            self._peers.note_opened(first_leg)
        lease.costs = costs
        lease.best_cached_tokens = max([each.cached_tokens for each in costs])
        cost.target.inflight += 1
        if demand.job.choice_count > 1:
            cost.target.slots.last_priority = demand.job.priority
        self._model.note_placement(cost)
        self._peers.note_opened(lease)
        self._queue.note_served(demand.job.tenant, cost.prefill_s)
        self._queue.note_running(demand.job.tenant, demand.job.choice_count)
        return lease

    def _end_first_leg(
        self, lease: Lease, now: float, *, ran: bool, cached_tokens: int | None = None
    ) -> None:
        if (first_leg := lease.open_first_leg) is not None:
            self._load.close(first_leg, now, ran=ran, output_tokens=0, cached_tokens=cached_tokens)
            lease.ahead_tokens += first_leg.ahead_tokens
            first_leg.target.inflight -= 1
            self._peers.note_closed(first_leg, ran=ran)

    def _enqueue(self, demand: Demand, now: float) -> None:
        if len(self._queue.demands) >= self.max_queue_length and not demand.job.is_retry:
            displaced = self._queue.displaced_by(demand.job)
            if displaced is None:
                self._load.abandon(demand, now)
                raise self._overloaded(now)
            self._displaced[displaced.job] = self._overloaded(now)
            self._drop(displaced, now)
        self._queue.add(demand)
        if not demand.is_held:
            count_ahead(demand, self._queued_s)

    def _drop(self, demand: Demand, now: float) -> None:
        self._queue.remove(demand)
        self._load.abandon(demand, now)

    def _overloaded(self, now: float) -> RequestError:
        longest_wait_s = now - next(iter(self._queue.demands.values())).arrived_at
        return RequestError(
            "All workers are busy and the router's queue is full. Try again shortly.",
            Fault.OVERLOADED,
            retry_after_s=min(max(longest_wait_s, 1.0), 60.0),
        )


def _unavailable() -> RequestError:
    return RequestError("No worker can take this request now.", Fault.UNAVAILABLE, retry_after_s=1.0)
