"""A real Kubernetes control plane on loopback. No pod runs in it: tests play the kubelet."""

import contextlib
import json
import secrets
import subprocess

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.deploy.containers import DEPLOY, PATH, require
from tests.support.cluster import Process, free_port

CHART = DEPLOY / "helm/warmroute"


class ControlPlane:
    def __init__(self, folder):
        require("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "helm")
        self.folder = folder
        self.port = free_port()
        self.authority = folder / "certificates/apiserver.crt"
        self._etcd_url = f"http://127.0.0.1:{free_port()}"
        self._stack = contextlib.ExitStack()
        token = secrets.token_hex()
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        key = rsa.generate_private_key(65537, 2048).private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        (folder / "accounts.key").write_bytes(key)
        self.environment = {"PATH": PATH, "HOME": str(folder), "KUBECONFIG": self.kubeconfig("admin", token)}

    def __enter__(self):
        with self._stack:
            peer_url = f"http://127.0.0.1:{free_port()}"
            self._start(
                "etcd",
                f"--listen-client-urls={self._etcd_url}",
                f"--advertise-client-urls={self._etcd_url}",
                f"--listen-peer-urls={peer_url}",
                f"--initial-advertise-peer-urls={peer_url}",
                f"--initial-cluster=default={peer_url}",
            )
            self.start_api_server()
            self._start(
                "kube-controller-manager",
                f"--kubeconfig={self.environment['KUBECONFIG']}",
                f"--flex-volume-plugin-dir={self.folder}/plugins",
                "--secure-port=0",
                "--leader-elect=false",
                "--controllers=deployment,replicaset,serviceaccount",
            )
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def start_api_server(self):
        self.api_server = self._start(
            "kube-apiserver",
            f"--etcd-servers={self._etcd_url}",
            f"--secure-port={self.port}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--cert-dir=certificates",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            "--service-account-issuer=https://127.0.0.1",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.0.0.0/24",
        )
        self.api_server.wait_until(
            lambda: self.run("kubectl", "get", "--raw=/readyz", check=False) == "ok", 180
        )

    def kubeconfig(self, name, token):
        cluster = {"server": f"https://127.0.0.1:{self.port}", "certificate-authority": str(self.authority)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
        }
        (path := self.folder / f"{name}.kubeconfig").write_text(json.dumps(config))
        path.chmod(0o600)
        return str(path)

    def run(self, *command, check=True):
        done = subprocess.run(
            command, env=self.environment, cwd=DEPLOY.parent, capture_output=True, text=True
        )
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout.strip()

    def get(self, namespace, *arguments):
        return json.loads(self.run("kubectl", "-n", namespace, "get", *arguments, "-o", "json"))

    def declare_types(self, api_version, *kinds):
        """Stand-ins for an operator's own types, which accept any fields."""
        group, version = api_version.split("/")
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        versions = [{"name": version, "served": True, "storage": True, "schema": schema}]
        for kind in kinds:
            names = {"kind": kind, "plural": f"{kind.lower()}s"}
            definition = {
                "apiVersion": "apiextensions.k8s.io/v1",
                "kind": "CustomResourceDefinition",
                "metadata": {"name": f"{names['plural']}.{group}"},
                "spec": {"group": group, "scope": "Namespaced", "names": names, "versions": versions},
            }
            (path := self.folder / "type.json").write_text(json.dumps(definition))
            self.run("kubectl", "apply", "-f", path)
            self.run("kubectl", "wait", "--for=condition=established", "-f", path)

    def report_pod(self, namespace, name, ip, *, is_ready=True):
        """What its kubelet would say."""
        ready = {"type": "Ready", "status": str(is_ready)}
        status = {"phase": "Running", "podIP": ip, "podIPs": [{"ip": ip}], "conditions": [ready]}
        self.patch(namespace, name, {"status": status}, "--subresource=status")

    def patch(self, namespace, pod, change, *flags):
        self.run(
            "kubectl", "-n", namespace, "patch", "pod", pod, "--type=merge", "-p", json.dumps(change), *flags
        )

    def _start(self, *command):
        process = Process(command, self.folder / f"{command[0]}.log", self.environment, self.folder)
        self._stack.callback(process.kill)
        return process
