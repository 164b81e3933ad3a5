"""Finds a job's cheapest plan: on one target, with a pull from a peer, or split over two."""

from collections.abc import Sequence
from functools import partial
from operator import attrgetter

from warmroute.routing.cost import CostModel
from warmroute.routing.job import Job
from warmroute.routing.lease import Cost, Demand
from warmroute.routing.moves import Moves
from warmroute.routing.shortlist import shortlist
from warmroute.routing.target import Target

_total_s = attrgetter("total_s")


class Planner:
    """`ahead_s` is the work that waits in the router for each target, and would go first."""

    def __init__(self, model: CostModel, moves: Moves) -> None:
        self._model = model
        self._moves = moves

    def costs(
        self, demand: Demand, targets: list[Target], ahead_s: dict[Target, float], now: float
    ) -> list[Cost]:
        return self._price(demand, shortlist(demand, targets, ahead_s), None, now)

    def one_leg(self, demand: Demand, costs: list[Cost], ahead_s: dict[Target, float], now: float) -> Cost:
        """The cheapest of `costs`. If that is a pull, all `costs` are replaced by ones that check the
        source's tier.
        """
        best = _cheapest(costs, ahead_s)
        if best.source is None:
            return best
        own_tokens = best.target.index.hit(demand.job.prefix).tokens
        costs[:] = self._price(demand, [cost.target for cost in costs], own_tokens, now)
        return _cheapest(costs, ahead_s)

    def two_legs(
        self,
        demand: Demand,
        one_leg: Cost,
        costs: list[Cost],
        ahead_s: dict[Target, float],
        mode: str,
        now: float,
    ) -> Cost | None:
        if mode == "never" or not self._moves.has_prefillers or not _may_move(demand.job):
            return None
        return self._moves.split(demand, one_leg, costs, ahead_s, mode == "always", now)

    def _price(
        self, demand: Demand, targets: Sequence[Target], pull_start_tokens: int | None, now: float
    ) -> list[Cost]:
        may_pull = self._moves.has_lenders and _may_move(demand.job)
        find_lender = partial(self._moves.lender, demand.job, now, pull_start_tokens) if may_pull else None
        return self._model.costs(demand, targets, now, find_lender)


def _may_move(job: Job) -> bool:
    """A hand-over serves one sequence, once, with the very ids that we know."""
    return job.may_move and job.choice_count == 1 and job.prefix.exact and not job.is_retry


def _cheapest(costs: list[Cost], ahead_s: dict[Target, float]) -> Cost:
    for cost in costs if ahead_s else ():
        cost.wait_s += ahead_s.get(cost.target, 0.0)
        cost.total_s += ahead_s.get(cost.target, 0.0)
    return min(costs, key=_total_s)
