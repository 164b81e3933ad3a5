"""The scheduler against its best rival at each point of a sweep, simulated. Prints Markdown tables.

python -m tests.benchmarks.scheduling TRACE_FOLDER --results FOLDER [--chart FILE.svg]

Each run is kept as a file in the results folder, so an interrupted sweep goes on where it stopped.
After a change to the scheduler, delete the files named *warmroute*.
"""

import argparse
import gc
import itertools
import sys
from pathlib import Path
from statistics import fmean

import msgspec
from msgspec.structs import replace

from tests.benchmarks import scheduling_points as points
from warmroute_workers.replay.chart import Panel, draw
from warmroute_workers.replay.simulation import POLICIES, Simulation

FIGURES = {"ttft_mean_s": "mean TTFT", "e2e_mean_s": "mean end-to-end", "ttft_p99_s": "p99 TTFT"}


class Sweep:
    def __init__(self, traces, results, seeds):
        self.traces, self.results, self.seeds = traces, results, seeds

    def run(self, workload, workers, load, seed, policy, *, replicas=1, max_pause_s=20.0):
        def simulate():
            conversations = points.traffic(self.traces, workload, workers, seed, max_pause_s)
            setup = replace(points.base_setup(workers, seed), replicas=replicas)
            if workload == "weka":
                setup = replace(setup, concurrency=points.weka_concurrency(conversations, setup, load))
            else:
                name = f"{workload}_{workers}_{seed}_saturation"
                top_speed = self._kept(name, lambda: points.saturating_speed(conversations, setup))
                setup = replace(setup, speed=load * top_speed)
            return Simulation(conversations, setup, policy).run()

        return self._kept(f"{workload}_{workers}_{seed}_{load}_{max_pause_s:g}_{policy}_{replicas}", simulate)

    def means(self, workload, workers, load, policy, **options):
        runs = [self.run(workload, workers, load, seed, policy, **options) for seed in self.seeds]
        return {figure: fmean(run[figure] for run in runs) for figure in (*FIGURES, "hit_rate")}

    def ratios(self, workload, workers, load, **options):
        """For each figure, ours over the best rival's, seed by seed."""
        ratios = {figure: [] for figure in FIGURES}
        for seed in self.seeds:
            ours, *rivals = [self.run(workload, workers, load, seed, name, **options) for name in POLICIES]
            for figure in FIGURES:
                ratios[figure].append(ours[figure] / min(rival[figure] for rival in rivals))
        return ratios

    def _kept(self, name, compute):
        path = self.results / f"{name}.json"
        if not path.exists():
            print(name, file=sys.stderr)
            path.write_bytes(msgspec.json.encode(compute()))
            gc.collect()
            gc.freeze()
        return msgspec.json.decode(path.read_bytes())


def limit(workload, load, figure):
    if (workload, figure) == ("mooncake", "ttft_mean_s") and load in (0.95, 1.0):
        return 0.6
    if (workload, load, figure) == ("weka", 1.5, "e2e_mean_s"):
        return 0.5
    if figure == "ttft_p99_s":
        return 1.25 if load <= 0.8 else float("inf")
    return 1.05


def row(sweep, workload, workers, load, **options):
    """A mean that misses its target is in bold."""
    cells = []
    for figure, ratios in sweep.ratios(workload, workers, load, **options).items():
        mark = "**" if fmean(ratios) > limit(workload, load, figure) else ""
        cells.append(f"{mark}{fmean(ratios):.2f}{mark} ({max(ratios):.2f})")
    ours, *rivals = [sweep.means(workload, workers, load, name, **options)["hit_rate"] for name in POLICIES]
    return f"| {workload} | {workers} | {load} | {' | '.join(cells)} | {ours:.2f} | {max(rivals):.2f} |"


def print_header():
    print(f"| Workload | Workers | Load | {' | '.join(FIGURES.values())} | Hit rate | Best rival's |")
    print("|---" * 8 + "|")


def print_replicas(sweep):
    print("\n| Workload | Load | Hit rate, 1 router | 3 replicas | End-to-end, 1 router | 3 replicas |")
    print("|---" * 6 + "|")
    for workload, load in ("mooncake", 0.95), ("shared-prefix", 0.8), ("weka", 0.8), ("weka", 1.5):
        both = [sweep.means(workload, 4, load, "warmroute", replicas=count) for count in (1, 3)]
        cells = [f"{each['hit_rate']:.3f}" for each in both] + [
            f"{each['e2e_mean_s']:.1f} s" for each in both
        ]
        print(f"| {workload} | {load} | {' | '.join(cells)} |")


def chart(sweep, workers):
    panels = []
    for workload, (figure, title) in itertools.product(points.WORKLOADS, FIGURES.items()):
        loads = points.loads(workload)
        seconds = {
            name: [sweep.means(workload, workers, load, name)[figure] for load in loads] for name in POLICIES
        }
        load_name = "live conversations / KV memory" if workload == "weka" else "load / best rival's top rate"
        panels.append(Panel(f"{workload}: {title}", load_name, loads, seconds))
    return draw(panels)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("traces", type=Path, help=f"holds {' and '.join(points.TRACE_FILES.values())}")
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--chart", type=Path, help="where to draw the sweep on 8 workers")
    arguments = parser.parse_args()
    arguments.results.mkdir(parents=True, exist_ok=True)
    gc.disable()
    sweep = Sweep(arguments.traces, arguments.results, range(len(points.TIME_FACTORS)))
    print_header()
    for workload, workers in itertools.product(points.WORKLOADS, points.FLEETS):
        for load in points.loads(workload):
            print(row(sweep, workload, workers, load), flush=True)
    print("\nWith pauses of up to 60 s:\n")
    print_header()
    print(row(sweep, "weka", 4, 1.5, max_pause_s=60.0))
    print_replicas(sweep)
    if arguments.chart:
        arguments.chart.write_text(chart(sweep, 8))


if __name__ == "__main__":
    main()
