"""`warmroute up`, with simulated workers and with a stand-in for vLLM on GPUs."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.cluster import WARMROUTE, Server, free_port
from tests.support.models import TINY_TEMPLATE, tiny_model
from tests.support.up import assert_all_ended, follow_the_curl_line, survivors, up


@pytest.fixture
def model(tmp_path):
    return f"--model={tiny_model(tmp_path / 'model')}"


@pytest.fixture
def gpu_machine(tmp_path):
    """The environment of a machine with four GPUs, of which fake_vllm.py is the vLLM."""
    command = tmp_path / "vllm"
    command.write_text(
        f'#!/bin/sh\nexec "{sys.executable}" "{Path(__file__).with_name("fake_vllm.py")}" "$@"\n'
    )
    command.chmod(0o755)
    return {
        "WARMROUTE_VLLM": str(command),
        "FAKE_VLLM_FOLDER": str(tmp_path),
        "CUDA_VISIBLE_DEVICES": "4,5,6,7",
    }


def started_vllms(folder):
    return [json.loads(path.read_text()) for path in folder.glob("*.json")]


def fail(folder, *arguments, environment=()):
    """The output of an `up` that must end by itself, in one line of error."""
    command = [*WARMROUTE, "up", f"--port={free_port()}", *arguments]
    environment = os.environ | {"TMPDIR": str(folder)} | dict(environment)
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert len(result.stderr.splitlines()) == 1, result.stderr
    return result.stdout + result.stderr


def test_settings_of_every_source_reach_router_and_workers_and_ctrl_c_stops_all(tmp_path, model):
    (tmp_path / "template.jinja").write_text("Hello. " + TINY_TEMPLATE)
    (tmp_path / "up.toml").write_text(
        'engine = "sim"\nworkers = 3\ntime_scale = 0\nchat_template = "template.jinja"\nalias = ["gpt-*"]\n'
        'served_model_name = "loser"\n[[tenants]]\nname = "team"\nkeys = ["team-key"]\n'
    )
    arguments = [model, "--config=up.toml", "--served-model-name=it's", "--worker-api-key=inner", "--traffic"]
    arguments += [
        '--default-chat-template-kwargs={"enable_thinking": false}',
        "--",
        "--max-model-len",
        "3000",
    ]
    key = {"Authorization": "Bearer team-key"}
    with up(tmp_path, *arguments, environment={"WARMROUTE_ADMIN_KEY": "admin"}) as router:
        router.headers = {"Authorization": "Bearer admin"}
        assert "simulated" in router.process.output()
        assert follow_the_curl_line(router).status == 401
        assert follow_the_curl_line(router, key).json()["model"] == "it's"
        assert router.post("/v1/completions", {"model": "gpt-5", "prompt": "a " * 4000}, key).status == 400
        assert [row["state"] for row in router.workers().values()] == ["ready"] * 3
        assert not [each for each in router.family if "admin" in " ".join(each.cmdline())]
        router.process.wait_until(lambda: router.metric("warmroute_cached_tokens_total") > 1000)
        os.killpg(router.process.pid, signal.SIGINT)
        assert router.process.popen.wait(30) == 0
        assert_all_ended(router.family)
    assert not list(tmp_path.glob("warmroute-*"))


def test_one_flag_each_turns_on_a_tier_pulls_and_prefill_workers(tmp_path, model):
    flags = [
        "--workers=1",
        "--prefill-workers=1",
        "--cpu-tier-gib=0.5",
        "--peer-pull",
        "--prefill-split=always",
    ]
    flags += [f"--database={tmp_path / 'accounts.db'}", "--admin-key=admin", "--traffic"]
    with up(tmp_path, model, "--engine=sim", "--time-scale=0", *flags) as router:
        router.headers = {"Authorization": "Bearer admin"}
        infos = {
            (info := Server(url).get("/warmroute/info").json())["role"]: info for url in router.workers()
        }
        assert sorted(infos) == ["decode", "prefill"]
        assert all(info["peer_pull"] and info["cpu_tier_bytes"] == 2**29 for info in infos.values())
        assert "Bearer $API_KEY" in router.process.output()
        router.process.wait_until(lambda: router.metric("warmroute_cached_tokens_total"))


def test_each_worker_gets_its_own_gpus_is_restarted_on_them_and_sigterm_stops_all(
    tmp_path, model, gpu_machine
):
    with up(tmp_path, model, "--", "--tensor-parallel-size", "2", environment=gpu_machine) as router:
        vllms = started_vllms(tmp_path)
        assert sorted(each["environment"]["CUDA_VISIBLE_DEVICES"] for each in vllms) == ["4,5", "6,7"]
        assert all(each["arguments"][-2:] == ["--tensor-parallel-size", "2"] for each in vllms)
        assert all("--enable-prompt-token-ids" in each["arguments"] for each in vllms)
        assert all({"hermes", "qwen3"} <= set(each["arguments"]) for each in vllms)
        os.kill(vllms[0]["pids"][0], signal.SIGKILL)
        router.process.wait_until(lambda: "ended with status 137" in router.process.output())
        assert follow_the_curl_line(router).status == 200
        router.process.wait_until(lambda: router.process.output().count(" is up after ") == 3)
        assert sorted(each["environment"]["CUDA_VISIBLE_DEVICES"] for each in started_vllms(tmp_path)) == [
            "4,5",
            "6,7",
        ]
        router.process.wait_until(
            lambda: [row["state"] for row in router.workers().values()] == ["ready"] * 2
        )
        router.family += psutil.Process(router.process.pid).children(recursive=True)
        assert router.process.terminate() == 0
        assert_all_ended(router.family)


def test_nothing_outlives_an_up_that_is_killed(tmp_path, model, gpu_machine):
    with up(tmp_path, model, "--", "-tp", "3", environment=gpu_machine) as router:
        assert "GPUs for one worker only" in router.process.output()
        router.process.popen.kill()
        assert_all_ended(router.family)


def test_a_failed_start_shows_its_cause_and_stops_the_other_workers(tmp_path, model, gpu_machine):
    output = fail(tmp_path, model, environment=gpu_machine | {"FAKE_VLLM_BAD_GPU": "5"})
    assert "CUDA out of memory" in output
    assert "a worker failed to start" in output
    pids = [pid for each in started_vllms(tmp_path) for pid in each["pids"]]
    assert pids
    assert not survivors([each for each in psutil.process_iter() if each.pid in pids])


def test_what_cannot_work_is_refused_before_any_worker_starts(tmp_path, model, gpu_machine):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in fail(tmp_path, model, f"--port={taken.getsockname()[1]}")
    assert "need 6, but 4" in fail(tmp_path, model, "--workers=3", "--", "-tp=2", environment=gpu_machine)
    assert "absent" in fail(tmp_path, f"--model={tmp_path / 'absent'}", environment=gpu_machine)
    assert not started_vllms(tmp_path)
