"""Real vLLM workers for the tests marked `vllm`, and for benchmarks.

WARMROUTE_TEST_WORKERS may hold two URLs of running `warmroute worker`s, to save starting them.
WARMROUTE_TEST_MOVING_WORKERS does the same for `moving_pair`.
"""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.cluster import WARMROUTE, Cluster, Process, Server, free_port
from warmroute_workers.vllm.install import find_vllm

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_TOKENS = 32
CACHE_TOKENS = 2048  # also the context
TIER_GIB = 0.25  # about three times the cache
START_TIMEOUT_S = 900
SMALL_CACHE = [
    f"--block-size={BLOCK_TOKENS}",
    f"--num-gpu-blocks-override={CACHE_TOKENS // BLOCK_TOKENS + 1}",  # vLLM reserves one
    f"--max-model-len={CACHE_TOKENS}",
    "--gpu-memory-utilization=0.2",  # so that they can share a GPU, where there is one
]


def vllm_command():
    """The first call on a machine installs it."""
    return find_vllm(os.environ.get("WARMROUTE_VLLM"), print).command


@contextlib.contextmanager
def running(command_for, count, environment=()):
    """`count` servers, each with its `.process`, started side by side by `command_for(port)`."""
    with tempfile.TemporaryDirectory(prefix="real-") as folder, contextlib.ExitStack() as stack:
        servers = [Server(f"http://127.0.0.1:{free_port()}") for _ in range(count)]
        for server in servers:
            server.process = Process(
                command_for(server.port), Path(folder, f"{server.port}.log"), environment
            )
            stack.callback(_stop, server.process)
        for server in servers:
            server.process.wait_until(lambda s=server: s.get("/health").status == 200, START_TIMEOUT_S)
        yield servers


def real_pair():
    """Two workers as `warmroute worker` starts them: with the add-on and the hermes tool parser."""
    # The flag lets other routers ask them to render.
    return _pair("WARMROUTE_TEST_WORKERS", [[], []], ["--enable-scale-out"])


def moving_pair():
    """Two that have a tier in host memory and pull from each other. The first can prefill for the second."""
    own_flags = [
        [f"--cpu-tier-gib={TIER_GIB}", "--peer-pull", f"--role={role}"] for role in ("both", "decode")
    ]
    return _pair("WARMROUTE_TEST_MOVING_WORKERS", own_flags, ["--max-num-seqs=4"])


def _pair(variable, own_flags, vllm_flags):
    if urls := os.environ.get(variable):
        return contextlib.nullcontext([Server(url) for url in urls.replace(",", " ").split()])
    common, remaining = (
        [*WARMROUTE, "worker", f"--model={REAL_MODEL}", f"--vllm={vllm_command()}"],
        iter(own_flags),
    )
    return running(
        lambda port: [*common, f"--port={port}", *next(remaining), "--", *SMALL_CACHE, *vllm_flags],
        2,
        {"VLLM_SERVER_DEV_MODE": "1"},  # lets their caches be emptied
    )


def empty_caches(workers):
    for worker in workers:
        assert worker.post("/reset_prefix_cache").json() == {"success": True}
        # vLLM announces a reset only with its next step.
        assert worker.post("/v1/completions", {"prompt": [5], "max_tokens": 1}).status == 200


def _stop(process):
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.terminate(30)
    process.kill()


@pytest.fixture(scope="session")
def real_workers():
    with real_pair() as workers:
        yield workers


@pytest.fixture(scope="module")
def real_cluster():
    """For routers of the real model: `real_cluster.add_router(workers=real_workers)`."""
    with Cluster(REAL_MODEL, served_model_name=None) as cluster:
        yield cluster
