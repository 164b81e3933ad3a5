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


def say(message: str) -> None:
    click.echo(message)


class LocalFleet:
    def __init__(self, *, worker_patience_s: float, router_patience_s: float) -> None:
        self._worker_patience_s = worker_patience_s + 5
        self._router_patience_s = router_patience_s + 5
        self._logs = Path(tempfile.mkdtemp(prefix="warmroute-logs-"))
        self._keep_logs = False
        self._workers: dict[str, Child] = {}
        self._router: Child | None = None

    def __enter__(self) -> "LocalFleet":
        say(f"Logs of the workers: {self._logs}")
        return self

    def __exit__(self, *exception: object) -> None:
        # The router goes first, so that open requests can end.
        patient = stop([self._router] if self._router else [], self._router_patience_s)
        stop(list(self._workers.values()), self._worker_patience_s if patient else 0.5)
        if not self._keep_logs:
            shutil.rmtree(self._logs, ignore_errors=True)

    def start_worker(self, arguments: Sequence[str], url: str, environment: Mapping[str, str]) -> None:
        log = self._logs / f"worker-{urlsplit(url).port}.log"
        self._workers[url] = Child([*_WARMROUTE, *arguments], {**os.environ, **environment}, log)
        devices = environment.get("CUDA_VISIBLE_DEVICES")
        say(f"Starting a worker at {url}" + (f" on GPU {devices}" if devices else ""))

    def wait_for_workers(self) -> None:
        """There is no time limit: a big model may take an hour to download."""
        began = reported = time.monotonic()
        waiting = list(self._workers)
        while waiting:
            time.sleep(_POLL_S)
            if self._report_ended_workers():
                raise SetupError("a worker failed to start")
            for url in [url for url in waiting if _answers(url, "/health")]:
                waiting.remove(url)
                say(f"{url} is up after {time.monotonic() - began:.0f} s")
            if waiting and time.monotonic() - reported > _PROGRESS_S:
                reported = time.monotonic()
                latest = self._workers[waiting[0]].last_lines(1)[:100]
                say(f"Waiting for {len(waiting)} worker(s), {reported - began:.0f} s: {latest}")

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
        """Runs until interrupted, or until the router or the last worker has ended."""
        try:
            while True:
                self._check()
                time.sleep(_POLL_S * 2)
        except KeyboardInterrupt:
            say("Stopping once open requests have ended. Ctrl-C again stops at once.")
            raise

    def _check(self) -> None:
        self._report_ended_workers()
        if self._router and self._router.status is not None:
            raise SetupError(f"the router ended with status {self._router.status}")
        if not self._workers:
            raise SetupError("every worker has ended")

    def _report_ended_workers(self) -> bool:
        ended = [url for url, worker in self._workers.items() if worker.status is not None]
        for url in ended:
            worker, self._keep_logs = self._workers.pop(url), True
            say(f"The worker at {url} ended with status {worker.status}. The end of {worker.log}:")
            say(worker.last_lines(_LOG_LINES))
        return bool(ended)


def _answers(url: str, path: str) -> bool:
    try:
        with own_server(url, timeout_s=2) as connection:
            connection.request("GET", path)
            return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
