"""POST /v1/embeddings. The worker answers whole, so `unstreamed.merge` writes the reply."""

from functools import partial
from typing import Literal

from msgspec import Struct

from warmroute.api.dialect import ParsedRequest
from warmroute.api.openai.aggregate import Aggregator
from warmroute.api.openai.raw_prompts import read_prompts
from warmroute.api.options import Envelope, Truncation, forward_all
from warmroute.api.shapes import Positive, field_names, invalid, read
from warmroute.request import JsonObject, WorkerRoute


class _Options(Struct):
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Positive | None = None
    user: str | None = None


_CONSUMED = field_names(Envelope, Truncation) | {"input"}
_KNOWN = field_names(_Options)


def parse(body: JsonObject) -> ParsedRequest:
    envelope = read(body, Envelope)
    read(body, _Options)
    if "messages" in body:
        raise invalid("messages", "Not supported for embeddings: send `input`.")
    repairs: list[str] = []
    prompts = read_prompts(body, "input", default_side="right")
    request = envelope.request(
        WorkerRoute.EMBEDDINGS, prompts, forward_all(body, _CONSUMED, _KNOWN, repairs), repairs
    )
    return ParsedRequest(request, partial(Aggregator, request))
