"""Anthropic's tools: those listed at the prompt's start, and deferred ones that a message loads later."""

from typing import Any, Literal

from msgspec import Struct

from warmroute.api.anthropic.client_tools import definition_of, is_run_by_client
from warmroute.api.shapes import Name, missing
from warmroute.api.tools import ToolChoice, function_tool, named_choice, resolve_choice, skip_hosted
from warmroute.api.transcript import tool_announcement
from warmroute.repairs import named
from warmroute.request import JsonObject


class Tool(Struct):
    name: Name | None = None
    type: str | None = None
    description: str | None = None
    input_schema: JsonObject | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    input_examples: Any = None
    allowed_callers: list[str] | None = None

    @property
    def is_for_hosted_code(self) -> bool:
        """Whether the client forbids the model to call it directly."""
        return bool(self.allowed_callers and "direct" not in self.allowed_callers)

    @property
    def is_hosted(self) -> bool:
        if self.is_for_hosted_code:
            return True
        is_builtin = self.input_schema is None and self.type not in (None, "custom")
        return is_builtin and not is_run_by_client(self.type or "")

    def as_function(self, where: str) -> JsonObject:
        if self.input_schema is None and self.type and is_run_by_client(self.type):
            known = definition_of(self.type, where)
            description = self.description or known.description
            return function_tool(self.name or known.name, description, known.schema, self.strict)
        if self.name is None:
            raise missing("name", where=where)
        return function_tool(self.name, self.description, self.input_schema, self.strict)


class Choice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Toolbox:
    def __init__(self, tools: list[Tool], choice: Choice | None, repairs: list[str]) -> None:
        self._choice = choice
        self._repairs = repairs
        self._hosted = [tool.name or str(tool.type) for tool in tools if tool.is_hosted]
        skip_hosted(self._hosted, len(tools) - len(self._hosted), repairs)
        # A tool can be deferred only if the model can search for it, with a tool that the client runs.
        has_hosted_search = any(name.startswith("tool_search") for name in self._hosted)
        can_defer = not has_hosted_search and not all(tool.defer_loading or tool.is_hosted for tool in tools)
        forced = choice.name if choice else None
        self._deferred: dict[str, JsonObject] = {}
        self._removed: set[str] = set()
        self._has_tool_for_code = any(tool.is_for_hosted_code for tool in tools)
        self.listed: list[JsonObject] = []
        self.loaded: dict[str, JsonObject] = {}
        for index, tool in enumerate(tools):
            if tool.is_hosted:
                continue
            function = tool.as_function(f"tools[{index}]")
            if tool.input_examples:
                repairs.append(named("skipped_field", "tools.input_examples"))
            if tool.defer_loading and can_defer and tool.name != forced:
                self._deferred[function["function"]["name"]] = function
            else:
                self.listed.append(function)

    def load(self, name: str) -> str:
        """Makes a deferred tool callable. Returns the text that replaces the `tool_reference` block."""
        self._removed.discard(name)
        if name not in self._deferred:
            return f"The tool {name} can now be called."
        self.loaded[name] = self._deferred.pop(name)
        return tool_announcement(self.loaded[name])

    def remove(self, name: str) -> str:
        """Forbids calls of a tool. Returns the text that replaces the `tool_removal` block."""
        self._removed.add(name)
        return f"The tool {name} was removed."

    def define(self, tool: Tool, where: str) -> list[str]:
        """Adds a tool that a message defines. Returns the text, if any, that replaces the definition."""
        self._has_tool_for_code |= tool.is_for_hosted_code
        if tool.is_hosted:
            self._repairs.append(named("skipped_hosted_tool", tool.name or str(tool.type)))
            return []
        function = tool.as_function(where)
        self._deferred[function["function"]["name"]] = function
        return [self.load(function["function"]["name"])]

    def choice(self) -> ToolChoice:
        given = self._choice
        choice: ToolChoice
        if given is None or given.type != "tool":
            choice = None if given is None else {"any": "required"}.get(given.type, given.type)
        elif given.name is None:
            raise missing("name", where="tool_choice")
        else:
            choice = named_choice(given.name)
        return resolve_choice(choice, self._shown() - self._removed, self._hosted)

    def allowed(self) -> list[str] | None:
        """None if no tool is forbidden. A deferred one may be called, as it was offered."""
        if not (self._removed or self._has_tool_for_code):
            return None
        return sorted((self._shown() | self._deferred.keys()) - self._removed)

    def _shown(self) -> set[str]:
        return {tool["function"]["name"] for tool in self.listed} | self.loaded.keys()
