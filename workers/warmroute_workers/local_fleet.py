"""The processes of `warmroute up`: starting them, watching them and stopping them."""

import http.client
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import urlsplit

import click

from warmroute.errors import SetupError
from warmroute_workers.children import Child, stop
from warmroute_workers.network import own_server

_WARMROUTE = [sys.executable, "-m", "warmroute_workers"]
_POLL_S = 0.1
_PROGRESS_S = 10.0
_ROUTER_READY_S = 120.0
_LOG_LINES = 25
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 60.0
# A worker that dies sooner than this after coming up is failing again, so its next pause is doubled.
_LEAST_HEALTHY_RUN_S = 60.0


def say(message: str) -> None:
    click.echo(message)


class _Worker:
    """One worker's address, and the process that serves there now."""

    def __init__(self, url: str, command: list[str], environment: Mapping[str, str], log: Path) -> None:
        self.url = url
        self._command, self._environment, self._log = command, environment, log
        self._pause_s = _FIRST_PAUSE_S
        self._start()

    def _start(self) -> None:
        self.child = Child(self._command, self._environment, self._log)
        self._started_at = time.monotonic()
        self._up_at: float | None = None
        self._restart_at: float | None = None

    def is_up(self) -> bool:
        """Whether its present process has come up. Says so the first time."""
        if self._up_at is None and _answers(self.url, "/health"):
            self._up_at = time.monotonic()
            say(f"{self.url} is up after {self._up_at - self._started_at:.0f} s")
        return self._up_at is not None

    def report_end(self) -> None:
        say(f"The worker at {self.url} ended with status {self.child.status}. The end of {self._log}:")
        say(self.child.last_lines(_LOG_LINES))

    def keep_running(self) -> bool:
        """Takes the next step towards a running process, if there is none. Returns whether there is one."""
        now = time.monotonic()
        if self.child.status is None:
            self.is_up()
            return True
        if self._restart_at is None:
            if self._up_at is not None and now - self._up_at > _LEAST_HEALTHY_RUN_S:
                self._pause_s = _FIRST_PAUSE_S
            self.report_end()
            say(f"Restarting the worker at {self.url} in {self._pause_s:g} s")
            self._restart_at = now + self._pause_s
            self._pause_s = min(self._pause_s * 2, _LONGEST_PAUSE_S)
        elif now >= self._restart_at:
            self._start()
        return False


class LocalFleet:
    def __init__(self, *, worker_stop_timeout_s: float, router_stop_timeout_s: float) -> None:
        self._worker_stop_timeout_s = worker_stop_timeout_s + 5
        self._router_stop_timeout_s = router_stop_timeout_s + 5
        self._logs = Path(tempfile.mkdtemp(prefix="warmroute-logs-"))
        self._keep_logs = False
        self._workers: list[_Worker] = []
        self._router: Child | None = None

    def __enter__(self) -> "LocalFleet":
        say(f"Logs of the workers: {self._logs}")
        return self

    def __exit__(self, *exception: object) -> None:
        # The router goes first, so that open requests can end.
        uninterrupted = stop([self._router] if self._router else [], self._router_stop_timeout_s)
        stop(
            [worker.child for worker in self._workers], self._worker_stop_timeout_s if uninterrupted else 0.5
        )
        if not self._keep_logs:
            shutil.rmtree(self._logs, ignore_errors=True)

    def start_worker(
        self, arguments: Sequence[str], url: str, environment: Mapping[str, str], role: str | None = None
    ) -> None:
        log = self._logs / f"worker-{urlsplit(url).port}.log"
        self._workers.append(_Worker(url, [*_WARMROUTE, *arguments], {**os.environ, **environment}, log))
        devices = environment.get("CUDA_VISIBLE_DEVICES")
        kind = "prefill worker" if role == "prefill" else "worker"
        say(f"Starting a {kind} at {url}" + (f" on GPU {devices}" if devices else ""))

    def wait_for_workers(self) -> None:
        """There is no time limit: a big model may take an hour to download."""
        began = reported = time.monotonic()
        while waiting := [worker for worker in self._workers if not worker.is_up()]:
            # A first start that fails would only fail again, so it is not repeated.
            if ended := [worker for worker in self._workers if worker.child.status is not None]:
                self._keep_logs = True
                for worker in ended:
                    worker.report_end()
                raise SetupError("a worker failed to start")
            if time.monotonic() - reported > _PROGRESS_S:
                reported = time.monotonic()
                latest = waiting[0].child.last_lines(1)[:100]
                say(f"Waiting for {len(waiting)} worker(s), {reported - began:.0f} s: {latest}")
            time.sleep(_POLL_S)

    def start_router(self, arguments: Sequence[str], url: str) -> None:
        self._router = Child([*_WARMROUTE, *arguments])
        deadline = time.monotonic() + _ROUTER_READY_S
        while not _answers(url, "/ready"):
            self._check()
            if time.monotonic() > deadline:
                self._keep_logs = True
                raise SetupError("the router accepts none of its workers; its log above says why")
            time.sleep(_POLL_S)

    def watch(self) -> None:
        """Restarts workers that end, until interrupted or until the router has ended."""
        try:
            while True:
                self._check()
                time.sleep(_POLL_S * 2)
        except KeyboardInterrupt:
            say("Stopping once open requests have ended. Ctrl-C again stops at once.")
            raise

    def _check(self) -> None:
        for worker in self._workers:
            if not worker.keep_running():
                self._keep_logs = True
        if self._router and self._router.status is not None:
            raise SetupError(f"the router ended with status {self._router.status}")


def _answers(url: str, path: str) -> bool:
    try:
        with own_server(url, timeout_s=2) as connection:
            connection.request("GET", path)
            return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
