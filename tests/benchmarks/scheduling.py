"""The scheduler against the best rival for each figure, simulated. Prints a Markdown table.

python -m tests.benchmarks.scheduling TRACE_FOLDER --results FOLDER

Each run is kept as a file in the results folder, so an interrupted benchmark goes on where it stopped.
After a change to the scheduler, delete the files named *warmroute*.
"""

from functools import partial

from msgspec.structs import replace

from tests.benchmarks.scheduling_points import CASES
from tests.benchmarks.simulated_runs import Runs, parser, print_row, print_table_head
from warmroute_workers.replay.simulation import POLICIES, Simulation

FIGURES = {
    "ttft_mean_s": "Mean TTFT",
    "ttft_p90_s": "p90 TTFT",
    "ttft_p99_s": "p99 TTFT",
    "e2e_mean_s": "Time",
}
RIVALS = [name for name in POLICIES if name not in ("warmroute", "round_robin")]
_CAPS = 0, 512  # values of vLLM's --long-prefill-token-threshold
_TIE = 1.05


def measure(runs, title, tuning, policy):
    """With the cap on long prefills or without, whichever gives the policy the lower mean TTFT."""

    def simulate(cap, seed):
        conversations, setup = CASES[title](runs.traces, seed, tuning)
        return Simulation(conversations, replace(setup, long_prefill_token_threshold=cap), policy).run()

    both = [
        runs.means(f"{title}_{'tuning_' * tuning}{policy}_{cap}", partial(simulate, cap)) for cap in _CAPS
    ]
    return min(both, key=lambda figures: figures["ttft_mean_s"])


def cell(results, figure):
    rival = min(RIVALS, key=lambda name: results[name][figure])
    ours, theirs = results["warmroute"][figure], results[rival][figure]
    verdict = "**win**" if ours * _TIE < theirs else "*loss*" if theirs * _TIE < ours else "tie"
    return f"{verdict}: {ours:.3g} to {theirs:.3g}, `{rival}`"


def main():
    options = parser(__doc__)
    options.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    options.add_argument("--tuning", action="store_true", help="use the traffic that is set aside for tuning")
    arguments = options.parse_args()
    runs = Runs(arguments.traces, arguments.results, arguments.seeds)
    print_table_head("Case", *FIGURES.values())
    for title in arguments.cases:
        results = {name: measure(runs, title, arguments.tuning, name) for name in ("warmroute", *RIVALS)}
        print_row(title, *(cell(results, figure) for figure in FIGURES))


if __name__ == "__main__":
    main()
