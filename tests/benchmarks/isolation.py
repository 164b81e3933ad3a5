"""What one client's worst does to another, and to the router's memory.

    python -m tests.benchmarks.isolation [priority] [bodies] [crowds] [--template qwen3] [--only TEXT]

The workers are simulated, with Qwen3's vocabulary. The rude client and the light one are two tenants.
"""

import argparse
import asyncio
import contextlib
import resource
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import psutil

from tests.benchmarks.rude_clients import CHAT, open_crowd, worst_bodies
from tests.benchmarks.scaling import one_message, peak_bytes, source_text, thread_seconds
from tests.support.cluster import Cluster, wait_until
from tests.support.models import shared_model

TENANTS = """
[[tenants]]
name = "rude"
keys = ["rude"]
priority = "low"
[[tenants]]
name = "light"
keys = ["light"]
priority = "high"
"""
RUDE, LIGHT = {"x-api-key": "rude"}, {"x-api-key": "light"}
SLOTS = 8
RUDE_SENDERS = 4
ROUND_S = 4.0


def start_router(cluster, worker):
    (config := cluster.folder / "tenants.toml").write_text(TENANTS)
    return cluster.add_router(f"--config={config}", "--log-level=warning", workers=[worker], admin_key="root")


def seconds(call):
    started_s = time.monotonic()
    answer = call()
    assert answer.status == 200, answer.body
    return time.monotonic() - started_s


def repeat(call, duration_s, pause_s=0.01):
    """How long each call took, in rising order."""
    end_s, times_s = time.monotonic() + duration_s, []
    while time.monotonic() < end_s:
        times_s.append(seconds(call))
        time.sleep(pause_s)
    return sorted(times_s)


def p99_ms(times_s):
    return times_s[int(len(times_s) * 0.99)] * 1e3


@contextlib.contextmanager
def flooding(router, count, send):
    """Calls `send` again and again on `count` threads. The router is killed at the end, to free them."""
    stop = Event()

    def flood():
        with contextlib.suppress(Exception):
            while not stop.is_set():
                send()

    with ThreadPoolExecutor(count) as threads:
        senders = [threads.submit(flood) for _ in range(count)]
        try:
            yield
            assert not any(sender.done() for sender in senders), "the flood broke off"
        finally:
            stop.set()
            router.kill()


def measure_priority(cluster, _):
    worker = cluster.add_worker_process("--", f"--max-num-seqs={SLOTS}", time_scale=1)
    router = start_router(cluster, worker)
    low = one_message("Go on.") | {"max_tokens": 200, "ignore_eos": True, "stream": True}
    slot_s = seconds(lambda: router.post(CHAT, low, RUDE))
    running = []

    def ask():
        running.append(worker.metric("vllm:num_requests_running"))
        return seconds(lambda: router.post(CHAT, one_message("Hello.") | {"max_tokens": 1}, LIGHT))

    alone_s = statistics.median(ask() for _ in range(5))
    running.clear()
    with flooding(router, 10 * SLOTS, lambda: router.post(CHAT, low, RUDE)):
        waits_s = [time.sleep(0.7) or ask() for _ in range(15)]
    worker.kill()
    print(
        f"{10 * SLOTS} low-priority streams on {SLOTS} slots, each of which holds a slot for {slot_s:.2f} s"
    )
    print(f"high-priority first token: {alone_s:.3f} s alone; in the flood", end=" ")
    print(f"{statistics.median(waits_s):.2f} s at the median, {max(waits_s):.2f} s at most")
    print(f"slots in use: {statistics.mean(running):.1f}\n")


def measure_bodies(cluster, only):
    worker = cluster.add_worker_process()
    print("| Body | MB | Status | CPU, s | Peak, MB | Light p99 alone, ms | Beside it | Slowest /health |")
    print("|---|---:|---:|---:|---:|---:|---:|---:|")
    for name, make in worst_bodies().items():
        if only in name:
            print(
                f"| {name} | {' | '.join(measure_body(start_router(cluster, worker), make()))} |", flush=True
            )
    worker.kill()


def measure_body(router, body):
    process, text = psutil.Process(router.process.pid), source_text(14_000)

    def light():
        return router.post(CHAT, one_message(f"{time.monotonic()} {text}") | {"max_tokens": 1}, LIGHT)

    def rude():
        return router.request("POST", body.path, body.content, body.headers | RUDE)

    light()
    alone_s = repeat(light, ROUND_S / 2)
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # forget the peak of loading
    before_bytes, before_s = peak_bytes(process), sum(thread_seconds(process))
    status = rude().status
    cpu_s, added_bytes = sum(thread_seconds(process)) - before_s, peak_bytes(process) - before_bytes
    with flooding(router, RUDE_SENDERS, rude), ThreadPoolExecutor(1) as thread:
        health = thread.submit(repeat, lambda: router.get("/health"), ROUND_S)
        beside_s = repeat(light, ROUND_S)
    milliseconds = (p99_ms(alone_s), p99_ms(beside_s), health.result()[-1] * 1e3)
    sizes = [f"{body.size_bytes / 1e6:.1f}", str(status), f"{cpu_s:.2f}", f"{added_bytes / 1e6:.0f}"]
    return sizes + [f"{each:.0f}" for each in milliseconds]


def measure_crowds(cluster, _):
    worker = cluster.add_worker_process("--", f"--max-num-seqs={SLOTS}", time_scale=1)
    router = start_router(cluster, worker)

    def open_count():
        gauges = ("queue_length", "worker_inflight", "open_body_bytes")
        return sum(router.metric(f"warmroute_{name}") for name in gauges) + worker.open_requests()

    async def come_and_go():
        with ThreadPoolExecutor(1) as thread:
            health = thread.submit(repeat, lambda: router.get("/health"), ROUND_S)
            crowd = await open_crowd(router.port, 2000 + 4 * SLOTS, 300, "x-api-key: rude\r\n")
            await asyncio.wrap_future(health)
        await asyncio.to_thread(wait_until, lambda: router.metric("warmroute_queue_length") >= 1900)
        queued_count = router.metric("warmroute_queue_length")
        print(f"{len(crowd)} connections at once: /health took {health.result()[-1] * 1e3:.0f} ms at most")
        for writer in crowd:
            writer.close()
        return queued_count, time.monotonic()

    queued_count, left_s = asyncio.run(come_and_go())
    wait_until(lambda: open_count() == 0)
    print(
        f"{queued_count:.0f} queued clients hung up: counters at zero after {time.monotonic() - left_s:.2f} s"
    )
    print("errors in the log:", router.process.output().count('"level":"error"'), end="\n\n")
    router.kill()
    worker.kill()


CASES = {"priority": measure_priority, "crowds": measure_crowds, "bodies": measure_bodies}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--template", default="qwen3")
    parser.add_argument("--only", default="", help="the bodies whose names hold this")
    given = parser.parse_args()
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 1 << 16), hard_limit))
    with Cluster(shared_model("qwen3", given.template)) as cluster:
        for name in given.cases:
            CASES[name](cluster, given.only)


if __name__ == "__main__":
    main()
