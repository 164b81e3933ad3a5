"""A job's way to a target: what it asks, what that costs, and the place that it gets."""

from msgspec import Struct

from warmroute.routing.cache.claim import Claim
from warmroute.routing.estimates.lineage import Cohort, PrefixPath
from warmroute.routing.job import Charge, Job
from warmroute.routing.target import Target


class Cost(Struct, eq=False):
    """What a job would cost on one target, in seconds weighted as `total_s` sums them."""

    target: Target
    cached_tokens: int
    wait_s: float  # for the prompts ahead of it, and for memory
    prefill_s: float
    delay_s: float  # to the requests that its prefill stalls
    decode_s: float  # its own, and the slowdown of the batch
    eviction_s: float  # to recompute what it pushes out
    crowding_s: float  # spreads new conversations where all else is equal
    total_s: float
    source: Target | None = None  # whose KV would be moved here
    transfer_s: float = 0.0  # the part of `prefill_s` that goes to copying KV, from a tier or from `source`
    first_leg: "Cost | None" = None  # on `source`, if that would compute the prompt

    @property
    def prefill_target(self) -> Target:
        """The target that would compute the prompt, and so the one whose turn the job waits for."""
        return self.target if self.first_leg is None else self.first_leg.target


class Demand(Struct, eq=False):
    """A job from its arrival on, with what the scheduler has worked out about it."""

    job: Job
    arrived_at: float
    prefix_path: PrefixPath
    output_tokens: float  # expected, for each choice
    # The rest is set while it waits.
    rank: float = 0.0  # the lowest goes first
    choice: Cost | None = None  # the cheapest at its last review
    is_held: bool = False  # it waits for memory on any target, and not for its turn on `choice`
    reviewed_at: float = 0.0
    review_at: float = 0.0
    awaited: list[tuple[Cohort, int]] = []  # the cached tokens on `choice` that it counts on

    def stop_awaiting(self) -> None:
        while self.awaited:
            cohort, tokens = self.awaited.pop()
            cohort.awaited_tokens -= tokens

    @property
    def is_under_way(self) -> bool:
        """Whether the job is the next turn of a conversation, and does not just share a start with others."""
        return (
            not self.prefix_path.has_many_siblings
            and 2 * self.prefix_path.known_tokens > self.job.prefix.token_count
        )


class Plan(Struct, eq=False):
    """Where a lease's KV comes from: pulled from `source`, or computed there first if `prefill` is set."""

    source: Target
    prefill: "Lease | None"
    moved_tokens: int


class Lease(Struct, eq=False):
    """A job's place on a target. It is released exactly once."""

    job: Job
    target: Target
    predicted_cached_tokens: int
    best_cached_tokens: int  # on any target that could have taken it
    waited_s: float
    costs: list[Cost]  # of every target, or of the shortlist in a large fleet
    claim: Claim
    charge: Charge
    released: bool = False
    plan: Plan | None = None  # None if its own target does everything
    primer: Claim | None = None  # a start of its prompt to send first, until it ends (see ahead.py)
    ahead_tokens: int = 0  # known at its release: the part of its hit that was computed ahead for it

    @property
    def open_first_leg(self) -> "Lease | None":
        first_leg = self.plan.prefill if self.plan else None
        return None if first_leg is None or first_leg.released else first_leg
