"""One engine of a worker: its target in the scheduler, its event feed, and its signs of progress."""

from warmroute.fleet.engines.base import Engine
from warmroute.fleet.engines.info import RankLoad, WorkerInfo
from warmroute.fleet.events.feed import EventFeed
from warmroute.routing.target import Target

# Prefill runs in chunks, and nothing can be seen of an engine until it ends one.
_LARGEST_CHUNK_TOKENS = 8192
_SLOWEST_PREFILL_TOKENS_PER_S = 25.0  # one CPU core
_SLOWDOWN_ALLOWED = 20  # speeds learnt from short prompts flatter a worker


class Rank:
    def __init__(self, number: int, target: Target, info: WorkerInfo, engine: Engine) -> None:
        self.number = number
        self.target = target
        self.source = source = info.ranks[number]
        self._info = info
        self.load: RankLoad | None = None
        self.feed: EventFeed | None = None
        if source:
            decode = engine.decode_events
            self.feed = EventFeed(target.index, source.endpoint, source.replay_endpoint, source.topic, decode)
            self.feed.start()

    @property
    def is_index_complete(self) -> bool:
        """Whether events have told the index of every block since the engine started."""
        return bool(self.feed and self.feed.has_all_batches) and not self.target.index.events_silent

    @property
    def cpu_tier_capacity_tokens(self) -> int | None:
        """0 without a tier, and None if the worker does not tell its size. The index's guess is not shown."""
        index, add_on = self.target.index, self._info.add_on
        if blocks := (self.load and self.load.cpu_tier_blocks) or self._info.cpu_tier_blocks:
            return int(blocks * index.layout.tokens_per_pool_block)
        return None if index.has_cpu_tier or (add_on and add_on.cpu_tier_bytes) else 0

    @property
    def cpu_tier_tokens(self) -> int:
        """By the worker's own figure, or else as far as the index knows."""
        return self._told_tier_tokens() or self.target.index.cpu_tier_tokens

    @property
    def is_cpu_tier_complete(self) -> bool:
        return self.is_index_complete or self._told_tier_tokens() > 0

    def _told_tier_tokens(self) -> int:
        fill = min(self.load.cpu_tier_fill, 1.0) if self.load else 0
        return round(fill * (self.cpu_tier_capacity_tokens or 0))

    def engine_signs(self) -> tuple[float, ...]:
        """Changes whenever the engine is seen to work, for our clients or for anyone else's."""
        load = self.load or RankLoad()
        return (load.generated_tokens, load.kv_usage, self.feed.batches if self.feed else 0)

    def longest_step_s(self) -> float:
        """How long the prefill that it has been given could rightly keep it silent."""
        learnt = self.target.learnt_prefill_tokens_per_s or 0.0
        tokens_per_s = max(learnt / _SLOWDOWN_ALLOWED, _SLOWEST_PREFILL_TOKENS_PER_S)
        return min(self.target.prefill_backlog_tokens, _LARGEST_CHUNK_TOKENS) / tokens_per_s

    def event_warning(self) -> str | None:
        if self.feed is None or self.source is None:
            return None
        if not self.feed.connected:
            return f"its KV events at {self.source.endpoint} cannot be reached, so it is routed by history"
        if self.target.index.events_silent:
            return f"it works but sends no KV events at {self.source.endpoint}, so it is routed by history"
        return None
