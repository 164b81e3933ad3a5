"""A Docker engine of the test's own, with stand-ins for the images that Compose pulls.

It has network, process and mount namespaces of its own. So nothing in it reaches this machine's network,
and all of it ends with the test. Its packages and images stay in the user's cache folder.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil

from tests.deploy.containers import DEPLOY, PATH, own_network, require
from tests.support.cluster import wait_until
from warmroute_workers.network import private_folder
from warmroute_workers.vllm.install import cache_folder

CACHE = cache_folder() / "docker"
STAND_INS = Path(__file__).with_name("stand_ins")


class Docker:
    def __init__(self, environment):
        self.environment = environment

    def __call__(self, *arguments, **options):
        done = self.attempt(*arguments, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def attempt(self, *arguments, **options):
        command = ["docker", *arguments]
        return subprocess.run(command, env=self.environment, capture_output=True, text=True, **options)

    def has_image(self, name):
        return bool(self("images", "--quiet", name))

    def build_stand_in(self, image, context=None):
        recipe = STAND_INS / f"{os.path.basename(image).partition(':')[0]}.Dockerfile"
        self(
            "build",
            "--tag",
            image,
            *(["--file", "-", context] if context else ["-"]),
            input=recipe.read_text(),
        )


@contextlib.contextmanager
def own_docker(log):
    require("docker-compose", "mmdebstrap", "iptables", "unshare", "ip")
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock, private_folder() as folder:
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.run([STAND_INS / "fetch.sh", CACHE], check=True)
        _download_wheels()
        docker = Docker(
            {
                "PATH": f"{CACHE}/engine/usr/bin:{CACHE}/engine/usr/sbin:{PATH}",
                "DOCKER_HOST": f"unix://{folder}/docker.sock",
                "DOCKER_CONFIG": str(folder),
            }
        )
        with own_network(), _daemon(docker, folder, log):
            _build_stand_ins(docker)
            yield docker
            docker("image", "prune", "--force", "--filter", "until=24h")


def _download_wheels():
    """Builds have no network, so the Python image holds what they install."""
    root = DEPLOY.parent
    digest = hashlib.sha256((root / "constraints.txt").read_bytes()).hexdigest()
    if not (done := CACHE / "wheels" / digest).exists():
        wanted = [f"{root}[kubernetes]", "hatchling", "async-timeout"]  # the last for Debian's Python 3.11.2
        options = ["--quiet", "--dest", done.parent, "--constraint", root / "constraints.txt"]
        subprocess.run([sys.executable, "-m", "pip", "download", *options, *wanted], check=True)
        done.touch()


@contextlib.contextmanager
def _daemon(docker, folder, log):
    settings = {
        "data-root": str(CACHE / "data"),
        "hosts": [docker.environment["DOCKER_HOST"]],
        "deprecated-key-path": str(folder / "key.json"),
        "cgroup-parent": ".",  # containers stay under the limits that the test has
        "dns": ["127.0.0.1"],
        "shutdown-timeout": 1,
    }
    (folder / "daemon.json").write_text(json.dumps(settings))
    # The daemons keep sockets and state in /run and /opt, where the machine's Docker has its own.
    script = 'mount -t tmpfs none /run && mount -t tmpfs none /opt && exec tini -- dockerd --config-file "$0"'
    command = ["unshare", "--pid", "--mount-proc", "--kill-child", "sh", "-c", script, folder / "daemon.json"]
    with log.open("w") as output:
        process = psutil.Popen(command, env=docker.environment, stdout=output, stderr=output)
    try:
        wait_until(lambda: docker.attempt("info").returncode == 0, describe=log.read_text)
        _remove_containers(docker)  # of a run that was killed
        try:
            yield
        finally:
            _remove_containers(docker)
    finally:
        inside = process.children(recursive=True)
        for first in process.children():
            first.terminate()
        psutil.wait_procs([process], timeout=30)
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
        assert psutil.wait_procs(inside, timeout=30)[1] == []


def _remove_containers(docker):
    if containers := docker("ps", "--all", "--quiet").split():
        docker("rm", "--force", *containers)
    docker("volume", "prune", "--force")
    docker("network", "prune", "--force")


def _build_stand_ins(docker):
    if not docker.has_image("debian-root"):
        docker("import", str(CACHE / "root.tar"), "debian-root")
    docker.build_stand_in("python:3.12-slim", CACHE / "wheels")
    for image in re.findall(r"image: (\S+:\S+)", (DEPLOY / "compose.yaml").read_text()):
        docker.build_stand_in(image)
