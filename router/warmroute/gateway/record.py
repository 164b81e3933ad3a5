"""What logs, metrics and /admin say of requests. It holds no prompt, key or salt."""

import re

from msgspec import Struct

from warmroute.routing.lease import Cost, Lease
from warmroute.routing.misses import Miss

TIERS = ("gpu", "cpu", "disk", "peer")
_REPLY_ID = re.compile(rb'"id": ?"([\w.:=+-]{1,128})"')
_REPLY_HEAD_BYTES = 512  # every dialect writes the reply's id before its content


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
    is_split: bool = False  # whether `source` would compute the prompt, and not have it cached
    is_chosen: bool = False

    @classmethod
    def of(cls, cost: Cost, lease: Lease) -> "Candidate":
        is_split, has_split = cost.first_leg is not None, bool(lease.plan and lease.plan.prefill)
        is_chosen = cost.target is lease.target and is_split == has_split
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
    forwarded_for: str | None = None  # from X-Forwarded-For, which is not verified
    user: str | None = None  # from the request's body, which is not verified
    model: str | None = None
    prompt_mode: str | None = None
    worker: str | None = None
    prompt_tokens: int = 0
    predicted_cached_tokens: int | None = None
    cached_tokens: int | None = None
    estimated_cached_tokens: int | None = None  # the prediction, where the worker gave no count
    ahead_tokens: int = 0  # the part of `cached_tokens` that was computed ahead, and so counts as missed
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
    rank_count: int = 0  # all of the model's ranks; `costs` may cover only a shortlist
    is_follow_up: bool = False  # its messages hold an earlier reply
    reply_id: str | None = None  # the id in the reply's body

    @property
    def is_answered(self) -> bool:
        """Whether its prompt counts in the hit rate. No usage comes for one that fails or is cancelled."""
        return self.outcome == "ok" and self.worker is not None and self.charged_prompt_tokens > 0

    @property
    def move_outcome(self) -> str | None:
        """The kind of move if it worked, or "failed". None without a move, or without the usage to tell."""
        if self.kv_move is None:
            return None
        if (self.failed_moves or self.failures) and "peer" not in self.tier_tokens:
            return "failed"
        is_known = self.is_answered and (self.kv_move == "split" or self.cached_tokens is not None)
        return self.kv_move if is_known else None

    def token_sources(self) -> dict[str, int]:
        """An answered prompt's tokens, by the tier that had them or the cause of their miss.

        An upstream's tokens are only told apart as cached or computed.
        """
        if not self.is_answered:
            return {}
        if not self.has_cache_use:
            return {"unreported": self.prompt_tokens}
        cached, uncached = self.hit_tokens, self.prompt_tokens - self.hit_tokens
        if self.predicted_cached_tokens is None:
            sources = {"upstream_cached": cached, "upstream_computed": uncached}
        else:
            # A hit runs through the tiers in their order, so a short one lacks the last of them.
            foreseen = {tier: self.tier_tokens.get(tier, 0) for tier in TIERS}
            sources = _share_out(cached, foreseen, "gpu") | _share_out(
                uncached, self.missed_tokens, "unreported"
            )
        return {source: tokens for source, tokens in sources.items() if tokens}

    def note_reply(self, data: bytes) -> None:
        """Takes the reply's id from the first bytes that have one, whoever made it."""
        if self.reply_id is None and (found := _REPLY_ID.search(data, 0, _REPLY_HEAD_BYTES)):
            self.reply_id = found[1].decode()

    @property
    def hit_tokens(self) -> int:
        """What the hit rate counts."""
        return (self.cached_tokens or 0) + (self.estimated_cached_tokens or 0) - self.ahead_tokens

    @property
    def has_cache_use(self) -> bool:
        return self.cached_tokens is not None or self.estimated_cached_tokens is not None

    @property
    def estimated_prompt_tokens(self) -> int:
        """Those whose hits and causes rest on the prediction."""
        return self.prompt_tokens if self.is_answered and self.estimated_cached_tokens is not None else 0

    def add_cache_use(self, predicted_tokens: int, cached_tokens: int | None, miss: Miss) -> None:
        """Adds one prompt's figures. The first call replaces the prediction that was noted at placement."""
        earlier_tokens = (self.predicted_cached_tokens or 0) if self.has_cache_use else 0
        self.predicted_cached_tokens = earlier_tokens + predicted_tokens
        if cached_tokens is None:
            self.estimated_cached_tokens = (self.estimated_cached_tokens or 0) + predicted_tokens
        else:
            self.cached_tokens = (self.cached_tokens or 0) + cached_tokens
        for cause, tokens in miss.tokens.items():
            self.missed_tokens[cause] = self.missed_tokens.get(cause, 0) + tokens
        self.diverged_at_message = miss.diverged_at_message


def _share_out(tokens: int, claims: dict[str, int], rest_name: str) -> dict[str, int]:
    """Meets the claims in their order while the tokens last. What is left goes to `rest_name`."""
    shares = {}
    for name, claimed in claims.items():
        shares[name] = min(claimed, tokens)
        tokens -= shares[name]
    return shares | {rest_name: shares.get(rest_name, 0) + tokens}
