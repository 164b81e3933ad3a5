"""Noticing a swallowed reply: the model wrote tokens, but the server's stream parser let none through."""

from collections.abc import Collection

from warmroute.fleet.reply_reader import Events
from warmroute.reply import Chunk, Delta, WorkerUsage
from warmroute.request import Request, WorkerRoute

_HEADER_TOKENS = 4  # a reply that is cut this early may be all control tokens, or half a character


def has_content(chunk: Chunk, tool_names: Collection[str]) -> bool:
    """Whether an event carries text, reasoning or a tool call.

    Some stream parsers mistake a JSON answer that has a "name" for a tool call, and drop the rest of it.
    So a call to a tool that is not among `tool_names` counts only once it has arguments.
    """
    for choice in chunk.choices:
        delta = choice.delta or Delta()
        if choice.text or delta.content or delta.reasoning or delta.reasoning_content or delta.refusal:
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
    """Whether a finished stream is empty, though its usage counts more tokens than stopping takes."""
    if request.route is not WorkerRoute.CHAT or request.options.get("include_reasoning") is False:
        return False
    explained_tokens = 0
    for _, chunk in events:
        if has_content(chunk, tool_names):
            return False
        for choice in chunk.choices:
            if choice.finish_reason == "abort":
                return False
            if isinstance(choice.stop_reason, str):  # a stop string, which is not shown
                explained_tokens += len(choice.stop_reason.encode())
            elif choice.finish_reason:
                explained_tokens += _HEADER_TOKENS if choice.finish_reason == "length" else 1
    return (usage.completion_tokens or 0) > explained_tokens
