"""The fuzzing itself stays out of CI. These keep the runner and its targets from rotting."""

import random
from types import SimpleNamespace

import pytest

from tests.fuzz import run


@pytest.mark.parametrize("name", run.target_names())
def test_every_target_takes_its_own_seeds(name):
    target = run.load(name)
    seeds = target.seeds()
    assert seeds
    for seed in seeds:
        target.check(seed)


def test_the_runner_reports_a_crash_with_its_input():
    target = SimpleNamespace(seeds=lambda: [b"12"], check=lambda data: 1 / 0)
    count, failures = run.fuzz(target, random.Random(0), 0.02)
    assert count and [failure.split()[0] for failure in failures] == ["ZeroDivisionError"]


def test_the_runner_reports_a_hang(monkeypatch):
    def spin(data):
        for _ in range(10**9):
            pass

    monkeypatch.setattr(run, "HANG_CPU_S", 0.02)
    _, failures = run.fuzz(SimpleNamespace(seeds=lambda: [b"12"], check=spin), random.Random(0), 0.01)
    assert failures and all(failure.startswith("HangError") for failure in failures)
