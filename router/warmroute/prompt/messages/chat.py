"""A conversation in the shape that one model's format takes."""

from typing import Literal

from msgspec import Struct

from warmroute.errors import RequestError
from warmroute.request import JsonObject

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_TOLERATED_REPAIRS = ("unknown_", "skipped_")


class TemplateTraits(Struct, frozen=True, kw_only=True):
    """What a format needs of its messages. A Jinja template's traits are found by trying it."""

    has_developer_role: bool = False
    inline_roles: frozenset[str] = frozenset()  # of system and developer, those it can show mid-conversation
    no_user_after: frozenset[str] = frozenset()  # roles that a user message must join, and cannot follow
    parallel_calls: bool = True  # Llama 3's templates refuse more than one call in a turn
    empty_replies: bool = True  # Mistral's refuse a reply with no text and no call
    reasoning_alone: bool = True  # some of them even if it has reasoning
    text_beside_reasoned_calls: bool = True  # gpt-oss's template has one place for both
    media_in_results: bool = True
    content: Literal["string", "either", "parts"] = "string"
    arguments: Literal["object", "string"] = "object"
    short_call_ids: bool = False  # Mistral's nine letters and digits
    efforts: tuple[str, ...] = EFFORTS
    thinking_switches: tuple[str, ...] = ("enable_thinking",)
    has_thinking_mode: bool = False  # MiniMax-M3's switch, which takes words
    verbatim: bool = False  # tools, arguments and parts of results stay as sent: the format has its own rules
    # Places (see places.py) that show one text only: as a string, or as a list of one part.
    string_places: frozenset[str] = frozenset()
    part_places: frozenset[str] = frozenset()
    trims_parts: bool = False  # so a line break between two parts would be lost
    system_in_user: bool = False  # the opening instructions show only as the start of a user turn
    needs_turn: bool = False  # after a lone system message
    needs_user: bool = False  # somewhere in the conversation
    user_first: bool = False
    filler: str = ""  # the text of a user turn that is there only because the format demands one
    joins_replies: bool = False  # two in a row, neither with a call
    joins_calls: bool = False  # to the reply just before them
    separates_calls: bool = False  # from an assistant message next to them, by a user turn
    alternates_past_calls: bool = False  # Mistral's count user turns and replies, and pass over calls
    results_before: frozenset[str] = frozenset()  # roles that cannot follow a call that lacks its result
    results_follow_calls: bool = False  # with no instructions between them
    shows_results: bool = True
    named_results: bool = False  # each needs the name of its tool
    kimi_call_ids: bool = False  # functions.NAME:N, where N counts the conversation's calls
    effort_variable: str = "reasoning_effort"
    effort_words: dict[str, str] = {}  # the format's word for each effort; if empty, the nearest of `efforts`
    off_by_effort: bool = False  # no switch turns thinking off
    effort_when_on: str | None = None  # for a format that does not think unless it is given an effort
    prefill_skips_thought: bool = False  # a reply opens with a thought, and a continued one does not end it
    no_result_after: frozenset[str] = frozenset()  # roles that a late result cannot follow, unless with calls
    when_thinking: dict[bool, JsonObject] = {}  # the arguments for on and off, where no plain switch works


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
    call_stubs: list[JsonObject] = []  # the id and name of every call in the messages


class Repairs:
    """The kinds of item mended in one request. In strict mode the first one is an error instead."""

    def __init__(self, strict: bool) -> None:
        self.kinds: list[str] = []
        self._strict = strict

    def note(self, kind: str, message_index: int, problem: str) -> None:
        if self._strict:
            raise RequestError(f"messages[{message_index}] {problem}.", param=f"messages[{message_index}]")
        self.kinds.append(kind)


def refuse_repairs(kinds: list[str]) -> None:
    """Strict mode, for what a dialect has mended before the renderer sees the request."""
    if broken := sorted({kind for kind in kinds if not kind.startswith(_TOLERATED_REPAIRS)}):
        raise RequestError(f"The request needs repair ({', '.join(broken)}), and this server is strict.")
