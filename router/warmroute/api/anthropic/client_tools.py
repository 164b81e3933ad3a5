"""Anthropic's built-in tools that the client runs. Claude knows their schemas; other models must be told."""

from warmroute.api.shapes import invalid
from warmroute.api.tools import Definition, field
from warmroute.request import JsonObject

# Built-in tools for which we have no schema.
_UNDEFINED = ("computer_", "browser_")
_EDITORS_WITH_UNDO = ("text_editor_20241022", "text_editor_20250124")
_EDITORS_THAT_INSERT_NEW_STR = (*_EDITORS_WITH_UNDO, "text_editor_20250429")

_FILE_FIELDS: JsonObject = {
    "path": field("string", "The file, or for view also a directory."),
    "view_range": field(
        "array",
        "For view: the first and last line, from 1. A last line of -1 means the end.",
        items={"type": "integer"},
    ),
    "file_text": field("string", "For create: the whole text of the file."),
    "old_str": field("string", "For str_replace: the exact text to replace. It must occur once."),
    "new_str": field("string", "For str_replace: the text to put in its place."),
    "insert_line": field("integer", "For insert: the line to insert after. 0 is the start of the file."),
    "insert_text": field("string", "For insert: the text to insert."),
}
_BASH = Definition(
    "bash",
    "Runs a command in a bash session, which keeps its directory and variables between calls.",
    {
        "command": field("string", "The command. It is required, unless restart is true."),
        "restart": field("boolean", "True starts a new session."),
    },
    required=(),
)
_MEMORY = Definition(
    "memory",
    "Keeps notes as files under /memories, which outlast this conversation. "
    "View that directory before you start a task, and record there what you will need later.",
    {
        "command": field(
            "string", "What to do.", enum=["view", "create", "str_replace", "insert", "delete", "rename"]
        ),
        **_FILE_FIELDS,
        "old_path": field("string", "For rename, in place of path: what to move."),
        "new_path": field("string", "For rename: where to move it."),
    },
    required=("command",),
)
_WAIT = Definition(
    "wait",
    "Waits until a tool call that is still running has a result.",
    {"timeout_seconds": field("integer", "The longest time to wait.")},
    required=(),
)
_BY_FAMILY = {"bash": _BASH, "memory": _MEMORY, "wait": _WAIT}


def is_run_by_client(tool_type: str) -> bool:
    return tool_type.startswith(_UNDEFINED) or _family(tool_type) in (*_BY_FAMILY, "text_editor")


def definition_of(tool_type: str, where: str) -> Definition:
    if tool_type.startswith(_UNDEFINED):
        cause = f"The tool {tool_type[:80]!r:.80} is not supported: declare it with its `input_schema`."
        raise invalid(where, cause)
    return _BY_FAMILY.get(_family(tool_type)) or _editor(tool_type)


def _family(tool_type: str) -> str:
    """The type without its date: `bash` for `bash_20250124`."""
    return tool_type.rpartition("_")[0]


def _editor(tool_type: str) -> Definition:
    has_undo = tool_type in _EDITORS_WITH_UNDO
    commands = ["view", "create", "str_replace", "insert", *(["undo_edit"] if has_undo else [])]
    fields = {"command": field("string", "What to do.", enum=commands), **_FILE_FIELDS}
    if tool_type in _EDITORS_THAT_INSERT_NEW_STR:
        del fields["insert_text"]
        fields["new_str"] = field("string", "For str_replace and insert: the new text.")
    name = "str_replace_editor" if has_undo else "str_replace_based_edit_tool"
    return Definition(name, "Views, creates and edits text files.", fields, required=("command", "path"))
