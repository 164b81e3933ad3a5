"""A prompt's tokens, without a reply. In worker mode only a worker knows them."""

from collections.abc import Callable, Sequence

import msgspec

from warmroute.errors import ContextOverflowError, Fault, RequestError
from warmroute.gateway.context import RequestContext
from warmroute.gateway.inference.prepared import PreparedRequest
from warmroute.gateway.models.upstream_pool import UpstreamPool
from warmroute.gateway.pipeline import Prepared, generate, prepare
from warmroute.gateway.state import Gateway
from warmroute.request import JsonObject, PromptMode, Request


async def count_request(gateway: Gateway, ctx: RequestContext, parse: Callable[[], Request]) -> int:
    """An upstream model is asked for one token, since only its usage tells."""

    def prepare_any() -> Prepared:
        request = parse()
        choice = gateway.catalog.choose(request, ctx.tenant)
        if isinstance(choice.model, UpstreamPool):
            request = _asking_one_token(request, {})
        return prepare(ctx, choice, request, must_fit=False)

    prepared = await gateway.executor.run(ctx.work_bytes, prepare_any)
    if isinstance(prepared, PreparedRequest):
        return await count_tokens(gateway, ctx, prepared)
    usage, _ = await generate(gateway, ctx, prepared, None)
    return usage.prompt_tokens


async def count_tokens(gateway: Gateway, ctx: RequestContext, prepared: PreparedRequest) -> int:
    if prepared.prompts[0].mode is PromptMode.IDS:
        return prepared.billed_tokens
    try:
        usage, _ = await generate(gateway, ctx, _for_one_token(prepared, {}), None)
    except ContextOverflowError as error:
        if error.prompt_tokens == error.context_tokens + 1:  # where vLLM stops counting
            raise
        return prepared.prompts[0].billed_tokens(error.prompt_tokens)
    return usage.prompt_tokens


async def executed_ids(gateway: Gateway, ctx: RequestContext, prepared: PreparedRequest) -> Sequence[int]:
    if prepared.prompts[0].mode is PromptMode.IDS:
        return prepared.prompts[0].ids
    engine = prepared.pool.fleet.engine
    options = dict(engine.prompt_id_options)
    _, (body,) = await generate(gateway, ctx, _for_one_token(prepared, options), None)
    if (ids := engine.read_prompt_ids(body)) is None:
        raise RequestError("The worker did not return its prompt's ids.", Fault.WORKER_FAILED)
    return ids


def _for_one_token(prepared: PreparedRequest, options: JsonObject) -> PreparedRequest:
    """vLLM's own /tokenize takes another path than chat, and for gpt-oss gives another prompt."""
    return msgspec.structs.replace(prepared, request=_asking_one_token(prepared.request, options))


def _asking_one_token(request: Request, options: JsonObject) -> Request:
    return msgspec.structs.replace(request, stream=False, unstreamable=True, max_tokens=1, options=options)
