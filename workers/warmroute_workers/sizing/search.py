"""The fewest workers that meet a goal for the time to the first token."""

from collections.abc import Callable
from math import ceil, log2

from msgspec import Struct

from warmroute_workers.replay.summary import Summary

# If doubling the workers gains less than this, the wait is for the prompts themselves.
_LEAST_GAIN = 0.02
# Near a fleet's limit, the p95 falls with about this power of the number of workers.
_USUAL_STEEPNESS = 3.0
# If so many runs have not found the answer, the curve is too uneven to aim by. The search then bisects.
_AIMED_RUNS = 8
# A run has at least this share of the last one's workers, since a fleet in overload is slow to simulate.
_LEAST_SHARE = 0.6


class Search(Struct):
    workers: int | None  # None if no number meets the goal
    runs: dict[int, Summary]  # by the number of workers


def fewest_workers(
    run: Callable[[int], Summary], goal_s: float, *, guess: int, most: int, longest_wait_s: float
) -> Search:
    """Both the answer and one worker fewer are run. `longest_wait_s` caps the router's queue."""
    runs: dict[int, Summary] = {}

    def meets(workers: int) -> bool:
        runs[workers] = run(workers)
        return runs[workers].ttft_p95_s <= goal_s

    too_few, enough = 0, min(guess, most)
    while not meets(enough):
        p95_s = runs[enough].ttft_p95_s
        is_flat = 0 < 2 * too_few <= enough and p95_s > (1 - _LEAST_GAIN) * runs[too_few].ttft_p95_s
        if enough == most or (is_flat and p95_s < longest_wait_s / 2):
            return Search(None, dict(sorted(runs.items())))
        more = _aim(runs, goal_s) if len(runs) < _AIMED_RUNS else 2 * enough
        too_few, enough = enough, min(max(more, enough + 1), most)
    while enough - too_few > 1:
        middle = _aim(runs, goal_s) if len(runs) < _AIMED_RUNS else (too_few + enough) // 2
        middle = min(max(middle, too_few + 1), enough - 1)
        too_few, enough = (too_few, middle) if meets(middle) else (middle, enough)
    return Search(enough, dict(sorted(runs.items())))


def _aim(runs: dict[int, Summary], goal_s: float) -> int:
    """Where the goal is just met, by the power law through the last two runs."""
    *earlier, (workers, p95_s) = [(count, run.ttft_p95_s) for count, run in runs.items()]
    steepness = _USUAL_STEEPNESS
    if earlier:
        steepness = max(log2(earlier[-1][1] / p95_s) / log2(workers / earlier[-1][0]), 1e-3)
    return ceil(workers * 2 ** min(max(log2(p95_s / goal_s) / steepness, log2(_LEAST_SHARE)), 1))
