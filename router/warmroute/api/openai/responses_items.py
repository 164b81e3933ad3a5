"""The input items of the Responses API, as chat messages."""

from typing import Any, Literal

from msgspec import Struct

from warmroute.api.openai.responses_tools import CUSTOM_INPUT, SEARCH, ToolTable
from warmroute.api.sealed import restore_reasoning
from warmroute.api.shapes import invalid, missing, read, within
from warmroute.api.transcript import (
    Part,
    Transcript,
    decode_document,
    image_part,
    json_text,
    left_out,
    tool_announcement,
)
from warmroute.errors import RequestError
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
    filename: str | None = None
    file_data: str | None = None


class Item(Struct, gc=False):
    """The fields of every type of item at once: a tagged union would refuse next year's types."""

    type: str | None = None
    id: Any = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[_Part] | None = None
    summary: str | list[_Part] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = ""
    input: Any = ""
    output: Any = None
    tools: Any = None


class ItemReader:
    def __init__(self, transcript: Transcript, table: ToolTable, repairs: list[str]) -> None:
        self._transcript = transcript
        self._table = table
        self._repairs = repairs

    def add(self, items: list[Item]) -> None:
        for index, item in enumerate(items):
            try:
                self._add(item)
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
                self._transcript.add_reasoning(restore_reasoning(item.encrypted_content, text, self._repairs))
            case "item_reference":
                raise invalid("", "References are not supported: send the item, or `previous_response_id`.")
            case "additional_tools":
                self._table.declare(read(item.tools, list[JsonObject], "tools"), "tools")
            case "tool_search_call" if item.call_id:
                self._transcript.add_call(item.call_id, self._table.flat_name(SEARCH, None), item.arguments)
            case "tool_search_output" if item.call_id:
                found = self._table.load(read(item.tools, list[JsonObject], "tools"), "tools")
                text = "\n".join(map(tool_announcement, found)) or "No tool was found."
                self._transcript.add_result(item.call_id, [text])
            case _:
                self._repairs.append("unknown_item")

    def _add_message(self, item: Item) -> None:
        if item.role is None or item.content is None:
            raise missing("role", "content")
        parts = self._parts(item.content, "content")
        if item.role != "assistant":
            self._transcript.add_message(item.role, parts)
            return
        for part in parts:
            if isinstance(part, str):
                self._transcript.add_text(part)
            else:
                self._repairs.append("unknown_block")

    def _output_parts(self, output: Any) -> list[Part]:
        if isinstance(output, str):
            return [output]
        if isinstance(output, list) and _are_parts(output):
            return self._parts(read(output, list[_Part], "output"), "output")
        return [] if output is None else [json_text(output)]

    def _parts(self, content: str | list[_Part], where: str) -> list[Part]:
        if isinstance(content, str):
            return [content]
        parts: list[Part] = []
        for position, part in enumerate(content):
            if (text := part.refusal if part.text is None else part.text) is not None:
                parts.append(text)
            elif part.type in ("input_text", "output_text", "text"):
                raise missing("text", where=f"{where}[{position}]")
            elif part.encrypted_content is not None:  # a call's argument, which only OpenAI would encrypt
                parts.append(part.encrypted_content)
            elif part.type == "input_image" and part.image_url:
                parts.append(image_part(part.image_url))
            elif part.type in ("input_image", "input_file", "input_audio"):
                parts += self._file_parts(part)
            else:
                self._repairs.append("unknown_block")
        return parts

    def _file_parts(self, part: _Part) -> list[Part]:
        header, _, data = (part.file_data or "").partition(";base64,")
        text = decode_document(header.removeprefix("data:"), data)
        heading = [part.filename] if part.filename else []
        return [*heading, left_out("A file", self._repairs) if text is None else text]


def _are_parts(output: list[Any]) -> bool:
    """A tool's own JSON may have a key named `type` too."""
    types = [part.get("type") if isinstance(part, dict) else None for part in output]
    return all(types) and (not types or any(kind in _PART_TYPES for kind in types))
