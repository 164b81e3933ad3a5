"""What logs, metrics and /admin say of a request. It holds no prompt, key or salt."""

from collections import Counter, OrderedDict

from msgspec import Struct

from warmroute.request import JsonObject
from warmroute.routing.misses import Miss
from warmroute.routing.scheduler import Cost

_KEPT_RECORDS = 2048


class Failure(Struct):
    worker: str
    kind: str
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

    @classmethod
    def of(cls, cost: Cost) -> "Candidate":
        return cls(
            cost.target.worker, cost.target.rank, cost.cached_tokens, cost.total_s, cost.wait_s,
            cost.prefill_s, cost.delay_s, cost.decode_s, cost.eviction_s, cost.crowding_s,
        )  # fmt: skip


class Record(Struct, kw_only=True):
    id: str
    route: str
    started_unix_s: float
    status: int = 0
    outcome: str = "ok"  # or "hung_up", or the fault's name
    tenant: str | None = None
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

    def add_cache_use(self, predicted_tokens: int, cached_tokens: int, miss: Miss) -> None:
        """One prompt's share. The first replaces the prediction that was made at its placement."""
        earlier_tokens = 0 if self.cached_tokens is None else self.predicted_cached_tokens or 0
        self.predicted_cached_tokens = earlier_tokens + predicted_tokens
        self.cached_tokens = (self.cached_tokens or 0) + cached_tokens
        for cause, tokens in miss.tokens.items():
            self.missed_tokens[cause] = self.missed_tokens.get(cause, 0) + tokens
        self.diverged_at_message = miss.diverged_at_message


class RecentRecords:
    def __init__(self) -> None:
        self._by_id: OrderedDict[str, Record] = OrderedDict()

    def add(self, record: Record) -> None:
        self._by_id.pop(record.id, None)
        self._by_id[record.id] = record
        if len(self._by_id) > _KEPT_RECORDS:
            self._by_id.popitem(last=False)

    def get(self, request_id: str) -> Record | None:
        return self._by_id.get(request_id)

    def ended_since(self, unix_s: float, at_least: int) -> list[Record]:
        """Newest first."""
        records: list[Record] = []
        for record in reversed(self._by_id.values()):
            if len(records) >= at_least and ended_unix_s(record) < unix_s:
                break
            records.append(record)
        return records


def ended_unix_s(record: Record) -> float:
    return record.started_unix_s + record.duration_s


def summarize(records: list[Record]) -> JsonObject:
    reported = [record for record in records if record.cached_tokens is not None]
    prompt_tokens = sum(record.prompt_tokens for record in reported)
    cached_tokens = sum(record.cached_tokens or 0 for record in reported)
    exact_count = sum(record.predicted_cached_tokens == record.cached_tokens for record in reported)
    first_token_s = sorted(record.first_token_s for record in records if record.first_token_s is not None)
    missed_tokens: Counter[str] = Counter()
    for record in records:
        missed_tokens.update(record.missed_tokens)
    return {
        "requests": len(records),
        "errors": sum(record.outcome not in ("ok", "hung_up") for record in records),
        "prompt_tokens": prompt_tokens,
        "cached_tokens": cached_tokens,
        "completion_tokens": sum(record.completion_tokens for record in records),
        "hit_rate": cached_tokens / prompt_tokens if prompt_tokens else None,
        "exact_prediction_rate": exact_count / len(reported) if reported else None,
        "first_token_p50_s": _percentile(first_token_s, 0.5),
        "first_token_p99_s": _percentile(first_token_s, 0.99),
        "missed_tokens": missed_tokens,
    }


def _percentile(ascending: list[float], share: float) -> float | None:
    return ascending[int(len(ascending) * share)] if ascending else None
