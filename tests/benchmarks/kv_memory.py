"""Agents in overload, with and without a CPU tier; pulls; and prefill apart. Simulated, on 4 workers.

python -m tests.benchmarks.kv_memory TRACE_FOLDER --results FOLDER
"""

from functools import partial
from statistics import fmean

from msgspec import Struct
from msgspec.structs import replace

from tests.benchmarks import scheduling_points as points
from tests.benchmarks.simulated_runs import Runs, parser, print_row, print_table_head
from warmroute_workers.replay import generated
from warmroute_workers.replay.holding_rivals import HOLDING_RIVALS
from warmroute_workers.replay.simulation import POLICIES, Simulation

WORKERS = 4
TIER_TOKENS = 2 * points.base_setup(1, 0).cache_tokens
# These two ignore the cache, and are far behind on agent traffic.
RIVALS = [name for name in POLICIES[1:] if name not in ("round_robin", "least_loaded")]
# A light and a heavy load for three workers and a prefill worker.
SPLIT_LOADS = {
    "no-sharing": (0.3, 1.2),
    "shared-prefix": (0.4, 1.0),
    "hot-prefix": (0.4, 1.0),
    "agents": (0.5, 2.0),
    "mooncake": (0.2, 0.6),
    "weka": (0.5, 0.8),
}


class Case(Struct, frozen=True):
    load: float
    tier_tokens: int = 0
    max_pause_s: float = 20.0
    context_tokens: int = 131_072
    peer_pull: bool = False

    def run(self, traces, seed, policy, half=1):
        setup = replace(
            points.base_setup(WORKERS, seed), cpu_tier_tokens=self.tier_tokens, peer_pull=self.peer_pull
        )
        limits = {"max_pause_s": self.max_pause_s, "context_tokens": self.context_tokens}
        return Simulation(*points.steady_weka(traces, setup, self.load, half=half, **limits), policy).run()


CASES = {
    "No tier, load 1.5": Case(1.5),
    "Tier, load 1.5": Case(1.5, TIER_TOKENS),
    "Tier, load 3": Case(3.0, TIER_TOKENS),
    "No tier, load 1.5, real pauses": Case(1.5, max_pause_s=1e9),
    "No tier, load 2.2, pauses up to 300 s": Case(2.2, max_pause_s=300.0),
    "Tier, load 1.5, contexts of 262,144": Case(1.5, TIER_TOKENS, context_tokens=262_144),
}


def means(runs, name, simulate):
    """The mean of each figure over the seeds, but the longest wait of them all."""
    results = [runs.kept(f"{name}_{seed}", partial(simulate, seed)) for seed in runs.seeds]
    figures = {key: fmean(each[key] or 0 for each in results) for key in results[0]}
    return figures | {"ttft_max_s": max(each["ttft_max_s"] for each in results)}


def case_means(runs, case, policy):
    name = "_".join(map(str, ("weka", *(getattr(case, key) for key in case.__struct_fields__), policy)))
    return means(runs, name, lambda seed: case.run(runs.traces, seed, policy))


def print_overload(runs):
    print_table_head("Case", "Policy", "Time, s", "Tokens/s", "Hit rate", "p99 TTFT, s", "Longest, s")
    for title, case in CASES.items():
        rows = {policy: case_means(runs, case, policy) for policy in ("warmroute", *RIVALS)}
        if case == CASES["Tier, load 1.5"]:
            rows["warmroute, with pulls"] = case_means(runs, replace(case, peer_pull=True), "warmroute")
        for policy, row in rows.items():
            print_row(
                title,
                f"`{policy}`" + " (holds)" * (policy in HOLDING_RIVALS),
                f"{row['e2e_mean_s']:.1f}",
                f"{row['output_tokens_per_s']:.0f}",
                f"{row['hit_rate']:.2f}",
                f"{row['ttft_p99_s']:.0f}",
                f"{row['ttft_max_s']:.0f}",
            )


def fan_out(policy, peer_pull, seed):
    setup = replace(points.base_setup(WORKERS, seed), cpu_tier_tokens=TIER_TOKENS, peer_pull=peer_pull)
    return Simulation(generated.fan_out(680, seed), setup, policy).run()


def print_fan_out(runs):
    print_table_head("Policy", "p90 TTFT, s", "Time, s", "Hit rate")
    for policy, peer_pull in ("warmroute", True), *((name, False) for name in ("warmroute", *RIVALS[:-2])):
        row = means(runs, f"fan-out_{policy}_{peer_pull}", partial(fan_out, policy, peer_pull))
        name = f"`{policy}`" + ", with pulls" * peer_pull
        print_row(name, f"{row['ttft_p90_s']:.1f}", f"{row['e2e_mean_s']:.1f}", f"{row['hit_rate']:.2f}")


def split(traces, workload, load, mode, seed, half=1):
    """In the mode `none`, the fourth GPU is an ordinary worker."""
    setup = replace(points.base_setup(WORKERS, seed), prefill_workers=int(mode != "none"), prefill_split=mode)
    if workload == "weka":
        conversations, setup = points.steady_weka(traces, setup, load, half=half)
    else:
        conversations = points.traffic(traces, workload, WORKERS, seed, half=half)[:1000]
        setup = replace(setup, speed=load)
    return Simulation(conversations, setup, "warmroute").run()


def print_split(runs):
    modes = "auto", "always", "never", "none"
    print_table_head("Workload", "Load", *modes)
    for workload, loads in SPLIT_LOADS.items():
        for load in loads:
            rows = [
                means(
                    runs,
                    f"split_{workload}_{load}_{mode}_warmroute",
                    partial(split, runs.traces, workload, load, mode),
                )
                for mode in modes
            ]
            cells = [f"{row['e2e_mean_s']:.2f} s, {1000 * row['token_gap_p99_s']:.0f} ms" for row in rows]
            print_row(workload, load, *cells)


def main():
    arguments = parser(__doc__).parse_args()
    runs = Runs(arguments.traces, arguments.results, arguments.seeds)
    print_overload(runs)
    print_fan_out(runs)
    print_split(runs)


if __name__ == "__main__":
    main()
