"""The two back ends, workers and upstreams, behind the two steps in which they differ."""

import time
from typing import Any

import msgspec

from warmroute.api.unread_fields import name_hints
from warmroute.errors import RequestError
from warmroute.gateway.context import RequestContext
from warmroute.gateway.inference.batches import in_batches
from warmroute.gateway.inference.delivery import Delivery
from warmroute.gateway.inference.generation import Generation
from warmroute.gateway.inference.rendered import RenderedRequest, render
from warmroute.gateway.inference.upstream import ForwardedRequest, UpstreamGeneration
from warmroute.gateway.inference.workers import WorkerGeneration
from warmroute.gateway.models.catalog import Choice
from warmroute.gateway.models.upstream_pool import UpstreamPool
from warmroute.repairs import named
from warmroute.request import PlainPrompts, PromptMode, Request, WorkerRoute
from warmroute.settings import Price
from warmroute.tenants.billing import RequestedWork

PreparedRequest = RenderedRequest | ForwardedRequest


def prepare(ctx: RequestContext, choice: Choice, request: Request, *, counting: bool) -> PreparedRequest:
    """Work for the executor. For `counting`, the prompt need not fit, and the reply will be one token."""
    started_s, (model, adapter) = time.monotonic(), choice
    request.repairs += ctx.body_repairs
    ctx.note_model(model.name, adapter)
    _set_thinking_budget(request, not isinstance(model, UpstreamPool) and model.fleet.takes_thinking_budget)
    if isinstance(model, UpstreamPool):
        if request.route.passes_ids:
            raise RequestError(f"`{model.name}` is an upstream model, which takes no ids.", param="model")
        forwarded = ForwardedRequest(model, _for_one_token(request) if counting else request, ctx.tenant)
        ctx.note_prompt(PromptMode.WORKER, forwarded.billed_tokens, request.repairs)
        return forwarded
    ctx.check_may_run(model.renderer)
    name_hints(request.options, request.repairs)
    rendered = render(model, adapter, request, ctx.tenant, counting=counting)
    prompt = rendered.prompts[0]
    ctx.note_prompt(prompt.mode, rendered.billed_tokens, request.repairs + prompt.repairs)
    ctx.note_rendering(model.renderer.render_version, time.monotonic() - started_s)
    if counting:
        rendered.request = _for_one_token(request)
    else:
        rendered.check_fit()
        if request.route is WorkerRoute.EMBEDDINGS:
            rendered.prompts = in_batches(rendered.prompts)
        rendered.hash_blocks()
    return rendered


def requested_work(prepared: PreparedRequest) -> RequestedWork:
    """What the request's bill must allow for. Our own workers are free unless they have a price."""
    request, price, prompt_count = prepared.request, prepared.pool.settings.price, len(prepared.prompts)
    reply_count = prompt_count * request.choice_count if request.route.generates else 0
    room_tokens = None
    if isinstance(prepared, RenderedRequest):
        price = price or Price()
        if prepared.prompts[0].is_batch and isinstance(request.input, PlainPrompts):
            prompt_count = len(request.input.prompts)
        if context_tokens := prepared.pool.context_tokens:
            room_tokens = max(context_tokens - min(len(prompt.ids) for prompt in prepared.prompts), 1)
    return RequestedWork(
        price, prepared.billed_tokens, prompt_count, reply_count, request.max_tokens, room_tokens
    )


def generations(
    ctx: RequestContext, prepared: PreparedRequest, delivery: Delivery | None
) -> list[Generation[Any]]:
    """One for each of the request's prompts. Without a delivery, their replies come whole."""
    positions = range(len(prepared.prompts))
    if isinstance(prepared, ForwardedRequest):
        return [UpstreamGeneration(ctx, prepared, position, delivery) for position in positions]
    return [WorkerGeneration(ctx, prepared, position, delivery) for position in positions]


def _set_thinking_budget(request: Request, is_enforced: bool) -> None:
    """Anthropic's clients must send a budget to turn thinking on, so one that cannot be kept is no error."""
    budget_tokens, cap = request.thinking_budget_tokens, request.max_tokens
    if budget_tokens is None or (cap and budget_tokens + 1 >= cap):  # the cap enforces it
        return
    if is_enforced:
        request.options.setdefault("thinking_token_budget", budget_tokens)
    else:
        request.repairs.append(named("skipped_field", "thinking.budget_tokens"))


def _for_one_token(request: Request) -> Request:
    return msgspec.structs.replace(request, stream=False, unstreamable=True, max_tokens=1, options={})
