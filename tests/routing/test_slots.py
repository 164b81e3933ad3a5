"""Sequence slots: what a worker cannot start stays in our queue, where class and tenant decide."""

from collections import Counter, deque
from random import Random

import pytest

from tests.support.scheduling import Desk, prompt
from warmroute.routing.capabilities import Capabilities
from warmroute.routing.cost import CostModel
from warmroute.routing.job import Job

HIGH, NORMAL, LOW = range(3)
STEP_S = 0.01


class Stock:
    """One worker that runs so many sequences, a token a step, and starts the others in order of arrival."""

    def __init__(self, slots, *, tells):
        self.desk = Desk(1)
        self.scheduler = self.desk.scheduler
        self.scheduler.set_capabilities(
            self.desk.targets[0], Capabilities(max_sequences=slots if tells else None)
        )
        self.slots, self.waiting, self.running, self.started = slots, deque(), {}, []

    def submit(self, tokens, **fields):
        job = Job(prompt(20), max_tokens=tokens, **fields)
        if lease := self.scheduler.submit(job, self.desk.now):
            self.waiting.append(lease)
        return job

    def run(self, steps):
        for _ in range(steps):
            self.desk.now += STEP_S
            while self.waiting and len(self.running) < self.slots:
                lease = self.waiting.popleft()
                self.running[lease] = 0
                self.started.append(lease.job)
                self.scheduler.first_token(lease, self.desk.now)
            for lease in list(self.running):
                self.running[lease] += 1
                if self.running[lease] == lease.job.max_tokens:
                    self.scheduler.release(
                        lease, self.desk.now, ran=True, output_tokens=self.running.pop(lease)
                    )
            self.waiting += [lease for _, lease in self.scheduler.poll(self.desk.now)]


@pytest.mark.parametrize("tells", [True, False])
@pytest.mark.parametrize(("slots", "after_steps"), [(1, 100), (8, 100), (8, 700), (32, 100), (32, 700)])
def test_a_better_class_passes_a_flood_that_still_fills_the_worker(slots, after_steps, tells):
    worker, random = Stock(slots, tells=tells), Random(0)
    for _ in range(12 * slots):
        worker.submit(random.randint(150, 250), priority=LOW, tenant="batch")
    worker.run(after_steps)
    assert len(worker.running) >= slots - 1

    started, urgent = len(worker.started), worker.submit(1, priority=HIGH, tenant="people")
    worker.run(600)
    # A worker that does not tell must be sent more than it runs, for us to find out.
    assert worker.started.index(urgent) - started <= (0 if tells else max(slots // 8, 1))


def test_short_replies_do_not_keep_a_silent_worker_from_filling():
    worker = Stock(64, tells=False)
    for _ in range(2000):
        worker.submit(1, tenant="a")
    worker.run(100)
    assert len(worker.started) == 2000


def test_without_tenants_or_classes_a_silent_worker_is_not_probed():
    worker = Stock(8, tells=False)
    for _ in range(50):
        worker.submit(100)
    assert len(worker.waiting) == 50


def test_tenants_share_the_slots_however_long_their_replies():
    worker = Stock(8, tells=True)
    for tenant, tokens, count in ("long", 200, 100), ("short", 20, 1000):
        for _ in range(count):
            worker.submit(tokens, tenant=tenant)
    worker.run(205)
    held = Counter()
    for _ in range(1000):
        worker.run(1)
        held.update(lease.job.tenant for lease in worker.running)
    assert held["short"] == pytest.approx(held["long"], rel=0.15)


def test_a_better_class_takes_the_first_slot_on_any_worker():
    for freed in 0, 1:
        desk = Desk(2)
        for target in desk.targets:
            desk.scheduler.set_capabilities(target, Capabilities(max_sequences=1))
        leases = [desk.submit(prompt(20), priority=LOW) for _ in range(20)]
        for lease in leases[:2]:
            desk.scheduler.first_token(lease, desk.now)
        assert desk.submit(prompt(20), priority=HIGH, owner="urgent") is None
        assert not desk.wait(1)
        desk.scheduler.release(leases[freed], desk.now, ran=True)
        assert [job.owner for job, _ in desk.scheduler.poll(desk.now)] == ["urgent"]


def test_a_better_class_does_not_wait_here_behind_a_flood_sent_at_its_longest_wait():
    worker = Stock(2, tells=True)
    worker.scheduler.max_wait_s = 1.0
    for _ in range(20):
        worker.submit(500, priority=LOW)
    worker.run(60)
    urgent = worker.submit(1, priority=HIGH)
    worker.run(41)
    assert len(worker.waiting) == 19
    assert worker.waiting[-1].job is urgent


@pytest.mark.parametrize(("choice_count", "joins"), [(8, False), (9, True), (64, True)])
@pytest.mark.parametrize("priority", [HIGH, NORMAL])
def test_a_better_class_passes_choices_that_wait_in_the_worker(priority, choice_count, joins):
    worker = Stock(8, tells=True)
    for _ in range(3):
        worker.submit(500, priority=LOW, choice_count=choice_count)
    worker.run(10)
    urgent = worker.submit(1, priority=priority)
    assert [lease.job for lease in worker.waiting] == [urgent] * joins
    assert worker.scheduler.queue_length == 3 - joins


def test_a_replica_gets_a_place_in_line_beside_the_flood_of_another():
    flooded, other = Stock(2, tells=True), Stock(2, tells=True)
    flooded.scheduler.export(0.0)
    for _ in range(20):
        flooded.submit(500)
    other.scheduler.absorb("flooded", flooded.scheduler.export(0.0), 0.0)
    jobs = [other.submit(10, priority=priority) for priority in (NORMAL, NORMAL, HIGH)]
    assert [lease.job for lease in other.waiting] == [jobs[0], jobs[2]]


@pytest.mark.parametrize("streams", [True, False])
def test_a_prefill_that_no_event_will_end_is_over_when_it_should_be(streams):
    desk = Desk(1)
    desk.submit(prompt(8000), streams=streams)
    desk.now += 1
    assert (desk.submit(prompt(10)) is None) == streams


def test_a_poll_looks_at_the_front_of_the_queue_only(monkeypatch):
    worker = Stock(8, tells=True)
    for _ in range(2000):
        worker.submit(1000, tenant="a")
    priced, costs = set(), CostModel.costs
    monkeypatch.setattr(
        CostModel, "costs", lambda self, demand, *rest: priced.add(demand) or costs(self, demand, *rest)
    )
    worker.run(500)
    assert 0 < len(priced) < 100


def test_jobs_for_a_busy_adapter_do_not_hide_those_behind_them():
    desk = Desk(2)
    first, second = (frozenset([target.worker]) for target in desk.targets)
    desk.submit(prompt(100_000), allowed=first)
    blocker = desk.submit(prompt(100_000), allowed=second)
    for _ in range(200):
        desk.submit(prompt(5000), allowed=first)
    desk.submit(prompt(50_000), allowed=second, owner="last")
    assert "last" in desk.drain(blocker)
