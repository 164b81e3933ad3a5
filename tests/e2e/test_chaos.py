from tests.benchmarks.chaos import HANG_UP_STAGES, WRONG, run_chaos


def test_every_request_ends_correct_or_with_an_explicit_error():
    tally = run_chaos(rounds=5, streams=1000, seed=1)
    assert not [name for name in WRONG if tally.outcomes[name]], (tally.outcomes, tally.examples)
    assert (tally.leftovers, tally.tracebacks) == ({}, [])
    assert len(tally.faults) == 13
    assert tally.moves["split"] and tally.rudeness["crowds that hung up"]
    assert all(tally.outcomes[f"hung up {stage}"] for stage in HANG_UP_STAGES)
    assert tally.recoveries["continuations"] > 0
    assert tally.outcomes["correct"] > tally.outcomes["explicit error"]
