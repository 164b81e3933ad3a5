"""Running `warmroute up` as a user does."""

import contextlib
import json
import re
import shlex

import psutil

from tests.support.cluster import WARMROUTE, Process, Router, free_port, wait_until


@contextlib.contextmanager
def up(folder, *arguments, command=WARMROUTE, environment=(), timeout_s=90):
    """Gives the router once `up` says that it is ready. `router.family` lists every process of the fleet."""
    port = free_port()
    environment = {"TMPDIR": str(folder), **dict(environment)}
    process = Process([*command, "up", f"--port={port}", *arguments], folder / "up.log", environment, folder)
    router = Router(port, process)
    router.family = []
    try:
        process.wait_until(lambda: "Ctrl-C stops everything" in process.output(), timeout_s)
        router.family = psutil.Process(process.pid).children(recursive=True)
        yield router
    finally:
        process.kill()
        for member in survivors(router.family):
            member.kill()


def survivors(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    return list(filter(is_alive, processes))


def assert_all_ended(processes):
    assert processes
    wait_until(lambda: not survivors(processes), 20, lambda: f"left running: {survivors(processes)}")


def follow_the_curl_line(router, headers=(), **fields):
    """Sends the request that `up` suggests."""
    [line] = re.findall(r"^curl .*", router.process.output(), re.MULTILINE)
    words = shlex.split(line)
    assert f"{router.url}/v1/chat/completions" in words
    return router.post("/v1/chat/completions", json.loads(words[words.index("-d") + 1]) | fields, headers)
