"""The order in which waiting jobs get their turn: by class, then the tenant served least, then rank."""

from bisect import insort
from collections import Counter
from itertools import takewhile
from math import inf
from operator import attrgetter

from warmroute.routing.job import Job
from warmroute.routing.lease import Demand
from warmroute.routing.target import Target

# For each second of its prefill, a job ranks as if it had come this many seconds later. So short and cached
# prompts go first, and a long one is passed only for a while. A higher weight favours the mean over the tail.
_SIZE_WEIGHT = 20.0
_rank = attrgetter("rank")

# A lane has the jobs that agree in class, tenant, allowed workers, being a retry and being held.
_Lane = tuple[int, str, frozenset[str] | None, bool, bool]


class WaitQueue:
    """Jobs wait in sorted lanes, so that a decision reads the lanes' heads and not the whole queue."""

    def __init__(self, max_wait_s: float) -> None:
        self.demands: dict[Job, Demand] = {}  # in order of arrival
        self.max_wait_s = max_wait_s
        self.front_length = 64
        self.prompt_tokens = 0
        self._slots_scarce_until = -inf
        self._lanes: dict[_Lane, list[Demand]] = {}
        self._lane_of: dict[Demand, _Lane] = {}
        self._lengths: Counter[str] = Counter()
        self._served_s: dict[str, float] = {}  # seconds of prefill, for each tenant that has jobs waiting
        self._running: dict[str, int] = {}

    @property
    def tenant_count(self) -> int:
        return len(self._lengths)

    def rank(self, demand: Demand, prefill_s: float) -> None:
        demand.rank = demand.arrived_at + min(_SIZE_WEIGHT * prefill_s, self.max_wait_s / 2)
        if demand.is_held and not demand.is_under_way:
            demand.rank += self.max_wait_s  # memory that frees up goes first to conversations under way
        if demand in self._lane_of:
            self._leave_lane(demand)
            self._join_lane(demand)

    def add(self, demand: Demand) -> None:
        tenant = demand.job.tenant
        if tenant not in self._served_s:
            # A tenant starts level with the least served, so it can neither bank nor owe idle time.
            self._served_s[tenant] = min(self._served_s.values(), default=0.0)
        self._lengths[tenant] += 1
        self.prompt_tokens += demand.job.prefix.token_count
        self.demands[demand.job] = demand
        self._join_lane(demand)

    def remove(self, demand: Demand) -> None:
        tenant = demand.job.tenant
        del self.demands[demand.job]
        self._leave_lane(demand)
        self._lengths[tenant] -= 1
        self.prompt_tokens -= demand.job.prefix.token_count
        if not self._lengths[tenant]:
            del self._lengths[tenant], self._served_s[tenant]

    def note_served(self, tenant: str, seconds: float) -> None:
        if tenant in self._served_s:
            self._served_s[tenant] += seconds

    def note_running(self, tenant: str, change: int) -> None:
        if sequences := self._running.pop(tenant, 0) + change:
            self._running[tenant] = sequences

    def note_scarce_slot(self, now: float) -> None:
        """A full worker has freed a slot. For the moment, the tenant that holds fewest goes first."""
        self._slots_scarce_until = now + 1.0

    def front(self, now: float) -> list[Demand]:
        """The first jobs of each lane, in order."""
        lanes = self._lanes.values()
        length = max(self.front_length // max(len(lanes), 1), 2)
        heads = [demand for lane in lanes for demand in lane[:length]]
        if len(lanes) > 1:
            alike = len({lane[:2] for lane in self._lanes}) == 1
            heads.sort(key=_rank if alike else lambda demand: self._place(demand, now))
        return heads

    def arrived_by(self, time: float) -> list[Demand]:
        return list(takewhile(lambda demand: demand.arrived_at <= time, self.demands.values()))

    def ahead_of(self, newcomer: Demand, now: float) -> list[Demand]:
        """Those of the jobs at the front that would go before `newcomer`."""
        place = self._place(newcomer, now)
        return [each for each in self.front(now) if self._place(each, now) <= place]

    def displaced_by(self, job: Job) -> Demand | None:
        """The job to drop from a full queue for this one: the last of a lower class, or of a tenant with more
        jobs waiting.
        """
        lasts = [lane[-1] for lane in self._lanes.values() if not lane[-1].job.is_retry]
        if not lasts:
            return None
        last = max(
            lasts, key=lambda each: (each.job.priority, self._lengths[each.job.tenant], each.arrived_at)
        )
        lower = (last.job.priority, self._lengths[last.job.tenant]) > (
            job.priority,
            self._lengths[job.tenant] + 1,
        )
        return last if lower else None

    def _place(self, demand: Demand, now: float) -> tuple[int, int, float, float]:
        job = demand.job
        # After half of the longest wait, a job moves up a class.
        aged = job.priority > 1 and now - demand.arrived_at > self.max_wait_s / 2
        running = self._running.get(job.tenant, 0) if now < self._slots_scarce_until else 0
        return job.priority - aged, running, self._served_s.get(job.tenant, 0.0), demand.rank

    def _join_lane(self, demand: Demand) -> None:
        job = demand.job
        lane = self._lane_of[demand] = (job.priority, job.tenant, job.allowed, job.is_retry, demand.is_held)
        insort(self._lanes.setdefault(lane, []), demand, key=_rank)

    def _leave_lane(self, demand: Demand) -> None:
        lane = self._lane_of.pop(demand)
        self._lanes[lane].remove(demand)
        if not self._lanes[lane]:
            del self._lanes[lane]


def count_ahead(demand: Demand, ahead_s: dict[Target, float]) -> None:
    """Adds to `ahead_s` the time for which a waiting job will keep its target from later ones."""
    assert demand.choice is not None
    leg = demand.choice.first_leg or demand.choice
    target, seconds = leg.target, leg.prefill_s
    slots = target.slots
    if (slots.told or slots.probed) and target.sequences >= slots.size:
        seconds += demand.output_tokens * target.decode.unit_s / slots.size
    ahead_s[target] = ahead_s.get(target, 0.0) + seconds
