"""The scheduler against its best rival at each point of a sweep, simulated. Prints Markdown tables.

python -m tests.benchmarks.scheduling TRACE_FOLDER --results FOLDER [--chart FILE.svg]

Each run is kept as a file in the results folder, so an interrupted sweep goes on where it stopped.
After a change to the scheduler, delete the files named *warmroute*.
"""

import itertools
from pathlib import Path
from statistics import fmean

from msgspec.structs import replace

from tests.benchmarks import scheduling_points as points
from tests.benchmarks.simulated_runs import Runs, parser, print_row, print_table_head
from warmroute_workers.replay.chart import Panel, draw
from warmroute_workers.replay.holding_rivals import HOLDING_RIVALS
from warmroute_workers.replay.simulation import POLICIES, Simulation

FIGURES = {"e2e_mean_s": "mean end-to-end", "ttft_mean_s": "mean TTFT", "ttft_p99_s": "p99 TTFT"}


class Sweep(Runs):
    def run(self, workload, workers, load, seed, policy, *, replicas=1):
        def simulate():
            setup = replace(points.base_setup(workers, seed), replicas=replicas)
            if workload == "weka":
                return Simulation(*points.steady_weka(self.traces, setup, load), policy).run()
            conversations = points.traffic(self.traces, workload, workers, seed)
            name = f"{workload}_{workers}_{seed}_saturation"
            top_speed = self.kept(name, lambda: points.saturating_speed(conversations, setup))
            return Simulation(conversations, replace(setup, speed=load * top_speed), policy).run()

        if workload != "weka" and policy in HOLDING_RIVALS:
            policy = "least_loaded"  # what they do with requests that belong to no session
        return self.kept(f"{workload}_{workers}_{seed}_{load}_{policy}_{replicas}", simulate)

    def means(self, workload, workers, load, policy, **options):
        runs = [self.run(workload, workers, load, seed, policy, **options) for seed in self.seeds]
        return {figure: fmean(run[figure] for run in runs) for figure in (*FIGURES, "hit_rate")}

    def ratio(self, workload, workers, load, figure):
        """Ours over that of the best rival for this figure and seed."""
        ratios = []
        for seed in self.seeds:
            ours, *rivals = [self.run(workload, workers, load, seed, name)[figure] for name in POLICIES]
            ratios.append(ours / min(rivals))
        return fmean(ratios)


def print_summary(sweep, fleets):
    print_table_head("Workload", "Loads", *FIGURES.values())
    for workload, is_over in itertools.product(points.WORKLOADS, (False, True)):
        loads = [load for load in points.loads(workload) if (load >= 1) == is_over]
        cells = []
        for figure in FIGURES:
            ratios = [sweep.ratio(workload, workers, load, figure) for workers in fleets for load in loads]
            cells.append(_span(ratios, ".2f"))
        print_row(workload, _span(loads, "g"), *cells)


def _span(values, style):
    return " to ".join(dict.fromkeys(format(value, style) for value in (min(values), max(values))))


def print_replicas(sweep):
    print_table_head(
        "Workload", "Load", "Hit rate, 1 router", "3 replicas", "End-to-end, 1 router", "3 replicas"
    )
    for workload, load in ("mooncake", 0.95), ("shared-prefix", 0.8), ("weka", 0.8), ("weka", 1.5):
        both = [sweep.means(workload, 4, load, "warmroute", replicas=count) for count in (1, 3)]
        hit_rates = [f"{each['hit_rate']:.3f}" for each in both]
        print_row(workload, load, *hit_rates, *(f"{each['e2e_mean_s']:.1f} s" for each in both))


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
    options = parser(__doc__)
    options.add_argument("--workers", type=int, nargs="+", default=points.FLEETS)
    options.add_argument("--chart", type=Path, help="where to draw the sweep on the first of those fleets")
    arguments = options.parse_args()
    sweep = Sweep(arguments.traces, arguments.results, arguments.seeds)
    print_summary(sweep, arguments.workers)
    if arguments.chart:
        arguments.chart.write_text(chart(sweep, arguments.workers[0]))
    print_replicas(sweep)


if __name__ == "__main__":
    main()
