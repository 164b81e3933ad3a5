"""Do three live replicas keep one router's hit rate? python -m tests.benchmarks.replicas [SEEDS]

Real routers and a real Redis, before four simulated workers that run in real time. Agents hold generated
conversations, and each turn goes to a replica chosen at random. Replicas without Redis are the control.
"""

import asyncio
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import aiohttp

from tests.support.cluster import Cluster
from tests.support.models import tiny_model
from tests.support.redis import RedisServer

WORKERS, BLOCKS, BLOCK_TOKENS = 4, 4096, 16
SYSTEM_TOKENS, FIRST_TOKENS, TURN_TOKENS, REPLY_TOKENS = 1000, 6000, 400, 32
TURNS, CONVERSATIONS_PER_AGENT = 12, 2
LOADS = (0.5, 1.5)  # live conversations over the fleet's KV memory
SETUPS = {"1 router": (1, False), "3 replicas": (3, True), "3 without Redis": (3, False)}


def ids(generator, count):
    return generator.choices(range(32, 127), k=count)


async def agent(session, routers, seed, results):
    generator = random.Random(seed)
    await asyncio.sleep(generator.uniform(0, 8))
    for _ in range(CONVERSATIONS_PER_AGENT):
        prompt = ids(random.Random(0), SYSTEM_TOKENS) + ids(generator, FIRST_TOKENS)
        for _ in range(TURNS):
            url = routers[int(generator.random() * len(routers))].url + "/v1/completions"
            body = {"model": "sim", "prompt": prompt, "max_tokens": REPLY_TOKENS, "ignore_eos": True}
            started_s = time.monotonic()
            async with session.post(url, json=body, raise_for_status=True) as reply:
                usage = (await reply.json())["usage"]
            cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
            results.append((cached_tokens, usage["prompt_tokens"], time.monotonic() - started_s))
            prompt = prompt + ids(generator, TURN_TOKENS)
            await asyncio.sleep(generator.uniform(0.2, 1.2))


async def drive(routers, load, seed):
    mean_tokens = FIRST_TOKENS + TURN_TOKENS * TURNS // 2
    agent_count, results = round(load * WORKERS * BLOCKS * BLOCK_TOKENS / mean_tokens), []
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(agent(session, routers, f"{seed}/{n}", results) for n in range(agent_count)))
    cached, prompts, durations_s = zip(*results, strict=True)
    return sum(cached) / sum(prompts), statistics.mean(durations_s)


def measure(model, load, router_count, shared, seed):
    with RedisServer() as redis, Cluster(model) as cluster:
        cluster.add_workers(WORKERS, time_scale=1, block_count=BLOCKS, block_tokens=BLOCK_TOKENS)
        flags = ["--log-level=warning", *(["--redis", redis.url] if shared else [])]
        return asyncio.run(drive([cluster.add_router(*flags) for _ in range(router_count)], load, seed))


def main(seed_count):
    print("| Load | Routers | Hit rate (each seed) | Mean seconds a turn |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        model = tiny_model(Path(folder))
        for load in LOADS:
            runs = {name: [] for name in SETUPS}
            for seed in range(seed_count):
                for name, setup in SETUPS.items():
                    runs[name].append(measure(model, load, *setup, seed))
            for name, figures in runs.items():
                hit_rates, durations_s = zip(*figures, strict=True)
                each = ", ".join(f"{rate:.3f}" for rate in hit_rates)
                means = f"{statistics.mean(hit_rates):.3f} ({each}) | {statistics.mean(durations_s):.2f}"
                print(f"| {load} | {name} | {means} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 3)
