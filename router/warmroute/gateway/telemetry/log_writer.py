"""Writes the log from a thread, so that a stalled reader loses lines and does not stop the router."""

import logging
import os
import select
import time
from logging.handlers import QueueHandler, QueueListener
from queue import Queue
from typing import Any

_MAX_WAITING_LINES = 4096
_FLUSH_TIMEOUT_S = 1.0


class LogWriter(QueueHandler):
    queue: Queue[Any]

    def __init__(self, descriptor: int) -> None:
        super().__init__(Queue())
        self._descriptor = descriptor
        self._start()
        os.register_at_fork(after_in_child=self._start)  # a forked process has none of its parent's threads

    def prepare(self, record: logging.LogRecord) -> bytes:
        return f"{self.format(record)}\n".encode(errors="backslashreplace")

    def handleError(self, record: logging.LogRecord) -> None:
        """Called when the queue is full. The default would write to the same stalled pipe, and wait."""
        self.dropped_count += 1

    def flush(self) -> None:
        deadline = time.monotonic() + _FLUSH_TIMEOUT_S
        while self.queue.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.005)

    def _start(self) -> None:
        self.dropped_count = self._reported_count = 0
        self.queue = Queue(_MAX_WAITING_LINES)
        listener = QueueListener(self.queue)
        listener.handle = self._write_lines  # type: ignore[assignment]
        listener.start()

    def _write_lines(self, first: bytes) -> None:
        """Adds the lines that wait, but only so many that a pipe does not mix them with another process's."""
        lines, waiting = [first], self.queue.queue
        while waiting and sum(map(len, lines)) + len(waiting[0]) <= select.PIPE_BUF:
            lines.append(self.queue.get())
            self.queue.task_done()  # `flush` still waits for the first
        if not self._write(b"".join(lines)):
            self.dropped_count += len(lines)
        elif self.queue.empty() and (count := self.dropped_count - self._reported_count):
            self._reported_count += count
            message = f"{count} lines of the log were dropped, since nobody read them in time"
            self._write(self.prepare(logging.makeLogRecord({"msg": message, "levelname": "WARNING"})))

    def _write(self, data: bytes) -> bool:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])
            except OSError:  # a closed pipe, or a full disk
                return False
        return True


def dropped_line_count() -> int:
    return sum(handler.dropped_count for handler in logging.root.handlers if isinstance(handler, LogWriter))
