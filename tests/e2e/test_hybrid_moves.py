"""Tier hits, pulls and hand-overs of hybrid models: on real vLLM, and in its simulation."""

import math
import random
import secrets

import pytest

from tests.support.cluster import WARMROUTE, Cluster, wait_until
from tests.support.hybrid_models import WINDOW_TOKENS, hybrid_arguments, write_weights
from tests.support.real import running, vllm_command

BLOCK_TOKENS = 64
# NIXL cannot move the convolution states of LFM2, so the state model is the slower Qwen.
LAYOUTS = {"gemma3": f"3xwindow={WINDOW_TOKENS},full", "qwen3.5": "3xstate,full"}
FIRST_TURN_TOKENS, CHECKPOINT, PROMPT_TOKENS = 400, 384, 450
SOURCE, WORKER = "x-warmroute-kv-source", "x-warmroute-worker"
PREDICTED = "x-warmroute-predicted-cached-tokens"
REAL = [pytest.mark.vllm, pytest.mark.slow]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((engine, shape), id=f"{engine}-{shape}", marks=REAL * (engine == "vllm"))
        for engine in ("sim", "vllm")
        for shape in LAYOUTS
    ],
)
def cluster(request, tmp_path_factory):
    """Its two workers have tiers and pull from each other. The first can prefill for the second."""
    engine, shape = request.param
    model, *vllm_flags = hybrid_arguments(tmp_path_factory.mktemp("model"), shape)
    roles = iter(("both", "decode"))
    with Cluster(model, served_model_name=None) as cluster:
        if engine == "sim":
            options = {"cache_layout": LAYOUTS[shape], "block_tokens": BLOCK_TOKENS, "peer_pull": True}
            cluster.pair = [cluster.add_worker(role=role, time_scale=10, **options) for role in roles]
            yield cluster
            return
        write_weights(model)
        vllm_flags.remove("--load-format=dummy")
        command = [*WARMROUTE, "worker", f"--model={model}", f"--vllm={vllm_command()}", "--peer-pull"]
        command.append("--cpu-tier-gib=0.1")
        vllm_flags += [f"--block-size={BLOCK_TOKENS}", "--max-num-seqs=4"]
        with running(
            lambda port: [*command, f"--port={port}", f"--role={next(roles)}", "--", *vllm_flags],
            2,
            {"VLLM_SERVER_DEV_MODE": "1"},  # lets their caches be emptied
        ) as cluster.pair:
            yield cluster


@pytest.fixture
def salt():
    return secrets.token_hex()


def complete(server, salt, prompt):
    body = {"prompt": prompt, "max_tokens": 3, "temperature": 0, "logprobs": 0, "cache_salt": salt}
    answer = server.post("/v1/completions", body)
    assert answer.status == 200, answer.body
    return answer


def cached_tokens(answer):
    return answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def logprobs(answer):
    return answer.json()["choices"][0]["logprobs"]["token_logprobs"]


@pytest.fixture
def prompt(request):
    """A second turn. Each test has its own."""
    return random.Random(request.node.originalname).choices(range(300, 550), k=PROMPT_TOKENS)


def assert_as_if_computed(answer, worker, prompt):
    """Other step sizes round differently, so the error is judged beside that of a wrong prefix."""
    wrong_prompt = prompt[:CHECKPOINT][::-1] + prompt[CHECKPOINT:]
    right, wrong = (logprobs(complete(worker, secrets.token_hex(), each)) for each in (prompt, wrong_prompt))
    assert math.dist(logprobs(answer), right) <= math.dist(wrong, right) / 5


def test_a_tier_hit_is_predicted(cluster, start_router, prompt, salt):
    worker = cluster.pair[1]
    router = start_router(workers=[worker])
    complete(router, salt, prompt[:FIRST_TURN_TOKENS])
    wait_until(lambda: router.workers()[worker.url]["ranks"][0]["offloaded_blocks"])
    assert worker.post("/reset_prefix_cache").json() == {"success": True}
    complete(worker, salt, prompt[:9])  # vLLM announces a reset only with its next step
    wait_until(lambda: router.workers()[worker.url]["ranks"][0]["indexed_blocks"] < 4)
    answer = complete(router, salt, prompt)
    assert int(answer.headers[PREDICTED]) == cached_tokens(answer) == CHECKPOINT
    assert_as_if_computed(answer, worker, prompt)


def test_a_drained_worker_is_pulled_from(cluster, start_router, prompt, salt):
    router = start_router(workers=cluster.pair)
    before = {url: row["ranks"][0]["offloaded_blocks"] for url, row in router.workers().items()}
    home = complete(router, salt, prompt[:FIRST_TURN_TOKENS]).headers[WORKER]
    wait_until(lambda: router.workers()[home]["ranks"][0]["offloaded_blocks"] > before[home])
    assert router.post("/admin/workers/drain", {"url": home}).status == 200
    answer = complete(router, salt, prompt)
    assert answer.headers[SOURCE] == home != answer.headers[WORKER]
    assert int(answer.headers[PREDICTED]) == cached_tokens(answer) == CHECKPOINT
    assert_as_if_computed(answer, cluster.pair[1], prompt)


def test_a_request_is_split(cluster, start_router, prompt):
    prefiller, decoder = cluster.pair
    router = start_router(f"--prefill-worker={prefiller.url}", "--prefill-split=always", workers=[decoder])
    router.wait_for(cluster.pair)
    before = decoder.metric("vllm:nixl_bytes_transferred_sum")
    # A source is not named until a round of probes has found it well.
    answer = wait_until(
        lambda: (tried := complete(router, secrets.token_hex(), prompt)).headers[SOURCE] and tried
    )
    assert (answer.headers[SOURCE], answer.headers[WORKER]) == (prefiller.url, decoder.url)
    assert decoder.metric("vllm:nixl_bytes_transferred_sum") > before
    assert_as_if_computed(answer, decoder, prompt)
    assert {row["state"] for row in router.workers().values()} == {"ready"}
