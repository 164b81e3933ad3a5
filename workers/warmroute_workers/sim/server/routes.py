"""The simulated worker's HTTP application: vLLM's routes, the add-on's, and /sim for scripting."""

import hmac
import time

from aiohttp import web
from aiohttp.typedefs import Handler

from warmroute.request import JsonObject
from warmroute_workers.sim.server.body import Body, VllmError, decode
from warmroute_workers.sim.server.delivery import json_response
from warmroute_workers.sim.server.generation import Generation
from warmroute_workers.sim.server.metrics import Metrics
from warmroute_workers.sim.server.pauses import pause_routes
from warmroute_workers.sim.server.prompts import chat_ids, plain_ids
from warmroute_workers.sim.server.scoring import Scoring
from warmroute_workers.sim.server.script import Faults, Reply
from warmroute_workers.vllm import addon

_VLLM_VERSION = "0.36.0+simulated"
_LARGEST_BODY_BYTES = 256 << 20


class Routes:
    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._renderer, self._options = generation.renderer, generation.options
        self._control, self._ranks = generation.control, generation.ranks
        self._metrics = Metrics(self._ranks, self._renderer.settings.served_name, self._options)
        self._info = (
            addon.describe(
                self._renderer.render_version,
                "sim",
                self._options.tool_parser,
                self._options.reasoning_parser,
            )
            | self._abilities()
        )

    def application(self) -> web.Application:
        scoring = Scoring(self._generation)
        routes = [
            web.post("/v1/chat/completions", self._generation.chat),
            web.post("/v1/completions", self._generation.completions),
            web.post("/inference/v1/generate", self._generation.generate_ids),
            web.post("/skyrl/v1/generate", self._generation.generate_ids),
            web.post("/v1/chat/completions/render", self._render),
            web.get("/tokenizer_info", _constant(self._renderer.checkpoint.special_tokens)),
            *pause_routes(self._control.pause),
            web.post("/v1/embeddings", self._generation.embeddings),
            *(web.post(f"{version}/rerank", scoring.rerank) for version in ("", "/v1", "/v2")),
            *(web.post(f"{version}/score", scoring.score) for version in ("", "/v1")),
            web.post("/v1/load_lora_adapter", self._generation.adapters.load),
            web.post("/v1/unload_lora_adapter", self._generation.adapters.unload),
            web.get("/v1/models", self._models),
            web.post("/tokenize", self._tokenize),
            web.post("/detokenize", self._detokenize),
            web.get("/health", self._health),
            web.get("/version", _constant({"version": _VLLM_VERSION})),
            web.get("/metrics", self._metrics_page),
            web.post("/reset_prefix_cache", self._reset_cache),
            web.put("/sim/replies", self._put_replies),
            web.put("/sim/faults", self._put_faults),
            web.get("/sim/requests", self._requests),
        ]
        if self._options.lists_event_sources:
            sources = {
                number: rank.publisher.source for number, rank in enumerate(self._ranks) if rank.publisher
            }
            routes.append(web.get("/kv_event_sources", _constant(sources)))
        if self._options.addon:
            routes.append(web.get(addon.INFO_PATH, _constant(self._info)))
        application = web.Application(middlewares=[self._guard], client_max_size=_LARGEST_BODY_BYTES)
        application.add_routes(routes)
        return application

    def _abilities(self) -> JsonObject:
        options, connector = self._options, self._generation.connectors.get(self._ranks[0])
        return {
            "max_sequences": self._ranks[0].engine.max_running,
            "priority_policy": options.priority_policy,
            "role": options.role,
            "hand_over_lease_s": options.hand_over_lease_s if options.role else None,
            "checks_lease": options.checks_lease if options.role else None,
            "cpu_tier_bytes": options.cpu_tier_bytes,
            "peer_pull": {"host": None, "port": connector.port} if connector and options.peer_pull else None,
            "packed_ids": options.packed_ids,
            "weights_id": options.weights_id,
            "commit": self._renderer.checkpoint.files.commit,
        }

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        ours = self._renderer.render_version
        if self._options.addon and (theirs := request.headers.get(addon.VERSION_HEADER, ours)) != ours:
            response = json_response(addon.conflict(ours, ascii(theirs)[1:-1]), 409)
            response.headers[addon.VERSION_HEADER] = ours
            return response
        if self._options.api_key and request.path.startswith(("/v1", "/v2", "/sim")):
            given = request.headers.get("Authorization", "").encode(errors="replace")
            if not hmac.compare_digest(given, f"Bearer {self._options.api_key}".encode()):
                return json_response({"error": "Unauthorized"}, 401)
        try:
            return await handler(request)
        except VllmError as error:
            return json_response(error.body, error.status)
        except web.HTTPClientError as error:
            return json_response({"detail": error.reason}, error.status)

    async def _models(self, request: web.Request) -> web.Response:
        settings = self._renderer.settings
        common = {"object": "model", "created": int(time.time()), "owned_by": "vllm", "permission": []}
        base = {"id": settings.served_name, "root": settings.model, "parent": None}
        models = [common | base | {"max_model_len": self._generation.planner.context_tokens}]
        for name, adapter in self._generation.adapters.loaded.items():
            models.append(
                common | {"id": name, "root": adapter.path, "parent": base["id"], "max_model_len": None}
            )
        return json_response({"object": "list", "data": models})

    async def _tokenize(self, request: web.Request) -> web.Response:
        body = decode(await request.read(), Body)
        self._generation.check_model(body)
        renderer = self._renderer
        ids = chat_ids(renderer, body) if body.messages else plain_ids(renderer, body, body.prompt)[0]
        texts = list(map(renderer.checkpoint.vocabulary.token_text, ids)) if body.return_token_strs else None
        context_tokens = self._generation.planner.context_tokens
        return json_response(
            {"count": len(ids), "max_model_len": context_tokens, "tokens": ids.tolist(), "token_strs": texts}
        )

    async def _render(self, request: web.Request) -> web.Response:
        body = decode(await request.read(), Body)
        self._generation.check_model(body)
        ids, sampling = chat_ids(self._renderer, body).tolist(), {"max_tokens": body.max_tokens}
        return json_response({"token_ids": ids, "sampling_params": sampling, "model": body.model})

    async def _detokenize(self, request: web.Request) -> web.Response:
        body = decode(await request.read(), Body)
        self._generation.check_model(body)
        return json_response({"prompt": self._generation.planner.writer.text(body.tokens)})

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response(status=503 if self._control.faults.unhealthy else 200)

    async def _metrics_page(self, request: web.Request) -> web.Response:
        return web.Response(body=self._metrics.page(), headers={"Content-Type": "text/plain; version=0.0.4"})

    async def _reset_cache(self, request: web.Request) -> web.Response:
        with_tier = request.query.get("reset_external", "").lower() in ("true", "1")
        outcomes = [rank.engine.reset_cache(with_tier=with_tier) for rank in self._ranks]
        return json_response({"success": all(outcomes)})

    async def _put_replies(self, request: web.Request) -> web.Response:
        self._control.script(decode(await request.read(), list[Reply]))
        return web.Response(status=204)

    async def _put_faults(self, request: web.Request) -> web.Response:
        self._control.set_faults(decode(await request.read(), Faults))
        return web.Response(status=204)

    async def _requests(self, request: web.Request) -> web.Response:
        return json_response({"count": self._control.request_count, "latest": self._control.requests()})


def _constant(body: object) -> Handler:
    async def handler(request: web.Request) -> web.Response:
        return json_response(body)

    return handler
