"""A conversation in the shape that one model's format takes."""

from typing import Literal

from msgspec import Raw, Struct

from warmroute.errors import RequestError
from warmroute.repairs import kind_of
from warmroute.request import JsonObject

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_TOLERATED_REPAIRS = ("unknown_", "skipped_")


class TemplateTraits(Struct, frozen=True, kw_only=True):
    """How messages must be shaped for one format. For a Jinja template, jinja/fitting.py finds these out.

    A "reply" is an assistant message without tool calls, and an "instruction" a system or developer message.
    """

    has_developer_role: bool = False
    inline_roles: frozenset[str] = frozenset()  # the instruction roles that may stand mid-conversation
    no_user_after: frozenset[str] = frozenset()  # after these roles, user text is merged into that message
    parallel_calls: bool = True  # Llama 3's templates refuse more than one call in a turn
    empty_replies: bool = True  # Mistral's refuse a reply with no text and no call
    reasoning_alone: bool = True  # whether it takes a reply that has only reasoning
    text_beside_reasoned_calls: bool = True  # gpt-oss's template takes a call's text or its reasoning
    media_in_results: bool = True
    content: Literal["string", "either", "parts"] = "string"
    arguments: Literal["object", "string"] = "object"
    short_call_ids: bool = False  # Mistral's templates demand nine letters and digits
    efforts: tuple[str, ...] = EFFORTS
    thinking_switches: tuple[str, ...] = ("enable_thinking",)
    has_thinking_mode: bool = False  # MiniMax-M3's `thinking_mode`, which is "enabled" or "disabled"
    verbatim: bool = False  # pass tools, arguments and results on as sent; the format has its own rules
    # Places (see places.py) where the template shows only one text, so that parts must be joined: into a
    # string, or into a list of one part.
    string_places: frozenset[str] = frozenset()
    part_places: frozenset[str] = frozenset()
    trims_parts: bool = False  # it strips each part, so a line break between two would be lost
    system_in_user: bool = False  # opening instructions must be put into the first user message
    needs_turn: bool = False  # a lone system message needs a user message after it
    needs_user: bool = False  # there must be a user message somewhere
    user_first: bool = False
    filler: str = ""  # the text of a user message that we add only because the template needs one
    joins_replies: bool = False  # merge two replies in a row
    joins_calls: bool = False  # merge a message with calls into the reply before it
    text_before_calls: bool = False  # the text beside calls becomes a reply of its own, before them
    separates_calls: bool = False  # put a user message between calls and an assistant message beside them
    alternates_past_calls: bool = False  # user messages and replies must alternate, not counting calls
    results_before: frozenset[str] = frozenset()  # before these roles, add a result for each open call
    results_follow_calls: bool = False  # no instruction may stand between a call and its result
    pairs_strictly: bool = False  # as hosted APIs demand: each call has one result, directly after it
    kept_fields: tuple[str, ...] = ()  # of messages, calls and text parts, which a hosted API wants back
    shows_results: bool = True
    named_results: bool = False  # each tool result needs its tool's name
    kimi_call_ids: bool = False  # functions.NAME:N, where N counts the conversation's calls
    effort_variable: str = "reasoning_effort"
    effort_words: dict[str, str] = {}  # the format's word for each effort; if empty, the nearest of `efforts`
    off_by_effort: bool = False  # thinking is turned off by an effort, not by a switch
    effort_when_on: str | None = None  # the default effort, for a format that does not think without one
    prefill_skips_thought: bool = False  # the template leaves <think> unclosed before a prefill
    no_result_after: frozenset[str] = frozenset()  # after these roles, a result becomes user text
    when_thinking: dict[bool, JsonObject] = {}  # the arguments for on and off, if no plain switch works


class Chat(Struct, kw_only=True):
    messages: list[JsonObject]
    tools: list[JsonObject] | None = None
    tool_choice: str | JsonObject | None = None
    response_format: JsonObject | None = None
    arguments: JsonObject = {}  # the request's template arguments, with documents, thinking and effort
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    has_media: bool = False
    repairs: list[str] = []
    call_stubs: list[Raw] = []  # the id and name of every call in the messages


class Repairs:
    """Collects the kinds of repair made to one request. In strict mode, the first one raises instead."""

    def __init__(self, strict: bool) -> None:
        self.kinds: list[str] = []
        self._strict = strict

    def note(self, kind: str, message_index: int, problem: str) -> None:
        if self._strict:
            raise RequestError(f"messages[{message_index}] {problem}.", param=f"messages[{message_index}]")
        self.kinds.append(kind)


def refuse_repairs(repairs: list[str]) -> None:
    """Applies strict mode to the repairs that a dialect made before the renderer saw the request."""
    if broken := sorted({kind_of(each) for each in repairs if not each.startswith(_TOLERATED_REPAIRS)}):
        raise RequestError(f"The request needs repair ({', '.join(broken)}), and this server is strict.")
