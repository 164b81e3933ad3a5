"""What the gateway needs from each dialect."""

from collections.abc import Callable
from typing import Protocol

import msgspec

from warmroute.errors import RequestError
from warmroute.reply import Chunk, Usage
from warmroute.request import Request


class ReplyContext(msgspec.Struct, kw_only=True):
    request_id: str
    model: str  # the name to answer with
    worker_model: str
    created_s: int
    prompt_tokens: int
    prompt_count: int = 1
    max_tokens: int | None = None  # the cap on the whole reply, after clamping
    context_limited: bool = False  # the context set that cap, not the client


class ErrorReply(msgspec.Struct):
    status: int
    headers: dict[str, str]
    body: bytes


class Encoder(Protocol):
    """Writes one reply. For a whole reply only `finish` returns bytes: the JSON body.

    `feed` and `finish` raise RequestError if the worker's events make no sense.
    """

    def start(self) -> bytes:
        """Called once, before anything else."""

    def feed(self, payload: bytes, chunk: Chunk, first_index: int = 0) -> bytes:
        """One event with choices, as written and as decoded. `first_index` shifts the choices."""

    def resumed(self) -> None:
        """What follows comes from another worker, which goes on with the same reply."""

    def keep_alive(self) -> bytes:
        """Bytes that reset this dialect's idle timers and change nothing in the reply."""

    def finish(self, usage: Usage) -> bytes:
        """The end of a reply whose every choice has a finish reason."""

    def fail(self, error: RequestError) -> bytes:
        """The end of a stream that has started and cannot be finished."""


class ParsedRequest(msgspec.Struct):
    """A parsed request, and the way to answer it."""

    request: Request
    encoder: Callable[[ReplyContext], Encoder]
