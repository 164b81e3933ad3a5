"""One request to one worker."""

import asyncio
from collections.abc import Callable, Sequence

from warmroute.fleet.client.connection import Connection, ConnectionPool
from warmroute.fleet.client.failures import FailureKind, WorkerError, classify_connect_error
from warmroute.fleet.reply_reader import Events as Events
from warmroute.fleet.reply_reader import ReplyReader
from warmroute.fleet.worker import Worker
from warmroute.reply import WorkerUsage


class Exchange(ReplyReader):
    """`run` returns the usage of a complete reply, and raises for anything less."""

    def __init__(
        self,
        worker: Worker,
        pool: ConnectionPool,
        choice_count: int,
        on_events: Callable[[Events], None] | None,
        patience_s: float,
    ) -> None:
        super().__init__(worker, choice_count, on_events)
        self.was_aborted = False
        self.was_sent = False  # whether the worker may have begun on the prompt
        self._pool = pool
        self._patience_s = patience_s
        self._watchdog: asyncio.TimerHandle | None = None
        self._connection: Connection | None = None
        self._connecting: asyncio.Task[Connection] | None = None

    async def run(
        self, path: str, headers: dict[str, str], body: Sequence[bytes | memoryview]
    ) -> WorkerUsage:
        if self._worker.authorization:
            headers = headers | {"authorization": self._worker.authorization}
        self._worker.exchanges.add(self)
        self._watchdog = asyncio.get_running_loop().call_later(self._patience_s, self._check_progress)
        try:
            return await self._send(self._pool.head(path, headers, sum(map(len, body))), body)
        finally:
            self._watchdog.cancel()
            self._worker.exchanges.discard(self)

    async def _send(self, head: bytes, body: Sequence[bytes | memoryview]) -> WorkerUsage:
        connection = self._pool.take_idle() or await self._connect()
        while True:
            self._connection = connection
            self.was_sent = True
            connection.send(head, body, self)
            try:
                outcome = await self.outcome
            finally:
                connection.leave(self, linger=self._usage is not None and not self._unfinished)
            if isinstance(outcome, Exception):
                raise outcome
            if outcome is not None:
                return outcome
            # The worker closed an idle connection just as we used it.
            self.outcome = asyncio.Future()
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

    def on_end(self, status: int) -> None:
        if status:
            super().on_end(status)
        elif self._connection is not None and self._connection.is_reused:
            self._settle(None)
        else:
            self._break("closed without a reply")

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

    def _check_progress(self) -> None:
        """The fleet judges whole workers. This catches one reply that is lost on a live one."""
        if not self._has_progressed:
            self._break(f"sent nothing for {self._patience_s:g} s")
        self._has_progressed = False
        self._watchdog = asyncio.get_running_loop().call_later(self._patience_s, self._check_progress)
