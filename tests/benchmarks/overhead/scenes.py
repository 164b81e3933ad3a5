"""The runs. Each gives {row: {contender: [one figure a round]}}; contenders take turns within each round."""

import asyncio
import os
import sys
from collections import defaultdict
from functools import partial

from tests.benchmarks.overhead import measures
from tests.benchmarks.overhead.contenders import EVENT_PER_TOKEN, OTHER_TREE, OURS, STEP_S, TOKENIZING, Arena
from tests.benchmarks.overhead.workloads import CHAT, MESSAGES, RESPONSES, AgentSession, Workloads, body
from warmroute_workers.sim.step_times import StepTimes

_REPLY_TOKENS = 400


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


def _others_of_ours(arena, add_workers, other_tree):
    return [arena.ours(add_workers(other_tree), name=OTHER_TREE, tree=other_tree)] if other_tree else []


async def requests(model_name, round_count, other_tree=None, only_rows=()):
    """Sequential requests, before workers that answer at once."""
    figures = _figures()
    with Arena(model_name) as arena:
        # Each of ours has workers to itself, so that its prompts are new to them and bring their KV events.
        def add_workers(tree=None):
            return [arena.worker(0, tree), arena.worker(0, tree)] if tree else arena.cluster.add_workers(2)

        ours = [arena.ours(add_workers()), *_others_of_ours(arena, add_workers, other_tree)]
        ours.append(arena.with_accounts(add_workers()))
        peers = arena.peers(add_workers(), 0)
        tokenizing = [*ours, *(peer for peer in peers if peer.name in TOKENIZING)]
        for contender in _await_all([*ours, *peers]):
            figures["memory"][contender.name].append(contender.memory_mb())
        workloads = Workloads(arena.folder)
        rows = {
            "agent": (workloads.agent_turns, tokenizing),
            "long turn": (partial(workloads.turns, CHAT, 320_000, 6), tokenizing),
            "turn": (partial(workloads.turns, CHAT, 32_000), ours + peers),
            "cold": (workloads.cold_prompts, ours + peers),
            "last line": (workloads.new_last_lines, ours + peers),
            "short": (workloads.short_chats, ours + peers),
        }
        if model_name != "qwen3":  # SmolLM2's template shows no tools
            del rows["agent"]
        rows = {name: row for name, row in rows.items() if name in (only_rows or rows)}
        async with measures.session() as client:
            for round_number in range(round_count + 1):  # the first only warms everything up
                print(f"{model_name}: requests, round {round_number} of {round_count}", file=sys.stderr)
                for row, (make_batch, entrants) in rows.items():
                    batch, lengths = make_batch(), set()
                    for contender in _in_turn(entrants, round_number):
                        own = (
                            batch[OURS if contender in ours else contender.name] if row == "agent" else batch
                        )
                        cpu_ms, prompt_tokens = await measures.request_cpu_ms(client, contender, own)
                        figures[row][contender.name] += [cpu_ms] if round_number else []
                        lacks_tools = row == "agent" and contender.name == TOKENIZING[1]
                        lengths |= {prompt_tokens} if contender in tokenizing and not lacks_tools else set()
                    assert len(lengths) == 1, f"the routers made different prompts for {row}: {lengths}"
        _require_defaults_at_work(ours[0])
    return figures


def _streaming_contenders(arena, worker_count, time_scale, reply_tokens, other_tree):
    """Ours with and without its interval, each before workers of its own, and the peers."""

    def add_workers(tree=None):
        return [arena.worker(time_scale, tree, reply_tokens + 50) for _ in range(worker_count)]

    workers = add_workers()
    ours = [arena.ours(workers), arena.ours(add_workers(), "--stream-interval-ms=0", name=EVENT_PER_TOKEN)]
    ours += _others_of_ours(arena, add_workers, other_tree)
    return _await_all(ours), _await_all(arena.peers(workers, STEP_S))


async def agent_turns(model_name, round_count, other_tree=None):
    """Three agents at once, each with 140k tokens of prompt and 400 of reply, at one pace for all routers."""
    figures = _figures()
    with Arena(model_name) as arena:
        time_scale = STEP_S / StepTimes().duration_s(1, 140_000, 0)
        ours, peers = _streaming_contenders(arena, 3, time_scale, _REPLY_TOKENS, other_tree)
        contenders = [*ours, *(peer for peer in peers if peer.name in TOKENIZING)]
        text = Workloads(arena.folder).text
        sessions = [AgentSession(text) for _ in range(3)]
        async with measures.session() as client:
            for round_number in range(round_count + 1):  # the first is cold
                print(f"{model_name}: agents, round {round_number} of {round_count}", file=sys.stderr)
                turns = []
                for _ in range(2):
                    for session in sessions:
                        session.step()
                    turns.append([each.bodies(stream=True, max_tokens=_REPLY_TOKENS) for each in sessions])
                for contender in _in_turn(contenders, round_number):
                    path, name = (MESSAGES, OURS) if contender in ours else (CHAT, contender.name)
                    waves = [[bodies[name] for bodies in turn] for turn in turns]
                    measured = await measures.streamed_turn_cpu_ms(
                        client, contender, path, waves, _REPLY_TOKENS
                    )
                    for row, figure in zip(("whole turn", "events"), measured, strict=True):
                        figures[row][contender.name] += [figure] if round_number else []
        _require_defaults_at_work(ours[0])
    return figures


async def tokens(model_name, round_count, other_tree=None):
    """32 streams at once, from workers that keep an engine's pace."""
    figures = _figures()
    with Arena(model_name) as arena:
        ours, peers = _streaming_contenders(arena, 2, 1, 256, other_tree)
        workloads = Workloads(arena.folder)
        entries = [(CHAT, each) for each in ours + peers]
        entries += [(path, each) for path in (MESSAGES, RESPONSES) for each in ours]
        async with measures.session() as client:
            for round_number in range(round_count + 1):  # in the first, ours learns its workers' pace
                print(f"{model_name}: streams, round {round_number} of {round_count}", file=sys.stderr)
                for path, contender in _in_turn(entries, round_number):
                    waves = {count: workloads.streams(path, count) for count in (2, 256)}
                    cpu_us = await measures.token_cpu_us(client, contender, path, waves)
                    figures[path][contender.name] += [cpu_us] if round_number else []
        _require_defaults_at_work(ours[0])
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
