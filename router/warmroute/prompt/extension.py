"""Extends the ids that a model really sampled with the messages that came after them.

A fresh render of a reply can differ from what was sampled: templates drop thoughts and rewrite calls, and one
text has many tokenizations. So only the *tail* is rendered: all from the id that closes the reply on. It is
found by rendering short stand-ins for the conversation, and so needs no code for any model.
"""

from array import array
from itertools import pairwise
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from warmroute.errors import RequestError
from warmroute.prompt.comparing import shared_length
from warmroute.prompt.incremental.state import RememberedConversation
from warmroute.prompt.renderer import Renderer
from warmroute.request import Conversation, JsonObject

_WORDS = ("quartz", "fjord")  # two stand-ins differ in these
_QUESTION = {"role": "user", "content": "question"}
_closers: WeakKeyDictionary[Renderer, int | None] = WeakKeyDictionary()


def find_tail(
    renderer: Renderer, conversation: Conversation, reply_index: int, usual: "array[int]", last_sampled: int
) -> "array[int] | None":
    """What follows the sampled ids of `messages[reply_index]`. `usual` is the conversation's own render.

    None if the template's form of the later messages depends on more than the reply, or is not at the end.
    """
    reply, later = conversation.messages[reply_index], conversation.messages[reply_index + 1 :]
    past, blank = _short_past(conversation.messages[:reply_index]), [_blank(message) for message in later]
    try:
        closer = _closer(renderer)
        for has_text in (False, True):  # some templates show no calls, so only a text can differ
            dummies = [_dummy(reply, word, has_text=has_text) for word in _WORDS]
            first, second = (_stand_in(renderer, conversation, [*past, each, *blank]) for each in dummies)
            if first != second:
                break
        whole = _stand_in(renderer, conversation, [*past, dummies[0], *later])
    except RequestError:
        return None
    ends = {*renderer.stop_ids, closer}
    shared_from = len(first) - shared_length(first[::-1], second[::-1])
    cut = next((index for index in range(shared_from, len(first)) if first[index] in ends), None)
    # The later messages must change nothing before the cut, or the tail would lack some of them.
    if cut is None or first == second or whole[: cut + 1] != first[: cut + 1]:
        return None
    tail = whole[cut:]
    if usual[-len(tail) :] != tail:
        return None
    is_closed = last_sampled == tail[0] or (tail[0] == closer and last_sampled in ends)
    return tail[1:] if is_closed else tail


def _closer(renderer: Renderer) -> int | None:
    """The id that closes a reply in history. None if the next message's opening is what ends it (GLM)."""
    if renderer not in _closers:
        try:
            _closers[renderer] = _learn_closer(renderer)
        except RequestError:
            _closers[renderer] = None
    return _closers[renderer]


def _learn_closer(renderer: Renderer) -> int | None:
    """It stands where a last reply has its stop id, or else ends one. It need not be a stop id (gpt-oss)."""

    def ending(*later: JsonObject) -> "array[int]":
        asked = Conversation(messages=[], add_generation_prompt=bool(later))
        first, second = (_stand_in(renderer, asked, [_QUESTION, _dummy({}, word), *later]) for word in _WORDS)
        return first[len(first) - shared_length(first[::-1], second[::-1]) :]

    as_last = ending()
    added_ids = {token.id for token in renderer.checkpoint.vocabulary.added_tokens.values()}
    ends = {*renderer.stop_ids, *added_ids.intersection(as_last[-1:])}
    pairs = zip(as_last, ending(_QUESTION), strict=False)
    return next((in_history for each, in_history in pairs if each in ends), None)


def _short_past(messages: list[JsonObject]) -> list[JsonObject]:
    """Stands for the messages before the reply. It has a result if they do, since DeepSeek-V3's template
    gives the first one another form.
    """
    for call, result in pairwise(messages):
        if call.get("tool_calls") and result["role"] == "tool":
            made = call["tool_calls"][0]
            answer = _blank(result) | {"tool_call_id": made.get("id")}
            return [_QUESTION, _dummy({"tool_calls": [made]}, "past", has_text=False), answer]
    return [_QUESTION]


def _stand_in(renderer: Renderer, like: Conversation, messages: list[JsonObject]) -> "array[int]":
    plain = like.plain() if isinstance(like, RememberedConversation) else like
    # One short tool stands for them all, since an agent's tools can take 100,000 tokens.
    tools = like.tools and [{"type": "function", "function": _dummy_function(like.tools[0]["function"])}]
    return renderer.render(replace(plain, messages=messages, tools=tools), writes_json=False).ids


def _dummy_function(function: JsonObject) -> JsonObject:
    return {"name": function["name"], "description": "", "parameters": {"type": "object", "properties": {}}}


def _dummy(reply: JsonObject, word: str, *, has_text: bool = True) -> JsonObject:
    """The reply without its thought, and with the word as its text or in its first call."""
    calls = [
        call | {"function": call["function"] | {"arguments": f'{{"word": "{_WORDS[0] if index else word}"}}'}}
        for index, call in enumerate(reply.get("tool_calls") or ())
    ]
    return {"role": "assistant"} | (
        {"content": word * has_text, "tool_calls": calls} if calls else {"content": word}
    )


def _blank(message: JsonObject) -> JsonObject:
    kept = {name: message[name] for name in ("role", "tool_call_id", "name") if name in message}
    return kept | {"content": "blank"}
