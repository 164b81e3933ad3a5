"""Keeps a tool call that `tool_choice` forbids from reaching the client.

The prompt lists every tool, since a shorter list would change its start and lose the cached prefix. So the
model can still call any of them.
"""

from collections.abc import Callable, Collection, Sequence

import msgspec

from warmroute.api.dialect import Encoder, ReplyContext
from warmroute.api.wire import decode_reply, unreadable_reply
from warmroute.errors import Fault, RequestError
from warmroute.reply import Chunk, Delta, Usage
from warmroute.request import Conversation, Request


class _WholeChoice(msgspec.Struct):
    message: Delta


def enforcing_allowed_tools(
    request: Request, encoder: Callable[[ReplyContext], Encoder]
) -> Callable[[ReplyContext], Encoder]:
    names = request.input.allowed_tools if isinstance(request.input, Conversation) else None
    return encoder if names is None else lambda context: AllowedCalls(encoder(context), names)


def check_whole(request: Request, bodies: Sequence[bytes]) -> None:
    """Raises RequestError if a reply that the worker did not stream has a forbidden call."""
    if not isinstance(request.input, Conversation) or (names := request.input.allowed_tools) is None:
        return
    for body in bodies:
        try:
            choices = msgspec.convert(decode_reply(body).get("choices"), list[_WholeChoice])
        except msgspec.ValidationError:
            raise unreadable_reply() from None
        calls = [call for choice in choices for call in choice.message.tool_calls or ()]
        if not all(call.function and call.function.name in names for call in calls):
            raise _forbidden_call()


class AllowedCalls:
    """Wraps an encoder. From a forbidden call on it passes nothing, and the reply ends in an error."""

    def __init__(self, encoder: Encoder, names: Collection[str]) -> None:
        self._encoder = encoder
        self._names = frozenset(names)
        self._is_named: dict[tuple[int, int], bool] = {}  # by the index of the choice and of the call
        self._held: list[tuple[bytes, Chunk, int]] = []  # events that wait until every call has a name
        self._forbidden: str | None = None
        self.start, self.keep_alive = encoder.start, encoder.keep_alive
        self.resumed, self.fail = encoder.resumed, encoder.fail

    def feed(self, payload: bytes, chunk: Chunk, first_index: int = 0) -> bytes:
        for choice in chunk.choices:
            for call in (choice.delta and choice.delta.tool_calls) or ():
                if not self._is_named.get((choice.index, call.index)):
                    name = call.function and call.function.name
                    self._is_named[choice.index, call.index] = bool(name)
                    if name and name not in self._names:
                        self._forbidden = name
        if self._forbidden is not None:
            return b""
        self._held.append((payload, chunk, first_index))
        if not all(self._is_named.values()):
            return b""
        ready, self._held = self._held, []
        return b"".join([self._encoder.feed(*event) for event in ready])

    def finish(self, usage: Usage) -> bytes:
        if self._forbidden is not None or self._held:
            raise _forbidden_call()
        return self._encoder.finish(usage)


def _forbidden_call() -> RequestError:
    return RequestError("The model called a tool that `tool_choice` does not allow.", Fault.WORKER_FAILED)
