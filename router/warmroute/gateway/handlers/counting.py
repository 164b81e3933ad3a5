"""The routes that count or convert tokens. They are free, unless an upstream has to be asked."""

from collections.abc import Callable, Sequence
from functools import partial

from warmroute.api.anthropic import messages
from warmroute.api.openai import tokenize
from warmroute.errors import ContextOverflowError, Fault, RequestError
from warmroute.gateway import media, pipeline
from warmroute.gateway.context import RequestContext
from warmroute.gateway.handlers.bodies import read_json
from warmroute.gateway.inference import backend
from warmroute.gateway.inference.backend import PreparedRequest
from warmroute.gateway.inference.rendered import RenderedRequest
from warmroute.gateway.models.catalog import Choice, pool_of
from warmroute.gateway.state import Gateway
from warmroute.request import PlainPrompts, PromptMode, Request


async def count_message_tokens(gateway: Gateway, ctx: RequestContext) -> bytes:
    body = await read_json(gateway, ctx)
    return messages.count_reply(await count_tokens(gateway, ctx, partial(messages.parse_count, body)))


async def count_tokens(gateway: Gateway, ctx: RequestContext, parse: Callable[[], Request]) -> int:
    def prepare() -> PreparedRequest:
        request = parse()
        return backend.prepare(ctx, gateway.catalog.choose(request, ctx.tenant), request, counting=True)

    prepared = await pipeline.execute(gateway, ctx, prepare)
    if isinstance(prepared, RenderedRequest) and prepared.prompts[0].mode is PromptMode.IDS:
        return prepared.billed_tokens
    try:
        await _ask_for_one_token(gateway, ctx, prepared)
    except ContextOverflowError as error:
        # A worker's refusal has the prompt's length, but vLLM stops counting at the context plus one.
        if not isinstance(prepared, RenderedRequest) or error.prompt_tokens == error.context_tokens + 1:
            raise
        return prepared.prompts[0].billed_tokens(error.prompt_tokens)
    return ctx.record.prompt_tokens


async def tokenize_prompt(gateway: Gateway, ctx: RequestContext) -> bytes:
    def render() -> tuple[RenderedRequest, bool]:
        request = tokenize.parse_tokenize(body)
        model, adapter = gateway.catalog.choose(request, ctx.tenant)
        rendered = backend.prepare(ctx, Choice(pool_of(model), adapter), request, counting=True)
        assert isinstance(rendered, RenderedRequest)
        return rendered, request.options["return_token_strs"]

    def reply() -> bytes:
        texts = map(rendered.pool.renderer.checkpoint.vocabulary.token_text, ids) if wants_texts else None
        return tokenize.tokenize_reply(ids, rendered.pool.context_tokens, texts)

    body = await read_json(gateway, ctx)
    rendered, wants_texts = await pipeline.execute(gateway, ctx, render)
    ids = await _prompt_ids(gateway, ctx, rendered)
    return await pipeline.execute(gateway, ctx, reply)


async def detokenize_ids(gateway: Gateway, ctx: RequestContext) -> bytes:
    def reply() -> bytes:
        asked = tokenize.parse_detokenize(body)
        renderer = gateway.catalog.pool(asked.model, ctx.tenant).renderer
        ctx.check_may_run(renderer)
        if asked.tokens:
            renderer.render_plain(PlainPrompts(prompts=[asked.tokens]))  # refuses ids outside the vocabulary
        tokenize.check_decoded_length(asked.tokens, renderer.checkpoint.vocabulary.token_text)
        return tokenize.detokenize_reply(renderer.checkpoint.vocabulary.decode(asked.tokens))

    body = await read_json(gateway, ctx)
    return await pipeline.execute(gateway, ctx, reply)


async def _prompt_ids(gateway: Gateway, ctx: RequestContext, rendered: RenderedRequest) -> Sequence[int]:
    if rendered.prompts[0].mode is PromptMode.IDS:
        return rendered.prompts[0].ids
    engine = rendered.pool.fleet.engine
    rendered.request.options = dict(engine.prompt_id_options)
    if (ids := engine.read_prompt_ids(await _ask_for_one_token(gateway, ctx, rendered))) is None:
        raise RequestError("The worker did not return its prompt's ids.", Fault.WORKER_FAILED)
    return ids


async def _ask_for_one_token(gateway: Gateway, ctx: RequestContext, prepared: PreparedRequest) -> bytes:
    """Has a server answer with one token, to learn of a prompt that we do not render.

    vLLM's own /tokenize will not do, since its result can differ from that of its chat route.
    """
    await media.resolve_urls(gateway, ctx, prepared)
    if not isinstance(prepared, RenderedRequest):  # its provider charges for the prompt
        await pipeline.charge(gateway, ctx, prepared)
        _, [body] = await pipeline.generate(gateway, ctx, prepared, None)
        return body
    [generation] = backend.generations(ctx, prepared, None)
    ctx.record.prompt_tokens = (await gateway.drain.within(generation.run())).prompt_tokens
    return generation.body
