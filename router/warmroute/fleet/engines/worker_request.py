"""What the gateway wants of a worker, in no engine's words, and the HTTP request that it becomes."""

from __future__ import annotations

import time
from array import array

import msgspec

from warmroute.request import JsonObject, Prompt, Request

NORMAL_PRIORITY = 1

Body = list[bytes | memoryview]  # in pieces, so that the ids are never copied


class Pull(msgspec.Struct, frozen=True):
    """Fetch what a peer holds of the prompt, from its side channel. Only `Worker.pull_source` makes one."""

    host: str
    port: int


class PrefillLeg(msgspec.Struct, frozen=True):
    """Compute the prompt and hold its KV for another worker. The reply comes whole, never as a stream."""


class HandOver(msgspec.Struct, kw_only=True, eq=False):
    """KV that a prefill worker holds for one request.

    The worker that reads it checks nothing, and would cache another prompt's KV as this one's.
    So a hand-over knows what it was made for, and can be claimed once.
    """

    fields: JsonObject  # the engine's own, relayed whole
    ids: array[int]
    salt: str | None
    adapter: str | None
    usable_until: float  # by time.monotonic
    is_claimed: bool = False

    def claim(self, outgoing: WorkerRequest) -> bool:
        is_good = (
            not self.is_claimed
            and time.monotonic() < self.usable_until
            and outgoing.request.choice_count == 1  # each choice would read it, and the first read frees it
            and (outgoing.prompt.ids, outgoing.salt, outgoing.adapter) == (self.ids, self.salt, self.adapter)
        )
        self.is_claimed = True
        return is_good


class WorkerRequest(msgspec.Struct, kw_only=True):
    """One prompt for one worker."""

    request: Request
    prompt: Prompt
    model_name: str  # the worker's own name for the base model
    request_id: str
    render_version: str = ""
    adapter: str | None = None
    max_tokens: int | None = None
    generated_tokens: int = 0  # the end of the prompt, which is the reply so far from a worker that failed
    salt: str | None = None
    stop_ids: tuple[int, ...] | list[int] = ()
    rank: int | None = None  # its place among the worker's ranks
    priority: int = NORMAL_PRIORITY  # 0 high, 1 normal, 2 low
    stream_interval: int | None = None  # tokens in each event, unless the client has chosen
    trace_headers: dict[str, str] = {}
    kv_move: Pull | PrefillLeg | HandOver | None = None
    whole_reply: bool = False  # though the request could be streamed

    @property
    def is_streamed(self) -> bool:
        return not (self.request.unstreamable or self.whole_reply or isinstance(self.kv_move, PrefillLeg))


class WorkerCall(msgspec.Struct):
    path: str
    headers: dict[str, str]
    body: Body
    moves_kv: bool = False  # False if the move that was asked for could not be made safely
    tokens_per_event: int = 1
