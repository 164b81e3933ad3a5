"""The queue: when a request goes, and in what order."""

import pytest

from tests.support.scheduling import Desk, Watched, prompt
from warmroute.errors import Fault, RequestError
from warmroute.routing.estimates.pauses import Pauses
from warmroute.routing.job import Job
from warmroute_workers.replay import generated
from warmroute_workers.replay.workload import Conversation, Turn

HIGH, NORMAL, LOW = range(3)


def blocked(**options):
    """One worker, in the middle of a long prompt."""
    desk = Desk(1, **options)
    return desk, desk.submit(prompt(100_000))


def test_nothing_waits_while_there_is_room():
    desk = Desk(2)
    assert all(desk.submit(prompt(100)) for _ in range(60))


def test_a_waiting_job_goes_to_whichever_worker_frees_first():
    for first in 0, 1:
        desk = Desk(2)
        leases = [desk.submit(prompt(100_000)) for _ in range(2)]
        assert desk.submit(prompt(20_000)) is None
        desk.scheduler.release(leases[first], desk.now, ran=False)
        [(_, lease)] = desk.scheduler.poll(desk.now)
        assert lease.target is leases[first].target


def test_a_job_expects_to_wait_as_long_as_the_prompts_ahead_of_it_take():
    desk = Desk(1)
    for _ in range(20):  # from which it learns the worker's speed
        desk.ask(prompt(30_000))
    prompt_s, jobs = desk.now / 20, [Job(prompt(30_000)) for _ in range(7)]
    for job in jobs:
        desk.scheduler.submit(job, desk.now)
    assert desk.scheduler.expected_wait_s(jobs[-1]) == pytest.approx(6 * prompt_s, rel=0.05)


def test_cached_and_short_work_goes_first():
    desk = Desk(1)
    desk.ask(prompt((90_000, 1)))
    blocker = desk.submit(prompt(100_000))
    for owner, prefix in ("long", prompt(60_000)), ("short", prompt(9000)), ("cached", prompt((90_100, 1))):
        desk.submit(prefix, owner=owner)
    assert desk.drain(blocker) == ["cached", "short", "long"]


def test_a_long_job_is_passed_only_for_a_while():
    desk, blocker = blocked()
    desk.submit(prompt(30_000), owner="long")
    desk.now += 61
    desk.submit(prompt(5000), owner="short")
    assert desk.drain(blocker) == ["long", "short"]


def test_classes_go_in_order_whatever_their_size():
    desk, blocker = blocked()
    for priority, tokens in (LOW, 5000), (NORMAL, 20_000), (HIGH, 60_000):
        desk.submit(prompt(tokens), priority=priority, owner=priority)
    assert desk.drain(blocker) == [HIGH, NORMAL, LOW]


def test_a_low_job_moves_up_after_half_the_longest_wait():
    desk, blocker = blocked()
    desk.submit(prompt(20_000), priority=LOW, owner="old")
    desk.now += 61
    desk.submit(prompt(20_000), owner="new")
    assert desk.drain(blocker) == ["old", "new"]


def test_tenants_take_turns():
    desk, blocker = blocked()
    for tenant in "aaaaaabbb":
        desk.submit(prompt(20_000), tenant=tenant, owner=tenant)
    assert "".join(desk.drain(blocker))[:6].count("b") == 3


def test_a_job_goes_at_the_longest_wait_though_no_worker_has_room():
    desk, _ = blocked(max_wait_s=2.0)
    desk.submit(prompt(20_000), priority=LOW)
    assert not desk.wait(1.8)
    [(_, lease)] = desk.wait(0.2)
    assert lease.waited_s <= 2.0


def test_a_full_queue_refuses_at_once():
    desk, blocker = blocked(max_queue_length=2)
    for number in range(2):
        desk.submit(prompt(20_000), owner=number)
    with pytest.raises(RequestError) as refusal:
        desk.submit(prompt(20_000))
    assert (refusal.value.fault, refusal.value.retry_after_s) == (Fault.OVERLOADED, 1.0)
    assert desk.drain(blocker) == [0, 1]


@pytest.mark.parametrize("newcomer", [{"priority": HIGH}, {"tenant": "other"}])
def test_a_full_queue_makes_room_for_a_higher_class_or_another_tenant(newcomer):
    desk, blocker = blocked(max_queue_length=3)
    for number in range(3):
        desk.submit(prompt(20_000), owner=number)
    assert desk.submit(prompt(20_000), owner="newcomer", **newcomer) is None
    [(job, refusal)] = desk.scheduler.poll(desk.now)
    assert (job.owner, refusal.fault) == (2, Fault.OVERLOADED)
    assert "newcomer" in desk.drain(blocker)[:2]


def test_a_withdrawn_job_gets_no_outcome():
    desk, blocker = blocked()
    job = Job(prompt(20_000))
    desk.scheduler.submit(job, desk.now)
    desk.scheduler.withdraw(job)
    assert desk.drain(blocker) == []


def test_waiting_jobs_go_to_a_new_worker_and_fail_when_none_is_left():
    desk, _ = blocked()
    desk.submit(prompt(100_000))
    newcomer = desk.add()
    [(_, lease)] = desk.scheduler.poll(desk.now)
    assert lease.target is newcomer

    assert desk.submit(prompt(20_000)) is None
    for target in desk.targets:
        desk.scheduler.remove_target(target)
    [(_, refusal)] = desk.scheduler.poll(desk.now)
    assert refusal.fault is Fault.UNAVAILABLE


