"""What each of the scheduler's constants changes at half and at double its value, on the tuning halves.

python -m tests.benchmarks.scheduler_constants TRACE_FOLDER --results FOLDER [--seeds 0]
"""

from functools import partial
from importlib import import_module
from unittest import mock

from msgspec.structs import replace

from tests.benchmarks import kv_memory
from tests.benchmarks import scheduling_points as points
from tests.benchmarks.kv_memory import TIER_TOKENS, Case
from tests.benchmarks.simulated_runs import Runs, parser, print_row, print_table_head
from warmroute_workers.replay.simulation import Simulation


def at_speed(workload, speed, traces, seed, workers=4):
    conversations = points.traffic(traces, workload, workers, seed, half=0)[: 375 * workers]
    setup = replace(points.base_setup(workers, seed), speed=speed)
    return Simulation(conversations, setup, "warmroute").run()


def agents(case, traces, seed):
    return case.run(traces, seed, "warmroute", half=0)


POINTS = {
    "chat": partial(at_speed, "mooncake", 1.1),
    "shared": partial(at_speed, "shared-prefix", 1.6),
    "large": partial(at_speed, "mooncake", 8.8, workers=32),
    "agents": partial(agents, Case(0.8)),
    "overload": partial(agents, Case(1.5)),
    "paused": partial(agents, Case(2.2, max_pause_s=300.0)),
    "pulls": partial(agents, Case(1.5, TIER_TOKENS, peer_pull=True)),
    "split": lambda traces, seed: kv_memory.split(traces, "no-sharing", 1.2, "auto", seed),
}
# Each is tried where it acts most.
CONSTANTS = {
    "cost._STALL_WEIGHT": ("chat", "shared"),
    "cost._DECODE_WEIGHT": ("chat", "shared", "agents"),
    "cost._CROWDING_WEIGHT": ("shared", "agents"),
    "cost._PULL_WEIGHT": ("pulls",),
    "moves._SPLIT_STALL_WEIGHT": ("split",),
    "moves._COLD_STALL_WEIGHT": ("split",),
    "queue._SIZE_WEIGHT": ("chat",),
    "admission._LEAD_S": ("chat",),
    "admission._COLD_SHARE": ("overload",),
    "admission._LIVE_SHARE": ("overload", "agents"),
    "admission._SPARE_SHARE": ("paused", "agents"),
    "admission._PATIENCE": ("paused", "agents"),
    "admission.HORIZON_FACTOR": ("paused",),
    "admission._LEAST_HOLD_S": ("overload",),
    "admission._HOLD_S": ("overload",),
    "admission._HOLD_WINDOW_S": ("overload",),
    "scheduler._REVIEW_DEPTH": ("chat",),
    "scheduler._DEFERRED_REVIEW_S": ("overload",),
    "scheduler._REFRESH_S": ("chat",),
    "shortlist._WARM": ("large",),
    "shortlist._QUIET": ("large",),
    "shortlist._ROOMY": ("large",),
}


def main():
    arguments = parser(__doc__).parse_args()
    runs = Runs(arguments.traces, arguments.results, arguments.seeds)
    print_table_head("Constant", "Value", "Traffic", "Half: time, p99 TTFT", "Double")
    for constant, names in CONSTANTS.items():
        module_name, attribute = constant.split(".")
        module = import_module(f"warmroute.routing.{module_name}")
        value = getattr(module, attribute)
        for name in names:
            simulate, cells = partial(POINTS[name], runs.traces), []
            base = kv_memory.means(runs, f"constants_warmroute_{name}", simulate)
            for factor in 0.5, 2:
                with mock.patch.object(module, attribute, type(value)(value * factor)):
                    run = kv_memory.means(runs, f"constants_warmroute_{name}_{constant}_{factor}", simulate)
                cells.append(
                    ", ".join(f"{run[key] / base[key] - 1:+.0%}" for key in ("e2e_mean_s", "ttft_p99_s"))
                )
            print_row(f"`{constant}`", f"{value:g}", name, *cells)


if __name__ == "__main__":
    main()
