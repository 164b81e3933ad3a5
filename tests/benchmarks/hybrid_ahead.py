"""The tokens that the newest vLLM's own scheduler computes on a hybrid model, over the least possible.

python -m tests.benchmarks.hybrid_ahead TRACE_FOLDER [--requests 1000]

One worker runs one request at a time, with replies of one token. The router's own requests count too.
The least is what an unlimited cache would leave, if a hit could end at any token.
"""

import argparse
import itertools
from collections import deque
from pathlib import Path
from random import Random

from tests.benchmarks.hybrid import MODEL, SHAPES, Routed, prompt_ids, turns_in_rotation
from tests.benchmarks.scheduling_points import weka
from tests.support.piped_engine import piped_engine
from warmroute.fleet.engines.vllm.events import decode_batch_lazily
from warmroute.routing.cache.keys import root_key
from warmroute.routing.job import Job
from warmroute_workers.replay.thoughts import drop_thoughts
from warmroute_workers.replay.workload import Conversation, Streams, Turn

LAYOUTS = ("qwen-unit", "qwen")  # with the match unit that `warmroute worker` sets, and without
_PAUSE_S = 2.0


class WorksAhead(Routed):
    """Drives the scheduler as the gateway does."""

    def __init__(self, engine, layout, prefill_ahead):
        super().__init__(engine, layout)
        self._scheduler.prefill_ahead = prefill_ahead
        self.computed_tokens = 0

    def answer(self, turns):
        """The turns arrive at once."""
        scheduler = self._scheduler
        self._now += _PAUSE_S
        jobs = [Job(self._prefix(turn), owner=turn) for turn in turns]
        leases = deque(filter(None, [scheduler.submit(job, self._now) for job in jobs]))
        while leases or scheduler.queue_length:
            if leases:
                self._serve(leases.popleft())
            self._now += 0.05
            leases += [lease for _, lease in scheduler.poll(self._now)]
        while pieces := scheduler.next_pieces(self._now):
            cached_tokens = self._compute(pieces[0].prefix)
            scheduler.ahead.end_piece(pieces[0], self._now, ran=True, cached_tokens=cached_tokens)

    def _serve(self, lease):
        scheduler, turn = self._scheduler, lease.job.owner
        if lease.primer:
            cached_tokens = self._compute(lease.primer.prefix)
            scheduler.ahead.end_primer(lease, self._now, ran=True, cached_tokens=cached_tokens)
        cached_tokens = self._compute(lease.job.prefix)
        scheduler.first_token(lease, self._now)
        scheduler.release(
            lease,
            self._now,
            ran=True,
            output_tokens=1,
            cached_tokens=cached_tokens,
            finish_reason=turn.finish_reason,
        )
        if not (turn.rewrite and scheduler.works_ahead):
            return
        ahead, rewrite, target = scheduler.ahead, turn.rewrite, self.target
        prefix = self._prefix(Turn(rewrite.pieces, 1))
        if turn.finish_reason != "stop":
            if ahead.wants_checkpoint("", target, rewrite.loop_steps):
                ahead.keep_checkpoint("", prefix, rewrite.parting_tokens, target, None, self._now)
        elif ahead.wants_forecast(""):
            ahead.foresee("", prefix, target, None, self._now)

    def _prefix(self, turn):
        return self._keys.prefix(root_key(MODEL, None, None), prompt_ids(turn))

    def _compute(self, prefix):
        cached_tokens, payloads = self._engine.run(prefix.ids_between(0, prefix.token_count))
        self.computed_tokens += prefix.token_count - cached_tokens
        self._now += 0.01 + 3e-5 * (prefix.token_count - cached_tokens)
        for payload in payloads:
            self.target.index.apply(decode_batch_lazily(payload).events, self._now)
        return cached_tokens


def tool_loops(requests):
    """Conversations that consist of loops of 2 to 12 steps."""
    random, streams = Random(0), Streams()

    def conversation():
        stream, tokens, turns = streams.fresh(), 4000, []
        while len(turns) < 30:
            for steps_left in reversed(range(random.randint(2, 12))):
                tokens += random.randint(200, 2400)
                reason = "tool_calls" if steps_left else "stop"
                turns.append(Turn(((tokens, stream),), 1, 0.0, reason, echoed=((tokens + 1, stream),)))
        return Conversation(0.0, turns)

    conversations = drop_thoughts(conversation() for _ in range(requests // 30 + 1))
    return [[turn] for turn in itertools.islice(turns_in_rotation(conversations), requests)]


def fan_out(*, behind_another):
    """Four requests share 20,000 new tokens. They find the worker idle, or computing another prompt."""
    streams, bursts = Streams(), []
    for _ in range(10):
        shared = 20_000, streams.fresh()
        turns = [Turn((shared, (21_000, streams.fresh())), 1) for _ in range(4)]
        bursts.append([Turn(((6000, streams.fresh()),), 1)] * behind_another + turns)
    return bursts


def least_tokens(bursts):
    reach, total = {}, 0  # how far earlier prompts went in each stream
    for turn in itertools.chain(*bursts):
        known = max(min(end, reach.get(stream, 0)) for end, stream in turn.pieces)
        total += max(turn.prompt_tokens - known, 1)
        for end, stream in turn.pieces:
            reach[stream] = max(reach.get(stream, 0), end)
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path)
    parser.add_argument("--requests", type=int, default=1000)
    given = parser.parse_args()
    trace = itertools.islice(turns_in_rotation(weka(given.traces, 100, 0, 0.0)), given.requests)
    traffic = {
        "Fan-out that waits": fan_out(behind_another=True),
        "Fan-out on an idle worker": fan_out(behind_another=False),
        "Tool loops, thoughts dropped": tool_loops(given.requests),
        "WEKA": [[turn] for turn in trace],
    }
    print(f"| Traffic | {' | '.join(f'{name}: with, without' for name in LAYOUTS)} |\n|---|---|---|")
    with piped_engine() as engine:

        def ratio(bursts, name, prefill_ahead):
            routed = WorksAhead(engine, SHAPES[name], prefill_ahead)
            for turns in bursts:
                routed.answer(turns)
            return f"{routed.computed_tokens / least_tokens(bursts):.2f}"

        for title, bursts in traffic.items():
            cells = [f"{ratio(bursts, name, True)}, {ratio(bursts, name, False)}" for name in LAYOUTS]
            print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
