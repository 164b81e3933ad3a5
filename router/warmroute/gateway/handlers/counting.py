"""A prompt's tokens, without a reply. In worker mode only a worker knows them."""

from collections.abc import Sequence

import msgspec

from warmroute.errors import ContextOverflowError, Fault, RequestError
from warmroute.gateway.http.context import RequestContext
from warmroute.gateway.inference.prepared import PreparedRequest
from warmroute.gateway.pipeline import generate
from warmroute.gateway.state import Gateway
from warmroute.request import JsonObject, PromptMode


class _Echo(msgspec.Struct):
    prompt_token_ids: list[int]


async def count_tokens(gateway: Gateway, visit: RequestContext, order: PreparedRequest) -> int:
    if order.prompts[0].mode is PromptMode.IDS:
        return order.billed_tokens
    try:
        usage, _ = await generate(gateway, visit, _for_one_token(order, {}), None)
    except ContextOverflowError as error:
        if error.prompt_tokens == error.context_tokens + 1:  # where vLLM stops counting
            raise
        return order.prompts[0].billed_tokens(error.prompt_tokens)
    return usage.prompt_tokens


async def executed_ids(gateway: Gateway, visit: RequestContext, order: PreparedRequest) -> Sequence[int]:
    if order.prompts[0].mode is PromptMode.IDS:
        return order.prompts[0].ids
    _, (body,) = await generate(gateway, visit, _for_one_token(order, {"return_token_ids": True}), None)
    try:
        return msgspec.json.decode(body, type=_Echo).prompt_token_ids
    except msgspec.DecodeError:
        raise RequestError("The worker did not return its prompt's ids.", Fault.WORKER_FAILED) from None


def _for_one_token(order: PreparedRequest, options: JsonObject) -> PreparedRequest:
    """vLLM's own /tokenize takes another path than chat, and for gpt-oss gives another prompt."""
    request = msgspec.structs.replace(
        order.request, stream=False, unstreamable=True, max_tokens=1, options=options
    )
    return msgspec.structs.replace(order, request=request)
