"""The routes that clients use. Each one names its dialect and leaves the work to the pipeline."""

from collections.abc import Callable, Sequence
from functools import partial

from aiohttp import web

from warmroute.api.anthropic import messages
from warmroute.api.dialect import Call
from warmroute.api.models import model_entry, model_list
from warmroute.api.openai import chat, completions, embeddings, scoring, tokenize
from warmroute.gateway import pipeline
from warmroute.gateway.context import RequestContext
from warmroute.gateway.conversation_cache import dialects
from warmroute.gateway.handlers import bodies
from warmroute.gateway.handlers.bodies import read_json, send_json
from warmroute.gateway.handlers.counting import count_request, executed_ids
from warmroute.gateway.inference.prepared import PreparedRequest
from warmroute.gateway.state import Gateway
from warmroute.request import JsonObject, PlainPrompts, Request


async def chat_completions(gateway: Gateway, visit: RequestContext) -> web.StreamResponse:
    return await _answer(gateway, visit, chat.parse, dialects.CHAT)


async def text_completions(gateway: Gateway, visit: RequestContext) -> web.StreamResponse:
    return await _answer(gateway, visit, completions.parse)


async def embed(gateway: Gateway, visit: RequestContext) -> web.StreamResponse:
    return await _answer(gateway, visit, embeddings.parse)


async def rerank(gateway: Gateway, visit: RequestContext) -> web.StreamResponse:
    return await _answer(gateway, visit, scoring.parse_rerank)


async def score(gateway: Gateway, visit: RequestContext) -> web.StreamResponse:
    return await _answer(gateway, visit, scoring.parse_score)


async def create_message(gateway: Gateway, visit: RequestContext) -> web.StreamResponse:
    return await _answer(gateway, visit, messages.parse, dialects.MESSAGES)


async def count_message_tokens(gateway: Gateway, visit: RequestContext) -> web.StreamResponse:
    with pipeline.admitted(gateway, visit, counting=True):
        body = await read_json(gateway, visit)
        input_tokens = await count_request(gateway, visit, partial(messages.parse_count, body))
    return await send_json(gateway, visit, messages.count_reply(input_tokens))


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


async def _answer(
    gateway: Gateway,
    visit: RequestContext,
    parse: Callable[[JsonObject], Call],
    dialect: dialects.Dialect | None = None,
) -> web.StreamResponse:
    with pipeline.admitted(gateway, visit):
        body = await bodies.read_body(gateway, visit, dialect)
        result = await pipeline.run(gateway, visit, partial(body.parse, parse))
    return await pipeline.send(gateway, visit, result)


async def _rendered(gateway: Gateway, visit: RequestContext, parse: Callable[[], Request]) -> PreparedRequest:
    return await gateway.lanes.run(visit.work_bytes, lambda: pipeline.render(gateway, visit, parse()))


def _tokenized(order: PreparedRequest, ids: Sequence[int], wants_texts: bool) -> bytes:
    vocabulary = order.pool.renderer.checkpoint.vocabulary
    texts = map(vocabulary.token_text, ids) if wants_texts else None
    return tokenize.tokenize_reply(ids, order.pool.context_tokens, texts)


def _detokenized(gateway: Gateway, visit: RequestContext, body: JsonObject) -> bytes:
    asked = tokenize.parse_detokenize(body)
    renderer = gateway.catalog.find(asked.model, visit.tenant)[0].renderer
    if asked.tokens:
        renderer.render_plain(PlainPrompts(prompts=[asked.tokens]))  # refuses ids outside the vocabulary
    tokenize.check_decoded_length(asked.tokens, renderer.checkpoint.vocabulary.token_text)
    return tokenize.detokenize_reply(renderer.checkpoint.vocabulary.decode(asked.tokens))


def _model_entry(gateway: Gateway, visit: RequestContext, name: str) -> JsonObject:
    card = gateway.catalog.card(name, visit.tenant)
    return model_entry(name, int(gateway.started_unix_s), card.context_tokens, card.parent)
