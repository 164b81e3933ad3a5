"""A conversation's messages and tools, in the form that the strictest providers take."""

import re
from collections import deque

import msgspec
from msgspec.structs import replace

from warmroute.errors import RequestError
from warmroute.prompt.messages import calls, content
from warmroute.prompt.messages.chat import Repairs, TemplateTraits
from warmroute.prompt.messages.history import History
from warmroute.request import Conversation, JsonObject

_TRAITS = TemplateTraits(
    inline_roles=frozenset({"system"}),
    empty_replies=False,
    media_in_results=False,
    content="either",
    arguments="string",
    results_before=frozenset({"user", "assistant"}),
    results_follow_calls=True,
    pairs_strictly=True,
    kept_fields=("reasoning_details", "extra_content", "cache_control", "partial", "prefix"),
)
_STRICT_ORDER = replace(_TRAITS, inline_roles=frozenset(), no_user_after=frozenset({"tool"}))
_MEDIA = frozenset({"image", "video", "audio", "file"})  # the endpoint refuses what its model cannot read
_TEMPLATE_FIELDS = ("reasoning", "thinking", "task")  # `History` adds them for chat templates
_MAX_ID_CHARS = 40  # Azure's and OpenAI's limits
_MAX_NAME_CHARS = 64
_NOT_IN_NAMES = re.compile(r"[^A-Za-z0-9_-]")
_UNFINISHED_TAG = re.compile(r"[<\[][^<>\[\]\s]{0,64}\Z")


def write_messages(
    asked: Conversation, repairs: list[str], *, strict_order: bool, short_ids: bool
) -> list[JsonObject]:
    """With `strict_order`, no user's message follows a result, and no system message follows a turn."""
    noted = Repairs(strict=False)
    history = History(_STRICT_ORDER if strict_order else _TRAITS, _MEDIA, noted)
    history.take(asked.messages, 0, len(asked.messages))
    history.finish()
    repairs += noted.kinds
    open_ids: deque[str] = deque()  # for results that name no call, and so go by their order
    for index, message in enumerate(history.messages):
        for name in _TEMPLATE_FIELDS:
            message.pop(name, None)
        if not isinstance(message["content"], str):
            _check_parts(message["content"])
        if made := message.get("tool_calls"):
            message["content"] = message["content"] or None
            for position, call in enumerate(made):
                call["id"] = _call_id(call["id"] or f"call_{index}_{position}", short_ids)
                _rewrite_function(call["function"])
            open_ids = deque(call["id"] for call in made)
        elif message["role"] == "tool":
            next_id, given_id = open_ids.popleft() if open_ids else "", message.get("tool_call_id")
            message["tool_call_id"] = _call_id(given_id, short_ids) if given_id else next_id
    return history.messages


def callable_tools(asked: Conversation) -> list[JsonObject]:
    tools = asked.offered_tools()
    # Only the allowed tools are sent, or `required` could force a call to a forbidden one.
    if asked.allowed_tools and asked.tool_choice == "required":
        return [tool for tool in tools if tool["function"]["name"] in asked.allowed_tools]
    return tools


def with_sent_name(tool: JsonObject) -> JsonObject:
    """A tool, or a `tool_choice` that names one, under the name that is sent.

    The type is always `function`, since a provider's own tools would run at the operator's cost.
    """
    function = tool["function"] | {"name": sent_name(tool["function"]["name"])}
    marker = {"cache_control": tool["cache_control"]} if "cache_control" in tool else {}
    return {"type": "function", "function": function, **marker}


def sent_name(name: str) -> str:
    """A tool's name as providers allow it, and the same in every turn."""
    if len(name) <= _MAX_NAME_CHARS and not _NOT_IN_NAMES.search(name):
        return name
    digest = calls.short_call_id(name)
    return f"{_NOT_IN_NAMES.sub('_', name)[len(digest) + 1 - _MAX_NAME_CHARS :]}_{digest}"


def _call_id(call_id: str, is_short: bool) -> str:
    return calls.short_call_id(call_id) if is_short or len(call_id) > _MAX_ID_CHARS else call_id


def _rewrite_function(function: JsonObject) -> None:
    function["name"] = sent_name(function["name"])
    # `encode` looks for control strings in the text. A `\u003c` would hide one from it, and the server would
    # turn that back into `<`. So the arguments are written again without such escapes.
    if "\\u" in function["arguments"]:
        function["arguments"] = msgspec.json.encode(calls.parse_arguments(function["arguments"])).decode()


def _check_parts(parts: list[JsonObject]) -> None:
    for part, following in zip(parts, [*parts[1:], None], strict=True):
        if (isinstance(file := part.get("file"), dict) and file.get("file_id")) or part.get("file_id"):
            message = "A `file_id` names a file of the operator's account. Send the file as `file_data`."
            raise RequestError(message, param="messages")
        # A server that joins two texts directly must not find a control string across them.
        if (
            following
            and content.text_of_part(following)
            and _UNFINISHED_TAG.search(part.get("text", "")[-65:])
        ):
            part["text"] += "\n"
