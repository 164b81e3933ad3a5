"""What choosing a worker costs, in CPU time. Prints rows of docs/benchmarks.md.

    python -m tests.benchmarks.choice

Every worker holds the shared preamble and three conversations, in 16-token blocks, and is answering one.
Block keys are computed before the clock starts, since they cost the same in any fleet.
"""

import gc
import time
from collections import deque
from statistics import median

from warmroute.routing.cache.index import CacheIndex
from warmroute.routing.job import Job
from warmroute.routing.scheduler import Scheduler
from warmroute_workers.replay.workload import TracePrefix, Turn

BLOCK_TOKENS, H100_BLOCKS = 16, 29_205
PREAMBLE_TOKENS, LONG_TOKENS, TURN_TOKENS = 12_000, 128_000, 160
ROUNDS, CHOICES = 7, 48


class Fleet:
    def __init__(self, workers):
        self.scheduler = Scheduler(seed=0)
        for number in range(workers):
            self.scheduler.add_target(str(number), None, CacheIndex("m", BLOCK_TOKENS, H100_BLOCKS, False))
        self._now = 0.0
        self._streams = 3 * workers + 2
        self._conversations = deque((LONG_TOKENS, stream) for stream in range(2, self._streams))
        self._running = deque()
        for _ in range(6 * workers):
            self.next_turn()

    def next_turn(self):
        tokens, stream = self._conversations.popleft()
        self._conversations.append((tokens + TURN_TOKENS, stream))
        job = self._job((PREAMBLE_TOKENS, 1), (tokens, stream))
        started_ns = time.thread_time_ns()
        lease = self.scheduler.submit(job, self._now)
        spent_ns = time.thread_time_ns() - started_ns
        self._first_token(lease)
        self._running.append(lease)
        if len(self._running) > len(self.scheduler.targets):
            self.scheduler.release(self._running.popleft(), self._now, ran=True)
        return spent_ns

    def short_chat(self):
        """From submission to release."""
        self._streams += 1
        job = self._job((200, self._streams))
        started_ns = time.thread_time_ns()
        lease = self.scheduler.submit(job, self._now)
        self._first_token(lease)
        self.scheduler.release(lease, self._now, ran=True, output_tokens=1, cached_tokens=0)
        return time.thread_time_ns() - started_ns

    def _first_token(self, lease):
        self._now += 2e-5 * lease.charge.work
        self.scheduler.first_token(lease, self._now)

    def _job(self, *pieces):
        prefix = TracePrefix(Turn(pieces, 1))
        prefix.keys(BLOCK_TOKENS)
        return Job(prefix)


def medians_us(fleets, action):
    """The fleets take turns, so that a busy machine slows them alike."""
    rounds = [[[action(fleet) for _ in range(CHOICES)] for fleet in fleets] for _ in range(ROUNDS)]
    return [median(sum(each) / CHOICES for each in fleet) / 1000 for fleet in zip(*rounds, strict=True)]


def main():
    fleets = [Fleet(4), Fleet(64)]
    gc.freeze()
    few_us, many_us = medians_us(fleets, Fleet.next_turn)
    measured = f"{many_us / few_us:.1f} times ({many_us:.0f} and {few_us:.0f} µs)"
    print(f"| Choosing among 64 workers for a 128k-token turn, over 4 | {measured} |")
    few_us, many_us = medians_us(fleets, Fleet.short_chat)
    print(f"| Scheduling a short chat, among 4 and 64 workers | {few_us:.0f} and {many_us:.0f} µs |")


if __name__ == "__main__":
    main()
