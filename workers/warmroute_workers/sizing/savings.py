"""What routing saved on some traffic, and what would save more."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from math import ceil

from msgspec import Struct
from msgspec.structs import replace

from warmroute.gateway.capture import RequestLine
from warmroute_workers.replay.captures import Recorded, recorded
from warmroute_workers.replay.simulation import Setup
from warmroute_workers.replay.summary import Summary
from warmroute_workers.sim.step_times import StepTimes
from warmroute_workers.sizing.growth import TIER_FACTOR

NOISE = 0.05  # simulated figures that differ by less than this share are a tie
# The rules that follow the cache and need nothing from clients.
RIVALS = "sglang", "lmetric", "dynamo", "llmd_blend", "llmd_gate"
_LEAST_EDIT_SHARE = 0.01
_FIND_IT = "`warmroute diff` shows the change"
# By the role of the first message that differed from the turn before.
_EDITS = {
    "system": f"Keep the system prompt and the tools the same from turn to turn. {_FIND_IT}",
    "user": f"Stop the client from editing earlier user messages. {_FIND_IT}",
    "tool": f"Stop the client from trimming earlier tool results. {_FIND_IT}",
    "assistant": "Keep earlier replies as they were. If the template drops past thoughts, switch that off "
    "with `--default-chat-template-kwargs`",
}


class Step(Struct):
    """One change, and the seconds that it would save."""

    name: str
    advice: str
    prefill_s: float
    ttft_mean_s: float | None = None  # known where the change was simulated


class Savings(Struct):
    policies: dict[str, Summary]
    steps: list[Step]  # the most useful first
    recorded: Recorded | None
    simulated: bool = True


def find_savings(run: Callable[[Setup, str], Summary], setup: Setup, lines: Sequence[RequestLine]) -> Savings:
    """`lines` are the same requests as a capture recorded them, if it did."""
    policies = {name: run(setup, name) for name in ("warmroute", "round_robin", *RIVALS)}
    ours = policies["warmroute"]

    def gain(step: Step) -> float:
        return max(step.prefill_s / ours.prefill_s, (step.ttft_mean_s or 0.0) / ours.ttft_mean_s)

    steps = [step for step in _edits(lines, setup.workers[0]) if gain(step) >= _LEAST_EDIT_SHARE]
    for name, advice, changed in _fleet_changes(setup):
        after = run(changed, "warmroute")
        step = Step(name, advice, ours.prefill_s - after.prefill_s, ours.ttft_mean_s - after.ttft_mean_s)
        if gain(step) >= NOISE:
            steps.append(step)
    return Savings(policies, sorted(steps, key=gain, reverse=True), recorded(lines))


def _fleet_changes(setup: Setup) -> Iterator[tuple[str, str, Setup]]:
    tokens = TIER_FACTOR * (setup.cpu_tier_tokens or setup.cache_tokens)
    advice = f"Give each worker a host-memory tier of {tokens:,} tokens, with `--cpu-tier-gib`"
    yield "cpu_tier", advice, replace(setup, cpu_tier_tokens=tokens)
    added = ceil(len(setup.workers) / 4)
    workers = [setup.workers[0]] * (len(setup.workers) + added)
    yield "workers", f"Add {added} worker{'s' * (added > 1)}", replace(setup, workers=workers)


def _edits(lines: Sequence[RequestLine], times: StepTimes) -> Iterator[Step]:
    seconds: defaultdict[str, float] = defaultdict(float)
    for line in lines:
        if line.changed_role in _EDITS:
            tokens = line.changed_tokens
            pairs = tokens * ((line.cached_tokens or 0) + tokens / 2)
            seconds[line.changed_role] += times.duration_s(tokens, 0, pairs) - times.step_s
    return (Step(f"changed_{role}", _EDITS[role], seconds[role]) for role in seconds)
