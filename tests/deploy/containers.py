"""Enough of a container engine to run the deployment files' commands as local processes.

Each process has a network namespace of its own, on bridges with a small DNS server. Those are in one more
namespace, which the test's thread joins, so nothing can reach this machine's network or be reached from it.
"""

import contextlib
import ctypes
import os
import re
import shlex
import shutil
import signal
import socket
import socketserver
import struct
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.shared import missing

DEPLOY = Path(__file__).parents[2] / "deploy"
PATH = os.pathsep.join([str(Path(sys.executable).parent), str(DEPLOY), os.environ["PATH"], "/usr/sbin"])
_CLONE_NEWNET = 0x40000000


def require(*programs):
    for program in programs:
        if shutil.which(program, path=PATH) is None:
            missing(f"{program} is not installed, so part of deploy/ was NOT tested")


def write_program(path, script):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def image_defaults(dockerfile):
    """The ENTRYPOINT and ENV of a Dockerfile's last stage."""
    stage = dockerfile.read_text().split("\nFROM ")[-1]
    entrypoint = re.findall(r'"([^"]+)"', re.search(r"^ENTRYPOINT (.*)", stage, re.MULTILINE)[1])
    pairs = " ".join(re.findall(r"^ENV (.*)", stage, re.MULTILINE)).split()
    return entrypoint, dict(pair.split("=", 1) for pair in pairs if not pair.startswith("PATH="))


@dataclass
class Container:
    name: str
    command: list[str]
    environment: dict[str, str]
    networks: list[str]
    mounts: dict[str, Path]  # paths inside are rewritten to these
    addresses: dict[str, str] = field(default_factory=dict)
    process: subprocess.Popen | None = None

    @property
    def address(self):
        return self.addresses[self.networks[0]]

    def localized(self, text):
        for target, source in self.mounts.items():
            text = re.sub(rf"(^|=){re.escape(target)}(?=/|$)", rf"\g<1>{source}", text)
        return text

    def local_environment(self):
        return {"PATH": PATH} | {name: self.localized(value) for name, value in self.environment.items()}

    def succeeds(self, command):
        """Runs a command inside, as a health check does."""
        inside = ["nsenter", f"--target={self.process.pid}", "--net", "--mount", *command]
        done = subprocess.run(inside, env=self.local_environment(), capture_output=True, timeout=60)
        return done.returncode == 0


class Engine:
    def __init__(self, folder):
        self.containers = []
        self._folder = folder
        self._subnets = {}

    def named(self, name):
        return [each for each in self.containers if each.name == name and each.process.poll() is None]

    def next_address(self, network):
        return f"{self._subnet(network)}.{len(self.containers) + 2}"

    def run(self, container):
        number = len(self.containers) + 2
        container.addresses = {name: self.next_address(name) for name in container.networks}
        resolver = self._folder / f"resolv-{number}.conf"
        resolver.write_text(f"nameserver {self._subnet(container.networks[0])}.1\n")
        steps = ["echo", "read linked", f"mount --bind {shlex.quote(str(resolver))} /etc/resolv.conf"]
        for link, address in enumerate(container.addresses.values()):
            steps += [f"ip address add {address}/24 dev eth{link}", f"ip link set eth{link} up"]
        script = " && ".join([*steps, "ip link set lo up", 'exec "$@" >&2'])
        command = map(container.localized, container.command)
        container.process = process = subprocess.Popen(
            ["unshare", "--net", "--mount", "sh", "-c", script, "-", *command],
            env=container.local_environment(),
            cwd=self._folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        self.containers.append(container)
        with process.stdin, process.stdout:
            process.stdout.readline()  # it has its namespace now
            for link, name in enumerate(container.networks):
                peer = f"peer name eth{link} netns {process.pid}"
                _ip(f"link add name v{number}-{link} master br-{name} up type veth {peer}")
            process.stdin.write(b"\n")
        return container

    def resolve(self, name, asker_address):
        """As in Docker, a name has addresses only on the networks that the asker is on."""
        asker = next(each for each in self.containers if asker_address in each.addresses.values())
        return [
            next(each.addresses[network] for network in each.networks if network in asker.networks)
            for each in self.named(name)
            if set(each.networks) & set(asker.networks)
        ]

    def _subnet(self, name):
        if name not in self._subnets:
            self._subnets[name] = f"198.18.{len(self._subnets)}"
            _ip(f"link add name br-{name} up type bridge")
            _ip(f"address add {self._subnets[name]}.1/24 dev br-{name}")
        return self._subnets[name]


class _DnsHandler(socketserver.BaseRequestHandler):
    def handle(self):
        query, channel = self.request
        question = query[12 : query.index(b"\0", 12) + 5]
        name = question[1:-5].decode()  # the names of services have one label
        found = self.server.engine.resolve(name, self.client_address[0])
        addresses = found if question[-4:-2] == b"\0\1" else []  # only type A
        header = query[:2] + struct.pack("!5H", 0x8180 if found else 0x8183, 1, len(addresses), 0, 0)
        records = [struct.pack("!3HIH", 0xC00C, 1, 1, 1, 4) + socket.inet_aton(each) for each in addresses]
        channel.sendto(header + question + b"".join(records), self.client_address)


@contextlib.contextmanager
def container_engine(folder):
    require("ip", "unshare", "nsenter")
    engine = Engine(folder)
    with own_network(), socketserver.UDPServer(("", 53), _DnsHandler) as dns:
        dns.engine = engine
        threading.Thread(target=dns.serve_forever, daemon=True).start()
        try:
            yield engine
        finally:
            for container in engine.containers:
                if container.process.poll() is None:
                    os.killpg(container.process.pid, signal.SIGKILL)
                container.process.wait()
            dns.shutdown()


@contextlib.contextmanager
def own_network():
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as original:
        if libc.unshare(_CLONE_NEWNET) != 0:
            missing("network namespaces need root, so the commands in deploy/ were NOT run")
        try:
            _ip("link set lo up")
            yield
        finally:
            assert libc.setns(original.fileno(), _CLONE_NEWNET) == 0


def _ip(arguments):
    subprocess.run(["ip", *arguments.split()], env={"PATH": PATH}, check=True)
