"""Anthropic's messages and content blocks, as chat messages."""

from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct

from warmroute.api.sealed import restore_reasoning
from warmroute.api.shapes import Typed, invalid, read
from warmroute.api.transcript import Part, Transcript, decode_document, image_part, json_text, left_out
from warmroute.request import JsonObject

Content = str | list[JsonObject]


class Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: Content


class _Text(Struct):
    text: str


class _Thinking(Struct):
    thinking: str | None = None
    signature: str | None = None
    data: str | None = None  # of redacted thinking


class _ToolUse(Struct):
    id: str
    name: str
    input: Any = {}  # the renderer mends what is not an object


class _ToolResult(Struct):
    tool_use_id: str
    content: Content | None = None
    is_error: bool | None = None
    status: str | None = None


class _Source(Struct):
    type: str
    media_type: str = ""
    data: str | None = None
    url: str | None = None
    content: Content | None = None


class _Media(Struct):
    source: _Source
    title: str | None = None
    context: str | None = None


class _SearchResult(Struct):
    source: str
    title: str
    content: list[_Text]


class _ToolReference(Struct):
    tool_name: str


class ContentReader:
    def __init__(self, deferred_tools: Mapping[str, JsonObject], repairs: list[str]) -> None:
        self._deferred_tools = deferred_tools
        self._repairs = repairs
        self._transcript = Transcript()
        self.loaded_tools: dict[str, JsonObject] = {}  # the deferred tools that a block has defined

    def read(self, system: Content | None, messages: list[Message]) -> list[JsonObject]:
        if system:
            self._transcript.add_message("system", self._parts(system, "system"))
        for index, message in enumerate(messages):
            where = f"messages[{index}].content"
            if message.role == "assistant":
                self._add_assistant(message.content, where)
            else:
                self._add_input(message.role, message.content, where)
        return self._transcript.messages()

    def _add_assistant(self, content: Content, where: str) -> None:
        if isinstance(content, str):
            self._transcript.add_text(content)
            return
        for position, block in enumerate(content):
            at = f"{where}[{position}]"
            match block.get("type"):
                case "text":
                    self._transcript.add_text(read(block, _Text, at).text)
                case "tool_use":
                    use = read(block, _ToolUse, at)
                    self._transcript.add_call(use.id, use.name, use.input)
                case "thinking" | "redacted_thinking":
                    thinking = read(block, _Thinking, at)
                    sealed, visible = thinking.signature or thinking.data, thinking.thinking or ""
                    self._transcript.add_reasoning(restore_reasoning(sealed, visible, self._repairs))
                case "tool_result":
                    raise invalid(at, "A `tool_result` block belongs in a user message.")
                case _:  # a hosted tool's call or result, from a turn that another server answered
                    read(block, Typed, at)
                    self._repairs.append("unknown_block")

    def _add_input(self, role: str, content: Content, where: str) -> None:
        if isinstance(content, str):
            self._transcript.add_message(role, [content])
            return
        parts: list[Part] = []
        for position, block in enumerate(content):
            if block.get("type") == "tool_result":  # results must follow their calls directly
                self._add_result(block, f"{where}[{position}]")
            else:
                parts += self._block_parts(block, f"{where}[{position}]")
        if parts or not content:
            self._transcript.add_message(role, parts)

    def _add_result(self, block: JsonObject, where: str) -> None:
        result = read(block, _ToolResult, where)
        parts = self._parts(result.content or "", where + ".content")
        if result.is_error or result.status == "failed":  # chat has no such flag, so the text must say it
            first = parts.pop(0) if parts and isinstance(parts[0], str) else ""
            parts.insert(0, first if "error" in str(first)[:20].lower() else f"Error: {first}")
        self._transcript.add_result(result.tool_use_id, parts)

    def _parts(self, content: Content, where: str) -> list[Part]:
        if isinstance(content, str):
            return [content]
        parts: list[Part] = []
        for position, block in enumerate(content):
            parts += self._block_parts(block, f"{where}[{position}]")
        return parts

    def _block_parts(self, block: JsonObject, where: str) -> list[Part]:
        match block.get("type"):
            case "text":
                return [read(block, _Text, where).text]
            case "image":
                return [self._image(read(block, _Media, where).source, where)]
            case "document":
                return self._document(read(block, _Media, where), where)
            case "search_result":
                found = read(block, _SearchResult, where)
                return [found.title, found.source, *(text.text for text in found.content)]
            case "tool_reference":
                return [self._tool_definition(read(block, _ToolReference, where).tool_name)]
            case "browser_state":
                return [json_text({name: block[name] for name in ("tabs", "state_changes") if name in block})]
            case "tool_use":
                raise invalid(where, "A `tool_use` block belongs in an assistant message.")
        read(block, Typed, where)
        self._repairs.append("unknown_block")
        return []

    def _image(self, source: _Source, where: str) -> Part:
        if source.type == "base64" and source.data and source.media_type:
            return image_part(f"data:{source.media_type};base64,{source.data}")
        if source.type == "url" and source.url:
            return image_part(source.url)
        if source.type in ("base64", "url"):
            raise invalid(where + ".source", "An image needs `media_type` and `data`, or `url`.")
        return left_out("An uploaded image", "unreadable_file", self._repairs)

    def _document(self, document: _Media, where: str) -> list[Part]:
        source = document.source
        heading: list[Part] = [text for text in (document.title, document.context) if text]
        if source.type == "content":
            return heading + self._parts(source.content or "", where + ".source.content")
        text = source.data if source.type == "text" else decode_document(source.media_type, source.data or "")
        return [*heading, left_out("A document", "unreadable_file", self._repairs) if text is None else text]

    def _tool_definition(self, name: str) -> str:
        """A loaded tool is defined where it was found: at the head it would void the whole cache."""
        tool = self._deferred_tools.get(name)
        if tool is None or name in self.loaded_tools:
            return f"The tool {name} can now be called."
        self.loaded_tools[name] = tool
        return f"This tool can now be called: {json_text(tool['function'])}"
