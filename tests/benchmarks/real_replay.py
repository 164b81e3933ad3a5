"""Short traces on two real vLLM workers: against their simulation, and against other routers.

python -m tests.benchmarks.real_replay [CONTENDER ...]
"""

import contextlib
import json
import random
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

from tests.benchmarks.overhead.peers import installed
from tests.support.cluster import WARMROUTE, Cluster, Process, Server, free_port
from tests.support.real import BLOCK_TOKENS, CACHE_TOKENS, REAL_MODEL, empty_caches, real_pair

POLICIES = ("round_robin", "llmd_gate", "warmroute")
PEERS = {
    "smg": ["launch", "--backend=vllm", "--disable-tokenizer-autoload", "--log-level=warn"],
    "vllm-router": ["--log-level=error"],
}
CONVERSATIONS, TURNS, AT_ONCE = 16, 5, 12
PREAMBLE_TOKENS = 64
SEEDS = (1, 2, 3)


def write_trace(path, seed):
    """Agent conversations in WEKA's format. Those that run at once need about as much as both caches hold."""
    chance = random.Random(seed)
    with path.open("w") as file:
        for _ in range(CONVERSATIONS):
            tokens, requests = PREAMBLE_TOKENS + chance.randint(160, 340), []
            for _ in range(TURNS):
                runs = [[0, -(-tokens // BLOCK_TOKENS)]]
                requests.append(
                    {"in": tokens, "out": 4, "hash_runs": runs, "think_time": chance.uniform(1, 3)}
                )
                tokens += chance.randint(20, 60)
            record = {"block_size": BLOCK_TOKENS, "system_tokens": PREAMBLE_TOKENS, "requests": requests}
            print(json.dumps(record), file=file)


def measure_step_times(workers):
    """Fits the simulation's speeds to a long prompt and a long reply, with both workers busy."""

    def timed(worker, prompt_tokens, output_tokens):
        body = {"prompt": [500] * prompt_tokens, "max_tokens": output_tokens, "ignore_eos": True}
        began = time.perf_counter()
        assert worker.post("/v1/completions", body | {"cache_salt": uuid.uuid4().hex}).status == 200
        return time.perf_counter() - began

    def mean_s(*sizes):
        with ThreadPoolExecutor() as threads:
            return fmean(threads.map(lambda worker: timed(worker, *sizes), workers))

    mean_s(8, 2)  # a worker's first request is slow
    step_s = mean_s(1, 24) / 24
    token_s = (mean_s(600, 1) - step_s) / 600
    return {
        "step_s": step_s,
        "early_token_s": token_s,
        "token_s": token_s,
        "context_token_s": 0,
        "token_pair_s": 0,
    }


@contextlib.contextmanager
def contender(name, cluster, workers):
    """Gives the flags that send a live replay through it."""
    urls = [worker.url for worker in workers]
    if name == "warmroute":
        server = cluster.add_router("--probe-interval-s=1", workers=workers)
    elif name in PEERS:
        server = Server(f"http://127.0.0.1:{free_port()}")
        command = [installed(name), *PEERS[name], "--policy=cache_aware", "--worker-startup-check-interval=1"]
        command += ["--host=127.0.0.1", f"--port={server.port}", "--worker-urls", *urls]
        command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]
        server.process = Process(command, cluster.folder / f"{name}.log")
    else:
        yield [*(f"--url={url}" for url in urls), f"--policy={name}"]
        return
    try:
        trial = {"model": REAL_MODEL, "prompt": "Hello", "max_tokens": 1}
        server.process.wait_until(lambda: server.post("/v1/completions", trial).status == 200)
        time.sleep(3)  # for it to admit the second worker as well
        yield [f"--url={server.url}"]
    finally:
        server.process.kill()


def row(name, kind, results):
    keys = ("hit_rate", "ttft_mean_s", "ttft_p99_s", "e2e_mean_s")
    mean = {key: fmean(each[key] for each in results) for key in keys}
    hit_rates = ", ".join(f"{each['hit_rate']:.0%}" for each in results)
    times = " | ".join(f"{mean[key]:.1f} s" for key in keys[1:])
    failures = sum(each["failures"] for each in results)
    print(f"| {name} | {kind} | {mean['hit_rate']:.1%} ({hit_rates}) | {times} | {failures} |", flush=True)


def main(names):
    for name in PEERS.keys() & names:
        installed(name)
    with real_pair() as workers, Cluster(REAL_MODEL, served_model_name=None) as cluster:
        times = measure_step_times(workers)
        print(
            f"A step takes {times['step_s'] * 1000:.0f} ms, and {times['token_s'] * 1000:.1f} ms a token.\n"
        )
        command = [*WARMROUTE, "replay", "--json", f"--concurrency={AT_ONCE}", "--workers=2"]
        command += [f"--block-tokens={BLOCK_TOKENS}", f"--cache-tokens={CACHE_TOKENS}"]
        command += ["--max-step-tokens=2048", f"--step-times={json.dumps(times)}"]

        def replay(seed, *flags):
            write_trace(trace := cluster.folder / "trace.jsonl", seed)
            [result] = json.loads(subprocess.check_output([*command, trace, *flags])).values()
            return result

        def live(name, seed):
            empty_caches(workers)
            with contender(name, cluster, workers) as flags:
                return replay(seed, *flags, "--route=completions", f"--served-model-name={REAL_MODEL}")

        print("| Router | Workers | Hit rate (each) | First token, mean | p99 | End to end | Failures |")
        print("|---|---|---|---|---|---|---|")
        for name in names:
            if name in POLICIES:
                row(name, "simulated", [replay(seed, f"--policy={name}") for seed in SEEDS])
            row(name, "real", [live(name, seed) for seed in SEEDS])


if __name__ == "__main__":
    main(sys.argv[1:] or [*POLICIES, *PEERS])
