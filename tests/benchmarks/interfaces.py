"""The router's CPU time through each interface, beside a bare aiohttp pass-through of the same bytes."""

import asyncio
import base64
import contextlib
import random
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import NamedTuple

import click
import msgspec
import uvloop
from aiohttp import web

from tests.benchmarks.overhead import measures, report
from tests.benchmarks.overhead.contenders import CONTEXT_TOKENS, MODEL, OTHER_TREE, OURS, STEP_S, Arena
from tests.benchmarks.overhead.workloads import CHAT, MESSAGES, RESPONSES, AgentSession, Workloads, body
from tests.support.cluster import Router, free_port
from tests.support.upstream import USAGE, chunk, stream

EMBEDDINGS = "/v1/embeddings"
UPSTREAM = "upstream"
_BARE = "aiohttp proxy"
_DIMENSIONS = 1024
_IDLE_S = 10
_AHEAD_S = 0.4  # long enough for all of the work that is done ahead after a turn


class Row(NamedTuple):
    title: str
    model: str
    path: str
    bodies: Callable  # takes the workloads and the size factor, and yields requests without end
    count: int  # requests in a round
    is_paced: bool = False  # the worker takes 18 ms for a token, and a round's requests go at once
    pause_s: float = 0.0  # after each reply
    settle_s: float = measures.SETTLE_S  # after a round


def _agent_turns(workloads, size, images=(), **fields):
    session = AgentSession(workloads.text, 11_000 + int(129_000 * size), round(120 * size), images)
    while True:
        session.step()
        yield session.bodies(**fields)[OURS]


