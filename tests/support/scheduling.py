"""A scheduler driven by hand, and small simulations of it."""

import itertools

from warmroute.routing.cache.index import CacheIndex
from warmroute.routing.job import Job
from warmroute.routing.scheduler import POLL_INTERVAL_S, Scheduler
from warmroute_workers.replay.simulation import Setup, Simulation
from warmroute_workers.replay.workload import TracePrefix, Turn
from warmroute_workers.sim.step_times import StepTimes

_streams = itertools.count(1000)


def prompt(*pieces):
    """Each piece is (end, stream), or only its end for tokens that no other prompt has."""
    return TracePrefix(Turn(tuple((p, next(_streams)) if isinstance(p, int) else p for p in pieces), 1))


class Desk:
    """A scheduler before workers that send no events, and answer when the test says so."""

    def __init__(self, workers, *, cache_tokens=400_000, **options):
        self.scheduler = Scheduler(seed=0, **options)
        self.now = 0.0
        self.targets = []
        self._cache_tokens = cache_tokens
        for _ in range(workers):
            self.add()

    def add(self, *, worker=None, rank=None, block_tokens=64, has_events=False):
        index = CacheIndex("m", block_tokens, self._cache_tokens // block_tokens + 1, has_events)
        self.targets.append(self.scheduler.add_target(worker or f"w{len(self.targets)}", rank, index))
        return self.targets[-1]

    def submit(self, prefix, **fields):
        return self.scheduler.submit(Job(prefix, **fields), self.now)

    def finish(self, lease, cached_tokens=None):
        """Answers at about the speed that the scheduler starts out expecting."""
        self.now += lease.charge.work * 2e-5
        self.scheduler.first_token(lease, self.now)
        self.scheduler.release(lease, self.now, ran=True, cached_tokens=cached_tokens)
        return lease.target

    def ask(self, prefix, **fields):
        return self.finish(self.submit(prefix, **fields))

    def wait(self, seconds):
        """Polls on time, and returns the outcomes."""
        outcomes = []
        for _ in range(round(seconds / POLL_INTERVAL_S)):
            self.now += POLL_INTERVAL_S
            outcomes += self.scheduler.poll(self.now)
        return outcomes

    def drain(self, lease):
        """Finishes the lease and all that follow it. Returns their owners in order of dispatch."""
        leases = [lease]
        for lease in leases:
            self.finish(lease)
            leases += [outcome for _, outcome in self.scheduler.poll(self.now)]
        return [lease.job.owner for lease in leases[1:]]


class Watched(Simulation):
    """Notes the time, worker and turn of each dispatch."""

    def __init__(self, conversations, workers=4, policy="warmroute", **fields):
        times = [StepTimes()] * workers if isinstance(workers, int) else workers
        super().__init__(conversations, Setup(workers=times, **fields), policy)
        self.sent = []

    def send(self, flight, worker):
        self.sent.append((self.clock.now, worker, flight.client.turn))
        super().send(flight, worker)
