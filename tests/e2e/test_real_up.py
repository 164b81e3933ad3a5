"""What `make run` runs."""

import psutil
import pytest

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
