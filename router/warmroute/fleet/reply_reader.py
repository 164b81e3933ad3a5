"""Reading one reply of a worker or an upstream, from the bytes of its body to its events and its usage."""

import asyncio
import contextlib
import io
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import msgspec

from warmroute.errors import RequestError
from warmroute.fleet.client.failures import WorkerError, broken
from warmroute.reply import Chunk, WorkerUsage
from warmroute.request import JsonObject

Events = list[tuple[bytes, Chunk]]  # each event's JSON as the worker wrote it, and decoded
OnEvents = Callable[[Events], None]

_MAX_EVENT_BYTES = 512 << 20  # prompt_logprobs of a long prompt come as one body
_MAX_TOKENS = 1 << 32
_NEWLINE = ord("\n")  # `in` finds a number several times as fast as a bytes object
_UNDECODABLE = (msgspec.DecodeError, ValueError, RecursionError)
_MESSAGE_FIELDS = ("content", "reasoning", "reasoning_content", "tool_calls")


class ReplyFormat(Protocol):
    """The part of an engine that says how its replies are read."""

    @property
    def decode_chunk(self) -> Callable[[bytes], Chunk]: ...

    def classify_error(self, status: int, error: Any) -> RequestError | WorkerError: ...


class _WholeReply(msgspec.Struct):
    choices: list[msgspec.Raw] | None = None
    data: list[msgspec.Raw] | None = None  # embeddings and scores
    results: list[msgspec.Raw] | None = None  # a ranking
    usage: msgspec.Raw = msgspec.Raw()
    error: object = None
    message: object = None  # where old versions of vLLM put an error's text
    detail: object = None  # where FastAPI does
    param: object = None


class ReplyReader:
    """With `on_events` the reply is read as a stream; without, it is kept whole in `body`.

    `outcome` becomes None once the reply is complete, and otherwise the error that ended it. A reply that is
    less than complete is an error even if its status is 200.
    """

    def __init__(self, engine: ReplyFormat, choice_count: int, on_events: OnEvents | None) -> None:
        self.body = b""
        self.usage: WorkerUsage | None = None
        self.outcome: asyncio.Future[Exception | None] = asyncio.Future()
        self._engine = engine
        self._decode_chunk = engine.decode_chunk
        self._unfinished = set(range(choice_count))
        self._choice_count = choice_count
        self._on_events = on_events
        self._pending = io.BytesIO()  # unlike a bytearray, it becomes `bytes` without a copy
        self._keeps_aborted = False  # whether a reply that the worker aborts counts as complete

    @property
    def finished_count(self) -> int:
        """How many of a stream's choices have ended."""
        return self._choice_count - len(self._unfinished)

    def on_body(self, status: int, data: bytes) -> None:
        if self.outcome.done():
            return
        if status != 200 or self._on_events is None or _NEWLINE not in data:
            self._pending.write(data)
            if self._pending.tell() > _MAX_EVENT_BYTES:
                self._end(broken("sent an endless reply"))
            return
        if self._pending.tell():
            data, self._pending = self._pending.getvalue() + data, io.BytesIO()
        lines = data.split(b"\n")
        if rest := lines.pop():
            self._pending.write(rest)
        events: Events = []
        try:
            try:
                is_done = self._read_lines(lines, events)
            finally:  # the events before an error still count
                if events:
                    self._note_progress()
                    self._on_events(events)
            if is_done:
                self._end_stream()
        except Exception as error:  # raised in a socket's callback, it would pass for a lost connection
            self._end(error)

    def on_end(self, status: int) -> None:
        if self.outcome.done():
            return
        if status != 200 or self._on_events is None:
            self._end(self._read_whole(status))
        else:
            self.on_body(status, b"\n")
            self._end_stream()

    def _note_progress(self) -> None:
        """Called whenever some of the reply has been read, for subclasses that watch for a hang."""

    def _read_lines(self, lines: Iterable[bytes], events: Events) -> bool:
        """Adds the lines' chunks to `events`. Returns True at the stream's `[DONE]`."""
        for line in lines:
            if not line or line[:5] != b"data:":
                continue
            payload = line[5:].strip()
            try:
                chunk = self._decode_chunk(payload)
            except _UNDECODABLE:
                if payload == b"[DONE]":
                    return True
                raise broken("sent an event that is not a chunk") from None
            if (error := chunk.error) is not None:
                code = error.get("code") if isinstance(error, dict) else None
                raise self._engine.classify_error(
                    code if isinstance(code, int) and code >= 400 else 500, error
                )
            if chunk.usage is not None:
                self.usage = chunk.usage
                self.usage.system_fingerprint = chunk.system_fingerprint
                if self._keeps_aborted and self._unfinished and not chunk.choices:
                    payload = _aborted(payload, self._unfinished)
                    chunk = self._decode_chunk(payload)
            for choice in chunk.choices:
                if not 0 <= choice.index < self._choice_count:
                    raise broken("sent a choice that was not asked for")
                if choice.finish_reason is not None:
                    reason = choice.finish_reason
                    if reason == "error" or (reason == "abort" and not self._keeps_aborted):
                        raise broken(f"gave up on the request ({reason})")
                    self._unfinished.discard(choice.index)
            if chunk.choices:
                events.append((payload, chunk))
        return False

    def _read_whole(self, status: int) -> RequestError | WorkerError | None:
        self.body = self._pending.getvalue()
        try:
            reply = msgspec.json.decode(self.body, type=_WholeReply)
        except _UNDECODABLE:
            if status == 200:
                return broken("sent a reply that is cut short or is not JSON")
            reply = _WholeReply()
        if status != 200 or reply.error:
            error = reply.error or reply.message or reply.detail
            error = error if isinstance(error, dict) else {"message": error, "param": reply.param}
            return self._engine.classify_error(500 if status == 200 else status, error)
        if not reply.choices and reply.data is None and reply.results is None:
            return broken("sent a reply that holds no result")
        self._note_progress()
        with contextlib.suppress(*_UNDECODABLE):  # some rerankers count in other terms
            self.usage = msgspec.json.decode(reply.usage, type=WorkerUsage)
        return None

    def _end_stream(self) -> None:
        self._end(broken("ended its stream before the reply was finished") if self._unfinished else None)

    def _end(self, error: Exception | None) -> None:
        if not self.outcome.done():
            self.outcome.set_result(error)


