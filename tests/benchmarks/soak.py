"""Whether the router's memory levels off once its bounded tables are full.

python -m tests.benchmarks.soak

The requests are like the chaos run's, but the two simulated workers are instant, so many more get through.
Each has 2,000 new tokens, which fills the tables that have no setting within the first half.
"""

import asyncio
import random
import tempfile

import aiohttp
import psutil
import uvloop

from tests.support.cluster import Cluster
from tests.support.dialects import DIALECTS, question
from tests.support.models import tiny_model

ROUNDS, CLIENTS, REQUESTS_EACH = 10, 16, 1250
ROUTER_FLAGS = (
    "--prompt-cache-mib=2",
    "--response-store-mib=2",
    "--conversation-cache-mib=2",
    "--log-level=warning",
)


async def client(session, url, draw):
    for _ in range(REQUESTS_EACH):
        text = f"{draw.randrange(20)} " + "read the file again " * 25 + draw.randbytes(1000).hex()
        path, body = question(draw.choice(DIALECTS), text, stream=True, max_tokens=2)
        if "messages" in body and draw.random() < 0.2:  # long enough for the conversation cache
            opening = {"role": "user", "content": f"{draw.randrange(200)} " + "read the file again " * 400}
            body["messages"][:0] = [opening, {"role": "assistant", "content": "Done."}]
        async with session.post(url + path, json=body, raise_for_status=True) as response:
            if draw.random() > 0.15:  # the others hang up
                await response.read()


async def drive(router):
    draw, process = random.Random(1), psutil.Process(router.process.pid)
    sizes_mb = []
    async with aiohttp.ClientSession() as session:
        for number in range(1, ROUNDS + 1):
            await asyncio.gather(*(client(session, router.url, draw) for _ in range(CLIENTS)))
            memory_mb = process.memory_info().rss / 1e6
            sizes_mb.append(memory_mb)
            print(f"{number * CLIENTS * REQUESTS_EACH:,} requests: {memory_mb:.0f} MB", flush=True)
    print(f"growth over the second half: {sizes_mb[-1] / sizes_mb[ROUNDS // 2 - 1] - 1:.1%}")


def main():
    with tempfile.TemporaryDirectory() as folder, Cluster(tiny_model(folder)) as cluster:
        for _ in range(2):
            cluster.add_worker_process("--", "--num-gpu-blocks-override=8192", "--max-model-len=8192")
        uvloop.run(drive(cluster.add_router(*ROUTER_FLAGS)))


if __name__ == "__main__":
    main()