def test_a_job_that_does_not_fit_waits_for_memory():
    desk, running = blocked(cache_tokens=150_000)
    desk.now += 6
    desk.scheduler.first_token(running, desk.now)
    assert desk.submit(prompt(80_000)) is None
    assert not desk.wait(1)
    desk.scheduler.release(running, desk.now, ran=True)
    assert len(desk.scheduler.poll(desk.now)) == 1


@pytest.mark.parametrize("pause_s", [2.0, 30.0])
def test_protection_lasts_as_long_as_the_traffic_pauses(pause_s):
    pauses = Pauses()
    pauses.note_return(pause_s, 95_000, resumed=True)
    pauses.refit([(1000.0, 5000)], memory_tokens=1e6)
    pauses.set_horizon(60.0)
    assert (
        min(pauses.resume_chance(0.0), pauses.return_chance(0.0), pauses.resume_chance(0.9 * pause_s)) > 0.9
    )
    assert pauses.resume_chance(1.3 * pause_s) == 0

    pauses.set_horizon(pause_s / 2)  # recomputing has become cheaper than keeping
    assert pauses.resume_chance(0.1 * pause_s) == 0


def crowd(pause_s):
    """Twelve conversations of 50,000 tokens at a time are 1.5 times two caches of 200,000."""
    return [
        Conversation(0.0, [Turn(((45_000 + 500 * turn, stream),), 100, pause_s) for turn in range(20)])
        for stream in range(1, 25)
    ]


@pytest.mark.parametrize("pause_s", [2.0, 6.0])
def test_the_hit_rate_sags_and_does_not_collapse_when_conversations_outgrow_memory(pause_s):
    ours, rival = [
        Watched(crowd(pause_s), 2, policy, cache_tokens=200_000, concurrency=12).run()
        for policy in ("warmroute", "lmetric")
    ]
    assert rival.hit_rate < 0.5
    assert ours.hit_rate > 0.75
    assert ours.ttft_max_s < 50
    assert ours.e2e_mean_s < 0.7 * rival.e2e_mean_s


def test_the_hold_grows_with_the_overload_up_to_the_longest_wait():
    traffic = [Conversation(0.0, each.turns[:10]) for each in crowd(2.0)]
    mild, heavy, capped = [
        Watched(traffic, 1, cache_tokens=200_000, concurrency=concurrency, max_wait_s=max_wait_s)
        .run()
        .ttft_max_s
        for concurrency, max_wait_s in ((6, 120.0), (16, 120.0), (6, 10.0))
    ]
    assert capped < 15 < mild < 50 < 80 < heavy < 135


def paused_desk(last_reason):
    """A full worker whose conversations come back 2 s after a tool call, and never after an ended turn."""
    desk = Desk(1, cache_tokens=200_000)

    def ask(stream, turn, reason):
        lease = desk.submit(prompt((45_000 + 100 * turn, stream)), priority=HIGH)
        desk.now += lease.charge.work * 2e-5
        desk.scheduler.first_token(lease, desk.now)
        desk.scheduler.release(lease, desk.now, ran=True, output_tokens=10, finish_reason=reason)

    for first in range(1, 41, 4):
        for turn in range(4):
            desk.now += 2
            for stream in range(first, first + 4):
                ask(stream, turn, "tool_calls" if turn < 3 else "stop" if first < 37 else last_reason)
    desk.scheduler.first_token(desk.submit(prompt(10)), desk.now)
    return desk


@pytest.mark.parametrize(("last_reason", "is_held"), [("tool_calls", True), ("stop", False)])
def test_a_stop_reason_says_whether_a_conversation_is_worth_sparing(last_reason, is_held):
    assert (paused_desk(last_reason).submit(prompt(100_000)) is None) == is_held


def test_a_new_conversation_is_held_longer_than_an_evicted_one_that_came_after_it():
    desk = paused_desk("tool_calls")
    assert desk.submit(prompt(50_000), owner="new") is None
    assert desk.submit(prompt((46_000, 33)), owner="under way") is None
    assert [job.owner for job, _ in desk.wait(40)] == ["under way", "new"]


def test_the_cache_of_a_queued_request_is_spared_however_long_it_has_lain():
    desk = Desk(1, cache_tokens=200_000)
    desk.ask(prompt((80_000, 1)))
    desk.now += 1000
    desk.submit(prompt(100_000))
    [target], never = desk.targets, lambda cohort, now: 0.0
    job = Job(prompt((80_100, 1)))
    assert desk.scheduler.submit(job, desk.now) is None
    assert target.memory.wanted_part(50_000, never, desk.now) == 50_000
    desk.scheduler.withdraw(job)
    assert target.memory.wanted_part(50_000, never, desk.now) == 0


def test_three_replicas_keep_the_hit_rate_under_that_pressure():
    one, three = [
        Watched(crowd(4.0), 2, cache_tokens=200_000, concurrency=12, replicas=count).run() for count in (1, 3)
    ]
    assert three.hit_rate > one.hit_rate - 0.03


def test_prompts_that_never_return_are_not_protected():
    ours, rival = [
        Watched(generated.no_sharing(300, 0), policy=policy, cache_tokens=200_000).run()
        for policy in ("warmroute", "least_loaded")
    ]
    assert ours.ttft_mean_s < rival.ttft_mean_s


def test_a_retry_is_neither_refused_nor_displaced_by_a_full_queue():
    desk, running = blocked(max_queue_length=1)
    for owner in "first", "second":
        assert desk.submit(prompt(9000), excluded={"dead"}, priority=LOW, owner=owner) is None
    with pytest.raises(RequestError):
        desk.submit(prompt(9000), priority=HIGH)
    assert desk.drain(running) == ["first", "second"]
