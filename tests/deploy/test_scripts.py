"""up.sh and claim-gpus.sh, with a stand-in for nvidia-smi and for starting containers."""

import json
import re
import shutil
import subprocess

import pytest
import yaml

from tests.deploy.containers import DEPLOY, PATH, require, write_program
from warmroute_workers.vllm.flags import VllmFlags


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


@pytest.mark.parametrize(
    "lines",
    [
        "WARMROUTE_MODEL=a/b  # the small one",
        "\ufeffWARMROUTE_MODEL=a/b\r",
        "WARMROUTE_MODEL=old\n  export WARMROUTE_MODEL = 'a/b' # it's new\n#WARMROUTE_MODEL=older",
        'WARMROUTE_MODEL: "a/b # c"',
        "WARMROUTE_MODEL=a/b#c \nWARMROUTE_MODEL_2=x",
    ],
)
def test_the_model_in_env_is_read_as_compose_reads_it(deploy, environment, lines):
    secrets = "WARMROUTE_API_KEY=a\nWARMROUTE_ADMIN_KEY=b\nREDIS_PASSWORD=c\nGRAFANA_PASSWORD=d\n"
    (deploy / ".env").write_text(f"{lines}\n{secrets}")
    assert up(deploy, environment).returncode == 0
    model = started(deploy)["router"]["environment"]["WARMROUTE_MODEL"]
    assert (up(deploy, environment, model).returncode, up(deploy, environment, "old").returncode) == (0, 1)


def test_workers_get_the_rest_of_env_but_no_secret_of_the_others(deploy, environment):
    variables = {"VLLM_FLAGS": "--pipeline-parallel-size 2", "PREFILL_WORKERS": "1"}
    assert up(deploy, environment | variables).returncode == 0
    with (deploy / ".env").open("a") as file:
        file.write("NCCL_DEBUG=INFO\nWORKER_SHM_SIZE=64gb\n")
    assert up(deploy, environment).returncode == 0
    services = started(deploy)
    assert [services[name]["deploy"]["replicas"] for name in ("worker", "prefill", "database")] == [3, 1, 1]
    secrets = re.findall(r"=([0-9a-f]{48})$", (deploy / ".env").read_text(), re.M)
    for worker in (services["worker"], services["prefill"]):
        assert (worker["environment"]["NCCL_DEBUG"], int(worker["shm_size"])) == ("INFO", 64 << 30)
        assert [secret in json.dumps(worker) for secret in secrets] == [False] * 6


def test_only_variables_that_workers_use_would_replace_them(deploy, environment):
    assert up(deploy, environment, "--sim").returncode == 0
    before = started(deploy)["worker"]["environment"]
    names = set(re.findall(r"^(\w+)=", (deploy / ".env").read_text(), re.M)) - {"COMPOSE_FILE"}
    with (deploy / ".env").open("a") as file:
        file.writelines(f"{name}={'127.0.0.2' if 'ADDRESS' in name else 7}\n" for name in names - {"FILES"})
    assert up(deploy, environment).returncode == 0
    changed = {name for name, _ in started(deploy)["worker"]["environment"].items() - before.items()}
    shared = yaml.safe_load((deploy / "compose.yaml").read_text())["x-model"]
    assert changed - shared.keys() == {
        *("GPUS", "TENSOR_PARALLEL_SIZE", "VLLM_FLAGS", "VLLM_IMAGE", "WORKER_SHM_SIZE"),
        *("WARMROUTE_CPU_TIER_GIB", "WARMROUTE_PEER_PULL", "WARMROUTE_ROLE"),
    }


@pytest.mark.parametrize(
    "flags",
    ["", "-pp 2 --data_parallel_size=3", "-dp 8 -dpl=2 --seed 0", "-tp 4 --prefill-context-parallel-size 2"],
)
def test_a_worker_counts_its_gpus_as_up_does(flags):
    count = subprocess.check_output([DEPLOY / "count-gpus.sh", "2", *flags.split()])
    assert int(count) == VllmFlags(["--tensor-parallel-size=2", *flags.split()]).gpu_count


def test_without_gpus_it_points_to_the_simulated_variant(deploy, environment, tmp_path):
    write_program(tmp_path / "bin/nvidia-smi", "exit 9")
    refused = up(deploy, environment)
    assert (refused.returncode, "--sim" in refused.stderr, (deploy / ".env").exists()) == (1, True, False)
    assert up(deploy, environment, "--sim").returncode == 0
    assert started(deploy)["worker"]["environment"]["WARMROUTE_ENGINE"] == "sim"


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
