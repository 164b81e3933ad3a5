"""The routes that run the engine: chat, completions and embeddings."""

import base64
import math
import random
import secrets
from array import array

import msgspec
from aiohttp import web
from msgspec import Struct, field

from warmroute.prompt.renderer import Renderer
from warmroute_workers.sim.server.adapters import Adapters
from warmroute_workers.sim.server.body import Body, VllmError, decode, paused_error, with_ids_unpacked
from warmroute_workers.sim.server.connector import Connector
from warmroute_workers.sim.server.delivery import Delivery, event_response, json_response
from warmroute_workers.sim.server.options import SimOptions
from warmroute_workers.sim.server.planner import Plan, Planner
from warmroute_workers.sim.server.prompts import chat_ids, plain_ids
from warmroute_workers.sim.server.rank import Rank
from warmroute_workers.sim.server.script import Control
from warmroute_workers.sim.server.wire import DONE, IdsWire, Wire, event
from warmroute_workers.sim.server.writer import Kind, Token
from warmroute_workers.vllm.addon import PACKED_IDS_HEADER

_EMBEDDING_DIMENSIONS = 64


class Generation(Struct, kw_only=True):
    renderer: Renderer
    options: SimOptions
    control: Control
    planner: Planner
    ranks: list[Rank]
    connectors: dict[Rank, Connector] = {}
    adapters: Adapters = field(default_factory=lambda: Adapters("", []))

    async def chat(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, chat=True)

    async def completions(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, chat=False)

    async def generate_ids(self, request: web.Request) -> web.StreamResponse:
        """The generate route, as a completion with the fields of its `sampling_params`."""
        outer = await self._accept(request)
        if outer.sampling_params is None:
            raise VllmError("1 validation error: sampling_params: Field required")
        fields = msgspec.to_builtins(outer) | outer.sampling_params | {"prompt": outer.token_ids}
        body = decode(msgspec.json.encode(fields), Body)
        body.max_tokens = body.max_tokens or max(self.planner.context_tokens - len(body.token_ids), 1)
        return await self._answer(request, body, chat=False)

    async def embeddings(self, request: web.Request) -> web.Response:
        body = await self._accept(request)
        renderer = self.renderer
        prompts = [chat_ids(renderer, body)] if body.messages else plain_ids(renderer, body, body.input)
        count = await self._pool(request, body, prompts)
        data = [
            {"index": index, "object": "embedding", "embedding": _embedding(prompt, body)}
            for index, prompt in enumerate(prompts)
        ]
        usage = {"prompt_tokens": count, "total_tokens": count, "completion_tokens": 0}
        return json_response({"object": "list", "model": self._model(body), "data": data, "usage": usage})

    async def pool_texts(self, request: web.Request, texts: list[str]) -> tuple[str, int]:
        """Runs texts that generate nothing. Returns the model's name and their tokens."""
        body = await self._accept(request)
        return self._model(body), await self._pool(request, body, plain_ids(self.renderer, body, [*texts]))

    def check_model(self, body: Body) -> None:
        if body.model and body.model != self._model(body):
            raise VllmError(f"The model `{body.model}` does not exist.", 404, param="model")

    async def _pool(self, request: web.Request, body: Body, prompts: "list[array[int]]") -> int:
        self.check_model(body)
        self.planner.check_length(max(map(len, prompts)) + 1)
        plans = [Plan(prompt, [Token(0, Kind.END)], "stop") for prompt in prompts]
        await self._delivery(request, body, plans).wait()
        return sum(map(len, prompts))

    async def _generate(self, request: web.Request, *, chat: bool) -> web.StreamResponse:
        return await self._answer(request, await self._accept(request), chat=chat)

    async def _answer(self, request: web.Request, body: Body, *, chat: bool) -> web.StreamResponse:
        faults = self.control.faults
        if faults.only_done and body.stream:
            return event_response(DONE)
        try:
            self.check_model(body)
            if self.control.pause.mode in ("abort", "wait"):
                raise paused_error(is_stream=bool(body.stream))
            if chat:
                accepts_ids = (self.options.accepts_ids or self.options.role) and not faults.ignore_ids
                prompts = [chat_ids(self.renderer, body, ignore_ids=not accepts_ids)]
            else:
                prompts = plain_ids(self.renderer, body, body.prompt)
            plans = self.planner.plan(body, prompts, chat=chat)
            delivery = self._delivery(request, body, plans)
        except VllmError as error:
            if body.kv_transfer_params and (connector := self.connectors.get(self.ranks[0])):
                await connector.decline(body.kv_transfer_params)
            if error.in_engine and body.stream:
                return event_response(event(error.body) + DONE)
            raise
        request_id, writer, model = (
            request.headers.get("X-Request-Id"),
            self.planner.writer,
            self._model(body),
        )
        if request.path.endswith("/generate"):
            request_id = request_id or body.request_id or secrets.token_hex(8)
            wire: Wire = IdsWire(body, plans, writer, model=model, request_id=request_id)
        else:
            wire = Wire(body, plans, writer, chat=chat, model=model, request_id=request_id)
        if body.stream:
            return await delivery.stream(wire)
        await delivery.wait()
        reply = wire.whole(delivery.cached_tokens)
        if request.path.startswith("/skyrl"):  # the route that SkyRL adds to its workers
            return json_response({"choices": reply["choices"]})
        return json_response(reply | {"kv_transfer_params": delivery.hand_over})

    async def _accept(self, request: web.Request) -> Body:
        raw = await request.read()
        count = request.headers.get(PACKED_IDS_HEADER, "")
        if count.isdecimal() and self.options.addon and self.options.packed_ids:
            raw = with_ids_unpacked(raw, int(count[:20]))
        self.control.record(request.path, request.headers, raw)
        if status := self.control.faults.status:
            raise VllmError("This failure is simulated.", status)
        return decode(raw, Body)

    def _model(self, body: Body) -> str:
        return body.model if body.model in self.adapters.loaded else self.renderer.settings.served_name

    def _delivery(self, request: web.Request, body: Body, plans: list[Plan]) -> Delivery:
        scores_prompt = body.prompt_logprobs is not None or bool(body.echo and body.messages)
        rank = self._rank(request.headers.get("X-data-parallel-rank"))
        weights = self.adapters.loaded.get(body.model or "")
        return Delivery(
            request=request,
            rank=rank,
            faults=self.control.faults,
            pause=self.control.pause,
            plans=plans,
            choice_count=body.n or 1,
            adapter=body.model if weights else None,
            salt=body.cache_salt,
            reads_cache=not scores_prompt,
            reports_cached_tokens=self.options.reports_cached_tokens,
            priority=_priority(request, body),
            weights=weights,
            connector=self.connectors.get(rank),
            transfer=body.kv_transfer_params,
            writer=self.planner.writer,
        )

    def _rank(self, header: str | None) -> Rank:
        if header is None:
            return min(self.ranks, key=lambda rank: len(rank.engine.running) + len(rank.engine.waiting))
        if not header.isdecimal() or int(header) >= len(self.ranks):
            message = f"data_parallel_rank {header} is out of range [0, {len(self.ranks)})."
            raise VllmError(message, in_engine=True)
        return self.ranks[int(header)]


def _priority(request: web.Request, body: Body) -> int:
    try:
        return int(request.headers["X-Vllm-Priority"])
    except (KeyError, ValueError):
        return body.priority


def _embedding(prompt: "array[int]", body: Body) -> list[float] | str:
    """A unit vector that depends on the ids alone."""
    generator = random.Random(prompt.tobytes())
    values = [generator.gauss() for _ in range(body.dimensions or _EMBEDDING_DIMENSIONS)]
    length = math.hypot(*values)
    vector = array("f", [value / length for value in values])
    return base64.b64encode(vector).decode() if body.encoding_format == "base64" else vector.tolist()
