"""How long cached prefixes lie unused before they are asked for again, learnt from the traffic.

Pauses are counted in tokens, in bins of a logarithmic scale. A prefix that has not come back yet counts
only as having outlasted the bins before its age (a Kaplan-Meier estimate).
"""

from collections.abc import Iterable
from math import log2

_FIRST_BIN_S = 0.125
_BINS_PER_DOUBLING = 4
_BINS = 19 * _BINS_PER_DOUBLING
_RETURN_WINDOW_BINS = 2 * _BINS_PER_DOUBLING


def _bin(pause_s: float) -> int:
    if pause_s < _FIRST_BIN_S:
        return 0
    return min(int(log2(pause_s / _FIRST_BIN_S) * _BINS_PER_DOUBLING) + 1, _BINS - 1)


class Pauses:
    def __init__(self) -> None:
        self._returned = [0.0] * _BINS
        self._resumed = [0.0] * _BINS  # the part that came back as a conversation's next turn
        self._lost = [0.0] * _BINS  # tokens that were forgotten before they came back
        self._horizon = 0  # the first bin beyond the horizon
        # Of all tokens that go idle, the shares still idle and already resumed at the start of each bin.
        self._idle_shares = [1.0] * (_BINS + 1)
        self._resumed_shares = [0.0] * (_BINS + 1)

    def set_horizon(self, pause_s: float) -> None:
        """The longest pause through which a conversation's memory is worth keeping."""
        self._horizon = _bin(pause_s) + 1

    def return_chance(self, idle_s: float) -> float:
        """The chance that a token unused for so long is wanted by the horizon, or by a few times as long."""
        first = _bin(idle_s)
        end = min(max(first + _RETURN_WINDOW_BINS, self._horizon), _BINS)
        return 1 - self._idle_shares[end] / self._idle_shares[first]

    def resume_chance(self, idle_s: float) -> float:
        """The chance that a token unused for so long is in a conversation that goes on by the horizon."""
        first = _bin(idle_s)
        resumed = self._resumed_shares[self._horizon] - self._resumed_shares[first]
        return resumed / self._idle_shares[first] if resumed > 0 else 0.0

    def note_return(self, idle_s: float, tokens: int, *, resumed: bool) -> None:
        position = _bin(idle_s)
        self._returned[position] += tokens
        if resumed:
            self._resumed[position] += tokens

    def note_lost(self, idle_s: float, tokens: int) -> None:
        """We have stopped watching these tokens."""
        self._lost[_bin(idle_s)] += tokens

    def refit(self, still_idle: Iterable[tuple[float, int]], memory_tokens: float) -> None:
        """Takes the ages and sizes of what is idle now, and fades counts beyond `memory_tokens`."""
        lost = sum(self._lost)
        if lost > memory_tokens:
            for counts in self._returned, self._resumed, self._lost:
                counts[:] = [tokens * memory_tokens / lost for tokens in counts]
        unknown = list(self._lost)
        for idle_s, tokens in still_idle:
            unknown[_bin(idle_s)] += tokens
        outlasted, at_risk = 0.0, [0.0] * _BINS
        for position in reversed(range(_BINS)):
            at_risk[position] = outlasted + self._returned[position] + unknown[position] / 2 + 1
            outlasted += self._returned[position] + unknown[position]
        idle, resumed = self._idle_shares, self._resumed_shares
        for position, watched in enumerate(at_risk):
            idle[position + 1] = idle[position] * (1 - self._returned[position] / watched)
            resumed[position + 1] = resumed[position] + idle[position] * self._resumed[position] / watched
