"""What the scheduler is asked for, and what a target is charged for it."""

from typing import Any

from msgspec import Struct

from warmroute.routing.cache.keys import Prefix
from warmroute.routing.estimates.lineage import PrefixPath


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


class Charge(Struct, eq=False):
    """One request's entry in a target's ledger."""

    visit: PrefixPath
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
