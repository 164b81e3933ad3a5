"""Keeps a tool call that the request forbids from reaching the client, whose agent would run it.

A request forbids every call if it has no tools, a tool that its `tool_choice` rules out, and a second call if
it turns parallel calls off. Not every server enforces that. And the prompt lists every tool, since a shorter
list would change its start and lose the cached prefix.

Where the choice is the model's, a name that it made up passes, as it does at OpenAI and Anthropic. An agent
answers such a call with an error, and the model corrects itself.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property

import msgspec

from warmroute.api.dialect import Encoder, ReplyContext
from warmroute.api.wire import decode_reply, unreadable_reply
from warmroute.errors import Fault, RequestError
from warmroute.reply import Chunk, Delta, Usage
from warmroute.request import Conversation, Request


class _WholeChoice(msgspec.Struct):
    message: Delta


class _Rule:
    def __init__(self, request: Request) -> None:
        self._request = request

    def breach(self, name: str | None, call_count: int) -> str | None:
        """What is wrong with a call that is its choice's `call_count`th, in words for the client."""
        if not name:
            return "The model made a tool call with no name."
        if self._names is not None and name not in self._names:
            return "The model called a tool that `tools` and `tool_choice` do not allow."
        if call_count > 1 and self._request.options.get("parallel_tool_calls") is False:
            return "The model made a second tool call, and the request allows only one."
        return None

    @cached_property
    def _names(self) -> Collection[str] | None:
        """The only names that may be called, or None if any may."""
        asked = self._request.input
        if not isinstance(asked, Conversation) or asked.tool_choice in (None, "none"):
            return ()
        if isinstance(asked.tool_choice, dict):
            return {asked.tool_choice["function"]["name"]}
        return None if asked.allowed_tools is None else set(asked.allowed_tools)


def guarding_calls(
    request: Request, encoder: Callable[[ReplyContext], Encoder]
) -> Callable[[ReplyContext], Encoder]:
    if not isinstance(request.input, Conversation):
        return encoder
    return lambda context: _Guard(encoder(context), _Rule(request))


def check_whole(request: Request, bodies: Sequence[bytes]) -> None:
    """Raises RequestError if a reply that the worker did not stream has a forbidden call."""
    if not isinstance(request.input, Conversation):
        return
    rule = _Rule(request)
    for body in bodies:
        try:
            choices = msgspec.convert(decode_reply(body).get("choices"), list[_WholeChoice])
        except msgspec.ValidationError:
            raise unreadable_reply() from None
        for choice in choices:
            for count, call in enumerate(choice.message.tool_calls or (), 1):
                if breach := rule.breach(call.function.name if call.function else None, count):
                    raise RequestError(breach, Fault.WORKER_FAILED)


def opening_breach(request: Request, chunks: Iterable[Chunk]) -> RequestError | None:
    """The error for a stream whose first events name a forbidden tool, and so need never be sent."""
    for chunk in chunks:
        for choice in chunk.choices:
            for call in (choice.delta and choice.delta.tool_calls) or ():
                name = call.function and call.function.name
                if name and (breach := _Rule(request).breach(name, 1)):
                    return RequestError(breach, Fault.WORKER_FAILED)
    return None


class _Guard:
    """Wraps an encoder. From a forbidden call on it passes nothing, and the reply ends in an error."""

    def __init__(self, encoder: Encoder, rule: _Rule) -> None:
        self._encoder = encoder
        self._rule = rule
        self._named: defaultdict[int, set[int]] = defaultdict(set)  # each choice's calls, by their indexes
        self._unnamed: set[tuple[int, int]] = set()
        self._held: list[tuple[bytes, Chunk, int]] = []  # events that wait until every call has a name
        self._breach: str | None = None
        self.start, self.keep_alive = encoder.start, encoder.keep_alive
        self.resumed, self.fail = encoder.resumed, encoder.fail

    def feed(self, payload: bytes, chunk: Chunk, first_index: int = 0) -> bytes:
        for choice in chunk.choices:
            if choice.delta and choice.delta.tool_calls:
                for call in choice.delta.tool_calls:
                    self._note(choice.index, call.index, call.function.name if call.function else None)
        if self._breach:
            return b""
        if not (self._unnamed or self._held):
            return self._encoder.feed(payload, chunk, first_index)
        self._held.append((payload, chunk, first_index))
        return b"" if self._unnamed else self._release()

    def finish(self, usage: Usage) -> bytes:
        """A call may lack its name only because the token cap or an abort came first."""
        reasons = {choice.finish_reason for _, chunk, _ in self._held for choice in chunk.choices}
        is_nameless = self._unnamed and reasons.isdisjoint(("length", "abort"))
        if breach := self._breach or (self._rule.breach(None, 1) if is_nameless else None):
            raise RequestError(breach, Fault.WORKER_FAILED)
        return self._release() + self._encoder.finish(usage)

    def _note(self, choice_index: int, call_index: int, name: str | None) -> None:
        named = self._named[choice_index]
        if call_index in named:
            return
        if name:
            named.add(call_index)
            self._unnamed.discard((choice_index, call_index))
            self._breach = self._breach or self._rule.breach(name, len(named))
        else:
            self._unnamed.add((choice_index, call_index))

    def _release(self) -> bytes:
        ready, self._held = self._held, []
        return b"".join([self._encoder.feed(*event) for event in ready])
