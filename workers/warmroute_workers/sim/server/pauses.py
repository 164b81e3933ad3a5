"""The routes with which a trainer pauses an engine and aborts its requests, as vLLM 0.36 answers them."""

import asyncio

from aiohttp import web

from warmroute_workers.sim.server.delivery import json_response
from warmroute_workers.sim.server.script import Pause

_POLL_S = 0.01


def pause_routes(pause: Pause) -> list[web.RouteDef]:
    async def begin(request: web.Request) -> web.Response:
        if (mode := request.query.get("mode", "abort")) not in ("abort", "wait", "keep"):
            return json_response({"error": f"Invalid pause mode: {mode}"}, 400)
        pause.mode = mode
        if mode == "abort":
            pause.abort_all()
        while pause.mode == "wait" and pause.open_requests:
            await asyncio.sleep(_POLL_S)
        return json_response({"status": "paused"})

    async def resume(request: web.Request) -> web.Response:
        pause.mode = None
        return json_response({"status": "resumed"})

    async def abort(request: web.Request) -> web.Response:
        return json_response({"status": "aborted", "aborted": pause.abort_all()})

    async def is_paused(request: web.Request) -> web.Response:
        return json_response({"is_paused": pause.mode is not None})

    return [
        web.post("/pause", begin),
        web.post("/resume", resume),
        web.post("/abort_requests", abort),
        web.get("/is_paused", is_paused),
    ]
