"""Fits a conversation into the context by dropping its oldest turns.

Each cut loses the whole cached prefix, so cuts are few and large. Where a cut can fall depends only on the
messages before it. So the next turn, on any replica, is cut at the same place for as long as it fits.
"""

from collections.abc import Callable

import msgspec

from warmroute.errors import Fault, RequestError
from warmroute.request import Conversation, JsonObject, Prompt

_STEP_BYTES_PER_CONTEXT_TOKEN = 1  # at four bytes a token, a step frees a quarter of the context
_REPLY_SHARE = 8  # an eighth of the context stays free for the reply, unless the client asks for less
_MEDIUM_BYTES = 4000  # an image costs about a thousand tokens, however long its data is
_INSTRUCTING_ROLES = ("system", "developer")


def fit_turns(
    conversation: Conversation,
    context_tokens: int,
    max_tokens: int | None,
    render: Callable[[Conversation], Prompt],
) -> tuple[Conversation, Prompt]:
    """Keeps as many recent turns as fit. If none do, returns the last, which the caller may refuse."""
    room_tokens = context_tokens - max(min(max_tokens or context_tokens, context_tokens // _REPLY_SHARE), 1)

    def fitted(candidate: Conversation) -> tuple[Conversation, Prompt] | None:
        try:
            prompt = render(candidate)
        except RequestError as error:
            if error.fault is not Fault.CONTEXT_OVERFLOW:
                raise
            return None
        return (candidate, prompt) if len(prompt.ids) <= room_tokens else None

    if whole := fitted(conversation):
        return whole
    cuts = _cuts(conversation.messages, context_tokens * _STEP_BYTES_PER_CONTEXT_TOKEN)
    best = None
    for cut in reversed(cuts):  # shortest first, so that at most one rendering is too long
        if (longer := fitted(_starting_at(conversation, cut))) is None:
            break
        best = longer
    if best is None:
        shortest = _starting_at(conversation, cuts[-1]) if cuts else conversation
        best = shortest, render(shortest)
    if len(best[0].messages) < len(conversation.messages):
        best[1].repairs = [*best[1].repairs, "skipped_old_turns"]
    return best


def with_fewer_turns(conversation: Conversation) -> Conversation | None:
    """Drops a quarter of the turns or more, for a model whose context is not known. None if none can go."""
    size_bytes = _turn_bytes(conversation)
    step_bytes = 1 << (size_bytes // 4).bit_length()  # a power of two, so that later turns are cut alike
    shorter = conversation
    for cut in _cuts(conversation.messages, step_bytes):
        shorter = _starting_at(conversation, cut)
        if _turn_bytes(shorter) <= size_bytes * 3 / 4:
            break
    return shorter if len(shorter.messages) < len(conversation.messages) else None


def _turn_bytes(conversation: Conversation) -> int:
    return sum(_size_bytes(each) for each in conversation.messages if each["role"] not in _INSTRUCTING_ROLES)


def _cuts(messages: list[JsonObject], step_bytes: int) -> list[int]:
    """The indexes at which the kept messages may start: one every `step_bytes`, and the last turn.

    A cut never separates a call from its result.
    """
    cuts: list[int] = []
    passed_bytes, last_turn, previous_role = 0, 0, None
    for index, message in enumerate(messages):
        role = message["role"]
        if role in _INSTRUCTING_ROLES:
            continue
        if previous_role and (role == "user" or (role == "assistant" and previous_role == "tool")):
            last_turn = index
            if passed_bytes >= step_bytes:
                cuts.append(index)
                passed_bytes = 0
        passed_bytes += _size_bytes(message)
        previous_role = role
    return [*cuts, last_turn] if last_turn and last_turn not in cuts[-1:] else cuts


def _starting_at(conversation: Conversation, cut: int) -> Conversation:
    """Drops the messages before `cut`, except instructions and the question that a cut tool loop answers."""
    messages, task = conversation.messages, -1
    if messages[cut]["role"] != "user":
        task = next((index for index in range(cut, -1, -1) if messages[index]["role"] == "user"), -1)
    kept = [
        message
        for index, message in enumerate(messages[:cut])
        if index == task or message["role"] in _INSTRUCTING_ROLES
    ]
    return msgspec.structs.replace(conversation, messages=kept + messages[cut:])


def _size_bytes(message: JsonObject) -> int:
    content = message.get("content")
    if not isinstance(content, list):
        return len(msgspec.json.encode(message))
    rest_bytes = len(msgspec.json.encode({**message, "content": None}))
    return rest_bytes + sum(len(part["text"]) if "text" in part else _MEDIUM_BYTES for part in content)
