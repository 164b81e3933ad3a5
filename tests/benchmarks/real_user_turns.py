"""The first token of a user's turn after a tool loop, on two real vLLM workers, behind each router.

python -m tests.benchmarks.real_user_turns

It also counts the real replies that the next turn does not find in the cache.
"""

import time
from statistics import fmean, median

from tests.benchmarks.real_replay import PEERS, contender
from tests.support.cluster import Cluster, Server
from tests.support.real import BLOCK_TOKENS, REAL_MODEL, empty_caches
from tests.support.tool_loops import ask, computed_tokens, dropping_workers, pause, run_loop

SEEDS = (1, 2, 3)
TOPICS = ("rain", "a Python function that sorts", "JSON", "prime numbers", "a shell script", "a short poem")


def user_turn(name, cluster, workers, seed):
    """Its seconds to a reply of one token, and the tokens that it computed."""
    empty_caches(workers)
    with contender(name, cluster, workers) as [flag]:
        router = Server(flag.removeprefix("--url="))
        messages = run_loop(router, seed)
        pause(workers)
        began = time.perf_counter()
        reply = ask(router, messages, 1)
        return time.perf_counter() - began, computed_tokens(reply)


def count_missed_replies(router):
    """A reply is missed if its text, encoded again, does not give the ids that were sampled."""
    missed = lost_tokens = reply_tokens = 0
    for seed, topic in enumerate(TOPICS * 2):
        messages = [{"role": "user", "content": f"Write about {topic}."}]
        first = ask(router, messages, 3 * BLOCK_TOKENS, temperature=0.7, seed=seed, return_token_ids=True)
        [choice] = first["choices"]
        messages += [{"role": "assistant", "content": choice["message"]["content"]}, messages[0]]
        again = ask(router, messages, 1, return_token_ids=True)["prompt_token_ids"]
        sampled, again = choice["token_ids"], again[len(first["prompt_token_ids"]) :]
        kept = next((at for at, token in enumerate(sampled) if again[at] != token), len(sampled))
        missed += kept < len(sampled)
        lost_tokens += len(sampled) - kept
        reply_tokens += len(sampled)
    print(
        f"\nOf {2 * len(TOPICS)} replies {missed} were missed, with {lost_tokens} of {reply_tokens} tokens."
    )


def main():
    with dropping_workers(2) as (workers, render), Cluster(REAL_MODEL, **render) as cluster:
        names = ("warmroute", *PEERS)
        # The routers take turns, so that a change in the machine's load meets them all.
        runs = [{name: user_turn(name, cluster, workers, seed) for name in names} for seed in SEEDS]
        print("| Router | First token, median (each) | Tokens computed |\n|---|---|---|")
        for name in names:
            times_s, tokens = zip(*(run[name] for run in runs), strict=True)
            each = ", ".join(f"{seconds:.2f}" for seconds in times_s)
            print(f"| {name} | {median(times_s):.2f} s ({each}) | {fmean(tokens):.0f} |", flush=True)
        count_missed_replies(cluster.add_router(workers=workers))


if __name__ == "__main__":
    main()
