"""vLLM's generate route: token ids in, and token ids out.

Its reply differs between versions, and a trainer depends on every field. So it is never rebuilt.
"""

from functools import partial
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from warmroute.api import wire
from warmroute.api.dialect import ParsedRequest, ReplyContext
from warmroute.api.options import Envelope, forward_all
from warmroute.api.shapes import FEW_PARTS, ChoiceCount, Positive, TokenId, field_names, read
from warmroute.errors import RequestError
from warmroute.reply import Chunk, Usage
from warmroute.request import JsonObject, PlainPrompts, WorkerRoute


class _Sampling(Struct):
    n: ChoiceCount = 1
    max_tokens: Positive | None = None


class _Features(Struct):
    mm_hashes: dict[str, list[str]]


class _Part(Struct):
    type: str
    url: str


class _Body(Struct):
    token_ids: Annotated[list[TokenId], Meta(min_length=1)]
    sampling_params: _Sampling
    stream_options: wire.StreamOptions | None = None
    features: _Features | None = None
    content_parts: Annotated[list[_Part], FEW_PARTS] | None = None


_CONSUMED = field_names(Envelope) | {"token_ids", "stream_options", "content_parts"}
_KNOWN = field_names(_Body) | {
    *("request_id", "return_token_ids", "output_mode", "token_offsets"),
    *("reasoning_ended", "reasoning_parser_kwargs"),
    *("return_sample_support", "return_sample_support_logprobs"),  # SkyRL's
}


def parse(route: WorkerRoute, body: JsonObject) -> ParsedRequest:
    asked, repairs = read(body, _Body), list[str]()
    options = forward_all(body, _CONSUMED, _KNOWN, repairs)
    if asked.content_parts:  # without a part's `uuid`, which could name another client's image
        options["content_parts"] = msgspec.to_builtins(asked.content_parts)
    prompts = PlainPrompts(prompts=[asked.token_ids], has_media=bool(asked.features or asked.content_parts))
    request = read(body, Envelope).request(route, prompts, options, repairs)
    request.max_tokens, request.choice_count = asked.sampling_params.max_tokens, asked.sampling_params.n
    request.unstreamable = not request.stream
    return ParsedRequest(request, partial(_Stream, wire.wants_usage(asked.stream_options, repairs)))


class _Stream:
    def __init__(self, include_usage: bool, context: ReplyContext) -> None:
        self._include_usage = include_usage
        self._last = b"{}"

    def start(self) -> bytes:
        return b""

    def feed(self, payload: bytes, chunk: Chunk, first_index: int = 0) -> bytes:
        self._last = payload
        return b"data: %b\n\n" % payload

    def resumed(self) -> None:
        """Never called, since a stream of ids is not continued."""

    def keep_alive(self) -> bytes:
        return wire.KEEP_ALIVE

    def finish(self, usage: Usage) -> bytes:
        if not self._include_usage:
            return wire.DONE
        event: JsonObject = {"request_id": wire.decode_reply(self._last).get("request_id"), "choices": []}
        return wire.frame(event | {"usage": wire.usage_object(usage)}) + wire.DONE

    def fail(self, error: RequestError) -> bytes:
        return wire.failed_ending(error)
