"""What one router spends on one batch of requests."""

import asyncio
import json
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from types import SimpleNamespace

import aiohttp

from tests.benchmarks.overhead.contenders import OURS
from tests.benchmarks.overhead.workloads import CHAT

SETTLE_S = 0.06  # for the work that follows a reply: KV events, metrics and the log
_LEAD_S, _QUIET_S = 3, 2


def session():
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Content-Type": "application/json"},
        timeout=aiohttp.ClientTimeout(total=120),
    )


async def post(client, contender, path, body):
    async with client.post(contender.url + path, data=body, headers=contender.headers) as response:
        content = await response.read()
    assert response.status == 200, f"{contender.name} answered {response.status}: {content[:300]}"
    return response.headers, content


async def request_cpu_ms(client, contender, batch):
    """The CPU time of a request, and the prompt length that was reported for the last."""
    for body in batch.unmeasured:
        await post(client, contender, batch.path, body)
    await asyncio.sleep(SETTLE_S)
    before_s = contender.cpu_s()
    for body in batch.measured:
        headers, content = await post(client, contender, batch.path, body)
    await asyncio.sleep(SETTLE_S)
    cpu_ms = (contender.cpu_s() - before_s) * 1e3 / len(batch.measured)
    if contender.name == OURS:
        assert headers["x-warmroute-prompt-mode"] == "ids"
    usage = json.loads(content)["usage"]
    return cpu_ms, usage.get("prompt_tokens") or sum(
        n or 0 for name, n in usage.items() if name.endswith("input_tokens")
    )


async def streamed_turn_cpu_ms(client, contender, path, waves, reply_tokens):
    """The CPU time of a whole turn, and its events. The bodies of a wave go at once."""
    before_s, replies = contender.cpu_s(), []
    for wave in waves:
        replies += await asyncio.gather(*(post(client, contender, path, body) for body in wave))
    await asyncio.sleep(SETTLE_S)
    cpu_ms = (contender.cpu_s() - before_s) * 1e3 / len(replies)
    _require_whole(contender, replies, reply_tokens)
    return cpu_ms, sum(content.count(b"data: ") for _, content in replies) / len(replies)


def _require_whole(contender, replies, reply_tokens):
    words = min(content.count(b"word") for _, content in replies)
    assert words >= 0.98 * reply_tokens - 1, f"{contender.name} sent {words} of {reply_tokens} tokens"


async def token_cpu_us(client, contender, path, waves_by_tokens):
    """What simultaneous long streams cost beyond short ones, for each further token."""
    spent = []
    for tokens, wave in sorted(waves_by_tokens.items()):
        cpu_ms, _ = await streamed_turn_cpu_ms(client, contender, path, [wave], tokens)
        spent.append((cpu_ms, tokens))
    (short_ms, short_tokens), (long_ms, long_tokens) = spent
    return (long_ms - short_ms) * 1e3 / (long_tokens - short_tokens)


async def token_gaps_ms(client, contender, stream_bodies, cold_bodies):
    """The p99 gap between the streams' tokens: while the cold prompts are in the router, and before that."""
    arrivals = [[] for _ in stream_bodies]

    async def follow(body, times):
        async with client.post(contender.url + CHAT, data=body) as response:
            assert response.status == 200, await response.text()
            async for _ in response.content.iter_any():
                times.append(time.monotonic())

    # Another process sends them, since this one must read its clock as each token comes.
    flooder = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    flood = flooder.submit(_flood, contender.url, cold_bodies, time.monotonic() + _LEAD_S + _QUIET_S)
    flooder.shutdown(wait=False)
    streams = [asyncio.create_task(follow(*each)) for each in zip(stream_bodies, arrivals, strict=True)]
    busy_from, busy_until = await asyncio.wrap_future(flood)
    assert not any(stream.done() for stream in streams), "a stream ended before the cold prompts did"
    for stream in streams:
        stream.cancel()
    await asyncio.gather(*streams, return_exceptions=True)

    def p99_ms(start, end):
        gaps = [b - a for times in arrivals for a, b in pairwise(times) if start < b <= end]
        return statistics.quantiles(gaps, n=100)[-1] * 1e3

    return p99_ms(busy_from, busy_until), p99_ms(busy_from - _QUIET_S, busy_from)


def _flood(url, bodies, start_at):
    """Sends them all at that time. Returns when it began, and when the last was answered."""

    async def send():
        async with session() as client:
            await asyncio.sleep(start_at - time.monotonic())
            began = time.monotonic()
            await asyncio.gather(
                *(post(client, SimpleNamespace(name=OURS, url=url, headers={}), CHAT, b) for b in bodies)
            )
            return began, time.monotonic()

    return asyncio.run(send())
