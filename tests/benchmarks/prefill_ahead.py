"""What work ahead gains and costs under a template that drops thoughts, simulated. Prints Markdown tables.

python -m tests.benchmarks.prefill_ahead TRACE_FOLDER --results FOLDER

The first case has each conversation about once. The others are those of tests.benchmarks.scheduling.
"""

from functools import partial
from random import Random

from msgspec.structs import asdict, replace

from tests.benchmarks.scheduling import RIVALS
from tests.benchmarks.scheduling_points import CASES, Agents, base_setup, weka
from tests.benchmarks.simulated_runs import Runs, parser, print_row, print_table_head
from warmroute_workers.replay.simulation import Simulation
from warmroute_workers.replay.summary import summarize
from warmroute_workers.replay.thoughts import drop_thoughts
from warmroute_workers.replay.workload import count_turns

CONVERSATIONS, REQUESTS_PER_S, WARM_UP_S = 300, 0.67, 2000.0
USER_FIGURES = {"user_ttft_p50_s": "Median", "user_ttft_mean_s": "Mean", "user_ttft_p90_s": "p90"}
ALL_FIGURES = {
    "ttft_mean_s": "Mean TTFT",
    "ttft_p99_s": "p99 TTFT",
    "e2e_mean_s": "Time",
    "token_gap_p99_s": "p99 between tokens",
    "prefill_s": "Prefill",
}


def whole_half(traces, seed, tuning):
    """About one half of the trace, each conversation from a random start, on four workers with tiers."""
    conversations, random = weka(traces, CONVERSATIONS, seed, 3600.0, tuning), Random(seed)
    length_s = count_turns(conversations) / REQUESTS_PER_S
    starts_s = sorted(random.uniform(0, length_s) for _ in conversations)
    spread = [replace(each, start_s=start_s) for each, start_s in zip(conversations, starts_s, strict=True)]
    return spread, replace(base_setup(4, seed, tier_factor=4), window_s=(WARM_UP_S, length_s))


MAIN_CASE = "Whole half, tier"
# The other cases of the scheduling benchmark have no tool loops.
AGENT_CASES = {MAIN_CASE: whole_half} | {
    name: case for name, case in CASES.items() if isinstance(case, Agents)
}


class TimesUserTurns(Simulation):
    """A user turn is one that follows a reply without a call."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.user_timings = []

    def _answer(self, client, cached_tokens):
        is_user_turn = client.has_returned and not client.turn.rewrite.loop_steps
        super()._answer(client, cached_tokens)
        if is_user_turn:
            self.user_timings.append(self.timings[-1])


def simulate(traces, title, tuning, policy, cap, seed):
    conversations, setup = AGENT_CASES[title](traces, seed, tuning)
    setup = replace(setup, long_prefill_token_threshold=cap, prefill_ahead=policy != "without")
    simulation = TimesUserTurns(drop_thoughts(conversations), setup, policy.replace("without", "warmroute"))
    figures = asdict(simulation.run())
    timings = [each for each in simulation.user_timings if each.sent_at >= setup.window_s[0]]
    users = asdict(summarize(timings, 1.0, refusals=0, simulated=True))
    return figures | {f"user_{name}": value for name, value in users.items()}


def main():
    options = parser(__doc__)
    options.add_argument("--cases", nargs="+", choices=AGENT_CASES, default=AGENT_CASES)
    options.add_argument("--rivals", nargs="*", choices=RIVALS, default=RIVALS)
    options.add_argument("--tuning", action="store_true", help="use the traffic that is set aside for tuning")
    given = options.parse_args()
    runs = Runs(given.traces, given.results, given.seeds)

    def run(title, policy, cap=0):
        name = f"dropped_{title}_{'tuning_' * given.tuning}{policy}_{cap}"
        return name, partial(simulate, runs.traces, title, given.tuning, policy, cap)

    if given.rivals:  # the first seed picks the rivals that lead in some figure, with or without vLLM's cap
        title, choices = MAIN_CASE, [(name, cap) for name in given.rivals for cap in (0, 512)]
        first_seed = Runs(given.traces, given.results, given.seeds[:1])
        firsts = {choice: first_seed.means(*run(title, *choice)) for choice in choices}
        leaders = {min(choices, key=lambda choice: firsts[choice][figure]) for figure in USER_FIGURES}
        print_table_head("First token of a user turn, s", *USER_FIGURES.values())
        for policy, cap in ("warmroute", 0), ("without", 0), *sorted(leaders):
            means = runs.means(*run(title, policy, cap))
            print_row(f"{policy}, cap {cap}", *(f"{means[figure]:.3g}" for figure in USER_FIGURES))
    figures = {name: f"User turns: {text}" for name, text in USER_FIGURES.items()} | ALL_FIGURES
    print_table_head("With it, against without", *figures.values())
    for title in given.cases:
        ahead, plain = (runs.means(*run(title, policy)) for policy in ("warmroute", "without"))
        print_row(title, *(f"{ahead[figure] / plain[figure] - 1:+.0%}" for figure in figures))


if __name__ == "__main__":
    main()
