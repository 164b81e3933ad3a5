"""The fewest workers that meet a goal for the time to the first token."""

from collections.abc import Callable

from msgspec import Struct

from warmroute_workers.replay.summary import Summary

# If doubling the workers gains less than this, the wait is for the prompts themselves.
_LEAST_GAIN = 0.02
# Near a fleet's limit, the p95 falls with about this power of the number of workers. The first few runs aim
# by that rule. If they have not found the answer, the rule does not fit, and the search goes on by steps.
_STEEPNESS = 5
_AIMED_RUNS = 4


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

    def aim() -> int:
        """Where the last run suggests that the goal is just met, within a factor of two of that run."""
        workers, last = next(reversed(runs.items()))
        return round(workers * min(max((last.ttft_p95_s / goal_s) ** (1 / _STEEPNESS), 0.5), 2))

    too_few, enough = 0, min(guess, most)
    while not meets(enough):
        p95_s = runs[enough].ttft_p95_s
        is_flat = 0 < 2 * too_few <= enough and p95_s > (1 - _LEAST_GAIN) * runs[too_few].ttft_p95_s
        if enough == most or (is_flat and p95_s < longest_wait_s / 2):
            return Search(None, dict(sorted(runs.items())))
        more = max(aim(), enough + 1) if len(runs) < _AIMED_RUNS else 2 * enough
        too_few, enough = enough, min(more, most)
    while enough - too_few > 1:
        if len(runs) < _AIMED_RUNS:
            middle = min(max(aim(), too_few + 1), enough - 1)
        else:
            middle = max((too_few + enough + 1) // 2, enough - _stride(enough))
        too_few, enough = (too_few, middle) if meets(middle) else (middle, enough)
    return Search(enough, dict(sorted(runs.items())))


def _stride(workers: int) -> int:
    """Small, since most guesses are near, and a fleet in overload is slow to simulate."""
    return max(workers // 5, 1)
