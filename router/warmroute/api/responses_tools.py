"""The tools of the Responses API, as plain functions for the model, and back."""

from typing import Literal, NamedTuple

from msgspec import Struct

from warmroute.api.arguments import parse_object
from warmroute.api.shapes import Name, missing, read
from warmroute.api.tools import (
    ToolChoice,
    function_tool,
    named_choice,
    only_allowed,
    settle_choice,
    skip_hosted,
)
from warmroute.request import JsonObject

CUSTOM_INPUT = "input"  # a custom tool takes free text, which the model writes as this one argument


class _Format(Struct):
    syntax: str | None = None
    definition: str | None = None


class _Tool(Struct):
    type: str
    name: Name
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None
    format: _Format | None = None


class _Namespace(Struct):
    name: Name
    tools: list[JsonObject]
    description: str | None = None


class _Reference(Struct):
    type: str
    name: str | None = None
    namespace: str | None = None


class Choice(_Reference):
    mode: Literal["auto", "required"] = "auto"
    tools: list[_Reference] = []


class Origin(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None
    is_custom: bool


class ToolTable:
    """Gives each tool one flat name, and finds it again by that name: joined names cannot be split."""

    def __init__(self) -> None:
        self._declared: dict[tuple[str | None, str], _Tool] = {}
        self._hosted: list[str] = []
        self._flat_names: dict[tuple[str | None, str], str] = {}
        self._origins: dict[str, Origin] = {}

    def declare(self, tools: list[JsonObject], where: str) -> None:
        for index, given in enumerate(tools):
            at = f"{where}[{index}]"
            if given.get("type") != "namespace":
                self._declare(given, None, at)
                continue
            namespace = read(given, _Namespace, at)
            for position, member in enumerate(namespace.tools):
                tool = self._declare(member, namespace.name, f"{at}.tools[{position}]")
                if tool and position == 0:  # said once, not for each of what may be hundreds of tools
                    tool.description = _paragraphs(namespace.description, tool.description)

    def settle(self, given: str | Choice | None, repairs: list[str]) -> tuple[list[JsonObject], ToolChoice]:
        """Called once, after all are declared. Returns the functions and the choice among them."""
        skip_hosted(self._hosted, len(self._declared), repairs)
        self._name_all()
        functions = [_function(self._flat_names[key], tool) for key, tool in self._declared.items()]
        choice: ToolChoice
        if not isinstance(given, Choice):
            choice = given
        elif given.type == "allowed_tools":
            functions, choice = only_allowed(functions, set(map(self._referred, given.tools))), given.mode
        elif given.type in ("function", "custom"):
            choice = named_choice(self._referred(given))
        else:
            return functions, settle_choice(named_choice(given.type), (), [given.type])
        return functions, settle_choice(choice, {tool["function"]["name"] for tool in functions}, ())

    def flat_name(self, name: str, namespace: str | None) -> str:
        return self._flat_names.get((namespace or None, name)) or _joined(name, namespace)

    def origin(self, flat_name: str) -> Origin:
        return self._origins.get(flat_name) or Origin(flat_name, None, False)

    def _declare(self, given: JsonObject, namespace: str | None, where: str) -> _Tool | None:
        kind = read(given.get("type"), str, f"{where}.type")
        if kind not in ("function", "custom"):
            self._hosted.append(kind)
            return None
        tool = read(given, _Tool, where)
        self._declared[namespace, tool.name] = tool
        return tool

    def _name_all(self) -> None:
        # Plain tools go first, so that they keep their names.
        for (namespace, name), tool in sorted(self._declared.items(), key=lambda entry: bool(entry[0][0])):
            flat_name = _joined(name, namespace)
            while flat_name in self._origins:
                flat_name += "_2"
            self._flat_names[namespace, name] = flat_name
            self._origins[flat_name] = Origin(name, namespace, tool.type == "custom")

    def _referred(self, reference: _Reference) -> str:
        if reference.name is None and reference.type in ("function", "custom"):
            raise missing("name", where="tool_choice")
        return self.flat_name(reference.name or reference.type, reference.namespace)


def custom_input(arguments: str) -> str:
    """A custom call's free text. If the model ignored the schema, all that it wrote."""
    parsed = parse_object(arguments) or {}
    text = parsed.get(CUSTOM_INPUT, next(iter(parsed.values())) if len(parsed) == 1 else None)
    return text if isinstance(text, str) else arguments


def _function(flat_name: str, tool: _Tool) -> JsonObject:
    if tool.type == "function":
        return function_tool(flat_name, tool.description, tool.parameters, tool.strict)
    about = "The tool's whole input, as free text."
    if tool.format and tool.format.definition:
        about += f" It must match this {tool.format.syntax or 'formal'} grammar:\n{tool.format.definition}"
    properties = {CUSTOM_INPUT: {"type": "string", "description": about}}
    schema = {"type": "object", "properties": properties, "required": [CUSTOM_INPUT]}
    return function_tool(flat_name, tool.description, schema, None)


def _joined(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _paragraphs(*texts: str | None) -> str | None:
    return "\n\n".join(text for text in texts if text) or None
