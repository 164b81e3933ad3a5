"""How many sequences a worker runs at once: as it tells, or as its first tokens show.

What we send beyond that waits in the worker's own queue, where a better class cannot pass it. So a worker
that does not tell gets only a few more than it has been seen to run.
"""

from math import inf

# A request that starts within this time has not waited enough to matter, whatever it waited for.
_QUICK_START_S = 0.25
# A probe is a request sent beyond the proven number of slots. If one had to wait, the next is sent only after
# this many times that wait, so that few requests are delayed by probing.
_REST_FACTOR = 10.0
_LONGEST_REST_S = 60.0


class Slots:
    def __init__(self) -> None:
        self.told: int | None = None  # the worker's own figure for its slots
        # Slots are probed if the worker does not tell, and serves more than one tenant or class.
        self.probed = False
        self.sure: float = inf  # below so many sequences there is surely a slot
        self.last_priority = 0  # of the last request with several choices, which may wait for slots
        self._proven = 0  # the most sequences that it has been seen to run at once
        self._full_until = -inf
        self._freed_at = -inf

    def describe(self, told: int | None, probed: bool) -> None:
        self.told, self.probed = told, probed
        self.sure = told or (0 if probed else inf)

    def limit(self, now: float) -> float:
        return self.told or (self._proven if now < self._full_until else inf)

    @property
    def size(self) -> int:
        return self.told or self._proven or 1

    @property
    def probe_limit(self) -> int:
        return self._proven + max(self._proven // 8, 1)

    def note_start(self, place: int, sent_at: float, expected_s: float, now: float) -> None:
        """A first token, of a request that was sent as the worker's `place`-th sequence."""
        waited_s = now - sent_at
        if place > self._proven and (
            not self._proven
            or waited_s < _QUICK_START_S
            or (self._freed_at < sent_at and not _is_late(waited_s, expected_s))
        ):
            self._proven = place

    def note_freed(self, now: float) -> None:
        self._freed_at = now

    def note_unstarted(self, place: int, sent_at: float, expected_s: float, now: float) -> bool:
        """A request has no first token yet as another ends. Returns whether it waited for that slot."""
        waited_s = now - sent_at
        if place <= self._proven or not self._proven or not _is_late(waited_s, expected_s):
            return False
        self._full_until = now + min(_REST_FACTOR * waited_s, _LONGEST_REST_S)
        return True

    def note_report(self, running: int, is_full: bool, now: float) -> None:
        if is_full and running:
            self._proven, self._full_until = running, max(self._full_until, now + _REST_FACTOR)
        elif running > self._proven:
            self._proven = running


def _is_late(waited_s: float, expected_s: float) -> bool:
    return waited_s > 2 * expected_s + _QUICK_START_S
