"""POST /v1/completions."""

from msgspec import Struct

from warmroute.api.dialect import ParsedRequest
from warmroute.api.openai.common import Generation, ResponseFormat, generation_call, is_unstreamable
from warmroute.api.openai.raw_prompts import read_prompts
from warmroute.api.options import Envelope, Truncation, forward_all
from warmroute.api.shapes import MAX_PROMPTS, Natural, field_names, invalid, read
from warmroute.request import JsonObject, WorkerRoute

_DEFAULT_MAX_TOKENS = 16  # as OpenAI's and vLLM's


class _Options(Struct):
    max_tokens: Natural | None = None
    logprobs: int | None = None
    response_format: ResponseFormat | None = None


_CONSUMED = field_names(Envelope, Truncation) | {"prompt", "max_tokens", "n", "stream_options"}
_KNOWN = field_names(Generation, _Options)


def parse(body: JsonObject) -> ParsedRequest:
    envelope, generation, options = read(body, Envelope), read(body, Generation), read(body, _Options)
    if options.max_tokens == 0 and not generation.echo:
        raise invalid("max_tokens", "It must be at least 1, unless `echo` is true.")
    if options.response_format:
        options.response_format.check()
    repairs: list[str] = []
    forwarded = forward_all(body, _CONSUMED, _KNOWN, repairs)
    prompts, choice_count = read_prompts(body, "prompt"), generation.n or 1
    if len(prompts.prompts) * choice_count > MAX_PROMPTS:
        raise invalid("n", f"The number of prompts times `n` is above the limit of {MAX_PROMPTS}.")
    request = envelope.request(WorkerRoute.COMPLETIONS, prompts, forwarded, repairs)
    request.max_tokens = _DEFAULT_MAX_TOKENS if options.max_tokens is None else options.max_tokens
    request.has_default_cap = options.max_tokens is None
    request.choice_count = choice_count
    request.unstreamable = is_unstreamable(generation, request.stream)
    return generation_call(request, generation)
