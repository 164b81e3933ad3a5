"""The reading of one reply, from the bytes of its body to its events and its usage."""

import asyncio
from collections.abc import Callable

import msgspec

from warmroute.errors import RequestError
from warmroute.fleet.client.failures import FailureKind, WorkerError
from warmroute.fleet.worker import Worker
from warmroute.reply import Chunk, WorkerUsage

Events = list[tuple[bytes, Chunk]]  # each event's JSON as the worker wrote it, and decoded

_MAX_EVENT_BYTES = 512 << 20  # prompt_logprobs of a long prompt come as one body
_MAX_TOKENS = 1 << 40
_NEWLINE = ord("\n")  # `in` finds a number several times as fast as a bytes object


class _WholeReply(msgspec.Struct):
    usage: WorkerUsage | None = None
    error: object = None
    message: object = None  # where old versions put an error's text
    detail: object = None  # where FastAPI does
    param: object = None


class ReplyReader:
    """With `on_events` the reply is read as a stream; without, it is kept whole in `body`.

    Its `outcome` is the usage of a complete reply. Anything less is an error, however politely it ended.
    """

    def __init__(self, worker: Worker, choice_count: int, on_events: Callable[[Events], None] | None) -> None:
        self.body = b""
        self.outcome: asyncio.Future[WorkerUsage | Exception | None] = asyncio.Future()
        self._worker = worker
        self._engine = worker.engine
        self._decode_chunk = worker.engine.decode_chunk
        self._has_progressed = False
        self._unfinished = set(range(choice_count))
        self._choice_count = choice_count
        self._on_events = on_events
        self._usage: WorkerUsage | None = None
        self._pending = bytearray()

    def on_body(self, status: int, data: bytes) -> None:
        if self.outcome.done():
            return
        if status != 200 or self._on_events is None or _NEWLINE not in data:
            self._pending += data
            if len(self._pending) > _MAX_EVENT_BYTES:
                self._break("sent an endless reply")
            return
        if self._pending:
            data = bytes(self._pending) + data
            self._pending.clear()
        lines = data.split(b"\n")
        if rest := lines.pop():
            self._pending += rest
        events: Events = []
        ending = self._read(lines, events)
        try:
            if events:
                self._has_progressed = True
                self._worker.progress_count += 1
                self._on_events(events)
        except Exception as error:  # raised in a socket's callback, it would pass for a lost connection
            ending = error
        if ending is not None:
            self._settle(ending)

    def on_end(self, status: int) -> None:
        if self.outcome.done():
            return
        if status != 200 or self._on_events is None:
            self._settle(self._read_whole(status))
        else:
            self.on_body(status, b"\n")
            self._settle(self._verdict())

    def _read(self, lines: list[bytes], events: Events) -> WorkerUsage | Exception | None:
        """Add the lines' chunks to `events`, and return the reply's ending if they hold it."""
        for line in lines:
            if not line or line[:5] != b"data:":
                continue
            payload = line[5:].strip()
            try:
                chunk = self._decode_chunk(payload)
            except (ValueError, RecursionError, msgspec.DecodeError):
                if payload == b"[DONE]":
                    return self._verdict()
                return WorkerError(FailureKind.BROKEN, "sent an event that is not a chunk")
            if chunk.error is not None:
                code = chunk.error.get("code") if isinstance(chunk.error, dict) else None
                return self._engine.classify_error(
                    code if isinstance(code, int) and code >= 400 else 500, chunk.error
                )
            if chunk.usage is not None:
                self._usage = chunk.usage
                self._usage.system_fingerprint = chunk.system_fingerprint
            for choice in chunk.choices:
                if not 0 <= choice.index < self._choice_count:
                    return WorkerError(FailureKind.BROKEN, "sent a choice that was not asked for")
                if choice.finish_reason is not None:
                    if choice.finish_reason in ("abort", "error"):
                        return WorkerError(
                            FailureKind.BROKEN, f"gave up on the request ({choice.finish_reason})"
                        )
                    self._unfinished.discard(choice.index)
            if chunk.choices:
                events.append((payload, chunk))
        return None

    def _verdict(self) -> WorkerUsage | WorkerError:
        if self._unfinished:
            return WorkerError(FailureKind.BROKEN, "ended its stream before the reply was finished")
        return self._checked(self._usage, "ended its stream without usage")

    def _checked(self, usage: WorkerUsage | None, absence: str) -> WorkerUsage | WorkerError:
        if usage is None:
            return WorkerError(FailureKind.BROKEN, absence)
        for count in (usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens):
            if count and not 0 < count < _MAX_TOKENS:  # it would be billed, and learnt from
                return WorkerError(FailureKind.BROKEN, "sent an impossible count of tokens")
        return usage

    def _read_whole(self, status: int) -> WorkerUsage | RequestError | WorkerError:
        self.body = bytes(self._pending)
        try:
            reply = msgspec.json.decode(self.body, type=_WholeReply)
        except (ValueError, RecursionError, msgspec.DecodeError):
            if status == 200:
                return WorkerError(FailureKind.BROKEN, "sent a reply that is cut short or is not JSON")
            reply = _WholeReply()
        if status != 200 or reply.error:
            error = reply.error or {"message": reply.message or reply.detail, "param": reply.param}
            return self._engine.classify_error(500 if status == 200 else status, error)
        self._worker.progress_count += 1
        return self._checked(reply.usage, "sent a reply without usage")

    def _break(self, reason: str) -> None:
        self._settle(WorkerError(FailureKind.BROKEN, reason))

    def _settle(self, outcome: WorkerUsage | Exception | None) -> None:
        if not self.outcome.done():
            self.outcome.set_result(outcome)
