"""The rivals that hold requests follow their rules."""

from tests.support.scheduling import Watched
from warmroute_workers.replay.workload import Conversation, Turn


def session(stream, tokens, *, start_s=0.0, turns=3, pause_s=1.0):
    return Conversation(start_s, [Turn(((tokens + turn, stream),), 10, pause_s) for turn in range(turns)])


def sends(traffic, workers, policy, **fields):
    """For each stream, the times and workers of its turns."""
    simulation, found = Watched(traffic, workers, policy, **fields), {}
    simulation.run()
    for time_s, worker, turn in simulation.sent:
        found.setdefault(turn.pieces[0][1], []).append((time_s, worker))
    return found


def test_sticky_keeps_sessions_in_place_and_lets_a_ninth_in_once_one_has_been_idle_for_30_seconds():
    sent = sends([session(stream, 1000) for stream in range(1, 18)], 2, "sticky")
    assert all(len({worker for _, worker in turns}) == 1 for turns in sent.values())
    assert sent[16][0][0] == 0
    assert 32 < sent[17][0][0] < 33


def test_sticky_has_more_places_with_a_tier():
    sent = sends([session(stream, 1000) for stream in range(1, 17)], 1, "sticky", cpu_tier_tokens=934_000)
    assert sent[16][0][0] == 0


def test_thunderagent_holds_what_does_not_fit_until_a_program_ends_and_resumes_the_smallest_first():
    traffic = [session(1, 80_000, pause_s=10), session(2, 70_000, start_s=1), session(3, 40_000, start_s=2)]
    sent = sends(traffic, 1, "thunderagent", cache_tokens=100_000)
    assert sent[1][-1][0] < sent[3][0][0] == 30 < sent[2][0][0]


def test_thunderagent_pauses_the_smaller_program_when_another_outgrows_the_worker():
    growing = Conversation(0.0, [Turn(((tokens, 1),), 10, 8.0) for tokens in (10_000, *[90_000] * 4)])
    sent = sends([growing, session(2, 30_000, pause_s=14)], 1, "thunderagent", cache_tokens=100_000)
    assert sent[2][1][0] > sent[1][-1][0] > 30


def test_requests_that_stand_alone_are_never_held():
    for policy in "sticky", "thunderagent":
        sent = sends([session(stream, 60_000, turns=1) for stream in range(1, 21)], 2, policy)
        assert sorted(turns[0] for turns in sent.values()) == [(0, 0)] * 10 + [(0, 1)] * 10
