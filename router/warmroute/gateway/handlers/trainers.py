"""The routes that RL trainers expect of vLLM and of vllm-router."""

import asyncio
import random
from functools import partial
from typing import Literal

import msgspec
from aiohttp import web
from msgspec.structs import replace

from warmroute.api import generate
from warmroute.api.openai import chat
from warmroute.api.options import without_router_fields
from warmroute.errors import Fault, RequestError
from warmroute.fleet.client.probe import Answer, ProbeError, Prober
from warmroute.gateway import media, pipeline
from warmroute.gateway.context import RequestContext
from warmroute.gateway.handlers import admin
from warmroute.gateway.handlers.bodies import read_json
from warmroute.gateway.models.catalog import pool_of
from warmroute.gateway.models.pool import Pool
from warmroute.gateway.state import Gateway
from warmroute.request import Conversation, JsonObject, WorkerRoute

_SESSION_HEADER = "x-session-id"
_RELAY_TIMEOUT_S = 120.0  # a worker may take long over images
_WORKERS_ASKED = 2


class _NewWorker(msgspec.Struct):
    """vllm-router's clients send more fields, which mean nothing here."""

    url: str
    model: str | None = None
    worker_type: Literal["regular"] = "regular"


async def generate_ids(route: WorkerRoute, gateway: Gateway, ctx: RequestContext) -> bytes:
    body = await read_json(gateway, ctx)
    session_id = ctx.http.headers.get(_SESSION_HEADER, "")
    if 0 < len(session_id) <= 256 and session_id.isascii() and session_id.isprintable():
        ctx.trace_headers[_SESSION_HEADER] = session_id
    if isinstance(name := body.get("model"), str) and name not in gateway.catalog.names(ctx.tenant):
        # A trainer loads an adapter straight into the workers, and uses it at once.
        await asyncio.gather(*(pool.fleet.read_adapters() for pool in gateway.catalog.pools.values()))
    return (await pipeline.run(gateway, ctx, partial(generate.parse, route, body)))[1]


async def render_chat(gateway: Gateway, ctx: RequestContext) -> web.Response:
    """Relays it to a worker, since only vLLM can give an image's features and its own sampling fields."""
    body = await read_json(gateway, ctx)
    request = (await gateway.executor.run(ctx.work_bytes, partial(chat.parse, body))).request
    model, adapter = gateway.catalog.choose(request, ctx.tenant)
    pool = pool_of(model)
    ctx.note_model(pool.name, adapter)
    assert isinstance(request.input, Conversation)
    if request.input.chat_template and not pool.settings.trust_request_chat_template:
        raise RequestError("This server does not take a request's own template.", param="chat_template")
    answer = await _relay(ctx, pool, await media.inline_urls(gateway, ctx, without_router_fields(body)))
    if adapter and (rendered := answer.decode_if_possible(dict[str, msgspec.Raw])):
        # The reply is a body for the generate route, and must not send that to the base model.
        answer = replace(answer, body=msgspec.json.encode({**rendered, "model": adapter}))
    return _response(ctx, answer)


async def tokenizer_info(gateway: Gateway, ctx: RequestContext) -> web.Response:
    pool = gateway.catalog.pool(ctx.http.query.get("model"), ctx.tenant)
    return _response(ctx, await _relay(ctx, pool, None))


async def finish_session(gateway: Gateway, ctx: RequestContext) -> JsonObject:
    """Does nothing. vllm-router unpins a session from its worker here, but we place requests by prefix."""
    return {}


async def list_workers(gateway: Gateway, ctx: RequestContext) -> JsonObject:
    return {"workers": await admin.list_workers(gateway, ctx)}


async def add_worker(gateway: Gateway, ctx: RequestContext) -> JsonObject:
    asked = await admin.read_arguments(gateway, ctx, _NewWorker)
    change = admin.WorkerChange(asked.url, asked.model)
    return {"workers": await admin.apply_worker_change("add", change, gateway, ctx)}


async def remove_worker(gateway: Gateway, ctx: RequestContext) -> JsonObject:
    change = admin.WorkerChange(ctx.path_id)
    return {"workers": await admin.apply_worker_change("remove", change, gateway, ctx)}


async def _relay(ctx: RequestContext, pool: Pool, body: JsonObject | None) -> Answer:
    """Asks any worker on the request's own route."""
    workers = [worker for worker in pool.fleet.workers.values() if worker.is_sound]
    failure = pool.fleet.refusal()
    for worker in random.sample(workers, min(len(workers), _WORKERS_ASKED)):
        # Not the worker's own prober, whose new connections are taken for signs of a restart.
        prober = Prober(worker.address, worker.prober.authorization)
        fields = body and body | {"model": worker.model_name}
        ctx.note_worker(worker.url)
        try:
            return await prober.ask(ctx.record.route, fields, timeout_s=_RELAY_TIMEOUT_S)
        except ProbeError as error:
            failure = RequestError(f"Worker {worker.url} failed: {error}.", Fault.WORKER_FAILED)
        finally:
            prober.close()
    raise failure


def _response(ctx: RequestContext, answer: Answer) -> web.Response:
    if answer.status != 200:
        fault = Fault.INVALID if answer.is_refusal else Fault.WORKER_FAILED
        ctx.note_failure(RequestError(f"The worker answered with status {answer.status}.", fault))
    return web.Response(
        status=answer.status, body=answer.body, headers=ctx.reply_headers, content_type="application/json"
    )
