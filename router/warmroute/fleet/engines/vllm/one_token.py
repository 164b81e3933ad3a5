"""The smallest request, in vLLM's fields."""

import secrets

import msgspec

from warmroute.fleet.client.probe import Answer
from warmroute.fleet.engines.smallest import DECOY, Outcome, SmallestRequest
from warmroute.fleet.engines.vllm.request import RANK_HEADER, VERSION_HEADER
from warmroute.reply import WorkerUsage
from warmroute.request import JsonObject, WorkerRoute


class TrialReply(msgspec.Struct):
    usage: WorkerUsage | None = None
    prompt_token_ids: list[int] | None = None


class OneTokenProbe(SmallestRequest, frozen=True):
    def headers(self, rank: int | None) -> dict[str, str]:
        return {VERSION_HEADER: self.render_version} | ({} if rank is None else {RANK_HEADER: str(rank)})

    def fields(self, salt: str) -> JsonObject:
        if self.route is WorkerRoute.COMPLETIONS:
            return {"prompt": self.ids, **one_token_fields(), "cache_salt": salt}
        if self.route is WorkerRoute.CHAT:
            ids = {"prompt_token_ids": self.ids}
            return {"messages": DECOY, "kv_transfer_params": ids, **one_token_fields(), "cache_salt": salt}
        if self.route is WorkerRoute.EMBEDDINGS:
            return {"input": self.ids}
        return {"query": "one", "documents": ["two"]}

    def read(self, answer: Answer) -> Outcome:
        reply = answer.decode(TrialReply)
        return Outcome(reply.usage, reply.prompt_token_ids)


def one_token_fields() -> JsonObject:
    return {"max_tokens": 1, "return_token_ids": True, "cache_salt": secrets.token_hex(8)}
