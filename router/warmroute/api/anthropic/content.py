"""Converts Anthropic's messages and content blocks to chat messages."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from msgspec import Struct

from warmroute.api.anthropic.tools import Tool, Toolbox
from warmroute.api.shapes import FEW_PARTS, invalid, missing, read, read_each, within
from warmroute.api.transcript import (
    Part,
    StandaloneText,
    Transcript,
    decode_document,
    image_part,
    json_text,
    left_out,
    with_cache_marker,
)
from warmroute.errors import RequestError
from warmroute.repairs import named
from warmroute.request import JsonObject

_CLAUDE_CODE_NOTES = ("<system-reminder>", "Tool loaded.")


class Block(Struct, gc=False):
    """Has the fields of every type of block, since a tagged union would refuse types that are added later."""

    type: str
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: Any = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: Any = None
    is_error: bool | None = None
    status: Any = None
    source: Any = None
    title: str | None = None
    context: str | None = None
    tool_name: str | None = None
    tool: Any = None
    citations: Any = None
    cache_control: Any = None
    tabs: Any = None
    state_changes: Any = None


class _Effort(Struct):
    effort: str | None = None


class Message(Struct, gc=False):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[Block], FEW_PARTS] | None = None
    output_config: _Effort | None = None
    clear_at: Any = None


class _ToolChange(Struct):
    type: str
    name: str | None = None
    definition: Tool | None = None


class _Source(Struct):
    type: str
    media_type: str = ""
    data: str | None = None
    url: str | None = None
    content: Any = None


def _are_notes_on_results(content: str | list[Block], parts: list[Part]) -> bool:
    """Whether the text beside tool results is only Claude Code's own notes, which then join the result.

    As a user message they would make templates drop the tool loop's reasoning, and so lose the cached prefix.
    """
    return (
        not isinstance(content, str)
        and any(block.type == "tool_result" for block in content)
        and all(isinstance(part, str) and part.startswith(_CLAUDE_CODE_NOTES) for part in parts)
    )


def _standalone(*parts: Part) -> list[Part]:
    return [StandaloneText(part) if isinstance(part, str) else part for part in parts]


def _is_unreadable_turn(message: Message) -> bool:
    """Whether to keep a message with no readable part. Dropped, it could make a reply look like a prefill."""
    blocks = message.content if isinstance(message.content, list) else []
    return message.role == "user" and not any(block.type == "tool_result" for block in blocks)


class ContentReader:
    def __init__(self, toolbox: Toolbox, repairs: list[str]) -> None:
        self._toolbox = toolbox
        self._repairs = repairs
        self._transcript = Transcript()
        self.latest_effort: str | None = None  # a system message may change the effort

    def read(self, system: Any, messages: Iterable[Message]) -> list[JsonObject]:
        if parts := self._parts(system, "system"):
            self._transcript.add_message("system", parts)
        for index, message in enumerate(messages):
            try:
                self._add_message(message)
            except RequestError as error:
                raise within(f"messages[{index}]", error) from None
        return self._transcript.messages()

    def _add_message(self, message: Message) -> None:
        is_assistant, content = message.role == "assistant", message.content
        if message.clear_at not in (None, "never"):
            self._repairs.append(named("skipped_field", "messages.clear_at"))
        if message.output_config:
            self.latest_effort = message.output_config.effort or self.latest_effort
            if not content:
                return
        if content is None:
            raise missing("content")
        parts: list[Part] = []
        for position, block in enumerate([Block("text", content)] if isinstance(content, str) else content):
            try:
                if is_assistant:
                    self._add_output(block)
                # Added before the text, since results must follow their calls.
                elif block.type == "tool_result":
                    self._add_result(block)
                else:
                    parts += self._block_parts(block)
            except RequestError as error:
                raise within(f"content[{position}]", error) from None
        if parts and _are_notes_on_results(content, parts):
            self._transcript.extend_result(parts)
        elif parts or not (content or is_assistant) or _is_unreadable_turn(message):
            self._transcript.add_message(message.role, parts)

    def _add_output(self, block: Block) -> None:
        match block.type:
            case "text":
                if block.text is None:
                    raise missing("text")
                self._transcript.add_text(block.text)
            case "tool_use":
                if block.id is None or block.name is None:
                    raise missing("id", "name")
                self._transcript.add_call(block.id, block.name, {} if block.input is None else block.input)
            case "thinking" | "redacted_thinking":
                encoded = block.signature or read(block.data or "", str, "data")
                self._transcript.add_reasoning(encoded, block.thinking or "", self._repairs)
            case "tool_result":
                raise invalid("", "A `tool_result` block belongs in a user message.")
            case "compaction":  # Anthropic's summary of the turns before it
                self._transcript.add_text(read(block.content or "", str, "content"))
            case "document" | "search_result":
                texts = [part for part in self._block_parts(block) if isinstance(part, str)]
                self._transcript.add_text("\n".join([*texts, ""]))
            case _ if block.text:
                self._transcript.add_text(block.text)
            case _:  # such as a hosted tool's call or result, from a turn that another server answered
                self._repairs.append(named("unknown_block", block.type))

    def _add_result(self, block: Block) -> None:
        if block.tool_use_id is None:
            raise missing("tool_use_id")
        parts = self._parts(block.content, "content")
        if block.is_error or block.status == "failed":  # chat has no such flag, so the text must say it
            first = parts[0] if parts else None
            if not isinstance(first, str):
                parts.insert(0, "Error: ")
            elif "error" not in first[:20].lower():
                parts[0] = (StandaloneText if type(first) is StandaloneText else str)(f"Error: {first}")
        self._transcript.add_result(block.tool_use_id, with_cache_marker(parts, block.cache_control))

    def _parts(self, content: Any, where: str) -> list[Part]:
        if content is None or isinstance(content, str):
            return [content] if content else []
        parts: list[Part] = []
        for position, block in enumerate(read_each(read(content, list[Any], where), Block, where)):
            try:
                parts += self._block_parts(block)
            except RequestError as error:
                raise within(f"{where}[{position}]", error) from None
        return parts

    def _block_parts(self, block: Block) -> list[Part]:
        if isinstance(block.citations, dict) and block.citations.get("enabled"):
            self._repairs.append(named("skipped_field", "citations"))
        match block.type:
            case "text":
                if block.text is None:
                    raise missing("text")
                return with_cache_marker([block.text], block.cache_control)
            case "image":
                return [self._image(read(block.source, _Source, "source"))]
            case "document":
                heading = filter(None, (block.title, block.context))
                return _standalone(*heading, *self._document(read(block.source, _Source, "source")))
            case "search_result":
                heading = filter(None, (block.title, read(block.source, str, "source")))
                return _standalone(*heading, *self._parts(block.content, "content"))
            case "tool_reference":
                return _standalone(self._toolbox.load(read(block.tool_name, str, "tool_name")))
            case "tool_addition" | "tool_removal":
                change = read(block.tool, _ToolChange, "tool")
                return _standalone(*self._tool_change(block.type == "tool_addition", change))
            case "browser_state":
                return _standalone(
                    json_text({"tabs": block.tabs, "state_changes": block.state_changes or []})
                )
            case "tool_use":
                raise invalid("", "A `tool_use` block belongs in an assistant message.")
            case "compaction":
                return _standalone(*self._parts(block.content, "content"))
            case _ if block.text:
                return [block.text]
        self._repairs.append(named("unknown_block", block.type))
        return []

    def _image(self, source: _Source) -> Part:
        if source.type == "base64" and source.data and source.media_type:
            return image_part(f"data:{source.media_type};base64,{source.data}")
        if source.type == "url" and source.url:
            return image_part(source.url)
        if source.type in ("base64", "url"):
            raise invalid("source", "An image needs `media_type` and `data`, or `url`.")
        return left_out("An uploaded image", self._repairs)

    def _document(self, source: _Source) -> list[Part]:
        if source.type == "content":
            return self._parts(source.content, "source.content")
        text = source.data if source.type == "text" else decode_document(source.media_type, source.data or "")
        return [left_out("A document", self._repairs) if text is None else text]

    def _tool_change(self, is_added: bool, change: _ToolChange) -> list[Part]:
        if change.definition:
            return [*self._toolbox.define(change.definition, "tool.definition")]
        # An MCP server's tool, which Anthropic runs.
        if change.type != "tool_reference" or change.name is None:
            self._repairs.append(named("skipped_hosted_tool", change.name or change.type))
            return []
        return [self._toolbox.load(change.name) if is_added else self._toolbox.remove(change.name)]
