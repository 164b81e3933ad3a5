"""How long cached prefixes lie unused before they are asked for again, learnt from the traffic.

Pauses are counted in tokens, in bins that double in length. A prefix that has not come back yet counts
only as having outlasted the bins before its age (a Kaplan-Meier estimate).
"""

from collections.abc import Iterable

_FIRST_BIN_S = 0.125
_BINS = 20
_MINUTE_BIN = 9  # up to 64 s


def _bin(pause_s: float) -> int:
    return min(int(max(pause_s, 0.0) / _FIRST_BIN_S).bit_length(), _BINS - 1)


class Pauses:
    def __init__(self) -> None:
        self._returned = [0.0] * _BINS
        self._resumed = [0.0] * _BINS  # the part that came back as a conversation's next turn
        self._lost = [0.0] * _BINS
        self._return_chances = [0.0] * _BINS
        self._resume_chances = [0.0] * _BINS

    def return_chance(self, idle_s: float) -> float:
        """The chance that a token unused for this long is asked for within a few times as long."""
        return self._return_chances[_bin(idle_s)]

    def resume_chance(self, idle_s: float) -> float:
        """The chance that it belongs to a conversation that goes on within about a minute."""
        return self._resume_chances[_bin(idle_s)]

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
        outlasted = later_hazard = resume_chance = 0.0
        for position in reversed(range(_BINS)):
            returned = self._returned[position]
            at_risk = outlasted + returned + unknown[position] / 2 + 1
            hazard = returned / at_risk
            self._return_chances[position] = 1 - (1 - hazard) * (1 - later_hazard)
            later_chance = resume_chance if position < _MINUTE_BIN else 0.0
            resume_chance = self._resumed[position] / at_risk + (1 - hazard) * later_chance
            self._resume_chances[position] = resume_chance
            outlasted += returned + unknown[position]
            later_hazard = hazard
