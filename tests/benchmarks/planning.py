"""The CPU time of `warmroute plan` and `warmroute report` on an hour of traffic. Prints a Markdown table.

python -m tests.benchmarks.planning TRACE_FOLDER

Each capture is recorded from a simulated fleet first. It all takes about three minutes.
"""

import argparse
import base64
import resource
import subprocess
import sys
import tempfile
from itertools import accumulate
from pathlib import Path
from random import Random

import msgspec
from msgspec.structs import replace

from tests.benchmarks.scheduling_points import base_setup, weka
from tests.benchmarks.simulated_runs import print_row, print_table_head
from warmroute.gateway.capture import CAPTURE_FORMAT, HASH_BYTES, FleetLine, RequestLine, Start
from warmroute.routing.cache.keys import shared_blocks
from warmroute_workers.replay.simulation import Simulation
from warmroute_workers.replay.workload import Conversation, Streams, Turn, block_keys

_HOUR_S = 3600.0
_BLOCK_TOKENS = 64


def agents(traces):
    """200 of WEKA's Claude Code conversations at once, on 16 workers."""
    setup = replace(base_setup(16, seed=0), block_tokens=512, concurrency=200, window_s=(400.0, _HOUR_S))
    return weka(traces, 1500, 0, 600.0), setup


def chats(traces):
    """Ten times as many requests: chats of up to five short turns behind 20 system prompts, on 8 workers."""
    random, streams = Random(0), Streams()

    def chat():
        system, stream = (800, streams.named(random.randrange(20))), streams.fresh()
        ends = accumulate(random.randint(200, 900) for _ in range(random.randint(1, 5)))
        return [
            Turn((system, (800 + end, stream)), random.randint(20, 400), random.uniform(2, 40), "stop")
            for end in ends
        ]

    starts_s = sorted(random.uniform(0, _HOUR_S) for _ in range(50_000))
    setup = replace(base_setup(8, seed=0), block_tokens=256)
    return [Conversation(start_s, chat()) for start_s in starts_s], setup


# Each with its goal for the p95 of the first token.
CASES = {"Agents": (agents, 5.0), "Short chats": (chats, 0.1)}


class Recording(Simulation):
    """Keeps the lines that `--capture` would write."""

    def __init__(self, conversations, setup):
        super().__init__(conversations, setup, "llmd_blend")
        fleet = FleetLine("model", len(setup.workers), 0, _BLOCK_TOKENS, setup.cache_tokens, 0)
        self.lines = [Start(CAPTURE_FORMAT), fleet]
        self._last_turns = {}

    def _answer(self, client, cached_tokens):
        turn, request_id = client.turn, str(len(self.timings))
        keys = block_keys(turn.pieces, _BLOCK_TOKENS)
        last_id, last_keys = self._last_turns.get(client, (None, None))
        depth = shared_blocks(last_keys, keys, 0) if last_keys and keys else 0
        self._last_turns[client] = request_id, keys
        hashes = b"".join((key % 256**HASH_BYTES).to_bytes(HASH_BYTES) for key in keys[depth:])
        line = RequestLine(
            id=request_id,
            model="model",
            start_unix_s=client.sent_at,
            duration_s=self.clock.now - client.sent_at,
            prompt_tokens=turn.prompt_tokens,
            output_tokens=turn.output_tokens,
            cached_tokens=cached_tokens,
            finish_reason=turn.finish_reason,
            block_tokens=_BLOCK_TOKENS,
            shares=(last_id, depth) if depth else None,
            hashes=base64.b64encode(hashes).decode(),
        )
        self.lines.append(line)
        super()._answer(client, cached_tokens)


def record(conversations, setup, path):
    """Returns the number of requests."""
    recording = Recording(conversations, setup)
    recording.run()
    path.write_bytes(msgspec.json.Encoder().encode_lines(recording.lines))
    return len(recording.timings)


def cpu_s(*arguments):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "warmroute_workers", *map(str, arguments), "--json"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main():
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("traces", type=Path, help="holds WEKA's trace")
    traces = options.parse_args().traces
    print_table_head("An hour of", "Requests", "`plan`, s", "`report`, s")
    with tempfile.TemporaryDirectory() as folder:
        capture = Path(folder, "capture.jsonl")
        for title, (traffic, goal_s) in CASES.items():
            requests = record(*traffic(traces), capture)
            plan_s, report_s = cpu_s("plan", capture, "--ttft-p95-s", goal_s), cpu_s("report", capture)
            print_row(title, f"{requests:,}", f"{plan_s:.0f}", f"{report_s:.0f}")


if __name__ == "__main__":
    main()
