"""Enters a request in the tree, its target's ledger and its index together, and takes it out again."""

from warmroute.routing.estimates.lineage import Lineage
from warmroute.routing.estimates.speeds import FleetSpeeds, prefill_work
from warmroute.routing.job import Charge, Job
from warmroute.routing.lease import Demand, Lease
from warmroute.routing.target import Target


class LoadTracker:
    def __init__(self) -> None:
        self.lineage = Lineage()
        self.speeds = FleetSpeeds()
        self.open_count = 0
        self.idle_since = 0.0

    def arrive(self, job: Job, now: float) -> Demand:
        """Each arrival ends in either `abandon` or `open`."""
        # Agents ask for 32,000 tokens and use 200, so `max_tokens` is only a ceiling.
        output_tokens = self.speeds.output_tokens
        if job.max_tokens is not None and job.max_tokens < output_tokens:
            output_tokens = job.max_tokens
        visit = self.lineage.enter(job.prefix.keys(self.lineage.block_tokens), now)
        if (common := visit.common) is not None and not common.idle_since:
            # Siblings that come while their start is first computed gain nothing from copies of it.
            work = prefill_work(0, common.end * self.lineage.block_tokens)
            if now - common.first_seen_at < work * self.speeds.prefill.unit_s:
                visit.common = None
        return Demand(job, now, visit, output_tokens)

    def abandon(self, demand: Demand, now: float) -> None:
        self.lineage.leave(demand.visit.tip, now)

    def open(self, demand: Demand, target: Target, cached_tokens: int, now: float) -> Lease:
        job, block_tokens = demand.job, self.lineage.block_tokens
        prompt_tokens = job.prefix.token_count
        past_blocks = max(prompt_tokens - demand.visit.tip.end * block_tokens, 0)
        charge = Charge(
            demand.visit,
            prompt_tokens,
            prompt_tokens - cached_tokens,
            prefill_work(cached_tokens, prompt_tokens),
            job.choice_count,
            past_blocks + int(demand.output_tokens) * job.choice_count,
            now,
        )
        target.charge(charge, block_tokens)
        self.open_count += 1
        claim = target.index.dispatched(job.prefix, now)
        waited_s = now - demand.arrived_at
        return Lease(job, target, cached_tokens, cached_tokens, waited_s, [], claim, charge)

    def close(
        self, lease: Lease, now: float, *, ran: bool, output_tokens: int, cached_tokens: int | None
    ) -> None:
        if lease.released:
            raise RuntimeError("A lease was released twice.")
        lease.released = True
        lease.target.discharge(lease.charge, now, ran=ran, output_tokens=output_tokens)
        reply_tokens = output_tokens // lease.job.choice_count
        lease.target.index.settled(
            lease.claim, now, ran=ran, cached_tokens=cached_tokens, output_tokens=reply_tokens
        )
        self.lineage.leave(lease.charge.visit.tip, now)
        self.open_count -= 1
        self.idle_since = now
