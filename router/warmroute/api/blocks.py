"""Turns a chat stream into blocks of reasoning, text and tool calls, for Messages and Responses."""

import enum
from typing import Protocol

import msgspec

from warmroute.api.dialect import ReplyContext
from warmroute.api.encoded import new_id, outward_call_id
from warmroute.api.provider_state import encode_provider_state
from warmroute.api.tool_calls import StreamedCall
from warmroute.api.wire import reached_cap
from warmroute.errors import Fault, RequestError
from warmroute.reply import Choice, Chunk, ToolCallDelta, Usage
from warmroute.request import Request

_CUT_REASONS = ("length", "repetition")


class Kind(enum.Enum):
    REASONING = enum.auto()
    TEXT = enum.auto()
    CALL = enum.auto()


_REASONING, _TEXT, _CALL = Kind  # looking up a member on the class is slow, and this is done per token


class Block:
    def __init__(self, kind: Kind) -> None:
        self.kind = kind
        self.pieces: list[str] = []  # its text so far; for a call, its arguments
        self.is_cut = False
        self.is_refusal = False  # of a text
        self.provider_state = ""  # encoded. It is all that its block of reasoning holds
        self.has_ended = False  # the client has been sent its end
        self.call = StreamedCall()  # unused in text and reasoning

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Ending(msgspec.Struct):
    usage: Usage
    is_cut: bool
    is_filtered: bool
    is_refusal: bool
    has_calls: bool
    stop_string: str | None


class Writer(Protocol):
    """Writes a dialect's events for a sequence of blocks. One block is open at a time."""

    def start(self) -> bytes: ...
    def open(self, block: Block) -> bytes: ...
    def extend(self, text: str) -> bytes: ...
    def close(self, block: Block) -> bytes: ...
    def keep_alive(self) -> bytes: ...
    def end(self, ending: Ending) -> bytes: ...
    def fail(self, error: RequestError) -> bytes: ...

    def whole(self) -> bytes:
        """The JSON body that the events so far amount to."""


