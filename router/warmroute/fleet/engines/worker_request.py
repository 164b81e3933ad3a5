"""What the gateway wants of a worker, whatever its engine, and the HTTP request that this becomes."""

from __future__ import annotations

import time
from array import array
from itertools import chain

import msgspec

from warmroute.request import JsonObject, Prompt, Request
from warmroute.routing.job import NORMAL_PRIORITY

RANK_HEADER = "x-data-parallel-rank"

Body = list[bytes | memoryview]  # in pieces, so that the ids are never copied

_LARGE_PART_BYTES = 64 << 10
_GAP = b"\0"  # JSON never holds this byte


class Pull(msgspec.Struct, frozen=True):
    """Fetch the prompt's cached KV from the peer at this address. Only `Worker.pull_source` makes one."""

    host: str
    port: int


class PrefillLeg(msgspec.Struct, frozen=True):
    """Compute the prompt and hold its KV for another worker. The reply comes whole, never as a stream."""


class HandOver(msgspec.Struct, kw_only=True, eq=False):
    """KV that a prefill worker holds for one request.

    The worker that reads it checks nothing, and would cache another prompt's KV as this one's.
    So a hand-over knows what it was made for, and can be claimed once.
    """

    fields: JsonObject  # from the prefill worker's reply, passed unchanged to the decode worker
    ids: array[int]
    salt: str | None
    adapter: str | None
    usable_until: float  # by time.monotonic
    is_claimed: bool = False

    def claim(self, outgoing: WorkerRequest) -> bool:
        """Whether this request may use the KV. Either way, no later request may."""
        is_usable = (
            not self.is_claimed
            and time.monotonic() < self.usable_until
            and outgoing.request.choice_count == 1  # each choice would read it, and the first read frees it
            and (outgoing.prompt.ids, outgoing.salt, outgoing.adapter) == (self.ids, self.salt, self.adapter)
        )
        self.is_claimed = True
        return is_usable


class WorkerRequest(msgspec.Struct, kw_only=True):
    """One prompt for one worker."""

    request: Request
    prompt: Prompt
    model_name: str  # the worker's own name for the base model
    request_id: str
    render_version: str = ""
    adapter: str | None = None
    max_tokens: int | None = None
    generated_tokens: int = 0  # how much of the prompt is the reply so far, from a worker that failed
    salt: str | None = None
    stop_ids: tuple[int, ...] | list[int] = ()
    rank: int | None = None  # the data-parallel rank to run on, counted from the worker's first
    priority: int = NORMAL_PRIORITY
    stream_interval: int | None = None  # tokens in each event, unless the client has chosen
    trace_headers: dict[str, str] = {}
    kv_move: Pull | PrefillLeg | HandOver | None = None
    whole_reply: bool = False  # ask for one JSON body, though the request could be streamed

    @property
    def is_streamed(self) -> bool:
        return not (self.request.unstreamable or self.whole_reply or isinstance(self.kv_move, PrefillLeg))

    def headers(self) -> dict[str, str]:
        headers = {"x-request-id": self.request_id, **self.trace_headers}
        if self.rank is not None:
            headers[RANK_HEADER] = str(self.rank)
        return headers

    def add_generation_fields(self, fields: JsonObject) -> None:
        """Adds to a request body the fields that all engines spell alike."""
        if self.salt:
            fields["cache_salt"] = self.salt
        if self.max_tokens is not None:
            fields["max_tokens"] = self.max_tokens
        if self.generated_tokens and fields.get("min_tokens"):
            fields["min_tokens"] = max(fields["min_tokens"] - self.generated_tokens, 0)
        if self.request.choice_count > 1:
            fields["n"] = self.request.choice_count
        if self.is_streamed:
            fields["stream"] = True
            fields["stream_options"] = {"include_usage": True}
        if self.request.route.generates and not fields.get("ignore_eos"):
            stop_ids = [*self.stop_ids, *(fields.get("stop_token_ids") or ())]
            fields["stop_token_ids"] = list(dict.fromkeys(stop_ids))

    def encode_without_ids(self, fields: JsonObject) -> Body:
        """Each large part of a message is a piece, since one call for many images would hold the GIL."""
        large_parts: list[bytes] = []

        def encoded(part: object) -> msgspec.Raw:
            if len(text := msgspec.json.encode(part)) < _LARGE_PART_BYTES:
                return msgspec.Raw(text)
            large_parts.append(text)
            return msgspec.Raw(_GAP)

        def with_parts_encoded(message: JsonObject) -> JsonObject:
            content = message.get("content")
            return message | {"content": list(map(encoded, content))} if type(content) is list else message

        if messages := self.prompt.worker_fields.get("messages"):
            fields = fields | {"messages": list(map(with_parts_encoded, messages))}
        first, *others = msgspec.json.encode(fields).split(_GAP)
        return [first, *chain.from_iterable(zip(large_parts, others, strict=True))]


class WorkerCall(msgspec.Struct):
    """A `WorkerRequest` as its engine takes it over HTTP."""

    path: str
    headers: dict[str, str]
    body: Body
    moves_kv: bool = False  # False if the move that was asked for could not be made safely
    tokens_per_event: int = 1
