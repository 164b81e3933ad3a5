"""The router before real vLLM, on tiny models whose caches have windows, states or a drafter."""

import contextlib
import secrets
import subprocess

import pytest

from tests.support.cluster import WARMROUTE, Cluster, wait_until
from tests.support.conversations import forking_turns
from tests.support.hybrid_models import hybrid_arguments, write_weights
from tests.support.real import running, vllm_command

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

SOURCE, WORKER = "x-warmroute-kv-source", "x-warmroute-worker"
PREDICTED = "x-warmroute-predicted-cached-tokens"
# The model, vLLM's further flags, and a pool that five conversations overflow.
CACHES = {
    "window": ("gemma3", [], 200),
    "state": ("lfm2", ["--block-size=64"], 90),
    "partial blocks": ("lfm2", ["--block-size=128", "--prefix-match-unit=32"], 90),
    "linear attention": ("qwen3.5", [], 40),  # the launcher sets its match unit
    "drafter": ("eagle", [], 70),
}


@contextlib.contextmanager
def fleet(folder, cache, *own_flags):
    """A cluster, and a worker for each list of `own_flags`."""
    shape, vllm_flags, blocks = CACHES[cache]
    model, *arguments = hybrid_arguments(folder, shape, blocks=blocks, context_tokens=1280)
    if shape != "eagle":  # vLLM's dummy weights give the same logprobs from any KV
        write_weights(model)
        arguments.remove("--load-format=dummy")
    command, remaining = (
        [*WARMROUTE, "worker", f"--model={model}", f"--vllm={vllm_command()}"],
        iter(own_flags),
    )
    with (
        running(
            lambda port: [*command, f"--port={port}", *next(remaining), "--", *arguments, *vllm_flags],
            len(own_flags),
        ) as workers,
        Cluster(model, served_model_name=None) as cluster,
    ):
        yield cluster, workers


def complete(cluster, server, prompt, salt, max_tokens=6):
    body = {"model": cluster.model, "prompt": prompt, "max_tokens": max_tokens, "cache_salt": salt}
    body |= {"temperature": 0, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}
    answer = server.post("/v1/completions", body)
    assert answer.status == 200, answer.body
    return answer


def cached_tokens(answer):
    return answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def logprobs(answer):
    return answer.json()["choices"][0]["logprobs"]["token_logprobs"]


def converse(cluster, router, count):
    """Returns each turn's prediction and hit."""
    pairs = []
    for prompt, reply in forking_turns(1, count):
        answer = complete(cluster, router, prompt, "turns", len(reply) // 2 + 1)
        reply[:] = answer.json()["choices"][0]["token_ids"]
        pairs.append((len(pairs), int(answer.headers[PREDICTED]), cached_tokens(answer)))
    return pairs


@pytest.mark.parametrize("cache", ["window", "state", "partial blocks", "drafter"])
def test_hits_are_predicted_and_conversations_stay_at_home(tmp_path, cache):
    with fleet(tmp_path, cache, [], []) as (cluster, workers):
        router = cluster.add_router(workers=workers)
        homes = {}
        for turn in range(6):
            for number in range(4):
                prompt = [7] * 200 + [10 + number] * (150 + 60 * turn)
                answer = complete(cluster, router, prompt, "homes", 1)
                assert homes.setdefault(number, answer.headers[WORKER]) == answer.headers[WORKER]
        assert router.post("/admin/workers/drain", {"url": workers[1].url}).status == 200
        pairs = converse(cluster, router, 120)
        assert [pair for pair in pairs if pair[1] != pair[2]] == []
        assert router.metric("warmroute_missed_tokens_total", cause="checkpoint") > 0
        assert router.metric("warmroute_missed_tokens_total", cause="evicted") > 0

        command = [*WARMROUTE, "doctor", f"--model={cluster.model}", f"--worker={workers[0].url}"]
        words = {"window": "3 groups of a sliding window of 128", "drafter": "EAGLE or MTP"}
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert words.get(cache, "3 groups of recurrent state") in " ".join(report.split())


@pytest.mark.parametrize("cache", ["window", "linear attention"])  # vLLM hands no LFM2 state over
def test_tier_loads_pulls_and_hand_overs_are_predicted_and_keep_the_logprobs(tmp_path, cache):
    flags = [["--cpu-tier-gib=0.25", "--peer-pull", f"--role={role}"] for role in ("both", "decode")]
    with fleet(tmp_path, cache, *flags) as (cluster, workers):
        first, second = workers
        prompt = [at * 7 % 200 + 1 for at in range(700)]
        computed = logprobs(complete(cluster, second, prompt, secrets.token_hex()))
        plain = pytest.approx(computed, abs=1e-3)
        # After a hand-over, another kernel adds the last token to the state, and rounds differently.
        handed_over = pytest.approx(computed, abs=0.05) if cache == "linear attention" else plain
        assert logprobs(complete(cluster, second, [9] * 640 + prompt[640:], "other")) != handed_over

        router = cluster.add_router(workers=[first])
        complete(cluster, router, prompt, "moved")
        pairs = converse(cluster, router, 100)
        assert [pair for pair in pairs if pair[1] != pair[2]] == []
        before = first.metric("vllm:prompt_tokens_cached_by_source_total", source="host")
        answer = complete(cluster, router, prompt, "moved")
        assert first.metric("vllm:prompt_tokens_cached_by_source_total", source="host") > before
        assert int(answer.headers[PREDICTED]) == cached_tokens(answer) == 672
        assert logprobs(answer) == plain

        router = cluster.add_router(workers=workers)
        assert router.post("/admin/workers/drain", {"url": first.url}).status == 200
        wait_until(lambda: router.workers()[first.url]["ranks"][0]["offloaded_blocks"])
        answer = complete(cluster, router, prompt, "moved")
        assert (answer.headers[SOURCE], answer.headers[WORKER]) == (first.url, second.url)
        assert int(answer.headers[PREDICTED]) == cached_tokens(answer) >= 640
        assert logprobs(answer) == plain

        router = cluster.add_router(
            f"--prefill-worker={first.url}", "--prefill-split=always", workers=[second]
        )
        router.wait_for(workers)
        before = second.metric("vllm:nixl_bytes_transferred_sum")
        answer = wait_until(
            lambda: (
                (tried := complete(cluster, router, prompt, secrets.token_hex())).headers[SOURCE] and tried
            )
        )
        assert second.metric("vllm:nixl_bytes_transferred_sum") > before
        assert logprobs(answer) == handed_over
