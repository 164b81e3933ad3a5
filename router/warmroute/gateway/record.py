"""What logs, metrics and /admin say of requests. It holds no prompt, key or salt."""

from msgspec import Struct

from warmroute.routing.lease import Cost, Lease
from warmroute.routing.misses import Miss


class Failure(Struct):
    worker: str
    kind: str
    reason: str


class Fallback(Struct):
    model: str
    reason: str


class Candidate(Struct, gc=False):
    """What the request would have cost on one worker, in seconds."""

    worker: str
    rank: int | None
    cached_tokens: int
    total_s: float
    wait_s: float
    prefill_s: float
    delay_s: float
    decode_s: float
    eviction_s: float
    crowding_s: float
    source: str | None = None  # the worker whose KV would be moved here
    transfer_s: float = 0.0  # the part of `prefill_s` that copies KV
    is_split: bool = False  # `source` would compute the prompt, where otherwise it has it already
    is_chosen: bool = False

    @classmethod
    def of(cls, cost: Cost, lease: Lease | None = None) -> "Candidate":
        is_split, has_split = cost.first_leg is not None, bool(lease and lease.plan and lease.plan.prefill)
        is_chosen = lease is not None and cost.target is lease.target and is_split == has_split
        return cls(
            cost.target.worker, cost.target.rank, cost.cached_tokens, cost.total_s, cost.wait_s,
            cost.prefill_s, cost.delay_s, cost.decode_s, cost.eviction_s, cost.crowding_s,
            cost.source.worker if cost.source else None, cost.transfer_s, is_split, is_chosen,
        )  # fmt: skip


class Record(Struct, kw_only=True):
    id: str
    route: str
    started_unix_s: float
    status: int = 0
    outcome: str = "ok"  # or "hung_up", or the fault's name
    tenant: str | None = None
    key_id: str | None = None
    key_name: str | None = None  # a stored key's name, or a token's user
    actor: str | None = None  # the operator, on an admin route
    address: str | None = None
    forwarded_for: str | None = None  # as a proxy or the client says
    user: str | None = None  # as the request says
    model: str | None = None
    prompt_mode: str | None = None
    worker: str | None = None
    prompt_tokens: int = 0
    predicted_cached_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int = 0
    render_s: float | None = None
    queue_s: float | None = None
    first_token_s: float | None = None
    duration_s: float = 0.0
    repairs: dict[str, int] = {}  # by kind
    failures: list[Failure] = []
    continuations: int = 0
    missed_tokens: dict[str, int] = {}  # by cause
    diverged_at_message: int | None = None
    costs: list[Candidate] = []
    reason: str | None = None  # why it failed
    param: str | None = None  # the field at fault
    charged_prompt_tokens: int = 0  # of the prompts that reached a worker, however the request ended
    kv_move: str | None = None  # "pull" or "split"
    kv_source: str | None = None
    failed_moves: int = 0
    tier_tokens: dict[str, int] = {}  # the predicted cached tokens, by place: gpu, cpu, disk or peer
    fallbacks: list[Fallback] = []  # the models that were tried before `model`

    def add_cache_use(self, predicted_tokens: int, cached_tokens: int, miss: Miss) -> None:
        """Adds one prompt's figures. The first call replaces the prediction that was noted at placement."""
        earlier_tokens = 0 if self.cached_tokens is None else self.predicted_cached_tokens or 0
        self.predicted_cached_tokens = earlier_tokens + predicted_tokens
        self.cached_tokens = (self.cached_tokens or 0) + cached_tokens
        for cause, tokens in miss.tokens.items():
            self.missed_tokens[cause] = self.missed_tokens.get(cause, 0) + tokens
        self.diverged_at_message = miss.diverged_at_message
