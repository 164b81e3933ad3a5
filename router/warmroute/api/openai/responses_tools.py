"""Converts the tools of the Responses API to plain functions for the model, and maps their names back."""

from collections import defaultdict
from typing import Literal, NamedTuple

from msgspec import Struct

from warmroute.api.openai.responses_client_tools import CLIENT_TOOLS, description_of
from warmroute.api.shapes import MAX_TOOLS, Name, field_names, invalid, missing, read
from warmroute.api.tool_calls import parse_object
from warmroute.api.tools import (
    ToolChoice,
    function_tool,
    named_choice,
    resolve_allowed,
    resolve_choice,
    skip_hosted,
)
from warmroute.api.transcript import tool_announcement
from warmroute.api.unread_fields import name_unread
from warmroute.pacing import pace
from warmroute.repairs import named
from warmroute.request import JsonObject

CUSTOM_INPUT = "input"  # a custom tool takes free text, which the model writes as this one argument

SEARCH = "tool_search"  # the type, and for the model the name, of a tool that finds further tools

_MAX_REFERRED = 100_000
_BUILT_IN = ""  # the namespace of built-in tools, whose names may clash with the client's own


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
    allowed_callers: list[str] | None = None


class _Namespace(Struct):
    name: Name
    tools: list[JsonObject]
    description: str | None = None


class _Reference(Struct):
    type: str
    name: str | None = None
    namespace: str | None = None


class Choice(_Reference):
    mode: Literal["auto", "none", "required"] = "auto"
    tools: list[_Reference] = []


# A deferred tool is listed at once, since the search that would find it is a hosted tool.
_TOOL_FIELDS = field_names(_Tool) | {"defer_loading"}


class _Entry(Struct):
    definition: JsonObject | None = None
    reference: _Reference | None = None


class _Update(Struct):
    add: list[_Entry] | None = None
    remove: list[_Reference] | None = None
    replace: list[_Entry] | None = None


