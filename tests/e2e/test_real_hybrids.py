"""The router before real vLLM, on tiny models whose caches have windows, states or a drafter."""

import contextlib
import subprocess

import pytest

from tests.support.cluster import WARMROUTE, Cluster, wait_until
from tests.support.conversations import forking_turns
from tests.support.hybrid_models import hybrid_arguments
from tests.support.real import running, vllm_command

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

SOURCE, WORKER = "x-warmroute-kv-source", "x-warmroute-worker"
PREDICTED = "x-warmroute-predicted-cached-tokens"
# The model, vLLM's further flags, and a pool that five conversations overflow.
CACHES = {
    "window": ("gemma3", [], 200),
    "state": ("lfm2", ["--block-size=64"], 90),
    "partial blocks": ("lfm2", ["--block-size=128", "--prefix-match-unit=32"], 90),
    "drafter": ("eagle", [], 70),
}


@contextlib.contextmanager
def fleet(folder, cache, *own_flags):
    shape, vllm_flags, blocks = CACHES[cache]
    model, *arguments = hybrid_arguments(folder, shape, blocks=blocks, context_tokens=1280)
    command = [*WARMROUTE, "worker", f"--model={model}", f"--vllm={vllm_command()}", *own_flags]
    with (
        running(lambda port: [*command, f"--port={port}", "--", *arguments, *vllm_flags], 2) as workers,
        Cluster(model, served_model_name=None) as cluster,
    ):
        yield cluster, workers


def complete(cluster, server, prompt, salt, max_tokens=6):
    body = {"model": cluster.model, "prompt": prompt, "max_tokens": max_tokens, "cache_salt": salt}
    body |= {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    answer = server.post("/v1/completions", body)
    assert answer.status == 200, answer.body
    return answer


def cached_tokens(answer):
    return answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def converse(cluster, router, count):
    """Returns each turn's prediction and hit."""
    pairs = []
    for prompt, reply in forking_turns(1, count):
        answer = complete(cluster, router, prompt, "turns", len(reply) // 2 + 1)
        reply[:] = answer.json()["choices"][0]["token_ids"]
        pairs.append((len(pairs), int(answer.headers[PREDICTED]), cached_tokens(answer)))
    return pairs


@pytest.mark.parametrize("cache", CACHES)
def test_hits_are_predicted_and_conversations_stay_at_home(tmp_path, cache):
    with fleet(tmp_path, cache) as (cluster, workers):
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


@pytest.mark.parametrize("cache", ["window", "partial blocks"])
def test_hits_in_a_tier_and_a_pull_are_predicted(tmp_path, cache):
    with fleet(tmp_path, cache, "--cpu-tier-gib=0.25", "--peer-pull") as (cluster, workers):
        first, prompt = workers[0], [at * 7 % 200 + 1 for at in range(700)]
        router = cluster.add_router(workers=[first])
        complete(cluster, router, prompt, "moved")
        pairs = converse(cluster, router, 100)
        assert [pair for pair in pairs if pair[1] != pair[2]] == []
        assert first.metric("vllm:prompt_tokens_cached_by_source_total", source="host") > 0

        router = cluster.add_router(workers=workers)
        assert router.post("/admin/workers/drain", {"url": first.url}).status == 200
        wait_until(lambda: router.workers()[first.url]["ranks"][0]["offloaded_blocks"])
        answer = complete(cluster, router, prompt, "moved")
        assert answer.headers[SOURCE] == first.url
        assert int(answer.headers[PREDICTED]) == cached_tokens(answer) >= 640
