"""Replies that a worker's stream parser has swallowed. Its parser of whole replies keeps the same text."""

from collections.abc import Collection

import msgspec

from warmroute.errors import Fault, RequestError
from warmroute.fleet.exchange import Events
from warmroute.reply import Chunk, Delta, WorkerUsage
from warmroute.request import JsonObject, Request, WorkerRoute

_HEADER_TOKENS = 4  # a reply that is cut this early may be all control tokens, or half a character
_SAID = ("content", "reasoning", "reasoning_content", "tool_calls")


def says_something(chunk: Chunk, tool_names: Collection[str] = ()) -> bool:
    """Some stream parsers take a JSON answer with a "name" for a call to it, and drop the rest.

    So among declared `tool_names`, a call to another says nothing until it has arguments.
    """
    for choice in chunk.choices:
        delta = choice.delta or Delta()
        if choice.text or delta.content or delta.reasoning or delta.reasoning_content:
            return True
        for call in delta.tool_calls or ():
            if not tool_names or (
                call.function and (call.function.arguments or call.function.name in tool_names)
            ):
                return True
    return False


def was_swallowed(
    request: Request, events: Events, usage: WorkerUsage, tool_names: Collection[str] = ()
) -> bool:
    """Whether a whole stream carries nothing, though it counts tokens that its ending does not explain."""
    if request.route is not WorkerRoute.CHAT or request.options.get("include_reasoning") is False:
        return False
    explained_tokens = 0
    for _, chunk in events:
        if says_something(chunk, tool_names):
            return False
        for choice in chunk.choices:
            if isinstance(choice.stop_reason, str):  # a stop string, which is not shown
                explained_tokens += len(choice.stop_reason.encode())
            elif choice.finish_reason:
                explained_tokens += _HEADER_TOKENS if choice.finish_reason == "length" else 1
    return (usage.completion_tokens or 0) > explained_tokens


def as_events(body: bytes, *, continues_text: bool) -> Events:
    """A whole chat reply, as the stream that it should have been."""
    try:
        reply = msgspec.json.decode(body, type=JsonObject)
        head: JsonObject = {name: reply[name] for name in ("id", "created", "model") if name in reply}
        head["object"] = "chat.completion.chunk"
        choices = [each for choice in reply["choices"] for each in _streamed_choice(choice, continues_text)]
        payloads = [msgspec.json.encode(head | {"choices": [choice]}) for choice in choices]
        return [(payload, msgspec.json.decode(payload, type=Chunk)) for payload in payloads]
    except (msgspec.DecodeError, LookupError, TypeError, AttributeError):
        raise lost_reply(None) from None


def lost_reply(usage: WorkerUsage | None) -> RequestError:
    count = f"{usage.completion_tokens} tokens" if usage else "a reply"
    return RequestError(
        f"The model wrote {count}, but the worker's parser let none of it through. "
        "The worker's --tool-call-parser or --reasoning-parser does not fit this model.",
        Fault.WORKER_FAILED,
    )


def _streamed_choice(choice: JsonObject, continues_text: bool) -> list[JsonObject]:
    message, unfinished = choice.pop("message"), {"index": choice["index"], "finish_reason": None}
    said = {name: message[name] for name in _SAID if message.get(name)}
    if continues_text and said.keys() == {"reasoning"}:  # a parser of whole replies does not see the prompt
        said = {"content": said["reasoning"]}
    for index, call in enumerate(said.get("tool_calls", ())):
        call["index"] = index
    return [
        unfinished | {"delta": {"role": "assistant", "content": ""}},
        unfinished | {"delta": said, "logprobs": choice.pop("logprobs", None)},
        choice | {"delta": {}},
    ]
