"""The recipes' installs on a real control plane, and a router that runs under the chart's own account."""

import asyncio
import re
import shlex

import pytest
from kubernetes_asyncio.config import incluster_config

from tests.deploy.containers import DEPLOY
from tests.deploy.control_plane import CHART, ControlPlane
from tests.support.cluster import Cluster, free_port, wait_until
from tests.support.models import tiny_model
from warmroute.fleet.discovery.pods import DELETION_COST
from warmroute.fleet.discovery.roster import Roster
from warmroute.settings import ModelSettings

WORKERS = "--selector=app.kubernetes.io/name=warmroute-worker"
ADDRESSES = ["127.0.0.2", "127.0.0.3", "127.0.0.4"]


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("plane")) as plane:
        yield plane


def recipe_commands(name):
    text = (DEPLOY.parent / f"docs/recipes/{name}.md").read_text().replace("\\\n", "")
    return [shlex.split(line, comments=True) for line in re.findall(r"^\$ (helm .*)", text, re.M)]


def worker_pods(plane, namespace):
    return {pod["metadata"]["name"]: pod for pod in plane.get(namespace, "pods", WORKERS)["items"]}


def account_token(plane, namespace):
    return plane.run("kubectl", "-n", namespace, "create", "token", "warmroute-router")


def test_a_router_follows_the_pods_and_scaling_down_takes_the_cheapest(plane, tmp_path):
    install, *upgrades = recipe_commands("helm")
    plane.run(*install, "--set=workers.replicas=3")
    # The chart grants this with autoscaling, for which this control plane lacks KEDA.
    create = ("kubectl", "-n", "llm", "create")
    plane.run(*create, "role", "costs", "--verb=patch", "--resource=pods")
    plane.run(*create, "rolebinding", "costs", "--role=costs", "--serviceaccount=llm:warmroute-router")
    names = list(wait_until(lambda: len(pods := worker_pods(plane, "llm")) == 3 and pods))
    keys = plane.get("llm", "secret", "warmroute")["data"]
    with Cluster(tiny_model(tmp_path / "model")) as cluster:
        port = free_port()
        urls = [f"http://{ip}:{port}" for ip in ADDRESSES]
        for ip in ADDRESSES:
            model = [f"--model={cluster.settings.model}", "--served-model-name=sim"]
            cluster.run("worker", "--engine=sim", "--time-scale=0", *model, f"--host={ip}", f"--port={port}")
        account = {"KUBECONFIG": plane.kubeconfig("router", account_token(plane, "llm"))}
        router = cluster.add_router(
            f"--worker=k8s+http://warmroute-worker.llm:{port}", workers=[], environment=account
        )

        def wait_for(*states):
            wanted = {url: state for url, state in zip(urls, states, strict=True) if state}
            router.process.wait_until(
                lambda: {url: row["state"] for url, row in router.workers().items()} == wanted
            )

        def chat(messages):
            answer = router.post("/v1/chat/completions", {"messages": messages, "max_tokens": 2})
            assert answer.status == 200
            return answer

        for name, ip in zip(names, ADDRESSES, strict=True):
            plane.report_pod("llm", name, ip, is_ready=name != names[0])
        wait_for(None, "ready", "ready")
        homes = set()
        for number in range(20):
            messages = [{"role": "user", "content": f"{number} " + "Tell me more. " * 100}]
            for _ in range(2):
                answer = chat(messages)
                messages += [answer.json()["choices"][0]["message"], {"role": "user", "content": "And?"}]
            homes.add(answer.headers["x-warmroute-worker"])
        assert homes == set(urls[1:])

        def costs():
            pods = worker_pods(plane, "llm")
            return [int(pods[name]["metadata"]["annotations"].get(DELETION_COST, 0)) for name in names]

        wait_until(lambda: [cost > 0 for cost in costs()] == [False, True, True], describe=costs)

        plane.api_server.kill()
        router.process.wait_until(lambda: "cannot watch" in router.process.output())
        wait_for(None, "ready", "ready")
        chat(messages)
        plane.start_api_server()
        plane.report_pod("llm", names[0], ADDRESSES[0])
        wait_for("ready", "ready", "ready")

        # Without a kubelet a pod would go at once, where a real one first has its grace period.
        for name in names:
            plane.patch("llm", name, {"metadata": {"finalizers": ["test/kubelet"]}})
        # But for the costs, the pod that has been ready longest would be the last to go.
        oldest = {"type": "Ready", "status": "True", "lastTransitionTime": "2001-01-01T00:00:00Z"}
        plane.patch("llm", names[0], {"status": {"conditions": [oldest]}}, "--subresource=status")
        plane.run(
            "helm", "upgrade", "warmroute", CHART, "-n", "llm", "--reuse-values", "--set=workers.replicas=2"
        )
        wait_for("draining", "ready", "ready")
        assert f"{names[0]} is terminating" in router.workers()[urls[0]]["reason"]
        plane.patch("llm", names[0], {"metadata": {"finalizers": None}})
        wait_for(None, "ready", "ready")
        assert router.process.terminate() == 0
        assert '"error"' not in router.process.output()

    plane.declare_types("monitoring.coreos.com/v1", "ServiceMonitor", "PrometheusRule")
    plane.declare_types("keda.sh/v1alpha1", "ScaledObject")
    for upgrade in upgrades + recipe_commands("autoscale"):
        plane.run(*upgrade)
    scaled = plane.get("llm", "scaledobject", "warmroute-worker")["spec"]["scaleTargetRef"]["name"]
    assert plane.get("llm", "deployment", scaled)["spec"]["replicas"] == 2
    plane.run("kubectl", "-n", "llm", "scale", "deployment", scaled, "--replicas=5")  # as KEDA would
    plane.run(*upgrades[0])
    assert plane.get("llm", "deployment", scaled)["spec"]["replicas"] == 5
    assert plane.get("llm", "secret", "warmroute")["data"] == keys


async def test_inside_a_pod_with_no_leave_to_patch_it_says_so_once_and_goes_on(
    plane, tmp_path, monkeypatch, caplog
):
    values = "--set=model=any"
    plane.run("helm", "install", "warmroute", CHART, "--namespace=strict", "--create-namespace", values)
    names = wait_until(lambda: len(pods := worker_pods(plane, "strict")) == 2 and list(pods))
    account = "--as=system:serviceaccount:strict:warmroute-router"
    for question in (
        "get secrets",
        "delete pods",
        "patch pods",
        "get services/warmroute",
        "list pods -n default",
    ):
        assert (
            plane.run("kubectl", "auth", "can-i", "-n", "strict", account, *question.split(), check=False)
            == "no"
        )
    (tmp_path / "token").write_text(account_token(plane, "strict"))
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(plane.authority))
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(plane.port))
    settings = ModelSettings(model="any", worker=["k8s+http://warmroute-worker.strict.svc:8000"])
    roster = Roster(settings, loss_s=lambda url: 5.0)
    await roster.resolve()
    try:
        for count, name in enumerate(names, 1):
            plane.report_pod("strict", name, ADDRESSES[count])
            await asyncio.to_thread(
                wait_until, lambda count=count: len(roster.members()) == count and caplog.messages
            )
        assert list(roster.members()) == [f"http://{ip}:8000" for ip in ADDRESSES[1:]]
    finally:
        await roster.close()
    [warning] = caplog.messages
    assert "deletion costs" in warning and "forbidden" in warning
