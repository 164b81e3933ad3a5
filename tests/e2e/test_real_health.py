"""Real vLLM on a CPU is slow enough to look hung, and must not be taken for it."""

import secrets
import subprocess

import pytest

from tests.support.cluster import WARMROUTE
from tests.support.real import REAL_MODEL

pytestmark = [pytest.mark.vllm, pytest.mark.slow]


def test_the_doctor_finds_no_fault_and_sees_the_events(real_workers):
    workers = [f"--worker={worker.url}" for worker in real_workers]
    command = [*WARMROUTE, "doctor", f"--model={REAL_MODEL}", *workers]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    for text in ("runs the ids", "its KV events flow", "found 96 of 97 tokens cached"):
        assert output.count(text) == 2, output


def test_a_prefill_longer_than_the_stall_timeout_is_no_hang(real_cluster, real_workers):
    router = real_cluster.add_router("--stall-timeout-s=3", workers=real_workers[:1])
    for token_count in (8, 1200):  # the first teaches the router a flattering speed
        body = {"prompt": [300] * token_count, "max_tokens": 2, "cache_salt": secrets.token_hex(4)}
        answer = router.post("/v1/completions", body | {"model": REAL_MODEL})
        assert answer.status == 200, answer.body
    assert "ejected" not in router.process.output()