class Origin(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None
    type: str  # function, custom, tool_search, or one of CLIENT_TOOLS


class ToolTable:
    """Gives each tool a unique flat name, and remembers its origin: `namespace__name` cannot be split."""

    def __init__(self, repairs: list[str]) -> None:
        self._repairs = repairs
        self._hosted: list[str] = []
        self._has_tool_for_code = False  # one that the client forbids the model to call directly
        self._flat_names: dict[tuple[str | None, str], str] = {}
        self._origins: dict[str, Origin] = {}
        self._listed: dict[str, JsonObject] = {}
        self._callable: dict[str, None] = {}  # all but those that an update has removed
        self._members_of: defaultdict[str | None, list[str]] = defaultdict(list)  # by namespace
        self._read_count = self._referred_count = 0
        self.loaded: dict[str, JsonObject] = {}
        self.allowed: list[str] | None = None  # set by `resolve`, if the reply may call only these

    def declare(self, tools: list[JsonObject], where: str) -> None:
        """Adds tools to the list at the start of the prompt."""
        self._listed.update(self._functions(tools, where))

    def load(self, tools: list[JsonObject], where: str) -> list[JsonObject]:
        """Adds tools that a search found. Returns them, for the caller to define in the search's result."""
        functions = self._functions(tools, where)
        self.loaded.update((name, tool) for name, tool in functions.items() if name not in self._listed)
        return list(functions.values())

    def update(self, given: object) -> list[str]:
        """Changes which tools may be called, but not the prompt's tool list. Returns notes for the model."""
        change, notes = read(given, _Update, "tools"), []
        if change.replace is not None:
            notes.append("No earlier tool can be called any more, unless it is named again here.")
            self._callable = {}
        for name in self._all_referred(change.remove or []):
            self._callable.pop(name, None)
            notes.append(f"The tool {name} was removed.")
        entries = [*(change.replace or ()), *(change.add or ())]
        for name in self._all_referred([entry.reference for entry in entries if entry.reference]):
            self._callable[name] = None
            notes.append(f"The tool {name} can now be called.")
        defined = self.load([entry.definition for entry in entries if entry.definition], "tools")
        return [*notes, *map(tool_announcement, defined)]

    def resolve(self, given: str | Choice | None) -> tuple[list[JsonObject], ToolChoice]:
        """Returns the prompt's tool list and `tool_choice`. Called once, after all tools are known."""
        skip_hosted(self._hosted, len(self._origins), self._repairs)
        listed, usable = list(self._listed.values()), set(self._callable)
        choice: ToolChoice
        if not isinstance(given, Choice):
            choice = given
            if len(usable) < len(self._origins) or self._has_tool_for_code:
                choice, self.allowed = resolve_allowed(given or "auto", usable, self._origins)
        elif given.type == "allowed_tools":
            chosen = usable.intersection(self._all_referred(given.tools))
            choice, self.allowed = resolve_allowed(given.mode, chosen, self._origins)
        else:
            choice = named_choice(self._referred(given))
        return listed, resolve_choice(choice, usable, self._hosted)

    def flat_name(self, name: str, namespace: str | None) -> str:
        return self._flat_names.get((namespace or None, name)) or _joined(name, namespace)

    def client_tool_name(self, tool_type: str) -> str:
        return self._flat_names.get((_BUILT_IN, tool_type), tool_type)

    def origin(self, flat_name: str) -> Origin:
        return self._origins.get(flat_name) or Origin(flat_name, None, "function")

    def _functions(self, tools: list[JsonObject], where: str) -> dict[str, JsonObject]:
        found = [
            member
            for index, given in enumerate(tools)
            for member in self._members(given, f"{where}[{index}]")
        ]
        for namespace, tool in sorted(found, key=lambda member: member[0] is not None):  # plain names first
            self._name(namespace, tool)
        by_name = {self._flat_names[namespace, tool.name]: tool for namespace, tool in found}
        self._callable.update(dict.fromkeys(by_name))
        return {flat_name: _function(flat_name, tool) for flat_name, tool in by_name.items()}

    def _members(self, given: JsonObject, where: str) -> list[tuple[str | None, _Tool]]:
        if given.get("type") != "namespace":
            tool = self._read(given, where)
            return [(_BUILT_IN if tool.type in CLIENT_TOOLS else None, tool)] if tool else []
        namespace = read(given, _Namespace, where)
        tools = (self._read(tool, f"{where}.tools[{index}]") for index, tool in enumerate(namespace.tools))
        members = list(filter(None, tools))
        if members:  # the namespace's description goes on its first tool only, as there may be hundreds
            members[0].description = _paragraphs(namespace.description, members[0].description)
        return [(namespace.name, tool) for tool in members]

    def _read(self, given: JsonObject, where: str) -> _Tool | None:
        pace()
        self._read_count += 1
        if self._read_count > MAX_TOOLS:
            raise invalid(where, f"The request defines more than {MAX_TOOLS} tools.")
        kind = read(given.get("type"), str, f"{where}.type")
        if kind == SEARCH and given.get("execution") == "client":
            return read({**given, "name": SEARCH}, _Tool, where)
        if kind in ("function", "custom"):
            tool = read(given, _Tool, where)
            if tool.allowed_callers and "direct" not in tool.allowed_callers:  # only hosted code may call it
                self._hosted.append(tool.name)
                self._has_tool_for_code = True
                return None
            if tool.format and tool.format.definition:  # the model is shown the grammar, and may break it
                self._repairs.append(named("skipped_grammar", tool.name))
            name_unread(given, _TOOL_FIELDS, "tools", self._repairs)
            return tool
        if kind in CLIENT_TOOLS and (description := description_of(given, where)):
            return _Tool(kind, kind, description, CLIENT_TOOLS[kind].definition.schema)
        if kind == "namespace":
            raise invalid(where, "A namespace cannot hold another namespace.")
        if kind.startswith("computer"):
            raise invalid(where, f"The tool {kind[:80]!r:.80} is not supported: declare it as a function.")
        self._hosted.append(kind)
        return None

    def _name(self, namespace: str | None, tool: _Tool) -> None:
        if (namespace, tool.name) in self._flat_names:
            return
        flat_name = _joined(tool.name, namespace)
        while flat_name in self._origins:
            flat_name += f"_{len(self._origins)}"
        self._flat_names[namespace, tool.name] = flat_name
        self._origins[flat_name] = Origin(tool.name, namespace, tool.type)
        self._members_of[namespace].append(flat_name)

    def _all_referred(self, references: list[_Reference]) -> list[str]:
        """The flat names of the tools referred to. Limited, since a namespace can stand for thousands."""
        names: list[str] = []
        for reference in references:
            is_group = reference.type == "namespace"
            names += self._members_of[reference.name] if is_group else [self._referred(reference)]
            if self._referred_count + len(names) > _MAX_REFERRED:
                raise invalid("tools", f"The request refers to tools more than {_MAX_REFERRED} times.")
        self._referred_count += len(names)
        return [name for name in names if name in self._origins]

    def _referred(self, reference: _Reference) -> str:
        if reference.name is None and reference.type in ("function", "custom"):
            raise missing("name", where="tool_choice")
        if reference.type in CLIENT_TOOLS:
            return self.client_tool_name(reference.type)
        return self.flat_name(reference.name or reference.type, reference.namespace)


def custom_input(arguments: str) -> str:
    """Extracts a custom call's free text. If the model ignored the schema, returns all that it wrote."""
    parsed = parse_object(arguments) or {}
    text = parsed.get(CUSTOM_INPUT, next(iter(parsed.values())) if len(parsed) == 1 else None)
    return text if isinstance(text, str) else arguments


def _function(flat_name: str, tool: _Tool) -> JsonObject:
    if tool.type != "custom":
        return function_tool(flat_name, tool.description, tool.parameters, tool.strict)
    about = "The tool's whole input, as free text."
    if tool.format and tool.format.definition:
        about += f" It must match this {tool.format.syntax or 'formal'} grammar:\n{tool.format.definition}"
    properties = {CUSTOM_INPUT: {"type": "string", "description": about}}
    schema = {"type": "object", "properties": properties, "required": [CUSTOM_INPUT]}
    return function_tool(flat_name, tool.description, schema, None)


def _joined(name: str, namespace: str | None) -> str:
    if not namespace or namespace == "functions":  # the default namespace, which prompts do not mention
        return name
    return f"{namespace.removesuffix('__')}__{name}"


def _paragraphs(*texts: str | None) -> str | None:
    return "\n\n".join(text for text in texts if text) or None
