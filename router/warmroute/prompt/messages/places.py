"""Gives each message's content the form that the template takes in its place: a string, or a list of parts.

A "place" is a role, refined: templates treat a later system message, and an assistant message with calls,
apart.
"""

from warmroute.prompt.messages.chat import TemplateTraits
from warmroute.prompt.messages.content import as_parts, simplest, text_part
from warmroute.request import JsonObject

PLACES = ("system", "developer", "later system", "user", "assistant", "call", "tool")


def place_of(message: JsonObject, index: int) -> str:
    role: str = message["role"]
    if role == "system" and index:
        return "later system"
    return "call" if "tool_calls" in message else role


def with_joined_texts(messages: list[JsonObject], traits: TemplateTraits) -> list[JsonObject]:
    """Joins neighbouring text parts wherever the template would lose one, or the line break between them."""
    one_text_places = traits.string_places | traits.part_places
    if not (one_text_places or traits.trims_parts):
        return messages
    return [
        message
        if type(message["content"]) is str
        else _joined(message, place_of(message, index) in one_text_places, traits.trims_parts)
        for index, message in enumerate(messages)
    ]


def with_parts(messages: list[JsonObject], traits: TemplateTraits) -> list[JsonObject]:
    """Turns content into a list of parts wherever the template does not take a string."""
    listed = traits.part_places
    if traits.content == "parts":
        listed |= frozenset(PLACES) - traits.string_places - {"tool"}
    if not listed:
        return messages
    return [
        message | {"content": as_parts(message["content"])} if place_of(message, index) in listed else message
        for index, message in enumerate(messages)
    ]


def _joined(message: JsonObject, joins_all: bool, keeps_breaks: bool) -> JsonObject:
    runs: list[JsonObject | list[str]] = []  # a medium, or the texts that become one part
    for part in message["content"]:
        run = runs[-1] if runs else None
        if part["type"] != "text":
            runs.append(part)
        elif isinstance(run, list) and joins_all:
            run += ("\n", part["text"])
        elif isinstance(run, list) and keeps_breaks and (run[-1][-1:] == "\n" or part["text"][:1] == "\n"):
            run.append(part["text"])
        else:
            runs.append([part["text"]])
    parts = [text_part("".join(run)) if isinstance(run, list) else run for run in runs]
    return message | {"content": simplest(parts, join=False)}
