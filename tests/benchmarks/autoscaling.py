"""Scaling on warmroute_wanted_workers, on queue length and on KV usage, through a simulated daily cycle.

python -m tests.benchmarks.autoscaling TRACE_FOLDER --results FOLDER [--seeds 0]

The autoscaler acts as Kubernetes does by default: every 15 s, upwards at once, and downwards to the
largest wish of the last 5 minutes. The router is ours in every run.
"""

from collections import deque
from functools import partial
from math import ceil, cos, pi
from random import Random
from statistics import fmean

import msgspec

from tests.benchmarks import scheduling_points as points
from tests.benchmarks.simulated_runs import Runs, parser, print_row, print_table_head
from warmroute_workers.replay.simulation import Simulation
from warmroute_workers.replay.workload import Conversation

DAY_S, START_UP_S, PERIOD_S, STABLE_S = 4 * 3600, 180, 15, 300
PEAK_STARTS_PER_S, TROUGH_SHARE, MOST_WORKERS = 0.025, 0.15, 12
# What one worker should carry, by each signal.
SIGNALS = {
    "wanted workers": (1,),
    "waiting requests": (0.5,),
    "open requests": (2, 3),
    "KV usage": (0.3, 0.4),
}


def day(traces, seed):
    random, starts, now = Random(seed), [], 0.0
    while (now := now + random.expovariate(PEAK_STARTS_PER_S)) < DAY_S:
        if random.random() < TROUGH_SHARE + (1 - TROUGH_SHARE) * (1 - cos(2 * pi * now / DAY_S)) / 2:
            starts.append(now)
    conversations = points.weka(traces, len(starts), seed, max_pause_s=300.0)
    return [Conversation(start_s, each.turns) for start_s, each in zip(starts, conversations, strict=True)]


class Scaled(Simulation):
    def __init__(self, conversations, setup, signal, share):
        super().__init__(conversations, setup, "warmroute")
        [self.scheduler] = self.router.schedulers
        self.signal, self.share = signal, share
        self.starting = deque()  # when each will be ready
        self.readings, self.wishes = deque(maxlen=60 // PERIOD_S), deque(maxlen=STABLE_S // PERIOD_S)
        self.leaving = []
        self.gpu_s = 0.0
        self.clock.at(0.0, self.scale)

    def scale(self, _):
        now, scheduler = self.clock.now, self.scheduler
        while self.starting and self.starting[0] <= now:
            self.starting.popleft()
            self._start_worker(self._setup.workers[0])
            number = len(self.engines) - 1
            self.router.add_worker(number, self._setup.capabilities(number, self.engines[number]))
        self.deliver_events()
        serving = list(scheduler.targets)
        self.wishes.append(min(max(self.wish(), 1), MOST_WORKERS))
        change = max(self.wishes) - len(serving) - len(self.starting)
        self.starting += [now + START_UP_S] * change
        for _ in range(-change):
            if self.starting:
                self.starting.pop()
                continue
            # Without deletion costs, Kubernetes takes the newest pod.
            by_cost = self.signal == "wanted workers"
            leaver = (
                min(serving, key=lambda each: scheduler.loss_cost_s(each.worker, now))
                if by_cost
                else serving[-1]
            )
            serving.remove(leaver)
            self.router.remove_worker(int(leaver.worker))
            self.leaving.append(leaver)
        self.leaving = [target for target in self.leaving if target.inflight]
        paid = len(serving) + len(self.leaving)
        self.gpu_s += PERIOD_S * (paid + len(self.starting))
        if now + PERIOD_S < DAY_S:
            self.clock.at(now + PERIOD_S, self.scale)

    def wish(self):
        if self.signal == "wanted workers":
            return self.scheduler.wanted_workers(self.clock.now)
        waiting = self.scheduler.queue_length + sum(len(engine.waiting) for engine in self.engines)
        readings = {
            "waiting requests": waiting,
            "open requests": waiting + sum(len(engine.running) for engine in self.engines),
            "KV usage": sum(engine.kv_usage for engine in self.engines),
        }
        self.readings.append(readings[self.signal])
        return ceil(fmean(self.readings) / self.share)


def simulate(traces, signal, share, seed):
    setup = msgspec.structs.replace(points.base_setup(2, seed), window_s=(0.0, DAY_S))
    simulation = Scaled(day(traces, seed), setup, signal, share)
    return msgspec.structs.asdict(simulation.run()) | {"gpu_hours": simulation.gpu_s / 3600}


def main():
    arguments = parser(__doc__).parse_args()
    runs = Runs(arguments.traces, arguments.results, arguments.seeds)
    print_table_head("Signal", "For each worker", "GPU-hours", "p95 TTFT, s", "Time, s", "Hit rate")
    for signal, shares in SIGNALS.items():
        for share in shares:
            row = runs.means(
                f"scaling_warmroute_{signal}_{share}", partial(simulate, runs.traces, signal, share)
            )
            figures = [f"{row[key]:.1f}" for key in ("gpu_hours", "ttft_p95_s", "e2e_mean_s")]
            print_row(signal, share, *figures, f"{row['hit_rate']:.2f}")


if __name__ == "__main__":
    main()
