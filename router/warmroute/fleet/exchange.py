"""One request to one worker, and the reading of its reply."""

import asyncio
from collections.abc import Callable

import msgspec

from warmroute.errors import RequestError
from warmroute.fleet.client.connection import Connection, ConnectionPool
from warmroute.fleet.client.failures import FailureKind, WorkerError, blame
from warmroute.fleet.worker import Worker
from warmroute.reply import Chunk, WorkerUsage

Events = list[tuple[bytes, Chunk]]  # each event's JSON as the worker wrote it, and decoded

_MAX_EVENT_BYTES = 512 << 20  # prompt_logprobs of a long prompt come as one body
_NEWLINE = ord("\n")  # `in` finds a number several times as fast as a bytes object
_decode_chunk = msgspec.json.Decoder(Chunk).decode


class _WholeReply(msgspec.Struct):
    usage: WorkerUsage | None = None
    error: object = None
    message: object = None  # where old versions put an error's text
    detail: object = None  # where FastAPI does


class Exchange:
    """`run` returns the usage of a complete reply. Anything less raises, however politely it ended.

    With `on_events` the reply is read as a stream; without, it is kept whole in `body`.
    """

    def __init__(
        self,
        worker: Worker,
        pool: ConnectionPool,
        choice_count: int,
        on_events: Callable[[Events], None] | None,
        patience_s: float,
    ) -> None:
        self.body = b""
        self.was_aborted = False
        self._worker = worker
        self._pool = pool
        self._patience_s = patience_s
        self._has_progressed = False
        self._watchdog: asyncio.TimerHandle | None = None
        self._unfinished = set(range(choice_count))
        self._choice_count = choice_count
        self._on_events = on_events
        self._usage: WorkerUsage | None = None
        self._pending = bytearray()
        self._connection: Connection | None = None
        self._connecting: asyncio.Task[Connection] | None = None
        self._outcome: asyncio.Future[WorkerUsage | Exception | None] = asyncio.Future()

    async def run(self, path: str, headers: dict[str, str], body: list[bytes]) -> WorkerUsage:
        if self._worker.authorization:
            headers = headers | {"authorization": self._worker.authorization}
        self._worker.exchanges.add(self)
        self._watchdog = asyncio.get_running_loop().call_later(self._patience_s, self._check_progress)
        try:
            return await self._send(self._pool.head(path, headers, sum(map(len, body))), body)
        finally:
            self._watchdog.cancel()
            self._worker.exchanges.discard(self)

    async def _send(self, head: bytes, body: list[bytes]) -> WorkerUsage:
        connection = self._pool.take_idle() or await self._connect()
        while True:
            self._connection = connection
            connection.send(head, body, self)
            try:
                outcome = await self._outcome
            finally:
                connection.leave(self, linger=self._usage is not None and not self._unfinished)
            if isinstance(outcome, Exception):
                raise outcome
            if outcome is not None:
                return outcome
            # The worker closed an idle connection just as we used it.
            self._outcome = asyncio.Future()
            try:
                connection = await self._connect()
            except WorkerError:  # so it has died instead, perhaps of this request
                raise WorkerError(FailureKind.BROKEN, "closed without a reply") from None

    def abort(self, reason: str) -> None:
        """The worker is judged dead or hung."""
        self.was_aborted = True
        if self._connecting is not None:
            self._connecting.cancel()
        else:
            self._break(reason)

    def on_body(self, status: int, data: bytes) -> None:
        if self._outcome.done():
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
        if self._outcome.done():
            return
        if status == 0:
            is_stale = self._connection is not None and self._connection.is_reused
            self._settle(None if is_stale else WorkerError(FailureKind.BROKEN, "closed without a reply"))
        elif status != 200 or self._on_events is None:
            self._settle(self._read_whole(status))
        else:
            self.on_body(status, b"\n")
            self._settle(self._verdict())

    async def _connect(self) -> Connection:
        self._connecting = connecting = asyncio.create_task(self._pool.connect())
        try:
            await asyncio.wait([connecting])
            if connecting.cancelled():
                raise WorkerError(FailureKind.UNREACHABLE, "did not accept a connection")
            return connecting.result()
        except OSError as error:
            reason = f"cannot be reached ({error.strerror or 'timed out'})"
            raise WorkerError(FailureKind.UNREACHABLE, reason) from None
        except asyncio.CancelledError:
            if not connecting.cancel() and not connecting.cancelled() and not connecting.exception():
                connecting.result().close()
            raise
        finally:
            self._connecting = None

    def _read(self, lines: list[bytes], events: Events) -> WorkerUsage | Exception | None:
        """Add the lines' chunks to `events`, and return the reply's ending if they hold it."""
        for line in lines:
            if not line or line[:5] != b"data:":
                continue
            payload = line[5:].strip()
            try:
                chunk = _decode_chunk(payload)
            except (ValueError, RecursionError, msgspec.DecodeError):
                if payload == b"[DONE]":
                    return self._verdict()
                return WorkerError(FailureKind.BROKEN, "sent an event that is not a chunk")
            if chunk.error is not None:
                code = chunk.error.get("code") if isinstance(chunk.error, dict) else None
                return blame(code if isinstance(code, int) and code >= 400 else 500, chunk.error)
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
        return self._usage or WorkerError(FailureKind.BROKEN, "ended its stream without usage")

    def _read_whole(self, status: int) -> WorkerUsage | RequestError | WorkerError:
        self.body = bytes(self._pending)
        try:
            reply = msgspec.json.decode(self.body, type=_WholeReply)
        except (ValueError, RecursionError, msgspec.DecodeError):
            reply = _WholeReply()
        if status != 200:
            return blame(status, reply.error or reply.message or reply.detail)
        self._worker.progress_count += 1
        return reply.usage or WorkerError(FailureKind.BROKEN, "sent a reply without usage")

    def _check_progress(self) -> None:
        """The fleet judges whole workers. This catches one reply that is lost on a live one."""
        if not self._has_progressed:
            self._break(f"sent nothing for {self._patience_s:g} s")
        self._has_progressed = False
        self._watchdog = asyncio.get_running_loop().call_later(self._patience_s, self._check_progress)

    def _break(self, reason: str) -> None:
        self._settle(WorkerError(FailureKind.BROKEN, reason))

    def _settle(self, outcome: WorkerUsage | Exception | None) -> None:
        if not self._outcome.done():
            self._outcome.set_result(outcome)
