"""Divides the event loop between background work and the clients' streams."""

import asyncio
import time
from weakref import WeakKeyDictionary

_SHORTEST_TURN_S = 0.001
_LONGEST_TURN_S = 0.02


class TimeShare:
    """One allowance for all who draw on it, so that 64 backlogs hold the loop no longer than one does."""

    def __init__(self) -> None:
        self.left_s = _SHORTEST_TURN_S
        self._queue = asyncio.Lock()
        self._worked_until_s = 0.0

    def charge(self, since_s: float) -> None:
        """For work that ends now. After a pause as long as a turn, the others have had theirs."""
        if since_s - self._worked_until_s > _SHORTEST_TURN_S:
            self.left_s = max(self.left_s, _SHORTEST_TURN_S)
        self._worked_until_s = time.monotonic()
        self.left_s -= self._worked_until_s - since_s

    async def next_turn(self) -> None:
        """Call it when nothing is left. A turn lasts as long as the loop worked, or it would starve."""
        async with self._queue:
            if self.left_s <= 0:
                before_s = time.thread_time()
                await asyncio.sleep(0)
                self.left_s = min(max(time.thread_time() - before_s, _SHORTEST_TURN_S), _LONGEST_TURN_S)


_shares: WeakKeyDictionary[asyncio.AbstractEventLoop, TimeShare] = WeakKeyDictionary()


def loop_time_share() -> TimeShare:
    return _shares.setdefault(asyncio.get_running_loop(), TimeShare())
