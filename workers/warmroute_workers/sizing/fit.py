"""Step times that explain timings of a real worker, and how well they do."""

from collections.abc import Sequence
from operator import mul

from msgspec import Struct

from warmroute_workers.sim.step_times import StepTimes

FITTED = ("step_s", "early_token_s", "token_s", "context_token_s", "token_pair_s")
_LEAST_STEP_S = 1e-6
_SWEEPS = 500
_ROUNDS = 6
_NOISE = 0.02  # relative errors beyond this count in proportion, not squared


class Prefill(Struct, frozen=True):
    """From sending a cold prompt to its first token."""

    tokens: int
    seconds: float


class Decode(Struct, frozen=True):
    """One step of a batch whose requests each have this context."""

    batch: int
    context_tokens: int
    seconds: float


Timing = Prefill | Decode


class Fit(Struct, frozen=True):
    times: StepTimes
    request_s: float  # what a first token takes beside its steps: HTTP, and the engine's wake-up
    max_step_tokens: int

    def seconds(self, timing: Timing) -> float:
        overhead_s = self.request_s if isinstance(timing, Prefill) else 0.0
        return overhead_s + _engine_s(timing, self.times, self.max_step_tokens)


def fit(timings: Sequence[Timing], max_step_tokens: int) -> Fit:
    """Makes the relative errors small, with no time below zero. One disturbed timing has little say."""
    units = [StepTimes(**{other: float(other == name) for other in FITTED}) for name in FITTED]
    columns = [[_engine_s(each, unit, max_step_tokens) / each.seconds for each in timings] for unit in units]
    columns.append([isinstance(each, Prefill) / each.seconds for each in timings])
    values, errors = [0.0] * len(columns), [1.0] * len(timings)
    for _ in range(_ROUNDS):
        values = _improved(values, columns, [1 / max(abs(error), _NOISE) for error in errors])
        errors = [_dot(row, values) - 1 for row in zip(*columns, strict=True)]
    request_s = values.pop()
    values[0] = max(values[0], _LEAST_STEP_S)
    rounded = {name: float(f"{value:.4g}") for name, value in zip(FITTED, values, strict=True)}
    return Fit(StepTimes(**rounded), request_s, max_step_tokens)


def held_out_errors(timings: Sequence[Timing], max_step_tokens: int) -> list[float]:
    """Each timing's relative error under a fit to all the others."""
    return [
        fit([*timings[:at], *timings[at + 1 :]], max_step_tokens).seconds(each) / each.seconds - 1
        for at, each in enumerate(timings)
    ]


def _engine_s(timing: Timing, times: StepTimes, max_step_tokens: int) -> float:
    if isinstance(timing, Decode):
        return times.duration_s(timing.batch, timing.batch * timing.context_tokens, 0)
    chunks = [
        (start, min(max_step_tokens, timing.tokens - start))
        for start in range(0, timing.tokens, max_step_tokens)
    ]
    return sum(times.duration_s(count, 0, count * (start + count / 2)) for start, count in chunks)


def _improved(values: list[float], columns: list[list[float]], weights: list[float]) -> list[float]:
    """Weighted least squares that brings each row's sum near 1, by coordinate descent from `values`."""
    weighted = [list(map(mul, column, weights)) for column in columns]
    products = [[_dot(one, other) for other in columns] for one in weighted]
    targets, values = list(map(sum, weighted)), list(values)
    for _ in range(_SWEEPS):
        for at, row in enumerate(products):
            values[at] = max(values[at] + (targets[at] - _dot(row, values)) / (row[at] or 1.0), 0.0)
    return values


def _dot(one: Sequence[float], other: Sequence[float]) -> float:
    return float(sum(map(mul, one, other)))
