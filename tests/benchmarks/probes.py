"""The CPU that an idle router spends on watching its workers, whose /metrics page is a recorded one.

python -m tests.benchmarks.probes [WORKER_COUNT]
"""

import asyncio
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support.cluster import Cluster
from tests.support.models import tiny_model
from tests.support.shared import shared_path
from tests.support.stock import StockWorker

SECONDS = 20


async def measure(folder, worker_count):
    page = shared_path("vllm/captures/metrics-0.35.0.txt").read_text()
    workers = [
        await StockWorker(folder, name="sim", overrides={"/metrics": page}).start()
        for _ in range(worker_count)
    ]
    with Cluster(folder) as cluster:
        router = await asyncio.to_thread(cluster.add_router, "--probe-interval-s=1", workers=workers)
        process = psutil.Process(router.process.pid)
        before_s = sum(process.cpu_times()[:2])
        await asyncio.sleep(SECONDS)
        used_ms = 1000 * (sum(process.cpu_times()[:2]) - before_s) / SECONDS
    await asyncio.gather(*(worker.stop() for worker in workers))
    print(f"{worker_count} workers: {used_ms:.1f} ms of CPU a second, {used_ms / worker_count:.2f} for each")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        asyncio.run(measure(tiny_model(Path(name)), int(sys.argv[1]) if sys.argv[1:] else 64))
