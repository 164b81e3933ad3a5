"""One engine of a worker: its target in the scheduler, its event feed, and its signs of progress."""

from warmroute.fleet.client.address import EventSource
from warmroute.fleet.engines.base import Engine
from warmroute.fleet.engines.info import RankLoad
from warmroute.fleet.events.feed import EventFeed
from warmroute.routing.target import Target

# Prefill runs in chunks, and nothing can be seen of an engine until it ends one.
_LARGEST_CHUNK_TOKENS = 8192
_SLOWEST_PREFILL_TOKENS_PER_S = 25.0  # one CPU core
_SLOWDOWN_ALLOWED = 20  # speeds learnt from short prompts flatter a worker


class Rank:
    def __init__(self, number: int, target: Target, source: EventSource | None, engine: Engine) -> None:
        self.number = number
        self.target = target
        self.source = source
        self.load: RankLoad | None = None
        self.feed: EventFeed | None = None
        if source:
            decode = engine.decode_events
            self.feed = EventFeed(target.index, source.endpoint, source.replay_endpoint, source.topic, decode)
            self.feed.start()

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
