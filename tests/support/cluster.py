"""Simulated workers and routers on loopback, for tests and benchmarks.

    with Cluster(tiny_model(tmp_path)) as cluster:
        workers = cluster.add_workers(2)
        router = cluster.add_router()
        workers[0].script(Reply(text="Hello"))
        router.post("/v1/chat/completions", {...}).json()

Every call here blocks, and the servers run elsewhere, so it serves plain and async tests alike.
"""

import asyncio
import contextlib
import http.client
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec
import uvloop

from warmroute.cli.options import to_flags
from warmroute.errors import SetupError
from warmroute.prompt.renderer import load_renderer
from warmroute.settings import RenderSettings
from warmroute_workers.network import claim_ports
from warmroute_workers.sim.server.options import SimOptions
from warmroute_workers.sim.server.script import Reply, ToolCall
from warmroute_workers.sim.server.worker import serving

__all__ = ["WARMROUTE", "Cluster", "Process", "Reply", "Server", "ToolCall", "free_port", "wait_until"]

WARMROUTE = [sys.executable, "-m", "warmroute_workers"]


# A server binds its port a moment after we chose it. So each test process has a range of its own, below
# the ports that the system gives out.
_FIRST_PORT = 30_000 + int(os.environ.get("PYTEST_XDIST_WORKER", "gw8")[2:]) % 9 * 300
_port_numbers = itertools.count(os.getpid())


def free_port():
    for number in itertools.islice(_port_numbers, 300):
        with contextlib.suppress(SetupError):
            return claim_ports("127.0.0.1", [_FIRST_PORT + number % 300])[0]
    raise AssertionError("no port is free")


def free_port_run(count):
    """The first of consecutive ports. They lie below the range from which other tests' sockets get theirs."""
    for first in range(20_000 + os.getpid() % 1000 * 10, 30_000, count):
        with contextlib.suppress(SetupError):
            return claim_ports("127.0.0.1", list(range(first, first + count)))[0]
    raise AssertionError(f"no {count} consecutive ports are free")


def wait_until(condition, timeout_s=60, describe=lambda: ""):
    """The first true value of `condition()`. A server that does not answer counts as false."""
    deadline = time.monotonic() + timeout_s
    pause_s = 0.01
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError, http.client.HTTPException):
            if value := condition():
                return value
        time.sleep(pause_s := min(pause_s * 1.5, 0.25))
    raise AssertionError(f"still not true after {timeout_s} s. {describe()}")


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)

    def events(self):
        """The JSON of each event of a stream, without [DONE]."""
        lines = [line[6:] for line in self.body.split(b"\n") if line.startswith(b"data: ")]
        return [json.loads(line) for line in lines if line != b"[DONE]"]


class Server:
    """Anything that answers HTTP at `url`."""

    def __init__(self, url, headers=()):
        self.url = url
        self.port = urlsplit(url).port
        self.headers = dict(headers)  # sent with every request

    def open(self, method, path, body=None, headers=(), timeout_s=120):
        """The response with its body unread. Closing it hangs up."""
        connection = http.client.HTTPConnection(urlsplit(self.url).hostname, self.port, timeout=timeout_s)
        content = body if body is None or isinstance(body, bytes) else msgspec.json.encode(body)
        headers = {"Content-Type": "application/json", "Connection": "close", **self.headers, **dict(headers)}
        connection.request(method, path, content, headers)
        return connection.getresponse()

    def request(self, method, path, body=None, headers=(), timeout_s=120):
        with self.open(method, path, body, headers, timeout_s) as response:
            return Answer(response.status, response.headers, response.read())

    def get(self, path, headers=()):
        return self.request("GET", path, None, headers)

    def post(self, path, body=None, headers=()):
        return self.request("POST", path, body, headers)

    def metric(self, name, **labels):
        """The sum of the samples with this name and these labels."""
        lines = self.get("/metrics").body.decode().splitlines()
        named = [line for line in lines if line.startswith((f"{name} ", f"{name}{{"))]
        wanted = [f'{key}="{value}"' for key, value in labels.items()]
        return sum(float(line.rpartition(" ")[2]) for line in named if all(each in line for each in wanted))


class Process:
    """A command with its output in a file. The caller's WARMROUTE_* variables do not reach it."""

    def __init__(self, command, log, environment=(), cwd=None):
        self.log = Path(log)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("WARMROUTE_")}
        inherited.pop("PYTHONDONTWRITEBYTECODE", None)  # compiling at every start is most of a test's time
        with self.log.open("ab") as output:
            self.popen = subprocess.Popen(
                list(map(str, command)),
                env=inherited | dict(environment),
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
            )
        self.pid = self.popen.pid

    def output(self):
        return self.log.read_text(errors="replace")

    def wait_until(self, condition, timeout_s=60):
        def while_alive():
            assert self.popen.poll() is None, f"it ended with status {self.popen.poll()}:\n{self.output()}"
            return condition()

        return wait_until(while_alive, timeout_s, lambda: self.output()[-4000:])

    def freeze(self):
        os.killpg(self.pid, signal.SIGSTOP)

    def thaw(self):
        os.killpg(self.pid, signal.SIGCONT)

    def terminate(self, timeout_s=60):
        """Sends SIGTERM, and returns the exit status."""
        self.popen.terminate()
        return self.popen.wait(timeout_s)

    def kill(self):
        if self.popen.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self.popen.wait()


