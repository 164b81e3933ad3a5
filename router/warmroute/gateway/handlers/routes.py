"""The routes that clients use. Each one names its dialect and leaves the work to the pipeline."""

from collections.abc import Callable, Sequence
from functools import partial

import msgspec
from aiohttp import web

from warmroute.api.anthropic import messages
from warmroute.api.body import decode_body
from warmroute.api.dialect import Call
from warmroute.api.models import model_entry, model_list
from warmroute.api.openai import chat, completions, embeddings, responses, tokenize
from warmroute.errors import Fault, RequestError
from warmroute.gateway import pipeline
from warmroute.gateway.handlers.counting import count_tokens, executed_ids
from warmroute.gateway.http.context import RequestContext
from warmroute.gateway.http.render_threads import opening_of
from warmroute.gateway.http.streaming import send_whole
from warmroute.gateway.inference.prepared import PreparedRequest
from warmroute.gateway.state import Gateway
from warmroute.request import JsonObject, PlainPrompts, Request


async def chat_completions(gateway: Gateway, visit: RequestContext) -> web.StreamResponse:
    return await _answer(gateway, visit, chat.parse)


async def text_completions(gateway: Gateway, visit: RequestContext) -> web.StreamResponse:
    return await _answer(gateway, visit, completions.parse)


async def embed(gateway: Gateway, visit: RequestContext) -> web.StreamResponse:
    return await _answer(gateway, visit, embeddings.parse)


async def create_message(gateway: Gateway, visit: RequestContext) -> web.StreamResponse:
    return await _answer(gateway, visit, messages.parse)


async def count_message_tokens(gateway: Gateway, visit: RequestContext) -> web.StreamResponse:
    with pipeline.admitted(gateway, visit, counting=True):
        order = await _rendered(
            gateway, visit, partial(messages.parse_count, await read_json(gateway, visit))
        )
        input_tokens = await count_tokens(gateway, visit, order)
    return await send_json(gateway, visit, messages.count_reply(input_tokens))


async def create_response(gateway: Gateway, visit: RequestContext) -> web.StreamResponse:
    with pipeline.admitted(gateway, visit):
        body, history = await read_json(gateway, visit), []
        if previous_id := responses.previous_response_id(body):
            record = await _stored_response(gateway, visit, previous_id, param="previous_response_id")
            gateway.intake.hold(visit, len(record))
            history = responses.history_of(record)
        result = await pipeline.run(gateway, visit, partial(responses.parse, body, history))
    return await pipeline.send(gateway, visit, result)


async def get_response(gateway: Gateway, visit: RequestContext) -> web.StreamResponse:
    if visit.http.query.get("stream", "false").lower() != "false":
        raise RequestError("A stored response can only be fetched whole.", param="stream")
    record = await _stored_response(gateway, visit, visit.path_id)
    return await send_json(gateway, visit, responses.response_of(record))


async def delete_response(gateway: Gateway, visit: RequestContext) -> web.StreamResponse:
    if not await gateway.replication.store.delete(visit.tenant.name, visit.path_id):
        raise _no_such_response(visit.path_id, None)
    return await send_json(gateway, visit, responses.deleted_reply(visit.path_id))


async def list_models(gateway: Gateway, visit: RequestContext) -> web.StreamResponse:
    entries = [_model_entry(gateway, visit, name) for name in gateway.catalog.names(visit.tenant)]
    return await send_json(gateway, visit, model_list(entries))


async def get_model(gateway: Gateway, visit: RequestContext) -> web.StreamResponse:
    return await send_json(gateway, visit, _model_entry(gateway, visit, visit.path_id))


async def tokenize_prompt(gateway: Gateway, visit: RequestContext) -> web.StreamResponse:
    with pipeline.admitted(gateway, visit, counting=True):
        body = await read_json(gateway, visit)
        order = await _rendered(gateway, visit, partial(tokenize.parse_tokenize, body))
        wants_texts = order.request.options.pop("return_token_strs")
        ids = await executed_ids(gateway, visit, order)
        reply = await gateway.lanes.run(visit.work_bytes, partial(_tokenized, order, ids, wants_texts))
    return await send_json(gateway, visit, reply)


async def detokenize_ids(gateway: Gateway, visit: RequestContext) -> web.StreamResponse:
    with pipeline.admitted(gateway, visit, counting=True):
        body = await read_json(gateway, visit)
        reply = await gateway.lanes.run(visit.work_bytes, partial(_detokenized, gateway, visit, body))
    return await send_json(gateway, visit, reply)


async def read_json(gateway: Gateway, visit: RequestContext) -> JsonObject:
    raw = await gateway.intake.read(visit)
    body, visit.body_repairs = await gateway.lanes.run_if_huge(len(raw), lambda: decode_body(raw))
    visit.opening = opening_of(raw)
    pools = gateway.catalog.pools.values()
    visit.may_be_slow = bool(body.get("chat_template")) or any(
        pool.renderer.runs_model_code for pool in pools
    )
    return body


async def send_json(gateway: Gateway, visit: RequestContext, value: object) -> web.StreamResponse:
    body = value if isinstance(value, bytes) else msgspec.json.encode(value)
    return await send_whole(visit, body, gateway.settings.server.client_timeout_s)


async def _answer(
    gateway: Gateway, visit: RequestContext, parse: Callable[[JsonObject], Call]
) -> web.StreamResponse:
    with pipeline.admitted(gateway, visit):
        result = await pipeline.run(gateway, visit, partial(parse, await read_json(gateway, visit)))
    return await pipeline.send(gateway, visit, result)


async def _rendered(gateway: Gateway, visit: RequestContext, parse: Callable[[], Request]) -> PreparedRequest:
    return await gateway.lanes.run(visit.work_bytes, lambda: pipeline.render(gateway, visit, parse()))


def _tokenized(order: PreparedRequest, ids: Sequence[int], wants_texts: bool) -> bytes:
    vocabulary = order.pool.renderer.checkpoint.vocabulary
    texts = [vocabulary.token_text(token_id) for token_id in ids] if wants_texts else None
    return tokenize.tokenize_reply(ids, order.pool.context_tokens, texts)


def _detokenized(gateway: Gateway, visit: RequestContext, body: JsonObject) -> bytes:
    asked = tokenize.parse_detokenize(body)
    renderer = gateway.catalog.find(asked.model, visit.tenant)[0].renderer
    if asked.tokens:
        renderer.render_plain(PlainPrompts(prompts=[asked.tokens]))  # refuses ids outside the vocabulary
    return tokenize.detokenize_reply(renderer.checkpoint.vocabulary.decode(asked.tokens))


def _model_entry(gateway: Gateway, visit: RequestContext, name: str) -> JsonObject:
    pool, _ = gateway.catalog.find(name, visit.tenant)
    parent = None if name == pool.name else pool.name
    return model_entry(name, int(gateway.started_unix_s), pool.context_tokens, parent)


async def _stored_response(
    gateway: Gateway, visit: RequestContext, response_id: str, param: str | None = None
) -> bytes:
    record = await gateway.replication.store.get(visit.tenant.name, response_id)
    if record is None:
        raise _no_such_response(response_id, param)
    return record


def _no_such_response(response_id: str, param: str | None) -> RequestError:
    message = f"Response with id {response_id[:200]!r} not found: it was not stored, or has expired."
    return RequestError(message, Fault.NOT_FOUND, param=param)
