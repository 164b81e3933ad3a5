"""Writing the log from a thread, so that a reader who stalls costs lines and not the router."""

import logging
import os
import select
import threading
import time
from collections import deque

_MAX_WAITING_LINES = 4096
_GATHER_S = 0.005
_LAST_WAIT_S = 1.0


class LogWriter(logging.Handler):
    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._writer: threading.Thread | None
        self._begin()
        os.register_at_fork(after_in_child=self._begin)

    def emit(self, record: logging.LogRecord) -> None:
        if len(self._lines) >= _MAX_WAITING_LINES:
            self.dropped_count += 1
            return
        try:
            self._lines.append(self._line(record))
        except Exception:
            self.dropped_count += 1  # `handleError` would write to the same pipe, and wait
        if self._writer is None:
            self._writer = threading.Thread(target=self._write_forever, name="log", daemon=True)
            self._writer.start()
        if not self._has_lines.is_set():
            self._has_lines.set()

    def flush(self) -> None:
        """Waits for the lines so far, but not for ever."""
        end_s = time.monotonic() + _LAST_WAIT_S
        while self._lines and time.monotonic() < end_s:
            time.sleep(_GATHER_S)

    def _begin(self) -> None:
        self.dropped_count = self._reported_count = 0
        self._lines: deque[bytes] = deque()
        self._has_lines = threading.Event()
        self._writer = None

    def _line(self, record: logging.LogRecord) -> bytes:
        return f"{self.format(record)}\n".encode(errors="backslashreplace")

    def _write_forever(self) -> None:
        while self._has_lines.wait():
            time.sleep(_GATHER_S)
            self._has_lines.clear()
            while self._lines:
                self._write_some()
            if unreported_count := self.dropped_count - self._reported_count:
                self._reported_count += unreported_count
                message = f"{unreported_count} lines of the log were dropped, since nobody read them in time"
                record = {"msg": message, "levelname": "WARNING", "levelno": logging.WARNING}
                self._write(self._line(logging.makeLogRecord(record)))

    def _write_some(self) -> None:
        """Whole lines, and so few that a pipe does not mix them with another process's."""
        data, count = self._lines[0], 1
        while count < len(self._lines) and len(data) + len(self._lines[count]) <= select.PIPE_BUF:
            data, count = data + self._lines[count], count + 1
        if not self._write(data):
            self.dropped_count += count
        for _ in range(count):
            self._lines.popleft()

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
