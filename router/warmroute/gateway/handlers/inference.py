"""The routes that generate a reply, and those that list the models."""

from collections.abc import Callable
from functools import partial

from warmroute.api.dialect import ParsedRequest
from warmroute.api.models import model_entry, model_list
from warmroute.gateway import pipeline
from warmroute.gateway.context import RequestContext
from warmroute.gateway.conversation_cache.dialects import Dialect
from warmroute.gateway.handlers.bodies import read_body
from warmroute.gateway.state import Gateway
from warmroute.request import JsonObject

Parse = Callable[[JsonObject], ParsedRequest]


async def generate(parse: Parse, dialect: Dialect | None, gateway: Gateway, ctx: RequestContext) -> bytes:
    """With a `dialect`, the body goes through the conversation cache."""
    body = await read_body(gateway, ctx, dialect)
    _, last_bytes = await pipeline.run(gateway, ctx, partial(body.parse, parse))
    return last_bytes


async def list_models(gateway: Gateway, ctx: RequestContext) -> JsonObject:
    return model_list([_model_entry(gateway, ctx, name) for name in gateway.catalog.names(ctx.tenant)])


async def get_model(gateway: Gateway, ctx: RequestContext) -> JsonObject:
    return _model_entry(gateway, ctx, ctx.path_id)


def _model_entry(gateway: Gateway, ctx: RequestContext, name: str) -> JsonObject:
    card = gateway.catalog.card(name, ctx.tenant)
    return model_entry(name, int(gateway.started_unix_s), card.context_tokens, card.parent)
