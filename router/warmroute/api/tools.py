"""Tool lists and tool choices, converted to the shape of OpenAI chat.

A hosted tool, such as web search, is one that OpenAI's or Anthropic's own servers run. We cannot offer those.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from warmroute.api.shapes import invalid
from warmroute.repairs import named
from warmroute.request import JsonObject

ToolChoice = str | JsonObject | None

_NOT_HOSTED = "only its maker's own servers can run or define it"
_MODES = {"auto": "auto", "none": "none", "required": "required", "any": "required"}


class Definition(NamedTuple):
    """The function that we show the model for a built-in tool, which a client declares by its type alone."""

    name: str
    description: str
    fields: JsonObject
    required: tuple[str, ...]

    @property
    def schema(self) -> JsonObject:
        return {"type": "object", "properties": self.fields, "required": list(self.required)}


def field(kind: str, description: str, **keywords: object) -> JsonObject:
    """The JSON Schema of one argument."""
    return {"type": kind, **keywords, "description": description}


def function_tool(
    name: str, description: str | None, schema: JsonObject | None, strict: bool | None
) -> JsonObject:
    function: JsonObject = {"name": name}
    if description is not None:
        function["description"] = description
    if schema is not None:
        function["parameters"] = schema
    if strict:  # templates print the key, and false means the same as absent
        function["strict"] = True
    return {"type": "function", "function": function}


def named_choice(name: str) -> JsonObject:
    return {"type": "function", "function": {"name": name}}


def flat_choice(given: Any) -> Any:
    """Converts any API's form of `tool_choice` to that of Responses. Anything else is left unchanged."""
    if isinstance(given, str):
        return _MODES.get(given, given)
    if not isinstance(given, dict) or not isinstance(kind := given.get("type", "function"), str):
        return given
    if kind in _MODES:
        return _MODES[kind]
    if isinstance(nested := given.get("allowed_tools"), dict):
        kind, given = "allowed_tools", nested
    if kind != "allowed_tools":
        return flat_reference(given)
    tools = given.get("tools")
    listed = list(map(flat_reference, tools)) if isinstance(tools, list) else tools
    return {"type": kind, "mode": given.get("mode") or "auto", "tools": listed}


def flat_reference(given: Any) -> Any:
    """Converts a reference to one tool to the form of Responses: `name` beside `type`, and not nested."""
    if not isinstance(given, dict):
        return given
    kind = "function" if given.get("type") in (None, "tool") else given["type"]
    nested = given.get("function") or given.get("custom")
    return {"type": kind, "name": nested.get("name")} if isinstance(nested, dict) else {**given, "type": kind}


def resolve_allowed(
    mode: str, names: Collection[str], usable: Collection[str]
) -> tuple[ToolChoice, list[str] | None]:
    """Resolves an `allowed_tools` choice to a plain `tool_choice` and the names that the reply may call."""
    allowed = sorted(name for name in set(names) if name in usable)
    if allowed:
        return mode, [] if mode == "none" else allowed
    if mode == "required":
        raise invalid("tool_choice", "A tool call is required, but it allows none of the usable `tools`.")
    return ("none", []) if usable else (None, None)


def skip_hosted(hosted: Collection[str], usable_count: int, repairs: list[str]) -> None:
    """Records each hosted tool as skipped. Refuses if there are no others: the model would invent results."""
    if hosted and not usable_count:
        name = next(iter(hosted))
        raise invalid("tools", f"The only tool, {name[:80]!r:.80}, is a hosted tool: {_NOT_HOSTED}.")
    repairs.extend(named("skipped_hosted_tool", name) for name in hosted)


def resolve_choice(choice: ToolChoice, usable: Collection[str], hosted: Collection[str]) -> ToolChoice:
    """Fills in the default `tool_choice`, and refuses one that no usable tool can satisfy."""
    if isinstance(choice, dict):
        name = choice["function"]["name"]
        if name in usable:
            return choice
        if name in hosted:
            raise invalid(
                "tool_choice", f"The hosted tool {name[:80]!r:.80} cannot be forced: {_NOT_HOSTED}."
            )
        raise invalid("tool_choice", f"There is no tool named {name[:80]!r:.80} in `tools`.")
    if choice == "required" and not usable:
        raise invalid("tool_choice", "A tool call is required, but `tools` is empty.")
    if choice in (None, "auto"):
        return "auto" if usable else None
    return choice


def only_allowed(tools: list[JsonObject], names: Collection[str]) -> list[JsonObject]:
    """Drops the other tools from the prompt, for a reply whose calls cannot be checked as they stream."""
    return [tool for tool in tools if tool["function"]["name"] in names]
