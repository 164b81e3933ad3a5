"""Which recurrent states a conversation has left behind, so that they are evicted first."""

from warmroute_workers.sim.block_pool import BlockPool


class StaleStates:
    """A conversation's latest state and the one before it are kept. The one two turns behind is stale.

    A state is shared if two requests went on from it, or if it is at a junction. Shared states never turn
    stale, and are evicted in the usual order.
    """

    def __init__(self, pool: BlockPool, groups: list[int]) -> None:
        self._pool, self._groups = pool, groups
        self._latest: dict[int, int | None] = {}  # each conversation's latest state, and the one before it
        self._continued: set[int] = set()  # states from which one request has gone on

    def note_turn(self, hit: int | None, latest: int | None, junction: int | None) -> None:
        """Takes a finished request's states, by hash: the one it hit, its last, and its junction's."""
        self._forget(junction)
        if latest is None or latest in (hit, junction):
            return
        self._continued.discard(latest)
        if hit is None or hit not in self._latest:
            self._forget(hit)
            self._latest[latest] = None
        else:
            two_behind = self._latest.pop(hit)
            self._continued.add(hit)
            self._latest[latest] = hit
            if two_behind is not None and two_behind in self._continued:
                for group in self._groups:
                    self._pool.mark_stale(group, two_behind)
            self._forget(two_behind)
        if len(self._latest) + len(self._continued) > self._pool.usable_blocks + 1:
            for state in [*self._latest, *self._continued]:
                if self._pool.find(self._groups[0], state) is None:
                    self._forget(state)

    def _forget(self, state: int | None) -> None:
        if state is not None:
            self._latest.pop(state, None)
            self._continued.discard(state)
