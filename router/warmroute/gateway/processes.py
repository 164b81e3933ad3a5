"""Binds the port and runs the router on it, in this process or in several supervised ones."""

import logging
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path

from warmroute.errors import SetupError
from warmroute.gateway.listeners import bind_listeners
from warmroute.gateway.siblings import Siblings, socket_path
from warmroute.settings import Settings

_log = logging.getLogger(__name__)

Serve = Callable[[Settings, list[socket.socket], Siblings], None]

_FORWARDED_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_POLL_S = 0.1
_MAX_RESTART_DELAY_S = 30.0
_STABLE_AFTER_S = 60.0
_KILL_MARGIN_S = 10.0


def run_processes(settings: Settings, reload: Callable[[], Settings], serve: Serve) -> None:
    """Returns when all have drained. It may fork, so call it before any thread or event loop starts."""
    server = settings.server
    if server.processes > 1 and not server.redis:
        raise SetupError(
            f"--processes {server.processes} needs --redis URL: "
            "the processes share load, quotas, admin changes and stored responses through Redis"
        )
    # All processes accept from the same sockets, so one that dies takes no waiting connection with it.
    listeners = bind_listeners(server.host, server.port)
    if server.processes == 1:
        serve(settings, listeners, Siblings())
        return
    with tempfile.TemporaryDirectory(prefix="warmroute-") as folder:
        _Supervisor(settings, reload, serve, listeners, Path(folder)).run()


@dataclass
class _Child:
    number: int
    process: BaseProcess | None = None
    spawn_at: float = 0.0
    restart_delay_s: float = 0.0
    has_ever_started: bool = False
    owes_reload: bool = False

    def send(self, signal_number: int) -> None:
        if self.process and self.process.pid and self.process.is_alive():
            os.kill(self.process.pid, signal_number)


class _Supervisor:
    def __init__(
        self,
        settings: Settings,
        reload: Callable[[], Settings],
        serve: Serve,
        listeners: list[socket.socket],
        folder: Path,
    ) -> None:
        self._settings = settings
        self._reload = reload
        self._serve = serve
        self._listeners = listeners
        self._folder = folder
        self._children = [_Child(number) for number in range(settings.server.processes)]
        self._signals: deque[int] = deque()

    def run(self) -> None:
        for number in _FORWARDED_SIGNALS:
            signal.signal(number, lambda received, _: self._signals.append(received))
        try:
            while not self._asked_to_stop():
                for child in self._children:
                    self._tend(child, time.monotonic())
                time.sleep(_POLL_S)
        finally:
            self._drain()

    def _asked_to_stop(self) -> bool:
        while self._signals:
            if self._signals.popleft() != signal.SIGHUP:
                return True
            self._note_reload()
        return False

    def _note_reload(self) -> None:
        for child in self._children:
            child.owes_reload = True
        try:
            self._settings = self._reload()  # for the replacements to come
        except SetupError:
            return  # each child reports it

    def _tend(self, child: _Child, now: float) -> None:
        if child.process is None:
            if now >= child.spawn_at:
                self._spawn(child, now)
            return
        started = socket_path(self._folder, child.number).exists()
        child.has_ever_started |= started
        if child.process.exitcode is not None:
            self._note_death(child, child.process.exitcode, now)
        elif started and child.owes_reload:
            child.owes_reload = False
            child.send(signal.SIGHUP)

    def _note_death(self, child: _Child, exit_code: int, now: float) -> None:
        error_path = self._error_path(child)
        cause = error_path.read_text() if error_path.exists() else f"it ended with status {exit_code}"
        if not child.has_ever_started:
            raise SetupError(cause if error_path.exists() else f"process {child.number} failed: {cause}")
        if now - child.spawn_at > _STABLE_AFTER_S:
            child.restart_delay_s = 0.0
        _log.error("Replacing process %d in %g s: %s", child.number, child.restart_delay_s, cause)
        child.process, child.spawn_at = None, now + child.restart_delay_s
        child.restart_delay_s = min(child.restart_delay_s * 2 or 0.5, _MAX_RESTART_DELAY_S)

    def _spawn(self, child: _Child, now: float) -> None:
        socket_path(self._folder, child.number).unlink(missing_ok=True)
        self._error_path(child).unlink(missing_ok=True)
        child.spawn_at, child.owes_reload = now, False
        child.process = multiprocessing.get_context("fork").Process(
            target=self._run_child, args=(child, os.getpid())
        )
        # Blocked until the child has dropped our handlers, which would swallow a signal meant for it.
        signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED_SIGNALS)
        try:
            child.process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _FORWARDED_SIGNALS)

    def _run_child(self, child: _Child, supervisor_pid: int) -> None:
        os.setpgid(0, 0)  # or Ctrl-C would arrive twice, from the terminal and from the supervisor
        for number in _FORWARDED_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _FORWARDED_SIGNALS)
        threading.Thread(target=_stop_when_orphaned, args=(supervisor_pid,), daemon=True).start()
        siblings = Siblings(self._folder, child.number, len(self._children))
        try:
            self._serve(self._settings, self._listeners, siblings)
        except SetupError as error:
            self._error_path(child).write_text(str(error))
            sys.exit(1)

    def _drain(self) -> None:
        for listener in self._listeners:
            listener.close()
        for child in self._children:
            child.send(signal.SIGTERM)
        deadline = time.monotonic() + self._settings.server.drain_timeout_s + _KILL_MARGIN_S
        while alive := [child for child in self._children if child.process and child.process.is_alive()]:
            repeated = self._signals.popleft() if self._signals else signal.SIGHUP
            for child in alive:
                if time.monotonic() > deadline:
                    child.send(signal.SIGKILL)
                elif repeated != signal.SIGHUP:
                    child.send(repeated)
            time.sleep(_POLL_S)

    def _error_path(self, child: _Child) -> Path:
        return self._folder / f"{child.number}.error"


def _stop_when_orphaned(supervisor_pid: int) -> None:
    while os.getppid() == supervisor_pid:
        time.sleep(1)
    os.kill(os.getpid(), signal.SIGTERM)
