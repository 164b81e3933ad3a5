"""How long cached prefixes lie unused before they are asked for again, learnt from the traffic.

Pauses are counted in tokens, in bins that double in length. A prefix that has not come back yet counts
only as having outlasted the bins before its age (a Kaplan-Meier estimate).
"""

from collections.abc import Iterable

_FIRST_BIN_S = 0.125
_BINS = 20


def _bin(pause_s: float) -> int:
    return min(int(max(pause_s, 0.0) / _FIRST_BIN_S).bit_length(), _BINS - 1)


class Pauses:
    def __init__(self) -> None:
        self._returned = [0.0] * _BINS
        self._lost = [0.0] * _BINS
        self._chances = [0.0] * _BINS

    def return_chance(self, idle_s: float) -> float:
        """The chance that a token unused for this long is asked for within a few times as long."""
        return self._chances[_bin(idle_s)]

    def note_return(self, idle_s: float, tokens: int) -> None:
        self._returned[_bin(idle_s)] += tokens

    def note_lost(self, idle_s: float, tokens: int) -> None:
        """We have stopped watching these tokens."""
        self._lost[_bin(idle_s)] += tokens

    def refit(self, still_idle: Iterable[tuple[float, int]], memory_tokens: float) -> None:
        """Takes the ages and sizes of what is idle now, and fades counts beyond `memory_tokens`."""
        lost = sum(self._lost)
        if lost > memory_tokens:
            self._returned = [tokens * memory_tokens / lost for tokens in self._returned]
            self._lost = [tokens * memory_tokens / lost for tokens in self._lost]
        unknown = list(self._lost)
        for idle_s, tokens in still_idle:
            unknown[_bin(idle_s)] += tokens
        outlasted = later_hazard = 0.0
        for position in reversed(range(_BINS)):
            returned = self._returned[position]
            hazard = returned / (outlasted + returned + unknown[position] / 2 + 1)
            self._chances[position] = 1 - (1 - hazard) * (1 - later_hazard)
            outlasted += returned + unknown[position]
            later_hazard = hazard
