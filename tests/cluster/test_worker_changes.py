import itertools

from hypothesis import given
from hypothesis import strategies as st

from warmroute.cluster import worker_changes
from warmroute.cluster.worker_changes import WorkerChanges

ACTIONS = ["add", "drain", "undrain", "remove"]


def sync(changes, stored):
    learnt = changes.merge(stored.values())
    stored.clear()
    stored.update((change.field, change) for change in changes)
    return learnt


@given(
    st.lists(st.tuples(st.integers(0, 2), st.sampled_from([*ACTIONS, "sync", "empty"]), st.integers(1, 2)))
)
def test_replicas_agree_after_any_changes_and_losses(steps):
    replicas, stored = [WorkerChanges() for _ in range(3)], {}
    for number, step, port in steps:
        if step == "sync":
            sync(replicas[number], stored)
        elif step == "empty":
            stored.clear()
        else:
            replicas[number].record("model", step, f"http://worker:{port}", None)
    for changes in replicas * 2:
        sync(changes, stored)
    assert set(replicas[0]) == set(replicas[1]) == set(replicas[2])
    assert len(stored) == len({port for _, step, port in steps if step in ACTIONS})


def test_a_change_wins_over_the_one_it_follows_even_if_its_clock_lags(monkeypatch):
    monkeypatch.setattr(worker_changes.time, "time_ns", itertools.count(10**18, -(10**9)).__next__)
    ahead, behind, stored = WorkerChanges(), WorkerChanges(), {}
    ahead.record("model", "drain", "http://worker:1", None)
    sync(ahead, stored)
    sync(behind, stored)
    behind.record("model", "undrain", "http://worker:1/", None)
    sync(behind, stored)
    assert [change.draining for change in sync(ahead, stored)] == [False]


def test_draining_keeps_what_a_late_replica_needs_to_add_the_worker():
    changes = WorkerChanges()
    changes.record("model", "add", "http://user:word@worker:1", "tcp://worker:5557")
    changes.record("model", "drain", "http://worker:1", None)
    [change] = changes
    assert (change.listed, change.draining) == (True, True)
    assert (change.url, change.kv_events) == ("http://user:word@worker:1", "tcp://worker:5557")


def test_only_the_latest_changes_are_kept():
    changes, stored = WorkerChanges(), {}
    for batch in range(2):
        for port in range(1, 1001):
            changes.record("model", "remove", f"http://worker-{batch}:{port}", None)
        sync(changes, stored)
    assert len(stored) == 1024
    assert sum(b"worker-1" in field for field in stored) == 1000