class BlockEncoder:
    """Opens blocks in the order of their first delta. Blocks after an unfinished call are held back."""

    def __init__(self, request: Request, context: ReplyContext, writer: Writer) -> None:
        self._request = request
        self._context = context
        self._writer = writer
        self._blocks: list[Block] = []
        self._open_index = -1
        self._calls: dict[int, Block] = {}
        self._call_ids: set[str] = set()
        # Parsers leave white space around calls, so it is held until real text follows.
        self._blank: list[str] = []
        self._last_choice = Choice()
        self._reasoning_details: list[object] = []  # those that the client has not been given yet

    def start(self) -> bytes:
        return self._sent(self._writer.start())

    def feed(self, payload: bytes, chunk: Chunk, first_index: int = 0) -> bytes:
        events = b""
        for choice in chunk.choices:
            if choice.finish_reason:
                self._last_choice = choice
            if delta := choice.delta:
                if reasoning := delta.reasoning or delta.reasoning_content:
                    events += self._add_text(_REASONING, reasoning)
                if delta.content:
                    events += self._add_text(_TEXT, delta.content)
                if delta.refusal:
                    events += self._add_refusal(delta.refusal)
                if delta.reasoning_details:
                    self._reasoning_details += delta.reasoning_details
                for call in delta.tool_calls or ():
                    events += self._add_call(call, is_last=bool(choice.finish_reason))
        return events if self._request.stream else b""

    def resumed(self) -> None:
        """Nothing to do: the second worker's deltas extend the open block."""

    def keep_alive(self) -> bytes:
        return self._sent(self._writer.keep_alive())

    def finish(self, usage: Usage) -> bytes:
        reason, stop = self._last_choice.finish_reason, self._last_choice.stop_reason
        at_cap = reason in _CUT_REASONS or (
            bool(self._calls) and reached_cap(self._request, self._context, usage)
        )
        events = self._add_held(at_cap)
        for block in self._calls.values():
            block.is_cut = block.call.is_open or (at_cap and bool(block.call.held_fragment))
        is_cut = at_cap or any(block.is_cut for block in self._calls.values())
        if at_cap and self._blocks:
            self._blocks[-1].is_cut = True
        if self._calls:  # a signature may come after the call that it is for
            self._add_provider_state(None)
        events += self._advance(force=True) + self._close()
        ending = Ending(
            usage=usage,
            is_cut=is_cut,
            is_filtered=reason == "content_filter",
            is_refusal=any(block.is_refusal for block in self._blocks),
            has_calls=bool(self._calls),
            stop_string=stop if isinstance(stop, str) else None,
        )
        events += self._writer.end(ending)
        return events if self._request.stream else self._writer.whole()

    def fail(self, error: RequestError) -> bytes:
        return self._writer.fail(error)

    def _sent(self, events: bytes) -> bytes:
        return events if self._request.stream else b""

    def _add_text(self, kind: Kind, text: str) -> bytes:
        if self._blocks and self._blocks[-1].kind is kind:
            self._blocks[-1].pieces.append(text)
            return self._writer.extend(text) if self._open_index == len(self._blocks) - 1 else b""
        block = Block(kind)
        if kind is _TEXT:
            self._blank.append(text)
            if text.isspace():
                return b""
            block.pieces, self._blank = self._blank, []
        else:
            block.pieces = [text]
        self._blocks.append(block)
        return self._advance()

    def _add_refusal(self, text: str) -> bytes:
        if self._blocks and self._blocks[-1].is_refusal:
            return self._add_text(_TEXT, text)
        block = Block(_TEXT)
        block.pieces, block.is_refusal = [text], True
        self._blocks.append(block)
        return self._advance()

    def _add_provider_state(self, extra_content: object) -> None:
        if encoded := encode_provider_state(self._reasoning_details, extra_content):
            block = Block(_REASONING)
            block.provider_state, self._reasoning_details = encoded, []
            self._blocks.append(block)

    def _add_call(self, delta: ToolCallDelta, is_last: bool) -> bytes:
        block = self._calls.get(delta.index) or self._calls.setdefault(delta.index, Block(_CALL))
        call, had_name = block.call, bool(block.call.name)
        fragment = call.note(delta, is_last)
        if call.name and not had_name:
            is_unique = call.id and call.id not in self._call_ids
            self._call_ids.add(call.id)
            call.id = outward_call_id(call.id) if is_unique else new_id("call_")
            self._add_provider_state(delta.extra_content)
            self._blocks.append(block)
        return self._add_arguments(block, fragment) + self._advance()

    def _add_arguments(self, block: Block, fragment: str) -> bytes:
        if not fragment or (block.call.is_closed and fragment.isspace()):
            return b""
        if block.has_ended:
            raise RequestError("The worker added to a tool call that it had ended.", Fault.WORKER_FAILED)
        fragment = block.call.add(fragment)
        block.pieces.append(fragment)
        is_open = self._open_index >= 0 and self._blocks[self._open_index] is block
        return self._writer.extend(fragment) if is_open else b""

    def _add_held(self, at_cap: bool) -> bytes:
        """At the reply's end, adds the white space and the closing fragments that were held back."""
        if self._blank and not self._calls:
            self._blocks.append(Block(_TEXT))
            self._blocks[-1].pieces = self._blank
        calls = () if at_cap else self._calls.values()
        return b"".join(self._add_arguments(block, block.call.release()) for block in calls)

    def _advance(self, force: bool = False) -> bytes:
        """Opens the waiting blocks in turn. Stops at an unfinished call, unless `force` is set."""
        events = []
        while self._open_index + 1 < len(self._blocks):
            current = self._blocks[self._open_index]
            if self._open_index >= 0 and current.kind is _CALL and not (force or current.call.is_closed):
                break
            events.append(self._close())
            self._open_index += 1
            block = self._blocks[self._open_index]
            events.append(self._writer.open(block))
            if block.pieces:
                events.append(self._writer.extend(block.text))
        return b"".join(events)

    def _close(self) -> bytes:
        if self._open_index < 0:
            return b""
        block, events = self._blocks[self._open_index], b""
        if block.kind is _CALL and not block.is_cut and not block.text.strip():
            events = self._add_arguments(block, "{}")
        block.has_ended = True
        return events + self._writer.close(block)
