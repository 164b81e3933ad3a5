"""Are 8,000 open rollouts all answered? python -m tests.benchmarks.rollouts

1,000 groups of 8 go at once to the generate route of a router with the recipe's settings, before 16 simulated
workers. The workers are paused for new weights until all are open, and once more half-way.
"""

import asyncio
import collections
import random
import resource
import tempfile
import time

import aiohttp
import psutil

from tests.support.cluster import Cluster
from tests.support.models import tiny_model
from tests.support.rollouts import GENERATE, recipe_flags, rollout

WORKERS, GROUPS, GROUP_SIZE, PROMPT_TOKENS, REPLY_TOKENS = 16, 1000, 8, 1024, 64


async def drive(router, workers):
    statuses, cached_tokens = collections.Counter(), []
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=900)

    async def ask(body):
        async with client.post(router.url + GENERATE, json=body) as response:
            reply = await response.json()
        statuses[response.status] += 1
        if response.status == 200:
            assert len(reply["choices"][0]["token_ids"]) == REPLY_TOKENS
            cached_tokens.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"])

    async def tell_workers(path):
        for worker in workers:
            (await client.post(worker.url + path)).release()

    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as client:
        prompts = [random.Random(group).choices(range(20, 400), k=PROMPT_TOKENS) for group in range(GROUPS)]
        bodies = [rollout(prompt, REPLY_TOKENS) for prompt in prompts for _ in range(GROUP_SIZE)]
        await tell_workers("/pause?mode=keep")
        tasks = [asyncio.create_task(ask(body)) for body in bodies]
        async with asyncio.timeout(600):
            while not statuses and await asyncio.to_thread(open_count, router) < len(bodies):
                await asyncio.sleep(1)
            print(f"open at once: {open_count(router):.0f}")
            await tell_workers("/resume")
            while statuses.total() < len(bodies) // 2:
                await asyncio.sleep(0.1)
            await tell_workers("/pause?mode=keep")
            await asyncio.sleep(5)
            await tell_workers("/resume")
            await asyncio.gather(*tasks)
    print(f"statuses: {dict(statuses)}; cached: {sum(cached_tokens) / PROMPT_TOKENS / len(bodies):.1%}")


def open_count(router):
    rows = router.workers().values()
    return sum(row["inflight"] for row in rows) + router.metric("warmroute_queue_length")


def main():
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with tempfile.TemporaryDirectory() as folder, Cluster(tiny_model(folder)) as cluster:
        workers = cluster.add_workers(WORKERS, time_scale=1, max_running=256)
        router = cluster.add_router(*recipe_flags(), "--probe-interval-s=1", "--log-level=warning")
        process, started_s = psutil.Process(router.process.popen.pid), time.monotonic()
        cpu_s = sum(process.cpu_times()[:2])
        asyncio.run(drive(router, workers))
        cpu_ms = 1000 * (sum(process.cpu_times()[:2]) - cpu_s) / (GROUPS * GROUP_SIZE)
        print(f"{time.monotonic() - started_s:.0f} s; the router: {cpu_ms:.1f} ms of CPU each,", end=" ")
        print(f"{process.memory_info().rss >> 20} MiB")
        print(router.process.output()[-2000:])


if __name__ == "__main__":
    main()
