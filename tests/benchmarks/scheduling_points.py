"""The points of the scheduling benchmark: what traffic, on what fleet, at what load."""

import functools
from collections import Counter
from math import inf
from pathlib import Path
from random import Random
from statistics import fmean

from msgspec.structs import replace

from warmroute_workers.replay import generated
from warmroute_workers.replay.simulation import Setup, Simulation
from warmroute_workers.replay.traces import read_trace
from warmroute_workers.replay.workload import Conversation, reshape
from warmroute_workers.sim.step_times import StepTimes

WORKLOADS = ("mooncake", "weka", "shared-prefix", "hot-prefix", "no-sharing")
FLEETS = (4, 8, 32)
# For each seed, factors on the times of prefill and of decode.
TIME_FACTORS = ((1.0, 1.0), (1.3, 0.7), (0.7, 1.3))
TRACE_FILES = {"mooncake": "mooncake_conversation.jsonl.xz", "weka": "weka_claude_code.jsonl.xz"}
WINDOW_S = (200.0, 1200.0)
_WEKA_TURNS = 30
_SATURATING_RIVALS = ("lmetric", "llmd_blend")


def loads(workload):
    """Shares of the best rival's top rate; for WEKA, live conversations as a share of the KV memory."""
    special = {"weka": (0.5, 0.8, 1.1, 1.5), "mooncake": (0.4, 0.8, 0.95, 1.0, 1.1)}
    return special.get(workload, (0.4, 0.8, 0.95, 1.1))


def step_times(seed):
    prefill, decode = TIME_FACTORS[seed]
    base = StepTimes()
    return StepTimes(
        step_s=base.step_s * decode,
        context_token_s=base.context_token_s * decode,
        early_token_s=base.early_token_s * prefill,
        token_s=base.token_s * prefill,
        token_pair_s=base.token_pair_s * prefill,
    )


@functools.cache
def _halves(path: Path):
    """The first half of each trace is for tuning, and the second for results."""
    conversations = read_trace(path, fan_out=True)
    return conversations[: len(conversations) // 2], conversations[len(conversations) // 2 :]


@functools.lru_cache(3)
def traffic(traces: Path, workload, workers, seed, *, half=1):
    requests = max(1000, 125 * workers)
    if workload == "mooncake":
        count = max(requests, 3000)
        window = _halves(traces / TRACE_FILES[workload])[half][1000 * seed :][:count]
        conversations = [Conversation(each.start_s - window[0].start_s, each.turns) for each in window]
    elif workload == "shared-prefix":
        conversations = generated.shared_prefix(requests, seed, groups=20 * workers)
    else:
        conversations = generated.GENERATORS[workload](requests, seed)
    return reshape(conversations, context_tokens=131_072, max_pause_s=20.0)[0]


@functools.lru_cache(3)
def weka(traces: Path, count, seed, max_pause_s=20.0, context_tokens=131_072, half=1):
    """So many conversations. If that is more than there are, some come again as strangers."""
    conversations = _halves(traces / TRACE_FILES["weka"])[half]
    fitting = reshape(conversations, context_tokens=context_tokens, max_pause_s=max_pause_s)[0]
    Random(seed).shuffle(fitting)
    [(preamble, _)] = Counter(each.turns[0].pieces[0][1] for each in fitting).most_common(1)
    chosen = []
    for number in range(count):
        lap, position = divmod(number, len(fitting))
        # Subagents count among the turns.
        first = reshape(
            [fitting[position]], context_tokens=context_tokens, max_pause_s=inf, max_requests=_WEKA_TURNS
        )
        chosen.append(Conversation(0.0, _renamed(first[0][0].turns, lap << 24, preamble)))
    return chosen


def _renamed(turns, offset, kept):
    return [
        replace(
            turn,
            pieces=tuple((end, stream if stream == kept else stream + offset) for end, stream in turn.pieces),
            subagents=tuple(
                replace(each, turns=_renamed(each.turns, offset, kept)) for each in turn.subagents
            ),
        )
        for turn in turns
    ]


def steady_weka(traces: Path, setup, load, *, max_pause_s=20.0, context_tokens=131_072, half=1):
    """Traffic and a set-up in which an ended conversation is replaced until the window is over."""
    count = 150 * len(setup.workers)
    conversations = weka(traces, count, setup.seed, max_pause_s, context_tokens, half)
    return conversations, replace(
        setup, concurrency=weka_concurrency(conversations, setup, load), window_s=WINDOW_S
    )


def base_setup(workers, seed):
    return Setup(workers=[step_times(seed)] * workers, seed=seed)


def saturating_speed(conversations, setup):
    """The speed at which requests come as fast as the best rival answers them with full batches."""
    flooded = replace(setup, concurrency=32 * len(setup.workers))
    top_rate = max(_steady_rate(conversations, flooded, rival) for rival in _SATURATING_RIVALS)
    return top_rate / (len(conversations) / conversations[-1].start_s)


def _steady_rate(conversations, setup, policy):
    simulation, answered_at = Simulation(conversations, setup, policy), []
    simulation.run(lambda: answered_at.append(simulation.clock.now))
    first, last = setup.concurrency // 2, len(answered_at) - setup.concurrency
    return (last - first) / (answered_at[last] - answered_at[first])


def weka_concurrency(conversations, setup, load):
    """So many mean prompts are `load` times the fleet's KV memory."""
    mean_tokens = fmean(turn.prompt_tokens for each in conversations for turn in each.turns)
    return round(load * len(setup.workers) * setup.cache_tokens / mean_tokens)
