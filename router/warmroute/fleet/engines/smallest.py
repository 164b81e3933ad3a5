"""The smallest request that makes a worker's engine run: three ids in, one token out."""

import secrets
from collections.abc import Callable

import msgspec

from warmroute.fleet.client.probe import Answer, Prober
from warmroute.fleet.engines.worker_request import RANK_HEADER
from warmroute.reply import WorkerUsage
from warmroute.request import JsonObject, WorkerRoute

# Sent beside the ids on the chat route. It renders to far more than three tokens, so the reply's count of
# prompt tokens shows whether the worker ran the ids or the messages.
DECOY = [{"role": "user", "content": "The router is checking that this worker runs the ids that it sends."}]


class _Choice(msgspec.Struct):
    prompt_token_ids: list[int] | None = None


class WholeReply(msgspec.Struct):
    """What an unstreamed reply says about the prompt that ran."""

    usage: WorkerUsage | None = None
    prompt_token_ids: list[int] | None = None
    choices: list[_Choice] = []

    @property
    def prompt_ids(self) -> list[int] | None:
        """Some engines and routes list them at the top, others in each choice. None if there is no list."""
        return self.prompt_token_ids or (self.choices[0].prompt_token_ids if self.choices else None)


class SmallestRequest(msgspec.Struct, frozen=True):
    route: WorkerRoute
    model_name: str
    ids: list[int]  # too few to fill a block, so nothing is cached
    prompt_fields: Callable[[WorkerRoute, list[int]], JsonObject]  # how the engine takes ids on a route
    headers: dict[str, str] = {}

    async def run(
        self,
        prober: Prober,
        *,
        timeout_s: float | None,
        rank: int | None = None,
        extra: JsonObject | None = None,
        salt: str | None = None,
    ) -> Answer:
        body = {"model": self.model_name, **self.prompt_fields(self.route, self.ids), **(extra or {})}
        if self.route.generates:
            body |= one_token_fields(salt)
        headers = self.headers | ({} if rank is None else {RANK_HEADER: str(rank)})
        return await prober.ask(self.route, body, headers=headers, timeout_s=timeout_s)

    def read(self, answer: Answer) -> WholeReply:
        return answer.decode(WholeReply)


def one_token_fields(salt: str | None = None) -> JsonObject:
    # With a salt of its own, no client's request can hit a block that a probe leaves behind.
    return {"max_tokens": 1, "cache_salt": salt or secrets.token_hex(8)}
