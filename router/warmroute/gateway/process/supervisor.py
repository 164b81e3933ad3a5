"""Binds the port and runs the router on it, in this process or in several supervised ones."""

import contextlib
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
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

from warmroute.errors import SetupError
from warmroute.gateway.process.ipc import STARTED, ProcessGroup
from warmroute.gateway.process.listeners import bind_listeners
from warmroute.settings import Settings

_log = logging.getLogger(__name__)

Serve = Callable[[Settings, list[socket.socket], ProcessGroup], None]

_FORWARDED_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_POLL_S = 0.1
_MAX_RESTART_DELAY_S = 30.0
_STABLE_AFTER_S = 60.0
_KILL_MARGIN_S = 10.0


def run_processes(settings: Settings, serve: Serve) -> None:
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
        serve(settings, listeners, ProcessGroup())
        return
    with tempfile.TemporaryDirectory(prefix="warmroute-") as folder:
        _Supervisor(settings, serve, listeners, Path(folder)).run()


class _Child:
    """A router process, from its start to its death. It sends its messages through a pipe."""

    def __init__(self, process: BaseProcess, pipe: Connection) -> None:
        self.process = process
        self.pipe = pipe
        self.spawned_at = time.monotonic()
        self.has_started = False
        self.refusal: SetupError | None = None

    def read_messages(self) -> Settings | None:
        """Notes whether it has started or refused to. Returns its settings if it has reloaded them."""
        settings = None
        with contextlib.suppress(EOFError, OSError):
            while self.pipe.poll():
                message = self.pipe.recv()
                self.has_started |= message == STARTED
                if isinstance(message, SetupError):
                    self.refusal = message
                elif isinstance(message, Settings):
                    settings = message
        return settings

    def send(self, signal_number: int) -> None:
        if self.process.pid and self.process.is_alive():
            os.kill(self.process.pid, signal_number)


@dataclass
class _Slot:
    """The place of one process, which a replacement takes over."""

    number: int
    child: _Child | None = None
    needs_reload: bool = False
    spawn_at: float = 0.0
    restart_delay_s: float | None = None  # None until the first child here has died


class _Supervisor:
    def __init__(
        self, settings: Settings, serve: Serve, listeners: list[socket.socket], folder: Path
    ) -> None:
        self._settings = settings
        self._serve = serve
        self._listeners = listeners
        self._folder = folder
        self._slots = [_Slot(number) for number in range(settings.server.processes)]
        self._signals: deque[int] = deque()

    def run(self) -> None:
        for number in _FORWARDED_SIGNALS:
            signal.signal(number, lambda received, _: self._signals.append(received))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _FORWARDED_SIGNALS)
        try:
            while not self._stop_signal():
                for slot in self._slots:
                    if slot.child:
                        self._check_child(slot, slot.child)
                    elif time.monotonic() >= slot.spawn_at:
                        slot.child = self._spawn(slot.number)
                time.sleep(_POLL_S)
        finally:
            self._drain()
        self._raise_last_refusal()

    def _stop_signal(self) -> int | None:
        """Handles the signals that have come. Returns the first that asks us to stop."""
        while self._signals:
            if (received := self._signals.popleft()) != signal.SIGHUP:
                return received
            for slot in self._slots:
                slot.needs_reload = True
        return None

    def _check_child(self, slot: _Slot, child: _Child) -> None:
        has_died = not child.process.is_alive()  # before the pipe is read, so that no last message is missed
        if settings := child.read_messages():
            self._settings = settings
            for other in self._slots:  # one that is still starting was forked with the old settings
                other.needs_reload |= other.child is not None and not other.child.has_started
        if has_died:
            self._note_death(slot, child)
        elif child.has_started and slot.needs_reload:
            slot.needs_reload = False
            child.send(signal.SIGHUP)

    def _note_death(self, slot: _Slot, child: _Child) -> None:
        cause = child.refusal or SetupError(f"a router process ended with status {child.process.exitcode}")
        if slot.restart_delay_s is None and not child.has_started:
            raise cause  # the first process here never started, so a replacement would not either
        now = time.monotonic()
        delay_s = 0.0 if now - child.spawned_at > _STABLE_AFTER_S else slot.restart_delay_s or 0.0
        _log.error("replacing process %d in %g s: %s", slot.number, delay_s, cause)
        child.pipe.close()
        slot.child, slot.spawn_at = None, now + delay_s
        slot.restart_delay_s = min(2 * delay_s or 0.5, _MAX_RESTART_DELAY_S)

    def _spawn(self, number: int) -> _Child:
        context = multiprocessing.get_context("fork")
        pipe, to_supervisor = context.Pipe(duplex=False)
        process = context.Process(target=self._run_child, args=(number, to_supervisor, os.getpid()))
        # Blocked until the child has dropped our handlers, which would swallow a signal meant for it.
        signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED_SIGNALS)
        try:
            process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _FORWARDED_SIGNALS)
            to_supervisor.close()
        return _Child(process, pipe)

    def _run_child(self, number: int, supervisor: Connection, supervisor_pid: int) -> None:
        # In a process group of its own, it gets Ctrl-C from the supervisor, and not from the terminal too.
        os.setpgid(0, 0)
        for signal_number in _FORWARDED_SIGNALS:
            signal.signal(signal_number, signal.SIG_DFL)
        # SIGHUP stays blocked until the router is able to reload.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (signal.SIGTERM, signal.SIGINT))
        threading.Thread(target=_stop_when_orphaned, args=(supervisor_pid,), daemon=True).start()
        processes = ProcessGroup(self._folder, number, len(self._slots), supervisor)
        try:
            self._serve(self._settings, self._listeners, processes)
        except SetupError as error:
            supervisor.send(error)
            sys.exit(1)
        finally:
            logging.shutdown()  # a forked process runs no exit handlers

    def _drain(self) -> None:
        for listener in self._listeners:
            listener.close()
        deadline = time.monotonic() + self._settings.server.drain_timeout_s + _KILL_MARGIN_S
        signal_number: int | None = signal.SIGTERM
        while alive := [slot.child for slot in self._slots if slot.child and slot.child.process.is_alive()]:
            if signal_number:
                for child in alive:
                    child.send(signal_number)
            time.sleep(_POLL_S)
            signal_number = signal.SIGKILL if time.monotonic() > deadline else self._stop_signal()

    def _raise_last_refusal(self) -> None:
        """A process that could not save its state as it stopped makes our exit fail too."""
        for child in filter(None, (slot.child for slot in self._slots)):
            child.read_messages()
            if child.refusal:
                raise child.refusal


def _stop_when_orphaned(supervisor_pid: int) -> None:
    while os.getppid() == supervisor_pid:
        time.sleep(1)
    os.kill(os.getpid(), signal.SIGTERM)
