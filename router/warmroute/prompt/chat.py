"""A conversation in the shape that one model's format takes."""

from typing import Literal

from msgspec import Struct

from warmroute.errors import RequestError
from warmroute.request import JsonObject

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_TOLERATED_REPAIRS = ("unknown_", "skipped_")


class Traits(Struct, frozen=True, kw_only=True):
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
