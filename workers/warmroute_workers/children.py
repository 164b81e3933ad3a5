"""Child processes that never outlive their parent."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from warmroute.errors import SetupError

_PR_SET_PDEATHSIG = 1
_SECOND_WAIT_S = 2.0
_LOG_TAIL_BYTES = 16384


class Child:
    """A command in a session of its own, so that Ctrl-C reaches only us and we choose what stops first."""

    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str] | None = None, log: Path | None = None
    ) -> None:
        self.log = log
        with log.open("ab") if log else contextlib.nullcontext() as output:
            try:
                self._process = subprocess.Popen(
                    command,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                    preexec_fn=_ending_with_parent(),
                )
            except OSError as error:
                raise SetupError(f"cannot run {command[0]}: {error.strerror}") from None
        self._group_killed = False

    @property
    def status(self) -> int | None:
        """None while it runs. After a signal it is 128 and the signal's number, as in a shell."""
        code = self._process.poll()
        if code is None:
            return None
        self.kill()
        return 128 - code if code < 0 else code

    def wait(self) -> int:
        self._process.wait()
        return self.status or 0

    def last_lines(self, count: int) -> str:
        """The end of its log."""
        if self.log is None:
            return ""
        with self.log.open("rb") as file:
            file.seek(max(self.log.stat().st_size - _LOG_TAIL_BYTES, 0))
            return "\n".join(file.read().decode(errors="replace").strip().splitlines()[-count:])

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        """Ends the command and what it started. Only once, since its number may then be reused."""
        if not self._group_killed:
            self._group_killed = True
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def interrupt_on_signals() -> None:
    """Makes SIGTERM and a closed terminal raise KeyboardInterrupt, as Ctrl-C does."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)


def stop(children: Sequence[Child], timeout_s: float) -> bool:
    """Sends SIGTERM twice, then kills. Ctrl-C cuts the wait short. Returns False if it did."""
    uninterrupted = True
    for wait_s in (timeout_s, _SECOND_WAIT_S):
        deadline = time.monotonic() + wait_s
        try:
            for child in children:
                child.terminate()
            while any(child.status is None for child in children) and time.monotonic() < deadline:
                time.sleep(0.02)
        except KeyboardInterrupt:
            uninterrupted = False
    for child in children:
        child.kill()
    return uninterrupted


def _ending_with_parent() -> Callable[[], object] | None:
    """Has Linux send the child SIGTERM if we are killed outright."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
