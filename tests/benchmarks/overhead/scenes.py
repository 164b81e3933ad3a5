"""The runs. Each gives {row: {contender: [one figure a round]}}; contenders take turns within each round."""

import asyncio
import os
import sys
from collections import defaultdict
from functools import partial

from tests.benchmarks.overhead import measures
from tests.benchmarks.overhead.contenders import OURS, STEP_S, TOKENIZING, Arena
from tests.benchmarks.overhead.workloads import CHAT, MESSAGES, RESPONSES, Workloads, body
from tests.support.cluster import Reply


def _figures():
    return defaultdict(lambda: defaultdict(list))


def _in_turn(contenders, round_number):
    first = round_number % len(contenders)
    return contenders[first:] + contenders[:first]


def _await_all(contenders):
    for contender in contenders:
        contender.await_answers()
    return contenders


def _require_defaults_at_work(router):
    assert router.metric("warmroute_worker_event_batches_total") > 0, "no KV events reached the router"
    assert "fastokens" not in router.process.output(), "the fast tokenizer was not in use"


async def requests(model_name, round_count):
    """Sequential requests, before workers that answer at once."""
    figures = _figures()
    with Arena(model_name) as arena:
        # Ours has workers to itself, so that each of its prompts is new to them and brings its KV events.
        ours = arena.ours(arena.cluster.add_workers(2))
        contenders = _await_all([ours, *arena.peers(arena.cluster.add_workers(2), 0)])
        for contender in contenders:
            figures["memory"][contender.name].append(contender.memory_mb())
        workloads = Workloads(arena.folder)
        rows = {
            "short": (workloads.short_chats, contenders),
            "turn": (partial(workloads.turns, CHAT, 32_000), contenders),
            "messages turn": (partial(workloads.turns, MESSAGES, 32_000), [ours]),
            "cold": (workloads.cold_prompts, contenders),
            "last line": (workloads.new_last_lines, contenders),
            "long turn": (partial(workloads.turns, CHAT, 320_000, 6), [ours]),
        }
        async with measures.session() as client:
            for round_number in range(round_count + 1):  # the first only warms everything up
                print(f"{model_name}: requests, round {round_number} of {round_count}", file=sys.stderr)
                for row, (make_batch, entrants) in rows.items():
                    batch, lengths = make_batch(), set()
                    for contender in _in_turn(entrants, round_number):
                        cpu_ms, prompt_tokens = await measures.request_cpu_ms(client, contender, batch)
                        figures[row][contender.name] += [cpu_ms] if round_number else []
                        lengths |= {prompt_tokens} if contender.name in (OURS, *TOKENIZING) else set()
                    assert len(lengths) == 1, f"the routers made different prompts for {row}: {lengths}"
        _require_defaults_at_work(ours)
    return figures


async def chunks(model_name, round_count):
    """32 streams at once, from workers that keep an engine's pace."""
    figures = _figures()
    with Arena(model_name) as arena:
        workers = [arena.cluster.add_worker_process(time_scale=1) for _ in range(2)]
        ours = arena.ours(workers)
        contenders = _await_all([ours, *arena.peers(workers, STEP_S)])
        workloads = Workloads(arena.folder)
        entries = [(CHAT, each) for each in contenders] + [(MESSAGES, ours), (RESPONSES, ours)]
        for worker in workers:
            worker.script(Reply(text=" word" * 300, repeat=True))  # what the gRPC stand-ins say
        async with measures.session() as client:
            for round_number in range(round_count):
                print(f"{model_name}: streams, round {round_number + 1} of {round_count}", file=sys.stderr)
                for path, contender in _in_turn(entries, round_number):
                    waves = workloads.streams(path, 256), workloads.streams(path, 2)
                    figures[path][contender.name].append(
                        await measures.chunk_cpu_us(client, contender, path, *waves)
                    )
        _require_defaults_at_work(ours)
    return figures


async def stalls(model_name, round_count):
    """Twenty cold prompts of 200k tokens at once, beside eight streams."""
    figures = _figures()
    with Arena(model_name) as arena:
        # An adapter on each worker keeps the two kinds of request apart, so that only the router can stall.
        steady = arena.cluster.add_worker_process("--", "--lora-modules", "steady=x", time_scale=1)
        flooded = arena.cluster.add_worker_process("--", "--lora-modules", "flooded=x")
        os.setpriority(os.PRIO_PROCESS, flooded.process.pid, 19)  # in real use it has a machine of its own
        [ours] = _await_all([arena.ours([steady, flooded])])
        await asyncio.sleep(1)
        workloads = Workloads(arena.folder)
        async with measures.session() as client:
            for round_number in range(round_count):
                print(f"{model_name}: stalls, round {round_number + 1} of {round_count}", file=sys.stderr)
                cold = [body(CHAT, workloads.conversation(200_000), model="flooded") for _ in range(20)]
                streams = workloads.streams(CHAT, 15_000, 8, model="steady", ignore_eos=True)
                busy_ms, quiet_ms = await measures.token_gaps_ms(client, ours, streams, cold)
                figures["busy gap"][OURS].append(busy_ms)
                figures["quiet gap"][OURS].append(quiet_ms)
        _require_defaults_at_work(ours)
    return figures
