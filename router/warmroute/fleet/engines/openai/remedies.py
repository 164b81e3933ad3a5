"""What to change in a request that an endpoint has refused, going by the words of the refusal.

A remedy is a guess until the resend succeeds. After that it is kept for the same tenant alone, since a
refusal may quote the client, who could thus choose what is given up.
"""

import enum
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from warmroute.errors import Fault, RequestError
from warmroute.fleet.engines.openai.request import (
    CACHE_FIELDS,
    CAP_FIELDS,
    OPTIONAL_FIELDS,
    Draft,
    Style,
    draft,
    parts_of,
    set_streaming,
)
from warmroute.prompt.messages.chat import EFFORTS
from warmroute.prompt.messages.normalize import nearest_effort
from warmroute.repairs import named
from warmroute.request import JsonObject, Request

_LEAST_CAP_TOKENS = 16  # OpenAI's reasoning models refuse less
_LEAST_LIMIT_TOKENS = 500  # a smaller number in a refusal is more likely a status than a model's limit
_LARGE_CAP_TOKENS = 4096  # a smaller cap is within every limit, and so is not dropped on a vague refusal
_NESTED_FIELDS = (
    "reasoning_content",
    "reasoning_details",
    "extra_content",
    "cache_control",
    "name",
    "detail",
)
_PREFILL_FIELDS = ("continue_final_message", "add_generation_prompt")
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}  # Google's placeholder


