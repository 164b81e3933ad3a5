"""What chat and text completions have in common."""

from functools import partial
from typing import Literal

from msgspec import Struct

from warmroute.api.allowed_calls import guarding_calls
from warmroute.api.dialect import ParsedRequest
from warmroute.api.openai.aggregate import Aggregator
from warmroute.api.openai.relay import Relay
from warmroute.api.shapes import ChoiceCount, Positive, TokenId, invalid, missing
from warmroute.api.wire import StreamOptions, wants_usage
from warmroute.request import JsonObject, Request


class Generation(Struct, kw_only=True):
    n: ChoiceCount | None = None
    stream_options: StreamOptions | None = None
    echo: bool | None = None
    prompt_logprobs: int | None = None
    use_beam_search: bool | None = None
    length_penalty: float | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    logprob_token_ids: list[TokenId] | None = None
    stream_interval: Positive | None = None
    session_id: str | None = None
    user: str | None = None


class _JsonSchema(Struct):
    name: str | None = None
    description: str | None = None
    schema: JsonObject | None = None
    strict: bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: _JsonSchema | None = None

    def check(self) -> None:
        if self.type == "json_schema" and self.json_schema is None:
            raise missing("json_schema", where="response_format")


def is_unstreamable(generation: Generation, stream: bool) -> bool:
    """Whether vLLM's stream would lack something that its whole reply has."""
    if not stream:
        return bool(generation.use_beam_search or generation.echo or generation.prompt_logprobs is not None)
    for name in ("use_beam_search", "prompt_logprobs"):
        if getattr(generation, name):
            raise invalid(name, "Not available when `stream` is true.")
    return False


def generation_call(request: Request, generation: Generation) -> ParsedRequest:
    if not request.stream:
        return ParsedRequest(request, guarding_calls(request, partial(Aggregator, request)))
    include_usage = wants_usage(generation.stream_options, request.repairs)
    return ParsedRequest(request, guarding_calls(request, partial(Relay, request, include_usage)))
