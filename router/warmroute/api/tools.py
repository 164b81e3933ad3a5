"""Tool lists and tool choices, in the shape of OpenAI chat."""

from collections.abc import Collection

from warmroute.api.shapes import invalid
from warmroute.request import JsonObject

ToolChoice = str | JsonObject | None

_NOT_HOSTED = "only its maker's own servers can run or define it"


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


def skip_hosted(hosted: Collection[str], usable_count: int, repairs: list[str]) -> None:
    """Counts the hosted tools. Alone they are refused, or the model would invent their results."""
    if hosted and not usable_count:
        name = next(iter(hosted))
        raise invalid("tools", f"The only tool, {name!r:.80}, is a hosted tool: {_NOT_HOSTED}.")
    repairs.extend("skipped_hosted_tool" for _ in hosted)


def settle_choice(choice: ToolChoice, usable: Collection[str], hosted: Collection[str]) -> ToolChoice:
    """The choice with its default filled in. Refuses one that no usable tool can meet."""
    if isinstance(choice, dict):
        name = choice["function"]["name"]
        if name in usable:
            return choice
        if name in hosted:
            raise invalid("tool_choice", f"The hosted tool {name!r:.80} cannot be forced: {_NOT_HOSTED}.")
        raise invalid("tool_choice", f"There is no tool named {name!r:.80} in `tools`.")
    if choice == "required" and not usable:
        raise invalid("tool_choice", "A tool call is required, but `tools` is empty.")
    if choice in (None, "auto"):
        return "auto" if usable else None
    return choice


def only_allowed(tools: list[JsonObject], names: Collection[str]) -> list[JsonObject]:
    """vLLM cannot forbid a tool that the prompt lists, so the others leave the prompt."""
    return [tool for tool in tools if tool["function"]["name"] in names]
