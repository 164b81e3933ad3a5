"""The input items of the Responses API, as chat messages."""

from typing import Any, Literal

from msgspec import Struct

from warmroute.api.responses_tools import CUSTOM_INPUT, ToolTable
from warmroute.api.sealed import restore_reasoning
from warmroute.api.shapes import Typed, invalid, read
from warmroute.api.transcript import Part, Transcript, decode_document, image_part, json_text, left_out
from warmroute.request import JsonObject


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    filename: str | None = None
    file_data: str | None = None


_Content = str | list[_Part]


class _Message(Struct):
    role: Literal["user", "assistant", "system", "developer"]
    content: _Content


class _Reasoning(Struct):
    summary: list[_Part] | None = None
    content: list[_Part] | None = None
    encrypted_content: str | None = None


class _Call(Struct):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: Any = ""  # the renderer mends whatever is here
    input: str = ""


class _Output(Struct):
    call_id: str | None = None
    output: Any = None


class _MoreTools(Struct):
    tools: list[JsonObject]


_TOOL_DECLARATIONS = ("additional_tools", "tool_search_output")


def declare_item_tools(items: list[JsonObject], table: ToolTable) -> None:
    for index, item in enumerate(items):
        if item.get("type") in _TOOL_DECLARATIONS:
            table.declare(read(item, _MoreTools, f"input[{index}]").tools, f"input[{index}].tools")


class ItemReader:
    def __init__(self, transcript: Transcript, table: ToolTable, repairs: list[str]) -> None:
        self._transcript = transcript
        self._table = table
        self._repairs = repairs

    def add(self, items: list[JsonObject]) -> None:
        for index, item in enumerate(items):
            self._add(item, f"input[{index}]")

    def _add(self, item: JsonObject, where: str) -> None:
        kind = item.get("type") or ("item_reference" if item.keys() == {"id"} else "message")
        match kind:
            case "message":
                self._add_message(read(item, _Message, where), where)
            case "function_call" | "custom_tool_call":
                call = read(item, _Call, where)
                arguments = call.arguments if kind == "function_call" else {CUSTOM_INPUT: call.input}
                self._transcript.add_call(
                    call.call_id, self._table.flat_name(call.name, call.namespace), arguments
                )
            case "function_call_output" | "custom_tool_call_output":
                result = read(item, _Output, where)
                self._transcript.add_result(result.call_id or "", self._output_parts(result.output, where))
            case "reasoning":
                self._add_reasoning(read(item, _Reasoning, where))
            case "item_reference":
                cause = "References are not supported: send the item itself, or `previous_response_id`."
                raise invalid(where, cause)
            case _ if kind not in _TOOL_DECLARATIONS:
                read(item, Typed, where)
                self._repairs.append("unknown_item")

    def _add_message(self, message: _Message, where: str) -> None:
        parts = self._parts(message.content, where + ".content")
        if message.role != "assistant":
            self._transcript.add_message(message.role, parts)
            return
        for part in parts:
            if isinstance(part, str):
                self._transcript.add_text(part)
            else:
                self._repairs.append("unknown_block")

    def _add_reasoning(self, reasoning: _Reasoning) -> None:
        visible = "\n\n".join(part.text or "" for part in reasoning.content or reasoning.summary or ())
        self._transcript.add_reasoning(restore_reasoning(reasoning.encrypted_content, visible, self._repairs))

    def _output_parts(self, output: Any, where: str) -> list[Part]:
        if isinstance(output, str):
            return [output]
        if isinstance(output, list) and all(isinstance(part, dict) and "type" in part for part in output):
            return self._parts(read(output, list[_Part], where + ".output"), where + ".output")
        return [] if output is None else [json_text(output)]

    def _parts(self, content: _Content, where: str) -> list[Part]:
        if isinstance(content, str):
            return [content]
        parts: list[Part] = []
        for position, part in enumerate(content):
            if (text := part.refusal if part.text is None else part.text) is not None:
                parts.append(text)
            elif part.type in ("input_text", "output_text", "text"):
                raise invalid(f"{where}[{position}]", "Object missing required field `text`")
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
        heading: list[Part] = [part.filename] if part.filename else []
        return [*heading, left_out("A file", "unreadable_file", self._repairs) if text is None else text]
