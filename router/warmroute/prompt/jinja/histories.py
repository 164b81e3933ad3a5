"""The conversations that fitting.py tests a template with, the plainest first."""

from warmroute.prompt.messages.content import text_part
from warmroute.request import JsonObject

# In a pattern, each letter is one message: (s)ystem, (d)eveloper, (u)ser, (a)ssistant, (c)all or (r)esult.
# `b` is a call with text beside it, and `p` two parallel calls. `l` is a user message and `o` a result, each
# so long that a template might shorten it. A capital letter has two text parts instead of a string.
GREETING = "u"
PLAIN = {
    GREETING: "a greeting",
    "uau": "a second turn",
    "su": "a system message",
    "suau": "a system message before several turns",
    "U": "a user message in parts",
    "uaU": "a later user message in parts",
    "Su": "a system message in parts",
    "uAu": "a reply in parts",
    "du": "a developer message",
    "Duau": "a developer message in parts",
    "ssu": "two system messages",
    "sdu": "a system and a developer message",
    "dsu": "a developer and a system message",
    "SSu": "two system messages in parts",
    "SDu": "a system and a developer message in parts",
    "uasu": "a later system message, and none at the start",
    "suasu": "a later system message",
    "suaSu": "a later system message in parts",
    "suadu": "a later developer message",
    "suaDu": "a later developer message in parts",
    "sus": "a system message at the end",
    "suad": "a developer message after a reply",
    "uu": "two user messages in a row",
    "uaau": "two replies in a row",
    "au": "a reply before any user message",
    "sau": "a reply straight after the system message",
    "s": "a system message alone",
    "sd": "instructions alone",
    "ua": "a reply at the end",
    "sl" + "au" * 24: "a long conversation",
}
RESULT = "ucr"
WITH_CALLS = {
    RESULT: "a tool result",
    "sucr": "a system message before a call",
    "ubrbrau": "text beside a call",
    "uBr": "text in parts beside a call",
    "uprr": "parallel calls",
    "sucrcrau": "a finished tool loop",
    "sucru": "a user message after a result",
    "sucrU": "a user message in parts after a result",
    "sucrs": "a system message after a result",
    "sucrS": "a system message in parts after a result",
    "sucrdau": "a developer message after a result",
    "sucsr": "a system message between a call and its result",
    "ucrAu": "a reply in parts after a result",
    "upsrr": "a system message between parallel calls and their results",
    "uprsr": "a system message between two results",
    "ucuau": "a call without a result",
    "uprucr": "parallel calls with one result",
    "uacrau": "a reply and a call as two messages",
    "ucaucr": "a reply straight after a call",
    "uccr": "two calls as two messages",
    "ucur": "a user message between a call and its result",
    "uprur": "a user message between two results",
    "ucar": "a reply between a call and its result",
    "scrau": "a call before any user message",
    "scr": "a tool loop without a user message",
    "suco" + "cr" * 24 + "au": "a long tool loop",
}
_ROLES = {"s": "system", "d": "developer", "u": "user", "l": "user", "r": "tool", "o": "tool"}
_LONG_TEXT = "word " * 20_000


def messages_of(pattern: str) -> list[JsonObject]:
    messages: list[JsonObject] = []
    open_ids: list[str] = []
    for letter in pattern:
        kind = letter.lower()
        text = _LONG_TEXT if kind in "lo" else "" if kind in "cp" else "Text"
        message: JsonObject = {
            "role": _ROLES.get(kind, "assistant"),
            "content": [text_part(text), text_part(text)] if letter.isupper() else text,
        }
        if kind in "bcp":
            open_ids = [f"call_{len(messages)}_{place}" for place in range(1 + (kind == "p"))]
            message["tool_calls"] = [
                {"id": call_id, "function": {"name": "look_up", "arguments": f'{{"word": "Echo{place}"}}'}}
                for place, call_id in enumerate(open_ids)
            ]
        elif kind in "ro":
            message["tool_call_id"] = open_ids.pop(0)
        messages.append(message)
    return messages
