"""The order in which waiting jobs get their turn: by class, then the tenant served least, then rank."""

from collections import Counter
from operator import attrgetter

from warmroute.routing.job import Job
from warmroute.routing.lease import Demand

# A job that takes a second longer to prefill ranks as if it had come this much later. So short and cached
# prompts go first, and a long one is passed only for a while.
_SIZE_WEIGHT = 20.0


class WaitQueue:
    def __init__(self, max_wait_s: float) -> None:
        self.demands: dict[Job, Demand] = {}  # in order of arrival
        self.max_wait_s = max_wait_s
        self._lengths: Counter[str] = Counter()
        self._served_s: dict[str, float] = {}  # of the tenants that have jobs waiting

    def rank(self, demand: Demand, prefill_s: float) -> None:
        demand.rank = demand.arrived_at + min(_SIZE_WEIGHT * prefill_s, self.max_wait_s / 2)

    def add(self, demand: Demand) -> None:
        tenant = demand.job.tenant
        # A tenant starts level with the least served, so it can neither bank nor owe idle time.
        self._served_s.setdefault(tenant, min(self._served_s.values(), default=0.0))
        self._lengths[tenant] += 1
        self.demands[demand.job] = demand

    def remove(self, demand: Demand) -> None:
        tenant = demand.job.tenant
        del self.demands[demand.job]
        self._lengths[tenant] -= 1
        if not self._lengths[tenant]:
            del self._lengths[tenant], self._served_s[tenant]

    def note_served(self, tenant: str, seconds: float) -> None:
        if tenant in self._served_s:
            self._served_s[tenant] += seconds

    def in_order(self, now: float) -> list[Demand]:
        ordered = sorted(self.demands.values(), key=attrgetter("rank"))
        if len(self._lengths) > 1 or len(set(map(attrgetter("job.priority"), ordered))) > 1:
            ordered.sort(key=lambda demand: self._standing(demand, now))
        return ordered

    def ahead_of(self, newcomer: Demand, now: float) -> list[Demand]:
        place = (self._standing(newcomer, now), newcomer.rank)
        return [each for each in self.demands.values() if (self._standing(each, now), each.rank) <= place]

    def displaced_by(self, job: Job) -> Demand | None:
        """In a full queue, who gives way: the newest of a lower class, or of a tenant over its share."""
        own_length = self._lengths[job.tenant]
        last = max(
            reversed(self.demands.values()),
            key=lambda each: (not each.job.is_retry, each.job.priority, self._lengths[each.job.tenant]),
        )
        lower = (last.job.priority, self._lengths[last.job.tenant]) > (job.priority, own_length + 1)
        return last if lower and not last.job.is_retry else None

    def _standing(self, demand: Demand, now: float) -> tuple[int, float]:
        # After half of the longest wait, a job moves up a class.
        aged = now - demand.arrived_at > self.max_wait_s / 2 and demand.job.priority > 1
        return demand.job.priority - aged, self._served_s.get(demand.job.tenant, 0.0)
