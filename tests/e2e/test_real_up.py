"""What `make run` runs, and the same with a hybrid model."""

import re

import psutil
import pytest

from tests.support.cluster import Server
from tests.support.hybrid_models import hybrid_arguments
from tests.support.real import START_TIMEOUT_S, vllm_command
from tests.support.up import assert_all_ended, follow_the_curl_line, up

pytestmark = pytest.mark.vllm


def test_up_gives_real_answers_on_loopback_and_leaves_nothing_behind(tmp_path):
    arguments = [f"--vllm={vllm_command()}", "--", "--gpu-memory-utilization=0.2"]
    with up(tmp_path, *arguments, timeout_s=START_TIMEOUT_S) as router:
        assert (
            "hello"
            in follow_the_curl_line(router, temperature=0).json()["choices"][0]["message"]["content"].lower()
        )
        router.process.wait_until(lambda: all(row["state"] == "ready" for row in router.workers().values()))
        assert not [warning for row in router.workers().values() for warning in row["warnings"]]
        sockets = [each for member in router.family for each in member.net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        assert router.process.terminate() == 0
        assert_all_ended(router.family)
    assert not list(tmp_path.glob("warmroute-*"))


def test_up_serves_qwen3_5_and_a_next_turn_hits_inside_a_block(tmp_path):
    model, *vllm_flags = hybrid_arguments(tmp_path, "qwen3.5")
    arguments = [f"--model={model}", f"--vllm={vllm_command()}", "--workers=1", "--", *vllm_flags]
    with up(tmp_path, *arguments, "--gpu-memory-utilization=0.2", timeout_s=START_TIMEOUT_S) as router:
        messages = [{"role": "user", "content": "fox" + " fox" * 440}]
        first = follow_the_curl_line(router, messages=messages, max_tokens=2).json()["usage"]
        messages += [{"role": "assistant", "content": "yes"}, {"role": "user", "content": "again"}]
        answer = follow_the_curl_line(router, messages=messages, max_tokens=2)
        assert answer.headers["x-warmroute-prompt-mode"] == "ids"
        metrics = Server(answer.headers["x-warmroute-worker"]).get("/metrics").body.decode()
        block_tokens, unit_tokens = (
            int(re.search(rf'\b{label}="(\d+)"', metrics)[1]) for label in ("block_size", "prefix_match_unit")
        )
        cached_tokens = answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
        assert cached_tokens == first["prompt_tokens"] // unit_tokens * unit_tokens
        assert cached_tokens % block_tokens
        assert router.process.terminate() == 0