def _aborted(usage_event: bytes, indexes: set[int]) -> bytes:
    """The event that vLLM leaves out for choices that are aborted before their first token."""
    event = msgspec.json.decode(usage_event, type=JsonObject)
    del event["usage"]
    empty: JsonObject = {"text": ""} if event.get("object") == "text_completion" else {"delta": {}}
    ending: JsonObject = empty | {"logprobs": None, "finish_reason": "abort", "token_ids": []}
    return msgspec.json.encode(event | {"choices": [{"index": index} | ending for index in sorted(indexes)]})


def is_possible(usage: WorkerUsage) -> bool:
    """A negative or absurd count must not be billed, or learnt from."""
    counts = usage.prompt_tokens, usage.completion_tokens or 0, usage.cached_tokens or 0
    return min(counts) >= 0 and max(counts) < _MAX_TOKENS


def as_events(body: bytes, *, continues_text: bool = False) -> Events:
    """A whole chat reply as a stream's events. `continues_text`: the prompt ended inside the answer."""
    try:
        reply = msgspec.json.decode(body, type=JsonObject)
        head: JsonObject = {name: reply[name] for name in ("id", "created", "model") if name in reply}
        head["object"] = "chat.completion.chunk"
        choices = [each for choice in reply["choices"] for each in _streamed_choice(choice, continues_text)]
        payloads = [msgspec.json.encode(head | {"choices": [choice]}) for choice in choices]
        return [(payload, msgspec.json.decode(payload, type=Chunk)) for payload in payloads]
    except (*_UNDECODABLE, LookupError, TypeError, AttributeError):
        raise broken("sent a reply that is not a chat completion") from None


def _streamed_choice(choice: JsonObject, continues_text: bool) -> list[JsonObject]:
    message, unfinished = choice.pop("message"), {"index": choice["index"], "finish_reason": None}
    delta = {name: message[name] for name in _MESSAGE_FIELDS if message.get(name)}
    # A parser of whole replies does not see the prompt, so it may take the answer's rest for reasoning.
    if continues_text and delta.keys() == {"reasoning"}:
        delta = {"content": delta["reasoning"]}
    for index, call in enumerate(delta.get("tool_calls", ())):
        call["index"] = index
    return [
        unfinished | {"delta": {"role": "assistant", "content": ""}},
        unfinished | {"delta": delta, "logprobs": choice.pop("logprobs", None)},
        choice | {"delta": {}},
    ]
