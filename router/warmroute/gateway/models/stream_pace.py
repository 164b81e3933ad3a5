"""How many tokens a worker may put into one event, before a reader or a time-out would notice the delay."""

from collections.abc import Set

from warmroute.settings import ModelSettings

_MOST_TOKENS_PER_EVENT = 8  # more saves the router next to nothing, since a stream's reader costs the rest
_MOST_UNWATCHED_TOKENS_PER_EVENT = 128  # for a client that waits for the whole reply
_UNWATCHED_EVENTS_PER_STALL = 10  # so that a worker which slows down is not taken for hung
_FEWEST_TIMED_TOKENS = 8
_NEW_TIME_WEIGHT = 0.3


class StreamPace:
    """Tracks each worker's time per token. A slower time is taken at once, and a faster one gradually."""

    def __init__(self) -> None:
        self._token_s: dict[str, float] = {}

    def observe(self, url: str, output_tokens: int, since_first_token_s: float) -> None:
        if output_tokens >= _FEWEST_TIMED_TOKENS:
            seen_s = since_first_token_s / (output_tokens - 1)
            known_s = self._token_s.get(url, seen_s)
            self._token_s[url] = max(seen_s, known_s + _NEW_TIME_WEIGHT * (seen_s - known_s))

    def tokens_per_event(self, url: str, settings: ModelSettings, *, streams: bool) -> int:
        """One, until the worker has been timed. `streams` is whether the client reads a stream."""
        interval_s, most_tokens = settings.stream_interval_ms / 1000, _MOST_TOKENS_PER_EVENT
        if interval_s and not streams:
            interval_s = settings.stall_timeout_s / _UNWATCHED_EVENTS_PER_STALL
            most_tokens = _MOST_UNWATCHED_TOKENS_PER_EVENT
        token_s = self._token_s.get(url)
        if token_s is None or interval_s <= token_s:
            return 1
        return int(interval_s / max(token_s, interval_s / most_tokens))

    def tokens_in(self, url: str, duration_s: float) -> int:
        """How many tokens the worker makes of one reply in this time. 0, until it has been timed."""
        token_s = self._token_s.get(url)
        return int(duration_s / token_s) if token_s else 0

    def forget_departed(self, members: Set[str]) -> None:
        self._token_s = {url: token_s for url, token_s in self._token_s.items() if url in members}
