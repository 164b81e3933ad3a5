"""One request to one worker, and what its outcome says of the worker."""

import asyncio
import time
from collections.abc import Sequence

import msgspec

from warmroute.fleet.client.connection import Connection, ConnectionPool
from warmroute.fleet.client.failures import (
    FailureKind,
    WorkerError,
    WorkerPausedError,
    broken,
    classify_connect_error,
)
from warmroute.fleet.client.probe import Answer
from warmroute.fleet.engines.worker_request import WorkerCall
from warmroute.fleet.reply_reader import OnEvents, ReplyReader, is_possible
from warmroute.fleet.worker import Worker
from warmroute.reply import WorkerUsage
from warmroute.request import Prompt, PromptMode, WorkerRoute


class _Sampled(msgspec.Struct):
    token_ids: list[int] | None = None


class _SampledReply(msgspec.Struct):
    choices: list[_Sampled]


class Exchange(ReplyReader):
    """The connection calls `on_body` and `on_end` directly, so no task wakes for a token."""

    def __init__(
        self,
        worker: Worker,
        pool: ConnectionPool,
        choice_count: int,
        on_events: OnEvents | None,
        timeout_s: float,
    ) -> None:
        """The exchange fails if the worker sends nothing for `timeout_s`."""
        super().__init__(worker.engine, choice_count, on_events)
        self.was_sent = False  # whether the worker may have begun on the prompt
        self._worker = worker
        self._pool = pool
        self._timeout_s = timeout_s
        self._was_aborted = False
        self._uncounted_prompt: Prompt | None = None  # set if its route is known to report no usage
        self._has_progressed = False
        self._was_closed_unanswered = False
        self._watchdog: asyncio.TimerHandle | None = None
        self._connecting: asyncio.Task[Connection] | None = None

    async def run_and_judge(
        self, call: WorkerCall, prompt: Prompt, *, wants_ids: bool = False
    ) -> WorkerUsage:
        """Like `run`. It also checks that the worker ran our ids, and reports to the worker's health."""
        worker, self._keeps_aborted = self._worker, wants_ids
        if call.path == WorkerRoute.SKYRL_GENERATE:
            self._uncounted_prompt = prompt
        try:
            usage = await self.run(call.path, call.headers, call.body)
            if prompt.mode is PromptMode.IDS and usage.prompt_tokens != len(prompt.ids):
                reason = f"executed {usage.prompt_tokens} prompt tokens where it was sent {len(prompt.ids)}"
                raise WorkerError(FailureKind.WRONG_PROMPT, reason)
        except WorkerError as error:
            error.health_changes = worker.health_changes
            if error.kind in (FailureKind.OTHER_VERSION, FailureKind.WRONG_PROMPT):
                worker.note_mismatch(f"it {error.reason}")
            elif isinstance(error, WorkerPausedError):
                worker.note_pause(True)
            elif not self._was_aborted:
                worker.note_failure(error.reason)
            raise
        worker.note_success()
        return usage

    async def run(
        self, path: str, headers: dict[str, str], body: Sequence[bytes | memoryview]
    ) -> WorkerUsage:
        """Returns the usage of a complete reply, and raises for anything less."""
        if self._worker.prober.authorization:
            headers = headers | {"authorization": self._worker.prober.authorization}
        self._worker.exchanges.add(self)
        self._watchdog = asyncio.get_running_loop().call_later(self._timeout_s, self._check_progress)
        try:
            await self._send(self._pool.head(path, headers, sum(map(len, body))), body)
        finally:
            self._watchdog.cancel()
            self._worker.exchanges.discard(self)
        if self.usage is None and self._uncounted_prompt:
            self.usage = _count(self._uncounted_prompt, self.body)
        if self.usage is None:
            raise broken("sent a reply without usage")
        if not is_possible(self.usage):
            raise broken("sent an impossible count of tokens")
        return self.usage

    def abort(self, reason: str) -> None:
        """Called when the worker is judged dead or hung."""
        self._was_aborted = True
        if self._connecting is not None:
            self._connecting.cancel()
        else:
            self._end(broken(reason))

    def on_end(self, status: int) -> None:
        """The status is 0 if the connection closed before any reply."""
        if status:
            super().on_end(status)
        elif not self.outcome.done():
            self._was_closed_unanswered = True
            self._end(broken("closed without a reply"))

    async def _send(self, head: bytes, body: Sequence[bytes | memoryview]) -> None:
        connection = self._pool.take_idle() or await self._connect()
        while True:
            self.was_sent, was_idle = True, connection.is_reused
            connection.send(head, body, self)
            try:
                error = await self.outcome
            finally:
                connection.leave(self, linger=self.usage is not None and not self._unfinished)
            if error is None:
                return
            if not (self._was_closed_unanswered and was_idle):
                raise error
            # The worker closed an idle connection just as we used it, so send again on a new one.
            self.outcome, self._was_closed_unanswered = asyncio.Future(), False
            try:
                connection = await self._connect()
            except WorkerError:  # so the worker has died instead, perhaps of this request
                raise error from None

    async def _connect(self) -> Connection:
        self._connecting = connecting = asyncio.create_task(self._pool.connect())
        try:
            await asyncio.wait([connecting])
            if connecting.cancelled():
                raise WorkerError(FailureKind.UNREACHABLE, "did not accept a connection")
            return connecting.result()
        except OSError as error:
            raise classify_connect_error(error) from None
        except asyncio.CancelledError:
            if not connecting.cancel() and not connecting.cancelled() and not connecting.exception():
                connecting.result().close()
            raise
        finally:
            self._connecting = None

    def _note_progress(self) -> None:
        self._has_progressed = True
        self._worker.progress_count += 1

    def _check_progress(self) -> None:
        """The fleet notices a whole worker that hangs. This notices one reply that a live worker has lost."""
        if not self._has_progressed and time.monotonic() - self._worker.paused_at_s > self._timeout_s:
            self._end(broken(f"sent nothing for {self._timeout_s:g} s"))
        self._has_progressed = False
        self._watchdog = asyncio.get_running_loop().call_later(self._timeout_s, self._check_progress)


def _count(prompt: Prompt, body: bytes) -> WorkerUsage | None:
    if (reply := Answer("", 200, body).decode_if_possible(_SampledReply)) is None:
        return None
    return WorkerUsage(len(prompt.ids), sum(len(choice.token_ids or ()) for choice in reply.choices))
