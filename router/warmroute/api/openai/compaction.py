"""Compaction: the model summarises a conversation, and the client sends one item with that in its place."""

from typing import Literal

import msgspec

from warmroute.api.encoded import decode_state, encode_state
from warmroute.api.json_size import check_values
from warmroute.api.shapes import invalid
from warmroute.request import Conversation

TRIGGER = "compaction_trigger"

_PREFIX = "warmroute.summary.1."
_ASK = (
    "This conversation is about to be replaced by a summary, which you are to write now. Whoever goes on "
    "will see nothing else. State what the user wants and every constraint that they set, what has been done "
    "and decided, the exact names, paths, values and errors that still matter, and what remains to do. "
    "Call no tool, and write only the summary."
)
_INTRODUCTION = "The conversation so far was replaced by this summary. Go on from where it ends."


class Instruction(msgspec.Struct, frozen=True):
    role: Literal["system", "developer"]
    texts: tuple[str, ...]


class Summary(msgspec.Struct, omit_defaults=True):
    text: str
    instructions: list[Instruction] = []  # system messages, for a client that does not send them again

    @property
    def as_message(self) -> str:
        return f"{_INTRODUCTION}\n\n{self.text}"


def asking_for_summary(conversation: Conversation) -> Conversation:
    """Appends the request for a summary. The tools stay listed, so that the prefix is still cached."""
    return msgspec.structs.replace(
        conversation,
        messages=[*conversation.messages, {"role": "user", "content": _ASK}],
        tool_choice="none" if conversation.tools or conversation.deferred_tools else None,
        allowed_tools=None,
        response_format=None,
    )


def encode_summary(summary: Summary) -> str:
    return encode_state(_PREFIX, msgspec.json.encode(summary))


def restore_summary(encoded: str | None) -> Summary:
    """Refuses a summary that cannot be read. Skipping it would silently lose all earlier history."""
    data = decode_state(_PREFIX, encoded or "") or b""
    check_values(data, "The compaction holds")
    try:
        return msgspec.json.decode(data, type=Summary)
    except (ValueError, RecursionError):
        cause = "This compaction is damaged, or another provider made it: send the history that it replaced."
        raise invalid("encrypted_content", cause) from None