def _image(size_bytes):
    data = base64.b64encode(random.randbytes(size_bytes * 3 // 4)).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def _turns_with_image(workloads, size):
    return _agent_turns(workloads, size, [_image(20_000)])


def _images(_, size):
    count = min(round(20 * size), 60)  # a body may have 64 MiB
    while True:
        yield body(MESSAGES, [{"role": "user", "content": [_image(1_000_000) for _ in range(count)]}])


def _questions(path, prompt_tokens, reply_tokens=0, **fields):
    def bodies(workloads, size):
        while True:
            messages = [{"role": "user", "content": workloads.text(prompt_tokens)}]
            yield body(path, messages, max_tokens=int(reply_tokens * size) or 1, **fields)

    return bodies


def _cold_prompts(workloads, size):
    while True:
        yield body(CHAT, workloads.conversation(int(27_000 * size)))


def _embeddings(count, encoding, **fields):
    def bodies(workloads, size):
        while True:
            texts = [workloads.text(50) for _ in range(min(int(count * size), 2048))]
            yield msgspec.json.encode({"model": MODEL, "input": texts, "encoding_format": encoding, **fields})

    return bodies


_ROLLOUTS = _questions(CHAT, 500, 200, n=8, logprobs=True, return_token_ids=True, ignore_eos=True)
_ANSWERS = partial(_agent_turns, max_tokens=20)
ROWS = {
    "short": Row("Short chat", "qwen3", CHAT, _questions(CHAT, 190), 100),
    "cold": Row("Cold 27k prompt", "qwen3", CHAT, _cold_prompts, 6),
    "qwen": Row("140k turn, Qwen3", "qwen3", MESSAGES, _agent_turns, 8),
    "answer": Row(
        "The same, ending in an answer, with prefill ahead", "qwen3", MESSAGES, _ANSWERS, 4, pause_s=_AHEAD_S
    ),
    "no-pause": Row(
        "The same, but only every fourth turn has a pause", "qwen3", MESSAGES, _ANSWERS, 4, settle_s=_AHEAD_S
    ),
    "mistral": Row("140k turn, Mistral's format", "mistral", MESSAGES, _agent_turns, 8),
    "kimi": Row("140k turn, Kimi-K3", "kimi-k3", MESSAGES, _agent_turns, 8),
    "deepseek": Row("140k turn, DeepSeek V4", "deepseek-v4", MESSAGES, _agent_turns, 8),
    "image-turn": Row("140k turn with an image, Qwen3.6", "qwen3.6", MESSAGES, _turns_with_image, 8),
    "images": Row("20 images of 1 MB", "qwen3.6", MESSAGES, _images, 2),
    "rollouts": Row("8 rollouts of 200 tokens, with logprobs and ids", "qwen3", CHAT, _ROLLOUTS, 4, True),
    "embeddings": Row(
        "512 embeddings in base64", "qwen3", EMBEDDINGS, _embeddings(512, "base64", dimensions=_DIMENSIONS), 2
    ),
    "floats": Row(
        "512 embeddings as floats", "qwen3", EMBEDDINGS, _embeddings(512, "float", dimensions=_DIMENSIONS), 2
    ),
    **{
        f"upstream-{name.lower()}": Row(
            f"Upstream, whole reply of 300 tokens, {name}", UPSTREAM, path, _questions(path, 50, 300), 50
        )
        for name, path in (("chat", CHAT), ("Messages", MESSAGES), ("Responses", RESPONSES))
    },
    "upstream-floats": Row(
        "Upstream, 512 embeddings as floats", UPSTREAM, EMBEDDINGS, _embeddings(512, "float"), 2
    ),
}


class Endpoint:
    """Plays an upstream, or with `replayed` gives those bytes to every request."""

    def __init__(self):
        self.port, self.replayed = free_port(), None
        self.url = f"http://127.0.0.1:{self.port}"
        self._vector = msgspec.Raw(
            msgspec.json.encode([round(random.gauss(0, 0.03), 9) for _ in range(_DIMENSIONS)])
        )

    async def start(self, stack):
        app = web.Application(client_max_size=1 << 30)
        app.router.add_post("/{path:.*}", self._answer)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", self.port).start()

    async def _answer(self, request):
        asked = await request.read()
        if self.replayed:
            return web.Response(body=self.replayed, content_type="application/json")
        asked = msgspec.json.decode(asked)
        token_count = asked.get("max_tokens") or asked.get("max_completion_tokens") or 1
        if asked.get("stream"):
            _, headers, text = stream(
                *[chunk({"content": " word"})] * token_count, chunk({}, "stop", usage=USAGE)
            )
            return web.Response(text=text, headers=headers)
        if request.path == EMBEDDINGS:
            entry = {"object": "embedding", "embedding": self._vector}
            reply = {"object": "list", "data": [entry | {"index": n} for n in range(len(asked["input"]))]}
        else:
            message = {"role": "assistant", "content": " word" * token_count}
            choice = {"index": 0, "message": message, "finish_reason": "stop"}
            reply = {"id": "up-1", "object": "chat.completion", "created": 1, "choices": [choice]}
        reply |= {"model": MODEL, "usage": USAGE | {"total_tokens": 13}}
        return web.Response(body=msgspec.json.encode(reply), content_type="application/json")


async def _cpu_ms(client, contender, row, bodies):
    """Also returns the last reply."""
    before_s = contender.cpu_s()
    for wave in [bodies] if row.is_paced else [[each] for each in bodies]:
        replies = await asyncio.gather(*(measures.post(client, contender, row.path, each) for each in wave))
        await asyncio.sleep(row.pause_s)
    if row.is_paced:
        assert replies[-1][1].count(b'"finish_reason":"length"') == 8, "the rollouts were shorter than asked"
    await asyncio.sleep(row.settle_s)
    return (contender.cpu_s() - before_s) * 1e3 / len(bodies), replies[-1][1]


async def _longest_stall_ms(client, contender, row, request):
    """The most CPU time that the router spent between two answers of /health, while it served the request."""
    served, longest_s = asyncio.create_task(measures.post(client, contender, row.path, request)), 0
    while not served.done():
        before_s = contender.cpu_s()
        async with client.get(contender.url + "/health") as response:
            await response.read()
        longest_s = max(longest_s, contender.cpu_s() - before_s)
    await served
    return longest_s * 1e3


def _contenders(arena, row, endpoint, trees):
    if row.model == UPSTREAM:
        ours = [arena.ours_before_upstream(endpoint.url, name, tree) for name, tree in trees.items()]
        return [*ours, arena.litellm(endpoint.url)]
    time_scale, reply_tokens = (0.018 / STEP_S, None) if row.is_paced else (0, 50)
    return [
        arena.ours([arena.worker(time_scale, tree, reply_tokens)], name=name, tree=tree)
        for name, tree in trees.items()
    ]


async def _measure(rows, size, round_count, trees):
    """Rows that share their processes. Yields each one's cells."""
    async with contextlib.AsyncExitStack() as stack:
        first, endpoint = rows[0], Endpoint()
        model = "qwen3" if first.model == UPSTREAM else first.model
        arena = stack.enter_context(Arena(model, int(CONTEXT_TOKENS * max(size, 1))))
        await endpoint.start(stack)
        routers, bare = _contenders(arena, first, endpoint, trees), arena.proxy([endpoint.url])
        workloads, client = Workloads(arena.folder), await stack.enter_async_context(measures.session())
        for contender in (*routers, bare):
            await asyncio.to_thread(contender.await_answers)
        for row in rows:
            print(row.title, file=sys.stderr)
            figures, requests = defaultdict(list), row.bodies(workloads, size)
            # LiteLLM passes a Responses request on as it is, which the endpoint does not speak.
            entrants = [
                each for each in routers if each.name in trees or row.path == CHAT or row.path == EMBEDDINGS
            ]
            for round_number in range(round_count + 1):  # the first only warms everything up
                bodies = [next(requests) for _ in range(row.count if round_number else min(row.count, 3))]
                for contender in entrants[:: (-1) ** round_number]:
                    cpu_ms, reply = await _cpu_ms(client, contender, row, bodies)
                    figures[contender.name].append(cpu_ms)
                endpoint.replayed = reply
                figures[_BARE].append((await _cpu_ms(client, bare, row, bodies))[0])
                endpoint.replayed = None
            stalls_ms = [
                await _longest_stall_ms(client, routers[0], row, next(requests))
                for _ in range(1 if row.is_paced else 9)
            ]
            yield _cells(
                row.title, {name: each[1:] for name, each in figures.items()}, f"{median(stalls_ms):.1f}"
            )


def _idle(size, trees):
    count = round(64 * size)
    with Arena("smollm2") as arena:
        workers = arena.cluster.add_workers(count)
        ours = [arena.ours(workers, name=name, tree=tree) for name, tree in trees.items()]
        routers = [*ours, arena.smg_over_http([worker.url for worker in workers])]
        for router in routers:
            router.await_answers()
        for router in ours:
            Router(router.port, router.process).wait_for(workers, timeout_s=240)
        time.sleep(2)
        before_s = [router.cpu_s() for router in routers]
        time.sleep(_IDLE_S)
        spent_ms = {
            each.name: [(each.cpu_s() - at) * 1e3 / _IDLE_S]
            for each, at in zip(routers, before_s, strict=True)
        }
    return _cells(f"A second of idling with {count} workers", spent_ms, "")


def _cells(title, figures, stall):
    ours = figures.pop(OURS)
    ratios = {name: f"{report.ratio(ours, theirs):.2g}" for name, theirs in figures.items()}
    over_bare = ratios.pop(_BARE, "")
    peers = ", ".join(f"{ratio} of {name.removesuffix(' characters')}" for name, ratio in ratios.items())
    return [title, f"{median(ours):.1f}", over_bare and f"{float(over_bare):g}", peers, stall]


async def _run(names, size, round_count, trees):
    groups = defaultdict(list)
    for row in (ROWS[name] for name in names if name in ROWS):
        groups[row.model, row.is_paced].append(row)
    for rows in groups.values():
        async for cells in _measure(rows, size, round_count, trees):
            _print(cells)


def _print(cells):
    print("| " + " | ".join(cells) + " |", flush=True)


@click.command()
@click.option(
    "--only", "names", type=click.Choice([*ROWS, "idle"]), multiple=True, help="Run only these rows."
)
@click.option(
    "--size", type=click.FloatRange(0.1, 10), default=1.0, help="Multiplies the sizes in the titles."
)
@click.option("--rounds", type=click.IntRange(1, 99), default=3, show_default=True)
@click.option("--beside", type=click.Path(exists=True, resolve_path=True), help="Run another checkout too.")
def main(names, size, rounds, beside):
    names, trees = names or (*ROWS, "idle"), {OURS: None} | ({OTHER_TREE: beside} if beside else {})
    _print(["Work", "CPU, ms", "Over bare", "Beside a peer", "Longest stall, ms"])
    _print(["---", "---:", "---:", "---", "---:"])
    uvloop.run(_run(names, size, rounds, trees))
    if "idle" in names:
        _print(_idle(size, trees))


if __name__ == "__main__":
    main()
