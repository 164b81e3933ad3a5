"""Router CPU for an upstream's reply of 300 tokens to a client that does not stream, beside a bare proxy."""

import json
import statistics
import sys

import psutil

from tests.support.cluster import Cluster, Process, Server, free_port, wait_until
from tests.support.dialects import question
from tests.support.upstream import USAGE, chunk, endpoint, stream

_TOKENS, _REQUESTS, _ROUNDS = 300, 300, 3


def _reply(body):
    if body.get("stream"):
        return stream(*[chunk({"content": " word"})] * _TOKENS, chunk({}, "stop", usage=USAGE))
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": " word" * _TOKENS},
        "finish_reason": "stop",
    }
    return (
        200,
        {"content-type": "application/json"},
        json.dumps(chunk({}) | {"choices": [choice], "usage": USAGE}),
    )


def _cpu_ms(server, process, dialect):
    watched = psutil.Process(process.pid)
    before_s = sum(watched.cpu_times()[:2])
    for _ in range(_REQUESTS):
        assert server.post(*question(dialect, "Hi", stream=False, max_tokens=1000)).status == 200
    return (sum(watched.cpu_times()[:2]) - before_s) * 1000 / _REQUESTS


def main():
    with Cluster("unused") as cluster, endpoint() as hosted:
        hosted.reset(_reply)
        file, ports = cluster.folder / "warmroute.toml", (free_port(), free_port())
        file.write_text(f'[[models]]\nserved_model_name = "sim"\nupstream = ["{hosted.url}"]')
        ours = cluster.run("serve", f"--port={ports[0]}", "--config", file)
        proxy = [
            sys.executable,
            "-m",
            "tests.benchmarks.overhead.proxy",
            str(ports[1]),
            hosted.url[: -len("/v1")],
        ]
        bare = Process(proxy, cluster.folder / "bare.log", ())
        try:
            router, relay = (Server(f"http://127.0.0.1:{port}") for port in ports)
            for process in (ours, bare):
                wait_until(lambda process=process: psutil.Process(process.pid).net_connections())
            for dialect in ("chat", "messages", "responses"):
                pairs = [
                    (_cpu_ms(router, ours, dialect), _cpu_ms(relay, bare, "chat")) for _ in range(_ROUNDS)
                ]
                ours_ms, bare_ms = map(statistics.median, zip(*pairs, strict=True))
                print(f"{dialect}: {ours_ms:.2f} ms, {ours_ms / bare_ms:.1f} times the bare proxy")
        finally:
            bare.kill()


if __name__ == "__main__":
    main()
