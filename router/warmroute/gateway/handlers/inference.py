"""The routes that clients use. Each one names its dialect and leaves the work to the pipeline."""

from collections.abc import Callable, Sequence
from functools import partial

from aiohttp import web

from warmroute.api.anthropic import messages
from warmroute.api.dialect import ParsedRequest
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


async def chat_completions(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    return await _answer(gateway, ctx, chat.parse, dialects.CHAT)


async def text_completions(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    return await _answer(gateway, ctx, completions.parse)


async def embed(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    return await _answer(gateway, ctx, embeddings.parse)


async def rerank(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    return await _answer(gateway, ctx, scoring.parse_rerank)


async def score(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    return await _answer(gateway, ctx, scoring.parse_score)


async def create_message(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    return await _answer(gateway, ctx, messages.parse, dialects.MESSAGES)


async def count_message_tokens(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    with pipeline.admitted(gateway, ctx, counting=True):
        body = await read_json(gateway, ctx)
        input_tokens = await count_request(gateway, ctx, partial(messages.parse_count, body))
    return await send_json(gateway, ctx, messages.count_reply(input_tokens))


async def list_models(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    entries = [_model_entry(gateway, ctx, name) for name in gateway.catalog.names(ctx.tenant)]
    return await send_json(gateway, ctx, model_list(entries))


async def get_model(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    return await send_json(gateway, ctx, _model_entry(gateway, ctx, ctx.path_id))


async def tokenize_prompt(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    with pipeline.admitted(gateway, ctx, counting=True):
        body = await read_json(gateway, ctx)
        prepared = await _rendered(gateway, ctx, partial(tokenize.parse_tokenize, body))
        wants_texts = prepared.request.options.pop("return_token_strs")
        ids = await executed_ids(gateway, ctx, prepared)
        reply = await gateway.executor.run(ctx.work_bytes, partial(_tokenized, prepared, ids, wants_texts))
    return await send_json(gateway, ctx, reply)


async def detokenize_ids(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    with pipeline.admitted(gateway, ctx, counting=True):
        body = await read_json(gateway, ctx)
        reply = await gateway.executor.run(ctx.work_bytes, partial(_detokenized, gateway, ctx, body))
    return await send_json(gateway, ctx, reply)


async def _answer(
    gateway: Gateway,
    ctx: RequestContext,
    parse: Callable[[JsonObject], ParsedRequest],
    dialect: dialects.Dialect | None = None,
) -> web.StreamResponse:
    with pipeline.admitted(gateway, ctx):
        body = await bodies.read_body(gateway, ctx, dialect)
        result = await pipeline.run(gateway, ctx, partial(body.parse, parse))
    return await pipeline.send(gateway, ctx, result)


async def _rendered(gateway: Gateway, ctx: RequestContext, parse: Callable[[], Request]) -> PreparedRequest:
    return await gateway.executor.run(ctx.work_bytes, lambda: pipeline.render(gateway, ctx, parse()))


def _tokenized(prepared: PreparedRequest, ids: Sequence[int], wants_texts: bool) -> bytes:
    vocabulary = prepared.pool.renderer.checkpoint.vocabulary
    texts = map(vocabulary.token_text, ids) if wants_texts else None
    return tokenize.tokenize_reply(ids, prepared.pool.context_tokens, texts)


def _detokenized(gateway: Gateway, ctx: RequestContext, body: JsonObject) -> bytes:
    asked = tokenize.parse_detokenize(body)
    renderer = gateway.catalog.find(asked.model, ctx.tenant)[0].renderer
    if asked.tokens:
        renderer.render_plain(PlainPrompts(prompts=[asked.tokens]))  # refuses ids outside the vocabulary
    tokenize.check_decoded_length(asked.tokens, renderer.checkpoint.vocabulary.token_text)
    return tokenize.detokenize_reply(renderer.checkpoint.vocabulary.decode(asked.tokens))


def _model_entry(gateway: Gateway, ctx: RequestContext, name: str) -> JsonObject:
    card = gateway.catalog.card(name, ctx.tenant)
    return model_entry(name, int(gateway.started_unix_s), card.context_tokens, card.parent)