class SimWorker(Server):
    """A simulated worker. `process` is None for one in this process."""

    def __init__(self, port, start, api_key=None):
        super().__init__(
            f"http://127.0.0.1:{port}", {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
        self._start = start
        self.process, self.kill = start()

    def script(self, *replies):
        """Replaces the waiting replies. A string stands for Reply(text=...)."""
        replies = [Reply(text=reply) if isinstance(reply, str) else reply for reply in replies]
        self._put("/sim/replies", replies)

    def faults(self, **faults):
        """Replaces the faults in force; with no arguments it heals the worker."""
        self._put("/sim/faults", faults)

    def requests(self):
        """The latest 64 generation requests, probes included, as {"path", "headers", "body"}."""
        return self.get("/sim/requests").json()["latest"]

    def request_count(self):
        return self.get("/sim/requests").json()["count"]

    def open_requests(self):
        return self.metric("vllm:num_requests_running") + self.metric("vllm:num_requests_waiting")

    def wrong_kv_requests(self):
        """How many requests ran on KV from a misused hand-over. Their words and logprobs are wrong too."""
        return self.metric("sim:wrong_kv_requests_total")

    def restart(self):
        """A new life on the same port, with an empty cache."""
        self.kill()
        self.process, self.kill = self._start()

    def _put(self, path, body):
        answer = self.request("PUT", path, body)
        assert answer.status == 204, answer.body


class Router(Server):
    def __init__(self, port, process, admin_key=None):
        super().__init__(f"http://127.0.0.1:{port}")
        self.process = process
        self.kill = process.kill
        self.admin_headers = {"Authorization": f"Bearer {admin_key}"} if admin_key else {}

    def workers(self):
        """The rows of /admin/workers, by URL."""
        answer = self.get("/admin/workers", self.admin_headers)
        assert answer.status == 200, answer.body
        return {row["url"]: row for row in answer.json()}

    def wait_for(self, workers, state="ready", timeout_s=60):
        def reached():
            rows = self.workers()
            return all(rows.get(worker.url, {}).get("state") == state for worker in workers)

        self.process.wait_until(reached, timeout_s)


class Cluster:
    """`render` holds rendering settings for all. The model's name is "sim" unless they say otherwise."""

    def __init__(self, model, **render):
        self.settings = RenderSettings(model=str(model), **{"served_model_name": "sim", **render})
        self.model = self.settings.served_name
        self.workers = []
        self._stack = contextlib.ExitStack()
        self.folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="cluster-")))
        self._loop = None
        self._renderers = {}

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def add_worker(self, *, port=None, render=(), **options):
        """A worker on a thread of this process. `options` are SimOptions; it is instant by default."""
        settings = msgspec.structs.replace(self.settings, **{"fast_engines": False, **dict(render)})
        if repr(settings) not in self._renderers:
            self._renderers[repr(settings)] = load_renderer(settings)
        options = SimOptions(**{"time_scale": 0, **options})
        port = port or free_port()

        def start():
            life = contextlib.AsyncExitStack()
            self._call(life.enter_async_context(serving(self._renderers[repr(settings)], options, port=port)))
            return None, self._stack.callback(lambda: self._call(life.aclose()))

        self.workers.append(SimWorker(port, start, options.api_key))
        return self.workers[-1]

    def add_workers(self, count, **options):
        return [self.add_worker(**options) for _ in range(count)]

    def add_worker_process(self, *flags, port=None, render=(), time_scale=0, environment=()):
        """`warmroute worker --engine sim FLAGS`, which can be frozen, and has a core of its own."""
        port = port or free_port()
        arguments = [
            "--engine=sim",
            f"--port={port}",
            f"--time-scale={time_scale}",
            *self._render_flags(render),
        ]

        def start():
            process = self.run(
                "worker", *arguments, *flags, environment={"TMPDIR": str(self.folder), **dict(environment)}
            )
            process.wait_until(lambda: Server(f"http://127.0.0.1:{port}").get("/health").status == 200)
            return process, process.kill

        self.workers.append(SimWorker(port, start))
        return self.workers[-1]

    def add_router(
        self, *flags, workers=None, port=None, render=(), admin_key=None, environment=(), wait=True
    ):
        """`warmroute serve FLAGS` before `workers` (by default, all so far), which `wait` sees ready."""
        workers = list(self.workers if workers is None else workers)
        arguments = ["--probe-interval-s=0.2", *self._render_flags(render)]
        arguments += [f"--worker={worker.url}" for worker in workers]
        arguments += [f"--admin-key={admin_key}"] if admin_key else []
        router = self.serve(*arguments, *flags, port=port, admin_key=admin_key, environment=environment)
        router.process.wait_until(lambda: router.get("/health").status == 200)
        if wait:
            router.wait_for(workers)
        return router

    def serve(self, *flags, port=None, admin_key=None, environment=()):
        """`warmroute serve FLAGS` with nothing but a port added, and not waited for.

        `admin_key` is the one that its flags or its file give it.
        """
        port = port or free_port()
        return Router(port, self.run("serve", f"--port={port}", *flags, environment=environment), admin_key)

    def run(self, *arguments, environment=()):
        """`warmroute ARGUMENTS` as a Process, killed when the cluster closes."""
        with tempfile.NamedTemporaryFile(dir=self.folder, suffix=".log", delete=False) as log:
            process = Process([*WARMROUTE, *arguments], log.name, environment)
        self._stack.callback(process.kill)
        return process

    def _render_flags(self, changes):
        return to_flags(msgspec.structs.replace(self.settings, **dict(changes)), RenderSettings)

    def _call(self, coroutine):
        if self._loop is None:
            self._loop = uvloop.new_event_loop()
            thread = threading.Thread(target=self._loop.run_forever, daemon=True)
            thread.start()
            self._stack.callback(self._loop.close)
            self._stack.callback(thread.join)
            self._stack.callback(self._loop.call_soon_threadsafe, self._loop.stop)
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)
