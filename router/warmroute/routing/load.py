"""Enters a request in the lineage, its target's load and its index together, and takes it out again."""

from warmroute.routing.ahead import WorkAhead
from warmroute.routing.cache.claim import Hit
from warmroute.routing.estimates.lineage import Lineage
from warmroute.routing.estimates.speeds import FleetSpeeds, prefill_work
from warmroute.routing.estimates.transfers import TransferSpeed, TransferSpeeds
from warmroute.routing.job import Charge, Job, Transfer
from warmroute.routing.lease import Cost, Demand, Lease, Plan
from warmroute.routing.target import Target

# After a failed move, its source is passed over for long enough that a health probe can judge it.
_COOLDOWN_S = 5.0
# If a pull ends this much later than computing the prompt would have, its source is taken to hang, and is
# passed over for `_LATE_COOLDOWN_S`.
_LATE_S = 5.0
_LATE_COOLDOWN_S = 30.0


class LoadTracker:
    def __init__(self) -> None:
        self.lineage = Lineage()
        self.speeds = FleetSpeeds()
        self.transfers = TransferSpeeds(self.speeds.prefill)
        self.ahead = WorkAhead(self.lineage)
        self.open_count = 0
        self.idle_since = 0.0

    def arrive(self, job: Job, now: float) -> Demand:
        """Each arrival ends in either `abandon` or `open`."""
        # Agents ask for 32,000 tokens and use 200, so `max_tokens` is only a ceiling.
        output_tokens = self.speeds.output_tokens
        if job.max_tokens is not None and job.max_tokens < output_tokens:
            output_tokens = job.max_tokens
        prefix_path = self.lineage.enter(job.prefix.keys(self.lineage.block_tokens), now)
        self.ahead.note_arrival(prefix_path.tip)
        if (common := prefix_path.common) is not None and not common.idle_since:
            # While a shared start is first being computed, waiting for it beats computing it elsewhere too.
            work = prefill_work(0, common.end * self.lineage.block_tokens)
            if now - common.first_seen_at < work * self.speeds.prefill.unit_s:
                prefix_path.common = None
        return Demand(job, now, prefix_path, output_tokens)

    def abandon(self, demand: Demand, now: float) -> None:
        demand.stop_awaiting()
        self.lineage.leave(demand.prefix_path.tip, now)

    def open(
        self, demand: Demand, target: Target, cached_tokens: int, now: float, source: Target | None = None
    ) -> Lease:
        """Gives the job its lease. With a `source`, the `cached_tokens` beyond the target's own hit are
        pulled from there.
        """
        lease = self._lease(demand, target, cached_tokens, now, moved=source is not None)
        charge, hit = lease.charge, lease.claim.hit
        if source is not None:
            lease.plan = Plan(source, None, cached_tokens - hit.tokens)
            charge.transfer = self._move(lease, self.transfers.peer, hit.tokens, cached_tokens)
            charge.transfer.other_parts_s = self.transfers.load_s(hit)
            charge.transfer.seconds += charge.transfer.other_parts_s
            source.borrowers.add(charge)
        elif hit.cpu_tokens or hit.disk_tokens:
            charge.transfer = self._load(hit)
        target.charge(charge, self.lineage.block_tokens)
        return lease

    def open_split(self, demand: Demand, cost: Cost, now: float) -> Lease:
        """Charges both legs. The second holds its slot and memory, and starts at `prefilled`."""
        assert cost.first_leg is not None
        source, prompt_tokens = cost.first_leg.target, demand.job.prefix.token_count
        self.lineage.share(demand.prefix_path.tip)
        first_demand = Demand(demand.job, demand.arrived_at, demand.prefix_path, 1.0)
        first_leg = self.open(first_demand, source, cost.cached_tokens, now)
        first_leg.charge.streams = first_leg.charge.timed = True  # its reply is its first token
        lease = self._lease(demand, cost.target, prompt_tokens, now, moved=True)
        charge, held_tokens = lease.charge, lease.claim.hit.gpu_tokens
        charge.transfer = self._move(lease, self.transfers.hand_over, held_tokens, prompt_tokens)
        charge.expected_s = cost.wait_s + cost.prefill_s
        cost.target.reserve(charge, self.lineage.block_tokens)
        lease.predicted_cached_tokens = cost.cached_tokens
        lease.plan = Plan(source, first_leg, prompt_tokens - held_tokens)
        return lease

    def start_second_leg(self, lease: Lease, now: float) -> None:
        if lease.charge.first_token_at is None:
            lease.charge.dispatched_at = now
            lease.target.begin_prefill(lease.charge)

    def drop_move(self, lease: Lease, now: float, *, failed: bool) -> None:
        """Charges the lease's own target with all that was to come from elsewhere."""
        assert lease.plan is not None
        charge, hit, source = lease.charge, lease.claim.hit, lease.plan.source
        source.borrowers.discard(charge)
        if failed:
            _cool_down(source, now + _COOLDOWN_S)
        lease.plan, lease.predicted_cached_tokens = None, hit.tokens
        if charge.first_token_at is None:
            lease.target.end_prefill(charge)
            charge.new_tokens = charge.prompt_tokens - hit.tokens
            charge.work = prefill_work(hit.tokens, charge.prompt_tokens)
            charge.transfer = self._load(hit) if hit.tokens > hit.gpu_tokens else None
            charge.dispatched_at = now
            lease.target.begin_prefill(charge)

    def first_token(self, lease: Lease, now: float) -> None:
        charge, plan = lease.charge, lease.plan
        if plan is not None:
            plan.source.borrowers.discard(charge)
            computing_s = prefill_work(0, charge.prompt_tokens) * lease.target.prefill.unit_s
            if now - charge.dispatched_at > charge.expected_s + computing_s + _LATE_S:
                _cool_down(plan.source, now + _LATE_COOLDOWN_S)
        lease.target.note_first_token(charge, now)

    def close(
        self,
        lease: Lease,
        now: float,
        *,
        ran: bool,
        output_tokens: int,
        cached_tokens: int | None,
        turn_ended: bool = False,
    ) -> None:
        if lease.released:
            raise RuntimeError("A lease was released twice.")
        lease.released = True
        if lease.charge.transfer is not None:
            self._settle_transfer(lease, lease.charge.transfer, cached_tokens, now)
        lease.target.discharge(lease.charge, now, ran=ran, output_tokens=output_tokens, turn_ended=turn_ended)
        reply_tokens = output_tokens // lease.job.choice_count
        lease.target.index.settled(
            lease.claim, now, ran=ran, cached_tokens=cached_tokens, output_tokens=reply_tokens
        )
        if ran:
            found_tokens = lease.predicted_cached_tokens if cached_tokens is None else cached_tokens
            lease.ahead_tokens += self.ahead.note_answer(lease.charge.prefix_path.tip, found_tokens)
            lease.ahead_tokens = min(lease.ahead_tokens, found_tokens)
        self.lineage.leave(lease.charge.prefix_path.tip, now, turn_ended)
        self.open_count -= 1
        self.idle_since = now

    def _lease(self, demand: Demand, target: Target, cached_tokens: int, now: float, *, moved: bool) -> Lease:
        job = demand.job
        prompt_tokens = job.prefix.token_count
        past_blocks = max(prompt_tokens - demand.prefix_path.tip.end * self.lineage.block_tokens, 0)
        charge = Charge(
            demand.prefix_path,
            prompt_tokens,
            prompt_tokens - cached_tokens,
            prefill_work(cached_tokens, prompt_tokens),
            job.choice_count,
            past_blocks + int(demand.output_tokens) * job.choice_count,
            now,
        )
        if not job.streams:
            charge.streams = charge.timed = False
        self.open_count += 1
        claim = target.index.dispatched(job.prefix, now, moved=moved)
        charge.checkpoint_tokens = target.checkpoint_tokens(demand, cached_tokens)
        return Lease(job, target, cached_tokens, cached_tokens, now - demand.arrived_at, [], claim, charge)

    def _load(self, hit: Hit) -> Transfer:
        cpu, disk, seconds = self.transfers.cpu, self.transfers.disk, self.transfers.load_s(hit)
        speed, tokens = (disk, hit.disk_tokens) if hit.disk_tokens else (cpu, hit.cpu_tokens)
        return Transfer(speed, tokens, seconds, seconds - tokens * speed.token_s)

    def _move(self, lease: Lease, speed: TransferSpeed, start_tokens: int, end_tokens: int) -> Transfer:
        tokens, block_tokens = end_tokens - start_tokens, lease.target.index.block_tokens
        keys, middle = lease.job.prefix.keys(block_tokens), (start_tokens + end_tokens) // 2 // block_tokens
        middle_key = keys[middle] if middle < len(keys) else None
        return Transfer(speed, tokens, tokens * speed.token_s, 0.0, middle, middle_key)

    def _settle_transfer(
        self, lease: Lease, transfer: Transfer, cached_tokens: int | None, now: float
    ) -> None:
        plan = lease.plan
        if plan is not None:
            plan.source.borrowers.discard(lease.charge)
        # After a split the count is the first leg's, and says nothing of the copy.
        is_split = plan is not None and plan.prefill is not None
        missed = 0 if is_split or cached_tokens is None else lease.predicted_cached_tokens - cached_tokens
        if plan is not None and missed >= transfer.tokens:
            _cool_down(plan.source, now + _COOLDOWN_S)
        if transfer.measured_s is not None and 10 * missed < transfer.tokens:
            transfer.speed.observe(transfer.tokens, transfer.measured_s)


def _cool_down(source: Target, until: float) -> None:
    source.cooldown_until = max(source.cooldown_until, until)
