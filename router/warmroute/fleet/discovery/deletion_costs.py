"""When a pod's deletion cost is worth a write. Kubernetes scales down by removing the cheapest pod."""

from collections.abc import Iterable
from math import ceil

from warmroute.fleet.discovery.pods import Pod

_MAX_COST = 2**31 - 1
_LEAST_CHANGE = 0.2  # of the larger value
_REST_S = 15.0  # the least time between two writes to a pod, by any replica
_LEARNING_S = 120.0  # a new router knows few conversations, so at first it lowers no other replica's figure


class DeletionCosts:
    """A cost is the milliseconds of computing that the loss of a pod's cache would cause, rounded up."""

    def __init__(self, now_s: float) -> None:
        self._started_s = now_s
        self._seen: dict[str, tuple[int, float]] = {}  # by uid: its cost, and when that changed
        self._written: set[str] = set()

    def due(self, losses_s: Iterable[tuple[Pod, float]], now_s: float) -> list[tuple[Pod, int]]:
        """The pods whose cost should be written now, each with its new cost."""
        seen, due = {}, []
        for pod, loss_s in losses_s:
            uid, cost = pod.metadata.uid, ceil(min(loss_s * 1000, _MAX_COST))
            old_cost, changed_s = self._seen.get(uid, (pod.deletion_cost, now_s - _REST_S))
            if old_cost != pod.deletion_cost:
                old_cost, changed_s = pod.deletion_cost, now_s
            seen[uid] = old_cost, changed_s
            may_lower = uid in self._written or now_s >= self._started_s + _LEARNING_S
            differs = abs(cost - old_cost) > _LEAST_CHANGE * max(cost, old_cost)
            if differs and (cost > old_cost or may_lower) and changed_s <= now_s - _REST_S:
                due.append((pod, cost))
        self._seen = seen
        self._written = (self._written & seen.keys()) | {pod.metadata.uid for pod, _ in due}
        return due
