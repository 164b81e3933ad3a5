"""How many tokens a worker may put into one event, before a reader would notice the delay."""

from collections.abc import Set

_MOST_TOKENS_PER_EVENT = 8  # more saves the router next to nothing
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

    def tokens_per_event(self, url: str, interval_s: float) -> int:
        """One, until the worker has been timed."""
        token_s = self._token_s.get(url)
        if token_s is None or interval_s <= token_s:
            return 1
        return int(interval_s / max(token_s, interval_s / _MOST_TOKENS_PER_EVENT))

    def forget_departed(self, members: Set[str]) -> None:
        self._token_s = {url: token_s for url, token_s in self._token_s.items() if url in members}
