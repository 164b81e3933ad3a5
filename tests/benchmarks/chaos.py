"""Breaks one thing after another under steady load, and checks every reply against the unbroken one.

    python -m tests.benchmarks.chaos [--rounds 60] [--streams 1000] [--seed 1]

Four simulated workers that pull KV from each other, a prefill worker, two replicas and a real Redis. Each
round breaks one worker, the KV events of another, and the second replica or Redis, all at once, while a rude
client does its worst. The first replica lives throughout, to show its memory. The second splits all prefills.
The seed fixes the faults and each client's requests; their timing is the machine's.
"""

import argparse
import asyncio
import contextlib
import io
import itertools
import json
import random
import resource
import statistics
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field

import aiohttp
import psutil
import uvloop

from tests.benchmarks.rude_clients import open_crowd, worst_bodies
from tests.support.cluster import Cluster, wait_until
from tests.support.dialects import DIALECTS, Heard, hear, question
from tests.support.models import tiny_model
from tests.support.redis import RedisServer
from warmroute.prompt.renderer import load_renderer
from warmroute.request import Conversation, PlainPrompts
from warmroute_workers.sim.server.writer import Writer

FAULT_S = 4.0
PATIENCE_S = 240.0  # a request that takes longer counts as hung
TIME_SCALE = 25  # slow workers, so that two cores can carry a thousand streams
ROUTER_FLAGS = ("--stall-timeout-s=3", "--prompt-cache-mib=2", "--log-level=warning")
WORKER_FLAGS = ("--", "--num-gpu-blocks-override=8192", "--max-model-len=4096", "--replay-batches=200")
HANG_UP_STAGES = ("sending its body", "waiting", "at the first byte", "in mid-stream")
WRONG = ("wrong reply", "cut silently", "hung", "connection lost", "unexplained error")


@dataclass
class Tally:
    outcomes: Counter = field(default_factory=Counter)
    errors: Counter = field(default_factory=Counter)  # the explicit ones, by their last sentence
    faults: Counter = field(default_factory=Counter)
    moves: Counter = field(default_factory=Counter)  # of KV, by the replies' headers
    rudeness: Counter = field(default_factory=Counter)
    examples: list = field(default_factory=list)  # of what went wrong
    open_at_start: int = 0
    rss_mb: list = field(default_factory=list)  # after each round
    recoveries: dict = field(default_factory=dict)  # by the first replica's own count
    leftovers: dict = field(default_factory=dict)  # counters that did not return to zero
    tracebacks: list = field(default_factory=list)


class Site:
    def __init__(self, cluster, redis):
        self.cluster, self.redis = cluster, redis
        self.workers = [
            cluster.add_worker_process("--role=decode", "--peer-pull", *WORKER_FLAGS, time_scale=TIME_SCALE)
            for _ in range(4)
        ]
        self.workers.append(cluster.add_worker_process("--role=prefill", *WORKER_FLAGS, time_scale=2))
        self.replicas = [self._start_replica("auto"), self._start_replica()]
        self.all_replicas = list(self.replicas)

    def _start_replica(self, split="always"):
        flags = [
            f"--redis={self.redis.url}",
            f"--prefill-worker={self.workers[-1].url}",
            f"--prefill-split={split}",
        ]
        return self.cluster.add_router(*ROUTER_FLAGS, *flags, workers=self.workers[:-1], wait=False)

    def wait_until_ready(self):
        for replica in self.replicas:
            replica.wait_for(self.workers)

    def worker_faults(self, worker):
        """Each fault as (break, mend)."""
        return {
            "worker killed": (worker.kill, worker.restart),
            "worker frozen": (worker.process.freeze, worker.process.thaw),
            "worker hung": (lambda: worker.faults(hang=True), worker.faults),
            "worker failing": (lambda: worker.faults(status=500), worker.faults),
            "worker sent SIGTERM": (worker.process.popen.terminate, worker.restart),
        }

    def event_faults(self, worker):
        def change(action):
            return lambda: self.replicas[0].post(f"/admin/workers/{action}", {"url": worker.url})

        return {
            "worker drained": (change("drain"), change("undrain")),
            "events dropped": (lambda: worker.faults(drop_events=True), worker.faults),
            "events garbled": (lambda: worker.faults(garble_events=True), worker.faults),
        }

    def other_faults(self, _):
        process = self.replicas[-1].process
        return {
            "replica killed": (self._kill_replica, self._replace_replica),
            "replica frozen": (process.freeze, process.thaw),
            "Redis killed": (self.redis.kill, self.redis.start),
            "Redis frozen": (self.redis.freeze, self.redis.thaw),
            "Redis emptied": (self.redis.empty, lambda: None),
        }

    def _kill_replica(self):
        self.replicas.pop().kill()

    def _replace_replica(self):
        replica = self._start_replica()
        wait_until(lambda: replica.get("/ready").status == 200)
        self.replicas.append(replica)
        self.all_replicas.append(replica)

    def leftovers(self):
        counters = Counter(worker_requests=sum(worker.open_requests() for worker in self.workers))
        counters["requests_on_wrong_kv"] = sum(worker.wrong_kv_requests() for worker in self.workers)
        for replica in self.replicas:
            for name in ("warmroute_queue_length", "warmroute_open_body_bytes"):
                counters[name] += abs(replica.metric(name))
            for row in replica.workers().values():
                counters["inflight"] += abs(row["inflight"])
                counters["peer_inflight"] += abs(row["peer_inflight"])
                counters["inflight_tokens"] += sum(abs(rank["inflight_tokens"]) for rank in row["ranks"])
        return dict(+counters)


