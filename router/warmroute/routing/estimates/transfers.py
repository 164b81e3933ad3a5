"""How long KV takes to reach a GPU from each place, learnt from the first tokens that waited for it."""

from typing import Protocol

from warmroute.routing.estimates.speeds import FleetSpeed

# The first guess weighs as much as this many measured tokens, so one odd timing does not overturn it.
_GUESS_TOKENS = 30_000
# This much of each timing is put down to an engine step and the network, and not to the copy.
_SLACK_S = 0.02
_DECAY = 0.9
# Timings fade by half in this time, so a path that was found slow is tried again.
_HALF_LIFE_S = 600.0


class _Hit(Protocol):
    """The part of the cache's `Hit` that is read here. Estimates do not import the cache."""

    @property
    def cpu_tokens(self) -> int: ...
    @property
    def disk_tokens(self) -> int: ...


class TransferSpeed:
    """Seconds to copy one token's KV. Until measured, it is `guessed_share` of the time to prefill one."""

    def __init__(self, prefill: FleetSpeed, guessed_share: float) -> None:
        self._prefill = prefill
        self._guessed_share = guessed_share
        self._seconds = 0.0
        self._tokens = 0.0

    @property
    def token_s(self) -> float:
        guessed_s = _GUESS_TOKENS * self._guessed_share * self._prefill.unit_s
        return (self._seconds + guessed_s) / (self._tokens + _GUESS_TOKENS)

    def observe(self, tokens: int, seconds: float) -> None:
        self._seconds = self._seconds * _DECAY + max(seconds - _SLACK_S, 0.0)
        self._tokens = self._tokens * _DECAY + tokens

    def fade(self, elapsed_s: float) -> None:
        kept = 0.5 ** (elapsed_s / _HALF_LIFE_S)
        self._seconds *= kept
        self._tokens *= kept


class TransferSpeeds:
    """The guesses are for an 8B model on an H100: 25 GB/s from host memory, 20 from a peer, 8 from disk."""

    def __init__(self, prefill: FleetSpeed) -> None:
        self.cpu = TransferSpeed(prefill, 0.25)
        self.disk = TransferSpeed(prefill, 0.8)
        self.peer = TransferSpeed(prefill, 0.33)
        self.hand_over = TransferSpeed(prefill, 0.33)

    def load_s(self, hit: _Hit) -> float:
        """The time to bring a hit up from a worker's own tiers."""
        return hit.cpu_tokens * self.cpu.token_s + hit.disk_tokens * self.disk.token_s

    def fade(self, elapsed_s: float) -> None:
        for speed in self.cpu, self.disk, self.peer, self.hand_over:
            speed.fade(elapsed_s)
