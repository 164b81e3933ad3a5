"""Rewrites chat events so that they form one consistent stream, even if they come from several workers."""

from collections import defaultdict

from warmroute.api.dialect import ReplyContext
from warmroute.api.tool_calls import StreamedCall
from warmroute.api.wire import add_refusal_logprobs, reached_cap
from warmroute.reply import Chunk, Delta, ToolCallDelta, Usage
from warmroute.request import JsonObject, Request


class _SentChoice:
    """What the client has been sent of one choice. The SDK would append a repeated role, id or name."""

    def __init__(self) -> None:
        self.has_role = False
        self.calls: defaultdict[int, StreamedCall] = defaultdict(StreamedCall)
        self._indexes: dict[int, int] = {}  # the SDK needs call indexes that count up from 0
        self._closing_deltas: list[JsonObject] = []  # the last event's `function` objects that close a call

    def note(self, delta: Delta, written: JsonObject, is_last: bool) -> None:
        """Removes repeats from `written`, which is the same delta as a JSON object."""
        if self.has_role:
            written.pop("role", None)
        self.has_role |= bool(delta.role)
        for position, call in enumerate(delta.tool_calls or ()):
            self._note_call(call, written["tool_calls"][position], is_last)

    def set_finish_reason(self, written: JsonObject, at_cap: bool) -> None:
        """If a call was cut off, reports `length` and leaves the call's JSON unclosed."""
        if at_cap or written["finish_reason"] in ("length", "abort"):
            written["finish_reason"] = "abort" if written["finish_reason"] == "abort" else "length"
            for function in self._closing_deltas:
                function["arguments"] = ""
        elif any(call.is_open for call in self.calls.values()):
            written["finish_reason"] = "length"

    def _note_call(self, delta: ToolCallDelta, written: JsonObject, is_last: bool) -> None:
        call = self.calls[delta.index]
        written["index"] = self._indexes.setdefault(delta.index, len(self._indexes))
        if call.id:
            written.pop("id", None)
        if call.name and delta.function is not None:
            written["function"].pop("name", None)
        call.add(call.note(delta, is_last))
        if held := call.release():  # here the whole event waits for the usage, so the fragment stays in it
            call.add(held)
            self._closing_deltas.append(written["function"])


class ChunkRewriter:
    def __init__(self, request: Request, context: ReplyContext) -> None:
        self._request = request
        self._context = context
        self._choices: defaultdict[int, _SentChoice] = defaultdict(_SentChoice)
        self._held: list[JsonObject] = []
        self._is_resumed = False
        self.head: JsonObject = {}  # id, object, created and model: the same in every event

    def resumed(self) -> None:
        self._is_resumed = bool(self.head)

    def rewrite(self, event: JsonObject, chunk: Chunk, first_index: int) -> JsonObject | None:
        """Returns the event to send. One that ends tool calls is held until the usage comes: see `held`."""
        if not self.head:
            self.head = {name: event[name] for name in ("id", "object", "created") if name in event}
            self.head["model"] = self._context.model
        event.update(self.head)
        ends_calls = False
        for choice, written in zip(chunk.choices, event.setdefault("choices", []), strict=True):
            index = written["index"] = choice.index + first_index
            sent = self._choices[index]
            add_refusal_logprobs(written)
            if choice.delta and (choice.delta.role or choice.delta.tool_calls):
                sent.note(choice.delta, written["delta"], is_last=bool(choice.finish_reason))
            if choice.finish_reason and sent.calls:
                ends_calls = True
        if self._is_resumed:  # the second worker's prompt includes the reply so far
            for holder in (event, *event["choices"]):
                holder.pop("prompt_token_ids", None)
        if ends_calls:
            self._held.append(event)
            return None
        return event

    def held(self, usage: Usage) -> list[JsonObject]:
        """The events that were held back, now that the usage shows whether their calls were cut off."""
        at_cap = reached_cap(self._request, self._context, usage)
        for event in self._held:
            for written in event["choices"]:
                sent = self._choices[written["index"]]
                if written.get("finish_reason") and sent.calls:
                    sent.set_finish_reason(written, at_cap)
        return self._held