class Oracle:
    """What a simulated worker says to a question, worked out with no router between."""

    def __init__(self, settings):
        self._renderer = load_renderer(settings)
        self._writer = Writer(self._renderer, parses_reasoning=True)

    def reply(self, dialect, text, max_tokens):
        is_chat = dialect != "completions"
        if is_chat:
            ids = self._renderer.render(Conversation(messages=[{"role": "user", "content": text}])).ids
        else:
            ids = self._renderer.render_plain(PlainPrompts(prompts=[text]))[0].ids
        words = self._writer.improvise(ids, choice=0, chat=is_chat, thinking=False, least_tokens=0)
        tokens = list(itertools.islice(words, max_tokens))
        return Heard("".join(token.text for token in tokens), "", (len(ids), len(tokens)), ["finished"])


class Client:
    def __init__(self, site, oracle, session, tally, seed):
        self._site, self._oracle, self._session, self._tally = site, oracle, session, tally
        self._random = random.Random(seed)

    async def run(self, stop):
        await asyncio.sleep(self._random.uniform(0, 2))
        while not stop.is_set():
            outcome = await self._ask()
            self._tally.outcomes[outcome] += 1
            if outcome != "correct":
                await asyncio.sleep(0.2)

    async def _ask(self):
        draw = self._random
        dialect, max_tokens = draw.choice(DIALECTS), draw.randint(16, 70)
        text = f"{draw.randrange(20)} " + "read the file again " * 25 + f"{draw.getrandbits(200)}"
        stage = draw.choice(HANG_UP_STAGES) if draw.random() < 0.15 else None
        path, body = question(dialect, text, stream=bool(stage) or draw.random() < 0.9, max_tokens=max_tokens)
        share, wait_s = draw.random(), draw.uniform(0, 0.2)
        replicas = list(self._site.replicas)
        replica = replicas[int(share * len(replicas))]
        try:
            async with asyncio.timeout(PATIENCE_S):
                if stage:
                    await _hang_up(replica.port, path, json.dumps(body).encode(), stage, wait_s)
                    return f"hung up {stage}"
                async with self._session.post(replica.url + path, json=body) as response:
                    reply = await response.read()
                if source := response.headers.get("x-warmroute-kv-source"):
                    self._tally.moves["split" if source == self._site.workers[-1].url else "pull"] += 1
        except TimeoutError:
            return "hung"
        except (aiohttp.ClientError, OSError) as error:
            if replica not in self._site.replicas:
                return "connection error: its replica was killed"
            return self._wrong("connection lost", repr(error))
        return self._judge(dialect, response.status, reply, self._oracle.reply(dialect, text, max_tokens))

    def _judge(self, dialect, status, reply, unbroken):
        heard = hear(dialect, reply)
        if status == 200 and heard == unbroken:
            return "correct"
        if not heard.endings:
            return self._wrong("cut silently", reply[-300:])
        if heard.endings != ["error"] or not unbroken.text.startswith(heard.text):
            return self._wrong("wrong reply", f"{dialect}: {heard} for {unbroken}")
        if status not in (200, 429, 502, 503, 529):
            return self._wrong("unexplained error", reply[-300:])
        self._tally.errors[_last_sentence(reply)] += 1
        return "explicit error"

    def _wrong(self, outcome, detail):
        if len(self._tally.examples) < 10:
            self._tally.examples.append(f"{outcome}: {detail}")
        return outcome


