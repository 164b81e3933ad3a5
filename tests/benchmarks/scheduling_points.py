"""The cases of the scheduling benchmark: what traffic, on what fleet, at what load."""

import functools
import lzma
from collections import Counter
from pathlib import Path
from random import Random

from msgspec import Struct
from msgspec.structs import replace

from warmroute_workers.replay import generated
from warmroute_workers.replay.simulation import Setup
from warmroute_workers.replay.traces import read_trace
from warmroute_workers.replay.workload import Conversation, reshape
from warmroute_workers.sim.step_times import StepTimes

# For each seed, factors on the times of prefill and of decode.
TIME_FACTORS = ((1.0, 1.0), (1.3, 0.7), (0.7, 1.3))
TRACE_FILES = {"mooncake": "mooncake_conversation.jsonl.xz", "weka": "weka_claude_code.jsonl.xz"}
_WORKERS = 4
_CONTEXT_TOKENS = 131_072
_WEKA_TURNS = 150


def base_setup(workers, seed, tier_factor=0):
    """A tier holds `tier_factor` times the GPU's cache, and comes with pulls."""
    prefill, decode = TIME_FACTORS[seed]
    base = StepTimes()
    times = StepTimes(
        step_s=base.step_s * decode,
        context_token_s=base.context_token_s * decode,
        early_token_s=base.early_token_s * prefill,
        token_s=base.token_s * prefill,
        token_pair_s=base.token_pair_s * prefill,
    )
    setup = Setup(workers=[times] * workers, seed=seed, block_tokens=1024)
    return replace(setup, cpu_tier_tokens=tier_factor * setup.cache_tokens, peer_pull=tier_factor > 0)


@functools.cache
def _half(path: Path, tuning):
    """The first half of each trace is for tuning, and the second for results.

    WEKA's conversations with subagents are all in the first half, so they are moved to the second.
    """
    conversations = read_trace(path, fan_out=True)
    with lzma.open(path) as lines:
        is_first = [
            2 * number < len(conversations) and b'"subagent"' not in line for number, line in enumerate(lines)
        ]
    return [each for each, first in zip(conversations, is_first, strict=True) if first == tuning]


@functools.lru_cache(3)
def weka(traces: Path, count, seed, max_pause_s, tuning=False):
    """So many conversations. If that is more than there are, some come again as strangers."""
    fitting = [
        fitted
        for each in _half(traces / TRACE_FILES["weka"], tuning)
        for fitted in reshape(
            [each], context_tokens=_CONTEXT_TOKENS, max_pause_s=max_pause_s, max_requests=_WEKA_TURNS
        )[0]
    ]
    Random(seed).shuffle(fitting)
    [(preamble, _)] = Counter(each.turns[0].pieces[0][1] for each in fitting).most_common(1)
    laps = (divmod(number, len(fitting)) for number in range(count))
    return [
        _renamed(fitting[position], lap << 24, preamble) if lap else fitting[position]
        for lap, position in laps
    ]


def _renamed(conversation, offset, kept):
    def pieces(old):
        return tuple((end, stream if stream == kept else stream + offset) for end, stream in old)

    turns = [
        replace(
            turn,
            pieces=pieces(turn.pieces),
            echoed=pieces(turn.echoed),
            subagents=tuple(_renamed(each, offset, kept) for each in turn.subagents),
        )
        for turn in conversation.turns
    ]
    return replace(conversation, turns=turns)


class Agents(Struct, frozen=True):
    """So many conversations of WEKA's trace at once. One that ends is replaced."""

    concurrency: int
    window_s: tuple[float, float]
    tier_factor: int = 0
    max_pause_s: float = 3600.0

    def __call__(self, traces, seed, tuning=False):
        setup = base_setup(_WORKERS, seed, self.tier_factor)
        conversations = weka(traces, 600, seed, self.max_pause_s, tuning)
        return conversations, replace(setup, concurrency=self.concurrency, window_s=self.window_s)


def fan_out(traces, seed, tuning=False):
    return generated.fan_out(340, seed + 100 * tuning), base_setup(_WORKERS, seed, tier_factor=2)


def chat(traces, seed, tuning=False):
    window = _half(traces / TRACE_FILES["mooncake"], tuning)[1500 * seed :][:3000]
    conversations = [Conversation(each.start_s - window[0].start_s, each.turns) for each in window]
    fitting, _ = reshape(conversations, context_tokens=_CONTEXT_TOKENS, max_pause_s=0.0)
    return fitting, replace(base_setup(_WORKERS, seed), block_tokens=512, speed=0.8)


# Each gives conversations and a set-up.
CASES = {
    "Agents": Agents(40, (1000.0, 4600.0)),
    "Agents, tier": Agents(40, (1000.0, 4600.0), tier_factor=4),
    "Busy agents, tier": Agents(75, (1000.0, 3000.0), tier_factor=4),
    "Saturation, tier": Agents(100, (1000.0, 3000.0), tier_factor=4),
    "Overload": Agents(40, (200.0, 1200.0), max_pause_s=20.0),
    "Fan-out, tier": fan_out,
    "Chat": chat,
}
