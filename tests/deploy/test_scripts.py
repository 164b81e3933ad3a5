"""up.sh and claim-gpus.sh, with a stand-in for nvidia-smi and for starting containers."""

import json
import shutil
import subprocess

import pytest

from tests.deploy.containers import DEPLOY, PATH, require, write_program


@pytest.fixture
def environment(tmp_path):
    write_program(tmp_path / "bin/nvidia-smi", "seq 0 7")
    # `up` shows what the real Compose would start.
    write_program(
        tmp_path / "bin/docker", '[ "$2" != up ] || docker-compose config --format json >started.json'
    )
    return {"PATH": f"{tmp_path / 'bin'}:{PATH}"}


@pytest.fixture
def deploy(tmp_path):
    require("docker-compose")
    return shutil.copytree(DEPLOY, tmp_path / "my deploy", ignore=shutil.ignore_patterns(".env"))


def up(deploy, environment, *arguments):
    return subprocess.run([deploy / "up.sh", *arguments], env=environment, capture_output=True, text=True)


def started(deploy):
    return json.loads((deploy / "started.json").read_text())["services"]


def test_one_command_fills_the_gpus_and_a_second_changes_nothing(deploy, environment):
    odd = {"WARMROUTE_DEFAULT_CHAT_TEMPLATE_KWARGS": '{"note": "it\'s $HOME # \\n"}'}
    first = up(deploy, environment | odd | {"TENSOR_PARALLEL_SIZE": "2"}, "Qwen/Qwen3-32B")
    assert first.returncode == 0, first.stderr
    services = started(deploy)
    assert services["worker"]["deploy"]["replicas"] == 4
    assert services["router"]["environment"]["WARMROUTE_MODEL"] == "Qwen/Qwen3-32B"
    secrets = {services["router"]["environment"][f"WARMROUTE_{kind}_KEY"] for kind in ("API", "ADMIN")}
    assert [len(secret) for secret in secrets] == [48, 48]
    assert not any(secret in first.stdout + first.stderr for secret in secrets)
    assert (deploy / ".env").stat().st_mode & 0o077 == 0

    assert up(deploy, environment).returncode == 0
    assert started(deploy) == services
    assert "another model" in up(deploy, environment, "Qwen/Qwen3-8B").stderr
    assert "for GPU workers" in up(deploy, environment, "--sim").stderr


def test_without_gpus_it_points_to_the_simulated_variant(deploy, environment, tmp_path):
    write_program(tmp_path / "bin/nvidia-smi", "exit 9")
    refused = up(deploy, environment)
    assert (refused.returncode, "--sim" in refused.stderr, (deploy / ".env").exists()) == (1, True, False)
    assert up(deploy, environment, "--sim").returncode == 0
    assert "sim" in started(deploy)["worker"]["command"]


def test_workers_claim_separate_gpus_and_a_killed_one_frees_its_own(environment, tmp_path):
    require("flock")
    workers = []

    def claim(**more):
        command = [
            DEPLOY / "claim-gpus.sh",
            tmp_path,
            "3",
            "sh",
            "-c",
            "echo $CUDA_VISIBLE_DEVICES; exec cat",
        ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        workers.append(subprocess.Popen(command, env=environment | more, text=True, **pipes))
        return workers[-1].stdout.readline().strip()

    try:
        assert [claim(), claim(), claim()] == ["0,1,2", "3,4,5", ""]
        assert workers[2].wait() == 1
        workers[0].kill()
        workers[0].wait()
        assert [claim(), claim(GPUS="6,7,8")] == ["0,1,2", "6,7,8"]
    finally:
        for worker in workers:
            worker.communicate()
