"""The input items of the Responses API, as chat messages."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from msgspec import Struct

from warmroute.api.openai.compaction import TRIGGER, Instruction, restore_summary
from warmroute.api.openai.responses_client_tools import CLIENT_TOOLS, shell_output_text
from warmroute.api.openai.responses_history import UnresolvedItemError, owner_of
from warmroute.api.openai.responses_tools import CUSTOM_INPUT, SEARCH, ToolTable
from warmroute.api.shapes import FEW_PARTS, invalid, missing, read, read_each, within
from warmroute.api.transcript import (
    Part,
    StandaloneText,
    Transcript,
    decode_file,
    image_part,
    json_text,
    left_out,
    tool_announcement,
)
from warmroute.errors import RequestError
from warmroute.repairs import named
from warmroute.request import JsonObject

_PART_TYPES = (
    "input_text",
    "output_text",
    "text",
    "refusal",
    "encrypted_content",
    "input_image",
    "input_file",
    "input_audio",
)


class _Part(Struct, gc=False):
    type: str
    text: str | None = None
    refusal: str | None = None
    encrypted_content: str | None = None
    image_url: str | None = None
    detail: str | None = None
    filename: str | None = None
    file_data: str | None = None


class Item(Struct, gc=False):
    """Has the fields of every type of item, since a tagged union would refuse types that are added later."""

    type: str | None = None
    id: Any = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | Annotated[list[_Part], FEW_PARTS] | None = None
    summary: str | Annotated[list[_Part], FEW_PARTS] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = ""
    input: Any = ""
    output: Any = None
    tools: Any = None
    action: Any = None
    operation: Any = None
    status: Any = None
    reasoning: Any = None
    text: Any = None
    current_time: Any = None


class _Effort(Struct):
    effort: str | None = None


class ItemReader:
    def __init__(self, transcript: Transcript, table: ToolTable, repairs: list[str]) -> None:
        self._transcript = transcript
        self._table = table
        self._repairs = repairs
        self._call_ids: dict[str, str] = {}  # by item id, which a local shell's result may name instead
        self.instructions: dict[Instruction, None] = {}  # the system and developer messages, in order
        self.restored: list[Instruction] = []  # the instructions that came out of a compaction item
        self.latest_effort: str | None = None  # a `configuration_update` item may change these two
        self.latest_text: Any = None
        self.wants_compaction = False  # the last item asks for compaction

    def add(self, items: Iterable[Item]) -> None:
        for index, item in enumerate(items):
            if self.wants_compaction:
                raise invalid(f"input[{index}]", f"No item may follow a `{TRIGGER}`.")
            try:
                self._add(item)
            except UnresolvedItemError:
                raise
            except RequestError as error:
                raise within(f"input[{index}]", error) from None

    def _add(self, item: Item) -> None:
        match item.type or ("item_reference" if item.id and not item.role else "message"):
            case "message":
                self._add_message(item)
            case "agent_message":  # from one of Codex's agents to another: a task, or its answer
                self._transcript.add_message("user", self._parts(item.content or "", "content"))
            case "function_call" | "custom_tool_call":
                if item.call_id is None or item.name is None:
                    raise missing("call_id", "name")
                arguments = item.arguments if item.type == "function_call" else {CUSTOM_INPUT: item.input}
                self._transcript.add_call(
                    item.call_id, self._table.flat_name(item.name, item.namespace), arguments
                )
            case "function_call_output" | "custom_tool_call_output":
                self._transcript.add_result(item.call_id or "", self._output_parts(item.output))
            case "reasoning":
                shown = item.content or item.summary or ""
                text = shown if isinstance(shown, str) else "\n\n".join(part.text or "" for part in shown)
                if not (shown or item.encrypted_content) and owner_of(item.id):
                    raise _unresolved()
                self._transcript.add_reasoning(item.encrypted_content, text, self._repairs)
            case "item_reference":
                raise _unresolved() if isinstance(item.id, str) else missing("id")
            case "shell_call" | "local_shell_call" | "apply_patch_call":
                self._add_client_call(item, str(item.type).removesuffix("_call"))
            case "shell_call_output" | "local_shell_call_output" | "apply_patch_call_output":
                call_id = item.call_id or self._call_ids.get(str(item.id), str(item.id))
                self._transcript.add_result(call_id, self._client_result(item))
            case "computer_call" | "computer_call_output":
                raise invalid("type", f"`{item.type}` is not supported: declare the tool as a function.")
            case "compaction" | "compaction_summary":
                self._add_summary(item)
            case "compaction_trigger":
                self.wants_compaction = True
            case "configuration_update":
                self._update(item)
            case "current_time_reminder":
                self._transcript.add_message("system", [f"The time is now {item.current_time}."])
            case "additional_tools":
                self._table.declare(read(item.tools, list[JsonObject], "tools"), "tools")
            case "tool_search_call" if item.call_id:
                self._transcript.add_call(item.call_id, self._table.flat_name(SEARCH, None), item.arguments)
            case "tool_search_output" if item.call_id:
                found = self._table.load(read(item.tools, list[JsonObject], "tools"), "tools")
                text = "\n".join(map(tool_announcement, found)) or "No tool was found."
                self._transcript.add_result(item.call_id, [text])
            case _ if item.role and item.content:
                raise invalid("type", "Expected `message` for an item that has `role` and `content`.")
            case unknown:
                self._repairs.append(named("unknown_item", unknown))

    def _add_message(self, item: Item) -> None:
        if item.role is None or item.content is None:
            raise missing("role", "content")
        parts = self._parts(item.content, "content")
        if item.role in ("system", "developer"):
            texts = tuple(str(part) for part in parts if isinstance(part, str))
            self.instructions[Instruction(item.role, texts)] = None
        if item.role != "assistant":
            self._transcript.add_message(item.role, parts)
            return
        for part in parts:
            if isinstance(part, str):
                self._transcript.add_text(f"{part}\n" if isinstance(part, StandaloneText) else part)
            else:
                self._repairs.append(named("unknown_block", "input_image"))

    def _add_client_call(self, item: Item, tool_type: str) -> None:
        tool, call_id = CLIENT_TOOLS[tool_type], item.call_id or item.id
        if not isinstance(call_id, str):
            raise missing("call_id")
        self._call_ids[str(item.id)] = call_id
        arguments = tool.arguments(getattr(item, tool.payload_field))
        self._transcript.add_call(call_id, self._table.client_tool_name(tool_type), arguments)

    def _client_result(self, item: Item) -> list[Part]:
        if item.type == "shell_call_output" and isinstance(item.output, list):
            return [shell_output_text(item.output)]
        parts = self._output_parts(item.output)
        if item.status == "failed":  # chat has no such flag, so the text must say it
            return [StandaloneText("Error: the call failed."), *filter(None, parts)]
        return parts if any(parts) or item.type != "apply_patch_call_output" else ["Done."]

    def _add_summary(self, item: Item) -> None:
        summary = restore_summary(item.encrypted_content)
        for instruction in summary.instructions:
            if instruction not in self.instructions:
                self.instructions[instruction] = None
                self.restored.append(instruction)
                self._transcript.add_message(instruction.role, [*instruction.texts])
        self._transcript.add_message("user", [summary.as_message])

    def _update(self, item: Item) -> None:
        self.latest_effort = read(item.reasoning or {}, _Effort, "reasoning").effort or self.latest_effort
        self.latest_text = item.text or self.latest_text
        if notes := self._table.update(item.tools or {}):
            self._transcript.add_message("system", ["\n".join(notes)])

    def _output_parts(self, output: Any) -> list[Part]:
        if isinstance(output, str):
            return [output]
        if isinstance(output, list) and _are_parts(output):
            return self._parts(read_each(output, _Part, "output"), "output")
        return [] if output is None else [json_text(output)]

    def _parts(self, content: str | Iterable[_Part], where: str) -> list[Part]:
        if isinstance(content, str):
            return [content]
        parts: list[Part] = []
        for position, part in enumerate(content):
            if (text := part.refusal if part.text is None else part.text) is not None:
                parts.append(text)
            elif part.type in ("input_text", "output_text", "text"):
                raise missing("text", where=f"{where}[{position}]")
            # Codex expects OpenAI to encrypt it; from us it is plain text.
            elif part.encrypted_content is not None:
                parts.append(part.encrypted_content)
            elif part.type == "input_image" and part.image_url:
                parts.append(image_part(part.image_url, part.detail))
            elif part.type in ("input_image", "input_file", "input_audio"):
                parts += self._file_parts(part)
            else:
                self._repairs.append(named("unknown_block", part.type))
        return parts

    def _file_parts(self, part: _Part) -> list[Part]:
        text = decode_file(part.file_data or "", part.filename)
        heading = [StandaloneText(part.filename)] if part.filename else []
        return [*heading, left_out("A file", self._repairs) if text is None else StandaloneText(text)]


def _unresolved() -> RequestError:
    message = "Only a running router can look up a stored item, or a `previous_response_id`."
    return UnresolvedItemError(message, param="input")


def _are_parts(output: list[Any]) -> bool:
    """Tells content parts from a tool's own JSON list, whose objects may have a key `type` too."""
    types = [part.get("type") if isinstance(part, dict) else None for part in output]
    return all(types) and (not types or any(kind in _PART_TYPES for kind in types))
