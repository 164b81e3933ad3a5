"""What the scheduler is asked for, and what a target is charged for it."""

from typing import Any

from msgspec import Struct

from warmroute.routing.cache.keys import Prefix
from warmroute.routing.estimates.lineage import PrefixPath
from warmroute.routing.estimates.transfers import TransferSpeed

NORMAL_PRIORITY = 1  # 0 is high, and 2 is low
AHEAD_PRIORITY = 3  # of work done ahead, which no client waits for


class Job(Struct, eq=False):
    prefix: Prefix
    max_tokens: int | None = None
    choice_count: int = 1
    priority: int = NORMAL_PRIORITY
    tenant: str = ""
    excluded: set[str] = set()  # worker URLs
    allowed: frozenset[str] | None = None  # the workers that have its adapter
    owner: Any = None  # whatever the caller needs to find its request again
    may_move: bool = True  # its KV may come from another worker
    streams: bool = True  # an event will mark its first token

    @property
    def is_retry(self) -> bool:
        """Whether a worker has failed it already. Its client may be in the middle of the reply."""
        return bool(self.excluded)


class Transfer(Struct, eq=False):
    """KV that must reach the GPU before a request can start.

    If it comes from several places, `speed` and `tokens` describe the slowest, and `other_parts_s` the rest.
    """

    speed: TransferSpeed
    tokens: int
    seconds: float
    other_parts_s: float = 0.0
    # For KV from another worker: one block in its middle. A later job that has this block needs that KV too.
    middle_block: int = 0
    middle_key: int | None = None
    measured_s: float | None = None


class Charge(Struct, eq=False):
    """One request's entry in a target's load."""

    prefix_path: PrefixPath
    prompt_tokens: int
    new_tokens: int
    work: float  # of its prefill, as `prefill_work` counts it
    choice_count: int
    extra_tokens: int  # memory beyond the prompt's full blocks
    dispatched_at: float
    first_token_at: float | None = None
    # The target's total prefill time and context at the first token, to learn its decode speed from.
    prefill_clock_s: float = 0.0
    context_tokens: int = 0
    transfer: Transfer | None = None
    streams: bool = True
    timed: bool = True  # the time to its first token shows the worker's speed
    expected_s: float = 0.0  # from its dispatch to its first token
    place: int = 0  # how many sequences the target had, this one included, when it was sent
    checkpoint_tokens: int = 0  # the memory that a hybrid model's checkpoints take, also after it ends
    overflow_class: int | None = None  # its priority, if it was sent to a target that had no room
