"""What the scheduler is asked for, and what it answers with."""

from typing import TYPE_CHECKING, Any

from msgspec import Struct

from warmroute.routing.cache.index import Claim
from warmroute.routing.cache.keys import Prefix
from warmroute.routing.estimates.lineage import Visit

if TYPE_CHECKING:
    from warmroute.routing.target import Target


class Job(Struct, eq=False):
    prefix: Prefix
    max_tokens: int | None = None
    choice_count: int = 1
    priority: int = 1  # 0 high, 1 normal, 2 low
    tenant: str = ""
    excluded: set[str] = set()  # worker URLs
    allowed: frozenset[str] | None = None  # the workers that have its adapter
    owner: Any = None

    @property
    def is_retry(self) -> bool:
        """It was admitted once, and its client may be in the middle of the reply."""
        return bool(self.excluded)


class Cost(Struct, eq=False):
    """What a job would cost on one target, in seconds weighted as `total_s` sums them."""

    target: "Target"
    cached_tokens: int
    wait_s: float  # for the prompts ahead of it, and for memory
    prefill_s: float
    delay_s: float  # to the requests that its prefill stalls
    decode_s: float  # its own, and the slowdown of the batch
    eviction_s: float  # to recompute what it pushes out
    crowding_s: float  # spreads new conversations where all else is equal
    total_s: float


class Demand(Struct, eq=False):
    """A job from its arrival on, with what the scheduler has worked out about it."""

    job: Job
    arrived_at: float
    visit: Visit
    output_tokens: float  # expected, for each choice
    # The rest is set while it waits.
    rank: float = 0.0
    choice: Cost | None = None
    deferred: bool = False  # it waits for memory anywhere, not for its turn on `choice`
    reviewed_at: float = 0.0
    review_at: float = 0.0


class Lease(Struct, eq=False):
    """A job's place on a target. It is released exactly once."""

    job: Job
    target: "Target"
    predicted_cached_tokens: int
    best_cached_tokens: int  # on any target that could have taken it
    waited_s: float
    costs: list[Cost]  # of every target, or of the shortlist in a large fleet
    claim: Claim
    charge: "Charge"
    released: bool = False


class Charge(Struct, eq=False):
    """One request's entry in a target's ledger."""

    visit: Visit
    prompt_tokens: int
    new_tokens: int
    work: float
    choice_count: int
    extra_tokens: int  # memory beyond the prompt's full blocks
    dispatched_at: float
    first_token_at: float | None = None
    # The target's state at the first token, to learn its decode speed from.
    prefill_clock_s: float = 0.0
    context_tokens: int = 0