def _any_case(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


_NAME = re.compile(r"[\w-]+")
_NUMBER = re.compile(r"(?<![\w.-])(?:\d{1,3}(?:,\d{3}){1,2}|\d{1,9})(?![\w-])")
_QUOTED_WORD = re.compile(r"""['"`]([a-z]+)['"`]""")
_UNKNOWN = _any_case(
    r"un(supported|known|recognized) (param|name|field|request arg|arg)|not permitted|is unsupported"
    r"|argument not supported|not support param"
)
_OFFER = _any_case(r"supported values|one of|effort to")  # the words before a list of efforts
_MISSING = _any_case(r"missing|passed back|required")
_CAP = _any_case(r"\bmax(imum)?[_ ]?(completion|output|new)?[_ ]?tokens\b")
_CAP_TOO_SMALL = _any_case(
    r"limit was reached|higher max|below minimum|at least \d|>= ?\d|greater than or equal"
)
_CAP_TOO_LARGE = _any_case(r"too (large|high|big)|exceed|at most|range|less than|maximum|<=|\d > \d")
_PROMPT = _any_case(r"\b(inputs?|prompt|messages)\b")
_CALL_ID = _any_case(r"tool[_ ]?(call|use)s?(\[\d+\])?[_. ]id\b.*(must be|pattern|length)")
_ROLE_ORDER = _any_case(r"role '\w+' after role|system message must be")


class Action(enum.Enum):
    DROP = enum.auto()  # a field of the request
    DROP_NESTED = enum.auto()  # a field of its messages, calls, parts or tools
    SET_EFFORT = enum.auto()
    RENAME_CAP = enum.auto()
    LOWER_CAP = enum.auto()  # to the value, or else to the endpoint's own limit, by sending no cap
    RAISE_CAP = enum.auto()
    SET_STREAMING = enum.auto()
    ADD_REASONING = enum.auto()  # DeepSeek and Kimi refuse a past call without it
    ADD_SIGNATURES = enum.auto()  # Gemini refuses a past call without a thought signature
    SHORTEN_IDS = enum.auto()  # Mistral takes nine letters and digits
    ORDER_STRICTLY = enum.auto()


class Remedy(NamedTuple):
    action: Action
    field: str = ""
    value: Any = None
    # Set if only one value of the field was refused: that value, and whether the request had tools. The
    # remedy then applies only to requests that agree in both.
    only_for: tuple[Any, bool] | None = None
    lasts: bool = True  # false if the refusal depended on the prompt's length


def remedied(request: Request, style: Style, remedies: Collection[Remedy]) -> Draft:
    actions = {remedy.action for remedy in remedies}
    written = draft(
        request, style, strict_order=Action.ORDER_STRICTLY in actions, short_ids=Action.SHORTEN_IDS in actions
    )
    for remedy in remedies:
        applies = remedy.only_for in (None, _situation(written.fields, remedy.field))
        if applies and (repair := _apply(remedy, written)):
            written.repairs.append(repair)
    return written


def remedies_for(error: RequestError, fields: JsonObject) -> list[Remedy]:
    """What might get these fields accepted."""
    message = error.message
    if error.fault is Fault.CONTEXT_OVERFLOW:
        return list(_for_cap(error, fields))
    if _CALL_ID.search(message):
        return [Remedy(Action.SHORTEN_IDS)]
    if _ROLE_ORDER.search(message):
        return [Remedy(Action.ORDER_STRICTLY)]
    if _MISSING.search(message) and "thought_signature" in message:
        return [Remedy(Action.ADD_SIGNATURES)]
    if _MISSING.search(message) and "reasoning_content" in message:
        # An empty text satisfies DeepSeek. Kimi counts it as missing, and so gets a space on the next try.
        lacks_field = any("reasoning_content" not in reply for reply in _replies(fields))
        return [Remedy(Action.ADD_REASONING, value="" if lacks_field else " ")]
    return [*_for_cap(error, fields), *_for_named_fields(error, fields)]


def ran_out_of_tokens(error: RequestError) -> bool:
    """OpenAI's reasoning models answer with an error if the cap ends them before their first word."""
    return bool(_CAP.search(error.message)) and "limit was reached" in error.message


def cap_of(fields: JsonObject) -> int | None:
    return next((fields[name] for name in CAP_FIELDS if name in fields), None)


def _for_cap(error: RequestError, fields: JsonObject) -> Iterator[Remedy]:
    message, cap = error.message, cap_of(fields)
    if cap is None:
        return
    numbers = [int(number.replace(",", "")) for number in _NUMBER.findall(message)]
    is_overflow, names_cap = (
        error.fault is Fault.CONTEXT_OVERFLOW,
        error.param in CAP_FIELDS or _CAP.search(message),
    )
    names_prompt = _PROMPT.search(message)
    if names_prompt and cap in numbers and (is_overflow or (names_cap and cap >= _LARGE_CAP_TOKENS)):
        yield Remedy(Action.LOWER_CAP, lasts=False)  # without a cap, the reply gets the room that is left
    elif not names_cap or (is_overflow and names_prompt):
        return
    elif "max_tokens" in fields and "max_completion_tokens" in _NAME.findall(message) and not numbers:
        yield Remedy(Action.RENAME_CAP)
    elif cap < _LEAST_CAP_TOKENS and _CAP_TOO_SMALL.search(message):
        yield Remedy(Action.RAISE_CAP, value=_LEAST_CAP_TOKENS)
    elif limits := [number for number in numbers if _LEAST_LIMIT_TOKENS <= number < cap]:
        yield Remedy(Action.LOWER_CAP, value=max(limits) - ("exclusive" in message))
    elif cap >= _LARGE_CAP_TOKENS and _CAP_TOO_LARGE.search(message):
        yield Remedy(Action.LOWER_CAP, value=None, only_for=(cap, "tools" in fields), field="max_tokens")


def _for_named_fields(error: RequestError, fields: JsonObject) -> Iterator[Remedy]:
    message, is_unknown = error.message, bool(_UNKNOWN.search(error.message))
    # Whole names only, and in either case style: xAI calls one field `reasoningEffort`.
    names = {name.replace("_", "").lower() for name in _NAME.findall(error.param or message)}

    def is_named(field: str) -> bool:
        # These are everyday words too, so an error about something else may hold them.
        is_word = field in ("user", "name", "detail", "reasoning")
        is_meant = error.param or not is_word or re.search(rf"""(['"`.]|: |^){field}(['"`]|:|,|$)""", message)
        return field.replace("_", "") in names and bool(is_meant)

    if is_named("stream") and not is_named("stream_options"):
        yield Remedy(Action.SET_STREAMING, value="stream" not in fields)
    if is_named("reasoning_effort") and (effort := _other_effort(message, fields.get("reasoning_effort"))):
        yield Remedy(Action.SET_EFFORT, "reasoning_effort", effort, _situation(fields, "reasoning_effort"))
        return
    refused = {field for field in fields.keys() & OPTIONAL_FIELDS if is_named(field)}
    if refused.intersection(_PREFILL_FIELDS):
        refused.update(_PREFILL_FIELDS)
    for field in sorted(refused):
        is_whole_field = is_unknown or field in CACHE_FIELDS
        yield Remedy(Action.DROP, field, only_for=None if is_whole_field else _situation(fields, field))
    for field in filter(is_named, _NESTED_FIELDS if "messages" in fields else ()):
        if (is_unknown or "_" in field) and any(field in holder for holder in _holders(fields)):
            yield Remedy(Action.DROP_NESTED, field)


def _other_effort(message: str, sent: str | None) -> str | None:
    """The nearest of the efforts that the refusal offers."""
    listed = _OFFER.split(message, maxsplit=1)[1:]
    offered = {*_QUOTED_WORD.findall(message), *_NAME.findall("".join(listed))}
    levels = tuple(level for level in EFFORTS if level in offered and level != sent)
    return nearest_effort(sent if sent and sent in EFFORTS else "medium", levels) if levels else None


def _situation(fields: JsonObject, field: str) -> tuple[Any, bool]:
    return cap_of(fields) if field in CAP_FIELDS else fields.get(field), "tools" in fields


def _apply(remedy: Remedy, written: Draft) -> str | None:
    """Returns the repair that the client should hear of, if any."""
    fields, field, value = written.fields, remedy.field, remedy.value
    cap_field = next((name for name in CAP_FIELDS if name in fields), None)
    match remedy.action:
        case Action.DROP if field in fields:
            del fields[field]
            return None if field in ("stream_options", *CACHE_FIELDS) else _skipped(field)
        case Action.DROP_NESTED:
            dropped = [holder.pop(field) for holder in _holders(fields) if field in holder]
            return _skipped(field) if any(dropped) else None
        case Action.SET_EFFORT:
            fields[field] = value
            return "changed_reasoning_effort"
        case Action.RENAME_CAP if cap_field == "max_tokens":
            fields["max_completion_tokens"] = fields.pop(cap_field)
        case Action.LOWER_CAP if cap_field and (value is None or fields[cap_field] > value):
            fields[cap_field] = value
            if value is None:
                del fields[cap_field]
            return "lowered_max_tokens"
        case Action.RAISE_CAP if cap_field and fields[cap_field] < value:
            fields[cap_field] = value
        case Action.SET_STREAMING if not (value and written.must_be_whole):
            set_streaming(fields, value)
        case Action.ADD_REASONING:
            for reply in _replies(fields):
                reply["reasoning_content"] = reply.get("reasoning_content") or value
        case Action.ADD_SIGNATURES:
            for calls in (reply.get("tool_calls", ()) for reply in _replies(fields)):
                is_signed = any("extra_content" in call for call in calls)  # it signs a step's first call
                for call in () if is_signed else calls:
                    call["extra_content"] = _NO_SIGNATURE
    return None


def _skipped(field: str) -> str:
    return f"skipped_{field}" if field.startswith("reasoning_") else named("skipped_field", field)


def _replies(fields: JsonObject) -> list[JsonObject]:
    return [message for message in fields.get("messages", ()) if message["role"] == "assistant"]


def _holders(fields: JsonObject) -> list[JsonObject]:
    """The objects that a nested field may stand in. Each is the draft's own, and may be changed."""
    messages = fields.get("messages", ())
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    parts = parts_of(messages)
    for part in parts:
        if isinstance(part.get("image_url"), dict):
            part["image_url"] = dict(part["image_url"])
    images = [part["image_url"] for part in parts if isinstance(part.get("image_url"), dict)]
    return [*messages, *calls, *parts, *images, *fields.get("tools", ())]
