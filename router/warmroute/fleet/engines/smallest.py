"""The smallest request that makes a worker's engine run: three ids in, one token out."""

import secrets

import msgspec

from warmroute.fleet.client.probe import Answer, Prober
from warmroute.reply import WorkerUsage
from warmroute.request import JsonObject, WorkerRoute

# Renders to far more than three tokens, so the count alone tells which of the two the worker ran.
DECOY = [{"role": "user", "content": "The router is checking that this worker runs the ids that it sends."}]


class Outcome(msgspec.Struct):
    usage: WorkerUsage | None
    prompt_ids: list[int] | None  # None: the worker does not tell


class SmallestRequest(msgspec.Struct, frozen=True):
    """Each engine words it in a subclass."""

    route: WorkerRoute
    model_name: str
    ids: list[int]  # too few to fill a block, so nothing is cached
    render_version: str

    async def run(
        self,
        prober: Prober,
        *,
        timeout_s: float | None,
        rank: int | None = None,
        extra: JsonObject | None = None,
        salt: str | None = None,
    ) -> Answer:
        # With a salt of its own, no client's request can hit a block that a probe leaves behind.
        body = {"model": self.model_name, **self.fields(salt or secrets.token_hex(8)), **(extra or {})}
        return await prober.ask(self.route, body, headers=self.headers(rank), timeout_s=timeout_s)

    def headers(self, rank: int | None) -> dict[str, str]:
        raise NotImplementedError

    def fields(self, salt: str) -> JsonObject:
        raise NotImplementedError

    def read(self, answer: Answer) -> Outcome:
        raise NotImplementedError
