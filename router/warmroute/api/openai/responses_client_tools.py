"""OpenAI's built-in tools that the client runs. The model sees functions, and the client typed items."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from warmroute.api.shapes import read
from warmroute.api.tool_calls import parse_object
from warmroute.api.tools import Definition, field
from warmroute.errors import Fault, RequestError
from warmroute.request import JsonObject


class _Commands(Struct):
    commands: list[str]
    timeout_ms: int | None = None
    max_output_length: int | None = None


class _Exec(Struct):
    command: list[str]
    working_directory: str | None = None
    timeout_ms: int | None = None
    env: dict[str, str] | None = None
    user: str | None = None


class _Patch(Struct, omit_defaults=True):
    type: Literal["create_file", "update_file", "delete_file"]
    path: str
    diff: str | None = None


class _Outcome(Struct):
    type: str = "exit"
    exit_code: int | None = None


class _ShellOutput(Struct):
    stdout: str | None = None
    stderr: str | None = None
    outcome: _Outcome | None = None


class _Skill(Struct):
    name: str
    path: str
    description: str = ""


class _Environment(Struct):
    type: str = "local"
    skills: list[_Skill] | None = None


def _commands(arguments: JsonObject) -> JsonObject:
    commands = arguments.get("commands", arguments.get("command"))
    listed = [commands] if isinstance(commands, str) else commands
    return msgspec.structs.asdict(msgspec.convert(arguments | {"commands": listed}, _Commands, strict=False))


def _exec(arguments: JsonObject) -> JsonObject:
    if isinstance(line := arguments.get("command"), str):
        arguments = arguments | {"command": ["sh", "-c", line]}
    action = msgspec.convert(arguments, _Exec, strict=False)
    return {"type": "exec", **msgspec.structs.asdict(action), "env": action.env or {}}


def _patch(arguments: JsonObject) -> JsonObject:
    patch = msgspec.convert(arguments, _Patch)
    if patch.type == "delete_file":
        return {"type": patch.type, "path": patch.path}
    if patch.diff is None:
        raise msgspec.ValidationError("it has no diff")
    return msgspec.structs.asdict(patch)


class ClientTool(NamedTuple):
    definition: Definition
    id_prefix: str
    payload_field: str  # the field of the call's item that holds the arguments
    payload_of: Callable[[JsonObject], JsonObject]

    def payload(self, written: str) -> JsonObject:
        """Converts the model's arguments to the item's typed field. Raises if they do not fit it."""
        arguments = parse_object(written) or {}
        wrapped = arguments.get(self.payload_field)
        try:
            return self.payload_of(wrapped if isinstance(wrapped, dict) else arguments)
        except msgspec.ValidationError:
            message = f"The model called `{self.definition.name}` with arguments that do not fit that tool."
            raise RequestError(message, Fault.WORKER_FAILED) from None

    def arguments(self, payload: Any) -> JsonObject:
        """Reverses `payload` for a past call: keys in the schema's order, and without filled-in defaults."""
        given = read(payload, JsonObject, self.payload_field)
        ordered = dict.fromkeys(self.definition.fields) | given
        return {
            name: value
            for name, value in ordered.items()
            if value is not None and value != {} and (name, value) != ("type", "exec")
        }


_STRINGS = {"type": "string"}
_TIMEOUT = field("integer", "The longest time to wait, in milliseconds.")
_DIFF = (
    "For create_file: every line of the file, each after a +. For update_file: hunks that each start with a "
    "line @@, in which a kept line starts with a space, a removed line with - and an added line with +. "
    "Give about three kept lines around each change, and no line numbers or file headers."
)
CLIENT_TOOLS = {
    "shell": ClientTool(
        Definition(
            "shell",
            "Runs shell commands on the user's computer, and returns their output.",
            {
                "commands": field("array", "The command lines to run, in order.", items=_STRINGS),
                "timeout_ms": _TIMEOUT,
                "max_output_length": field("integer", "The most characters of output to return."),
            },
            required=("commands",),
        ),
        "sh_",
        "action",
        _commands,
    ),
    "local_shell": ClientTool(
        Definition(
            "local_shell",
            "Runs a program on the user's computer, and returns its output.",
            {
                "command": field("array", "The program and its arguments.", items=_STRINGS),
                "working_directory": field("string", "The directory to run it in."),
                "timeout_ms": _TIMEOUT,
                "env": field("object", "Environment variables to set.", additionalProperties=_STRINGS),
            },
            required=("command",),
        ),
        "lsh_",
        "action",
        _exec,
    ),
    "apply_patch": ClientTool(
        Definition(
            "apply_patch",
            "Creates, changes or deletes one file.",
            {
                "type": field("string", "What to do.", enum=["create_file", "update_file", "delete_file"]),
                "path": field("string", "The file."),
                "diff": field("string", _DIFF),
            },
            required=("type", "path"),
        ),
        "apc_",
        "operation",
        _patch,
    ),
}


def description_of(tool: JsonObject, where: str) -> str | None:
    """The tool's description, with its skills. None for a shell in a container, which is a hosted tool."""
    environment = read(tool.get("environment") or {}, _Environment, f"{where}.environment")
    if environment.type != "local":
        return None
    skills = [f"- {skill.name}, in {skill.path}: {skill.description}" for skill in environment.skills or ()]
    heading = ["Skills that you can use, after reading the SKILL.md in their folder:"] if skills else []
    return "\n".join([CLIENT_TOOLS[tool["type"]].definition.description, *heading, *skills])


def shell_output_text(output: Any) -> str:
    lines: list[str] = []
    for printed in read(output, list[_ShellOutput], "output"):
        lines += filter(None, [printed.stdout, printed.stderr and f"Standard error:\n{printed.stderr}"])
        if outcome := printed.outcome:
            lines.append("Timed out." if outcome.type == "timeout" else f"Exit code: {outcome.exit_code}")
    return "\n".join(lines)
