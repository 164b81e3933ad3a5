"""What holds after any sequence of events."""

import contextlib

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.scheduling import Desk, Watched, prompt
from warmroute.errors import RequestError
from warmroute.routing.capabilities import Capabilities
from warmroute.routing.job import Job
from warmroute.routing.lease import Lease
from warmroute_workers.replay import generated
from warmroute_workers.replay.workload import TracePrefix, reshape

MAX_WAIT_S = 1.0
_PICK = st.integers(0, 30)
_SUBMIT = st.tuples(
    st.just("submit"), st.integers(1, 3), st.integers(1, 4), st.integers(1, 30_000), st.integers(0, 2), _PICK
)
_ACTION = st.one_of(
    _SUBMIT,
    _SUBMIT,
    st.tuples(st.sampled_from(["first_token", "release", "withdraw", "toggle", "replace", "load"]), _PICK),
    st.tuples(st.sampled_from(["first_token", "release", "wait", "hear"]), _PICK),
    st.tuples(st.sampled_from(["describe", "describe", "prefilled", "drop_move"]), _PICK),
)


def assert_at_rest(target):
    counts = target.inflight, target.peer_inflight, target.sequences, target.prefilling
    tokens = target.context_tokens, target.prefill_backlog_tokens, target.memory.held_tokens
    assert (*counts, *tokens, target.prefill_work) == (0,) * 8
    assert target.memory.idle_tokens >= 0
    assert not (target.incoming or target.lent or target.overflow)
    assert not any(cohort.awaited_tokens for cohort in target.memory._cohorts)


class Run:
    """Applies actions to a scheduler, with a replica listening to it."""

    def __init__(self, workers):
        self.desk = Desk(workers, cache_tokens=50_000, max_wait_s=MAX_WAIT_S, max_queue_length=6)
        self.replica = Desk(workers, cache_tokens=50_000)
        self.scheduler = self.desk.scheduler
        self.waiting, self.leases = {}, []

    def submit(self, start, branch, tokens, priority, pick):
        prefix = prompt((1000, start), (1000 + tokens, 10 * start + branch))
        job = Job(
            prefix, priority=priority, tenant=str(pick % 2), choice_count=1 + pick // 24, streams=pick % 5 > 0
        )
        keys = prefix.keys(64)
        if pick % 3 == 0 and (index := self._target(pick).index).block_tokens == 64:
            index.store_in_tier(keys, keys)
        with contextlib.suppress(RequestError):
            if lease := self.scheduler.submit(job, self.desk.now):
                self.leases.append(lease)
            else:
                self.waiting[job] = self.desk.now

    def first_token(self, pick):
        if self.leases:
            self.scheduler.first_token(self.leases[pick % len(self.leases)], self.desk.now)

    def release(self, pick):
        if self.leases:
            lease = self.leases.pop(pick % len(self.leases))
            self.scheduler.release(lease, self.desk.now, ran=pick % 4 > 0, output_tokens=pick)

    def withdraw(self, pick):
        if self.waiting:
            job = list(self.waiting)[pick % len(self.waiting)]
            del self.waiting[job]
            self.scheduler.withdraw(job)

    def describe(self, pick):
        for number, target in enumerate(self.scheduler.targets, pick):
            role = ("decode", "prefill", "both")[number % 3]
            self.scheduler.set_capabilities(
                target, Capabilities(max_sequences=pick % 4 or None, role=role, peer_pull=True)
            )

    def prefilled(self, pick):
        if self.leases:
            self.scheduler.prefilled(self.leases[pick % len(self.leases)], self.desk.now)

    def drop_move(self, pick):
        if self.leases:
            self.scheduler.drop_move(self.leases[pick % len(self.leases)], self.desk.now, pick % 2 == 0)

    def toggle(self, pick):
        target = self._target(pick)
        self.scheduler.set_available(target, not target.available)

    def replace(self, pick):
        self.scheduler.remove_target(self._target(pick))
        self.desk.add(block_tokens=(64, 256)[pick % 2])

    def load(self, pick):
        target = self._target(pick)
        self.scheduler.report_load(target, self.desk.now, running=pick, waiting=pick % 3, kv_usage=pick / 30)

    def hear(self, _):
        self.replica.scheduler.absorb("peer", self.scheduler.export(self.desk.now), self.desk.now)

    def wait(self, ticks):
        for _ in range(ticks):
            self.take(self.desk.wait(0.05))

    def take(self, outcomes):
        for job, outcome in outcomes:
            del self.waiting[job]
            if isinstance(outcome, Lease):
                assert outcome.target.available
                assert outcome.waited_s <= MAX_WAIT_S + 1e-6
                self.leases.append(outcome)
        assert self.scheduler.queue_length == len(self.waiting)
        assert all(self.desk.now - since <= MAX_WAIT_S for since in self.waiting.values())

    def _target(self, pick):
        return self.scheduler.targets[pick % len(self.scheduler.targets)]


@example([("describe", 0), ("submit", 1, 1, 24, 0, 1), ("first_token", 0), ("prefilled", 0)], 2)
@given(st.lists(_ACTION, min_size=20, max_size=60), st.sampled_from([1, 2, 10]))
def test_nothing_waits_past_its_bound_and_the_ledger_returns_to_zero(actions, workers):
    run = Run(workers)
    for name, *arguments in actions:
        getattr(run, name)(*arguments)
        run.take(run.scheduler.poll(run.desk.now))
    run.wait(21)
    while run.leases:
        run.release(1)
    run.hear(0)

    assert not run.waiting
    for target in run.desk.targets + run.replica.targets:
        assert_at_rest(target)


def test_a_lease_cannot_be_released_twice():
    desk = Desk(1)
    lease = desk.submit(prompt(100))
    desk.finish(lease)
    with pytest.raises(RuntimeError, match="twice"):
        desk.finish(lease)
    assert_at_rest(lease.target)


def test_the_load_of_a_silent_replica_expires():
    desk, replica = Desk(1), Desk(1)
    desk.submit(prompt(1000))
    replica.scheduler.absorb("peer", desk.scheduler.export(0.0), 0.0)
    assert replica.targets[0].peer_inflight == 1
    replica.now = 4.0
    assert_at_rest(replica.ask(prompt(100)))


@pytest.mark.parametrize(("seed", "replicas", "event_delay_s"), [(0, 1, 0.01), (1, 1, 2.0), (2, 3, 0.01)])
def test_after_an_overloaded_replay_the_ledger_is_zero_and_the_index_is_the_cache(
    seed, replicas, event_delay_s
):
    traffic, _ = reshape(generated.agents(300, seed), context_tokens=90_000, max_pause_s=20)
    setup = {"cache_tokens": 100_000, "max_wait_s": 10.0, "speed": 3.0, "event_delay_s": event_delay_s}
    simulation = Watched(traffic, 2, replicas=replicas, **setup)
    assert simulation.run().ttft_p99_s > 5
    simulation.clock.now += event_delay_s
    simulation.deliver_events()

    for scheduler in simulation.router.schedulers:
        for target, engine in zip(scheduler.targets, simulation.engines, strict=True):
            assert_at_rest(target)
            for _, _, turn in simulation.sent:
                prefix = TracePrefix(turn)
                reusable = prefix.keys(512)[: (turn.prompt_tokens - 1) // 512]
                assert target.index.cached_tokens(prefix) == 512 * len(engine.pool.match(reusable))
