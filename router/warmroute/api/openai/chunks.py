"""The events of one or more workers' streams, mended into those of one honest stream."""

from collections import defaultdict

from warmroute.api.arguments import Arguments
from warmroute.api.dialect import ReplyContext
from warmroute.api.wire import add_refusal_logprobs, reached_cap
from warmroute.reply import Chunk, Delta, ToolCallDelta, Usage
from warmroute.request import JsonObject, Request


class _SentCall:
    def __init__(self, index: int) -> None:
        self.index = index  # the SDK's accumulator needs indexes that count up from 0
        self.has_id = False
        self.has_name = False
        self.arguments = Arguments()


class _SentChoice:
    """What the client has of one choice. The SDK's accumulator would join a repeat to the first."""

    def __init__(self) -> None:
        self.has_role = False
        self.calls: dict[int, _SentCall] = {}
        self.closers: list[JsonObject] = []  # the `function` deltas by which the last event closes calls

    def note(self, delta: Delta, written: JsonObject, is_last: bool) -> None:
        if self.has_role:
            written.pop("role", None)
        self.has_role |= bool(delta.role)
        for position, call in enumerate(delta.tool_calls or ()):
            self._note_call(call, written["tool_calls"][position], is_last)

    def settle(self, written: JsonObject, at_cap: bool) -> None:
        """Words the end of a choice that has calls, of which the last may have been cut."""
        if at_cap or written["finish_reason"] == "length":
            written["finish_reason"] = "length"
            for function in self.closers:
                function["arguments"] = ""
        elif any(call.arguments.is_open for call in self.calls.values()):
            written["finish_reason"] = "length"

    def _note_call(self, call: ToolCallDelta, written: JsonObject, is_last: bool) -> None:
        sent = self.calls.get(call.index) or self.calls.setdefault(call.index, _SentCall(len(self.calls)))
        written["index"] = sent.index
        if sent.has_id:
            written.pop("id", None)
        sent.has_id |= bool(call.id)
        if call.function is None:
            return
        fragment = call.function.arguments or ""
        if sent.has_name:
            written["function"].pop("name", None)
            if is_last and sent.arguments.would_close(fragment):
                self.closers.append(written["function"])
        sent.has_name |= bool(call.function.name)
        sent.arguments.add(fragment)


class ChunkMender:
    def __init__(self, request: Request, context: ReplyContext) -> None:
        self._request = request
        self._context = context
        self._choices: defaultdict[int, _SentChoice] = defaultdict(_SentChoice)
        self._held: list[JsonObject] = []
        self._is_resumed = False
        self.head: JsonObject = {}  # id, object, created and model: the same in every event

    def resumed(self) -> None:
        self._is_resumed = bool(self.head)

    def mend(self, event: JsonObject, chunk: Chunk, first_index: int) -> JsonObject | None:
        """The event to send, or None if it ends tool calls: only the usage shows whether they are whole."""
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
        if self._is_resumed:  # the second worker's prompt is not the client's
            for holder in (event, *event["choices"]):
                holder.pop("prompt_token_ids", None)
        if ends_calls:
            self._held.append(event)
            return None
        return event

    def held(self, usage: Usage) -> list[JsonObject]:
        at_cap = reached_cap(self._request, self._context, usage)
        for event in self._held:
            for written in event["choices"]:
                sent = self._choices[written["index"]]
                if written.get("finish_reason") and sent.calls:
                    sent.settle(written, at_cap)
        return self._held
