"""What the gateway needs from each dialect."""

from collections.abc import Callable
from typing import Protocol, Self

import msgspec

from warmroute.errors import RequestError
from warmroute.reply import Chunk, Usage
from warmroute.request import Request


class ReplyContext(msgspec.Struct, kw_only=True):
    request_id: str
    model: str  # the model's name as the reply gives it, which may be an alias
    worker_model: str
    created_s: int
    prompt_tokens: int
    prompt_count: int = 1
    max_tokens: int | None = None  # the limit on the whole reply, after it was fitted into the context
    context_limited: bool = False  # that limit comes from the context's size, not from the client
    sampling_defaults: dict[str, float] = {}  # the model's own, where they are known


class ErrorReply(msgspec.Struct):
    status: int
    headers: dict[str, str]
    body: bytes


class Encoder(Protocol):
    """Writes one reply. If the client does not stream, only `finish` returns bytes: the JSON body.

    `feed` and `finish` raise RequestError if the worker's events make no sense.
    """

    def start(self) -> bytes:
        """Called once, before anything else."""

    def feed(self, payload: bytes, chunk: Chunk, first_index: int = 0) -> bytes:
        """Takes one worker event, raw and decoded. `first_index` is added to the index of each choice."""

    def resumed(self) -> None:
        """The worker failed. Later events come from another worker, which continues the same reply."""

    def keep_alive(self) -> bytes:
        """Bytes that reset this dialect's idle timers and change nothing in the reply."""

    def finish(self, usage: Usage) -> bytes:
        """Ends the reply. Called once every choice has a finish reason."""

    def fail(self, error: RequestError) -> bytes:
        """Ends a stream that has started with an error event."""


class ParsedRequest(msgspec.Struct):
    """A request, and a factory for the encoder of its reply."""

    request: Request
    encoder: Callable[[ReplyContext], Encoder]

    def keep_id_of(self, first: Self) -> None:
        """This is `first` parsed again for a fallback model. The client may have the reply's id already."""
