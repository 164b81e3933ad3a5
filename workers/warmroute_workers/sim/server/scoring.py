"""vLLM's rerank and score routes. A pair's score is the share of their words that both texts have."""

import secrets
import time

import msgspec
from aiohttp import web
from msgspec import Struct

from warmroute.request import JsonObject
from warmroute_workers.sim.server.body import VllmError, decode
from warmroute_workers.sim.server.delivery import json_response
from warmroute_workers.sim.server.generation import Generation

_Texts = str | list[str]


class _Rerank(Struct):
    query: str
    documents: _Texts
    top_n: int = 0


class _Score(Struct):
    """The first three fields are vLLM's names for one side's texts, and the rest are for the other's."""

    text_1: _Texts | None = None
    data_1: _Texts | None = None
    queries: _Texts | None = None
    text_2: _Texts | None = None
    data_2: _Texts | None = None
    documents: _Texts | None = None
    items: _Texts | None = None


class Scoring:
    def __init__(self, generation: Generation) -> None:
        self._generation = generation

    async def rerank(self, request: web.Request) -> web.Response:
        asked = decode(await request.read(), _Rerank)
        documents = _listed(asked.documents)
        scores, reply = await self._run(request, [asked.query], documents)
        order = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: asked.top_n or None]
        results = [
            {
                "index": at,
                "document": {"text": documents[at], "multi_modal": None},
                "relevance_score": scores[at],
            }
            for at in order
        ]
        return json_response(reply | {"results": results})

    async def score(self, request: web.Request) -> web.Response:
        sides = msgspec.structs.astuple(decode(await request.read(), _Score))
        first, second = (_listed(next(filter(None, side), [])) for side in (sides[:3], sides[3:]))
        scores, reply = await self._run(request, first, second)
        data = [{"index": at, "object": "score", "score": score} for at, score in enumerate(scores)]
        reply["usage"]["completion_tokens"] = 0
        return json_response(reply | {"object": "list", "created": int(time.time()), "data": data})

    async def _run(
        self, request: web.Request, first: list[str], second: list[str]
    ) -> tuple[list[float], JsonObject]:
        if not second or len(first) not in (1, len(second)):
            raise VllmError("Input lengths must be either 1:1, 1:N or N:N")
        pairs = list(zip(first * len(second), second, strict=False))
        model, count = await self._generation.pool_texts(request, [f"{one}\n{other}" for one, other in pairs])
        usage = {"prompt_tokens": count, "total_tokens": count}
        reply = {"id": f"score-{secrets.token_hex(8)}", "model": model, "usage": usage}
        return [_overlap(*pair) for pair in pairs], reply


def _listed(texts: _Texts) -> list[str]:
    return [texts] if isinstance(texts, str) else texts


def _overlap(one: str, other: str) -> float:
    ours, theirs = set(one.lower().split()), set(other.lower().split())
    return len(ours & theirs) / max(len(ours | theirs), 1)
