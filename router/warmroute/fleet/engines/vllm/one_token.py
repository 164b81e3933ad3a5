"""The smallest request that makes a worker's engine run: three ids in, one token out."""

import secrets

import msgspec

from warmroute.fleet.client.probe import Answer, Prober
from warmroute.reply import WorkerUsage
from warmroute.request import JsonObject, WorkerRoute

_VERSION_HEADER = "x-warmroute-render-version"

# Renders to far more than three tokens, so the count alone tells which of the two the worker ran.
_DECOY = [{"role": "user", "content": "The router is checking that this worker runs the ids that it sends."}]


class TrialReply(msgspec.Struct):
    usage: WorkerUsage | None = None
    prompt_token_ids: list[int] | None = None


class OneTokenProbe(msgspec.Struct, frozen=True):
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
    ) -> Answer:
        headers = {_VERSION_HEADER: self.render_version}
        if rank is not None:
            headers["X-data-parallel-rank"] = str(rank)
        body = {"model": self.model_name, **self._fields(), **(extra or {})}
        return await prober.ask(self.route, body, headers=headers, timeout_s=timeout_s)

    def _fields(self) -> JsonObject:
        if self.route is WorkerRoute.EMBEDDINGS:
            return {"input": self.ids}
        if self.route is WorkerRoute.COMPLETIONS:
            return {"prompt": self.ids, **one_token_fields()}
        ids = {"prompt_token_ids": self.ids}
        return {"messages": _DECOY, "kv_transfer_params": ids, **one_token_fields()}


def one_token_fields() -> JsonObject:
    # With a salt of its own, no client's request can hit a block that a probe leaves behind.
    return {"max_tokens": 1, "return_token_ids": True, "cache_salt": secrets.token_hex(8)}
