"""The ids and logprobs in a chat stream: asking for them, and reading them on the way to the client."""

from array import array
from collections import defaultdict
from collections.abc import Callable

import msgspec

from warmroute.api.dialect import Encoder
from warmroute.api.wire import decode_reply
from warmroute.errors import Fault, RequestError
from warmroute.reply import Chunk, Delta, Usage
from warmroute.request import JsonObject, Request

# Without `include_reasoning`, vLLM hides the ids and logprobs too.
FORCED_OPTIONS = dict.fromkeys(
    ("return_token_ids", "logprobs", "return_weight_versions", "include_reasoning"), True
)


def wants_ids(request: Request) -> bool:
    """Its client is then a trainer, for whom an abort is an answer and not a failure."""
    return request.route.passes_ids or bool(request.options.get("return_token_ids"))


class SampledReply:
    """What the worker's events have said so far."""

    def __init__(self) -> None:
        self.prompt_ids: list[int] | None = None
        self.ids = array("I")
        self.logprobs = array("f")
        self.finish_reason = ""
        self.weight_versions: list[JsonObject] | None = None
        self._text: list[str] = []
        self._calls: defaultdict[int, JsonObject] = defaultdict(
            lambda: {"id": None, "name": "", "pieces": []}
        )

    @property
    def is_aborted(self) -> bool:
        return self.finish_reason == "abort"

    def add(self, event: JsonObject, delta: Delta) -> None:
        choice = event["choices"][0]
        self.prompt_ids = self.prompt_ids or event.get("prompt_token_ids")
        self.ids.extend(choice.get("token_ids") or ())
        self.logprobs.extend(each["logprob"] for each in (choice.get("logprobs") or {}).get("content") or ())
        self.finish_reason = choice.get("finish_reason") or self.finish_reason
        self.weight_versions = choice.get("weight_versions") or self.weight_versions
        self._text.append(delta.content or "")
        for each in delta.tool_calls or ():
            call = self._calls[each.index]
            call["id"] = call["id"] or each.id
            if each.function:
                call["name"] = call["name"] or each.function.name
                call["pieces"].append(each.function.arguments or "")

    def message(self) -> JsonObject:
        calls = [
            {"id": call["id"], "function": {"name": call["name"], "arguments": "".join(call["pieces"])}}
            for call in self._calls.values()
        ]
        return {"role": "assistant", "content": "".join(self._text), "tool_calls": calls}


class Recorder:
    """Wraps the dialect's encoder, which gets only what the client asked for.

    A reply that starts over gets a new one, so only the attempt that is delivered is recorded.
    """

    def __init__(
        self, encoder: Encoder, asked: JsonObject, record: Callable[[SampledReply, Usage], None]
    ) -> None:
        self._encoder = encoder
        self._record = record
        self._reply = SampledReply()
        self._hides_reasoning = asked.get("include_reasoning") is False
        self._unasked = [] if asked.get("return_token_ids") else ["token_ids", "prompt_token_ids"]
        self._unasked += [] if asked.get("return_weight_versions") else ["weight_versions"]
        self._shows_logprobs = bool(asked.get("logprobs")) and not self._hides_reasoning
        self.start, self.keep_alive = encoder.start, encoder.keep_alive
        self.resumed, self.fail = encoder.resumed, encoder.fail

    def feed(self, payload: bytes, chunk: Chunk, first_index: int = 0) -> bytes:
        event, delta = decode_reply(payload), chunk.choices[0].delta or Delta()
        self._reply.add(event, delta)
        if self._reply.is_aborted:
            return b""
        choice = event["choices"][0]
        for name in self._unasked:
            event.pop(name, None)
            choice.pop(name, None)
        if not self._shows_logprobs:
            choice["logprobs"] = None
        if self._hides_reasoning:
            for name in ("reasoning", "reasoning_content"):
                choice.get("delta", {}).pop(name, None)
                setattr(delta, name, None)
        return self._encoder.feed(msgspec.json.encode(event), chunk, first_index)

    def finish(self, usage: Usage) -> bytes:
        if self._reply.is_aborted:
            self._record(self._reply, usage)
            raise RequestError("The trainer aborted this reply.", Fault.UNAVAILABLE, retry_after_s=1)
        last_bytes = self._encoder.finish(usage)
        self._record(self._reply, usage)
        return last_bytes
