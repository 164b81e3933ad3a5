"""The same conversations through warmroute and through round robin, on two real vLLM workers.

python -m tests.benchmarks.real_round_robin
"""

from statistics import fmean, median

from tests.support.cluster import Cluster
from tests.support.conversations import evicted_turns, evicting_run, hit_rate
from tests.support.real import BLOCK_TOKENS, REAL_MODEL, empty_caches, real_pair


def main():
    with real_pair() as workers, Cluster(REAL_MODEL, served_model_name=None) as cluster:
        print(
            "| Policy | Hit rate | First token, mean | Median | Exact predictions | Turns after an eviction |"
        )
        print("|---|---|---|---|---|---|")
        for policy in ("warmroute", "round_robin"):
            empty_caches(workers)
            router = cluster.add_router(f"--policy={policy}", "--probe-interval-s=1", workers=workers)
            turns = evicting_run(router, REAL_MODEL)
            router.kill()
            times_s = [turn.first_token_s for turn in turns]
            exact = sum(turn.predicted_tokens == turn.cached_tokens for turn in turns)
            print(
                f"| {policy} | {hit_rate(turns):.1%} | {fmean(times_s):.2f} s | {median(times_s):.2f} s "
                f"| {exact} of {len(turns)} | {len(evicted_turns(turns, BLOCK_TOKENS))} |"
            )


if __name__ == "__main__":
    main()