async def _hang_up(port, path, body, stage, wait_s):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        writer.write(f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n".encode())
        writer.write(b"Connection: close\r\n\r\n" + (body[:50] if stage == "sending its body" else body))
        if stage in ("sending its body", "waiting"):
            await asyncio.sleep(wait_s)
        for _ in range({"at the first byte": 1, "in mid-stream": 6}.get(stage, 0)):
            await reader.read(1 << 16)


async def _be_rude(site, session, tally, stop):
    """Smaller versions of the worst bodies, and crowds that say nothing or leave all at once."""
    steady = site.replicas[0]
    for make in itertools.cycle(worst_bodies(scale=0.02).values()):
        body = make()
        crowd = await open_crowd(steady.port, 30, 100)
        crowd += [(await asyncio.open_connection("127.0.0.1", steady.port))[1] for _ in range(30)]
        with contextlib.suppress(TimeoutError):  # it leaves if it must wait
            async with (
                asyncio.timeout(2),
                session.post(
                    steady.url + body.path, data=io.BytesIO(body.content), headers=body.headers
                ) as response,
            ):
                tally.rudeness[f"bodies answered with {response.status}"] += 1
        await asyncio.sleep(1)
        for writer in crowd:
            writer.close()
        tally.rudeness["crowds that hung up"] += 1
        if stop.is_set():
            return


def _last_sentence(reply):
    message = reply.rpartition(b'"message":"')[2].partition(b'"')[0].decode()
    return message.partition(":")[0] if message.startswith("No worker") else message.rpartition(". ")[2]


async def _break_things(site, tally, rounds, draw):
    kinds = (site.worker_faults, site.event_faults, site.other_faults)
    # Each kind goes round in a shuffled order, so five rounds hold every fault.
    orders = [
        itertools.cycle(draw.sample(names, len(names))) for names in (list(k(site.workers[0])) for k in kinds)
    ]
    steady = site.replicas[0]
    for _ in range(rounds):
        await asyncio.sleep(1)
        chosen = {}
        for kind, order, worker in zip(kinds, orders, draw.sample(site.workers, 3), strict=True):
            name = next(order)
            chosen[name] = kind(worker)[name]
        tally.faults.update(chosen.keys())
        await asyncio.gather(*(asyncio.to_thread(_break_and_mend, *fault) for fault in chosen.values()))
        tally.rss_mb.append(psutil.Process(steady.process.pid).memory_info().rss / 1e6)


def _break_and_mend(break_it, mend_it):
    break_it()
    time.sleep(FAULT_S)
    mend_it()


async def _drive(site, tally, rounds, streams, seed):
    oracle, stop = Oracle(site.cluster.settings), asyncio.Event()
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as session:
        clients = [Client(site, oracle, session, tally, f"{seed} {number}") for number in range(streams)]
        async with asyncio.TaskGroup() as group:
            for client in clients:
                group.create_task(client.run(stop))
            group.create_task(_be_rude(site, session, tally, stop))
            await asyncio.sleep(3)
            tally.open_at_start = await asyncio.to_thread(_open_requests, site)
            await _break_things(site, tally, rounds, random.Random(seed))
            stop.set()


def _open_requests(site):
    gauges = ("warmroute_worker_inflight", "warmroute_queue_length")
    return int(sum(replica.metric(name) for replica in site.replicas for name in gauges))


def run_chaos(rounds, streams, seed):
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 1 << 16), hard_limit))
    tally = Tally()
    with (
        RedisServer() as redis,
        tempfile.TemporaryDirectory() as folder,
        Cluster(tiny_model(folder)) as cluster,
    ):
        site = Site(cluster, redis)
        site.wait_until_ready()
        uvloop.run(_drive(site, tally, rounds, streams, seed))
        site.wait_until_ready()
        with contextlib.suppress(AssertionError):
            wait_until(lambda: not site.leftovers(), 30)
        tally.leftovers = site.leftovers()
        for name in ("retries", "continuations", "failed_kv_moves"):
            tally.recoveries[name] = int(site.replicas[0].metric(f"warmroute_{name}_total"))
        logs = [line for replica in site.all_replicas for line in replica.process.output().splitlines()]
        tally.tracebacks = [line for line in logs if "Traceback" in line or '"exception"' in line][:5]
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in (("rounds", 60), ("streams", 1000), ("seed", 1)):
        parser.add_argument(f"--{name}", type=int, default=default)
    started_s = time.monotonic()
    tally = run_chaos(**vars(parser.parse_args()))
    print(f"{tally.outcomes.total()} requests in {time.monotonic() - started_s:.0f} s, simulated workers")
    print(f"open in the routers as the faults began: {tally.open_at_start}")
    sections = {
        "faults": tally.faults,
        "outcomes": dict.fromkeys(WRONG, 0) | tally.outcomes,
        "explicit errors": tally.errors,
        "KV moves": tally.moves,
        "the rude client": tally.rudeness,
        "by the first replica": tally.recoveries,
        "counters left above zero": tally.leftovers,
    }
    for title, counts in sections.items():
        print(f"{title}:" if counts else f"{title}: none")
        for name, count in sorted(counts.items()):
            print(f"{count:>9}  {name}")
    size = max(len(tally.rss_mb) // 4, 1)
    quarters = [statistics.median(tally.rss_mb[at : at + size]) for at in range(0, len(tally.rss_mb), size)]
    print("memory of the first replica, by quarter of the run:", *(f"{mb:.1f} MB" for mb in quarters))
    print(*tally.examples, *tally.tracebacks, sep="\n")
    raise SystemExit(bool(any(tally.outcomes[name] for name in WRONG) or tally.leftovers or tally.tracebacks))


if __name__ == "__main__":
    main()
