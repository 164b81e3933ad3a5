"""What the chart renders, against Kubernetes' schemas and against our own command line."""

import json
import subprocess
import tomllib

import click
import kubernetes_validate
import pytest
import yaml

from tests.deploy.containers import DEPLOY, PATH, require
from tests.deploy.control_plane import CHART
from warmroute_workers.__main__ import main
from warmroute_workers.vllm.flags import VllmFlags

VERSION = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())["project"]["version"]
EVERYTHING = {
    "settings": {
        "served_model_name": "coder",
        "strict": True,
        "default_chat_template_kwargs": {"a": "b: #\n"},
    },
    "config": '[[tenants]]\nname = "a"\nkeys = ["secret-key"]\n',
    "hfToken": "secret-token",
    "imageRegistry": "registry.example/team/",
    "imagePullSecrets": [{"name": "pull"}],
    "router": {"settings": {"max_queue_length": 1_000_000, "alias": ["$(A)"]}, "serviceType": "NodePort"},
    "workers": {
        "gpus": 4,
        "vllmFlags": ["-tp", 2, "--pipeline-parallel-size=2", "--max-model-len", 1_048_576],
        "cpuTierGib": 7.5,
        "peerPull": True,
        "modelCacheClaim": "models",
        "resources": {"limits": {"memory": "200Gi"}},
        "env": [{"name": "NCCL_DEBUG", "value": "INFO"}],
        "tolerations": [{"key": "gpu", "operator": "Exists"}],
    },
    "prefillWorkers": {"replicas": 1},
    "database": {"enabled": True, "storageClass": "fast"},
    "monitoring": {"enabled": True, "labels": {"release": "stack"}},
    "autoscaling": {"enabled": True},
}


def template(values):
    require("helm")
    command = ["helm", "template", "code", CHART, "--namespace=llm", "--values=-"]
    return subprocess.run(
        command, input=json.dumps(values), env={"PATH": PATH}, capture_output=True, text=True
    )


def render(values):
    done = template({"model": "Qwen/Qwen3-8B"} | values)
    assert (done.returncode, done.stderr) == (0, "")
    objects = filter(None, yaml.safe_load_all(done.stdout))
    return {(each["kind"], each["metadata"]["name"].removeprefix("code-warmroute")): each for each in objects}


def pod(objects, name):
    return objects["StatefulSet" if name == "-database" else "Deployment", name]["spec"]["template"]["spec"]


def flags(objects, name):
    command, *arguments = pod(objects, name)["containers"][0]["args"]
    return main.get_command(click.Context(main), command).make_context(command, arguments).params


@pytest.fixture(scope="module")
def everything():
    return render(EVERYTHING)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_every_object_fits_the_schema_and_only_secrets_hold_secrets(everything):
    for (kind, _), each in everything.items():
        if kind not in ("ServiceMonitor", "PrometheusRule", "ScaledObject"):
            kubernetes_validate.validate(each, "1.33", strict=True)
        assert "secret-" not in json.dumps(each)


def test_values_reach_the_commands(everything):
    router, worker, prefill = (flags(everything, name) for name in ("-router", "-worker", "-prefill"))
    assert router["worker"] == ("k8s+http://code-warmroute-worker.llm:8000",)
    assert router["prefill_worker"] == ("k8s+http://code-warmroute-prefill.llm:8000",)
    assert (worker["role"], prefill["role"]) == ("decode", "prefill")
    assert (float(worker["cpu_tier_gib"]), worker["peer_pull"]) == (7.5, True)
    vllm, [container] = VllmFlags(worker["vllm_flags"]), pod(everything, "-worker")["containers"]
    assert container["resources"]["limits"] == {"memory": "200Gi", "nvidia.com/gpu": vllm.gpu_count}
    assert vllm.number("--max-model-len", 0) == 1_048_576
    assert container["image"] == f"registry.example/team/warmroute-worker:{VERSION}"
    assert pod(everything, "-worker")["volumes"][1]["emptyDir"]["sizeLimit"] == "48Gi"
    shared = everything["ConfigMap", "-model"]["data"]
    assert (shared["WARMROUTE_STRICT"], shared["WARMROUTE_SERVED_MODEL_NAME"]) == ("true", "coder")
    assert json.loads(shared["WARMROUTE_DEFAULT_CHAT_TEMPLATE_KWARGS"]) == {"a": "b: #\n"}
    own = {each["name"]: each.get("value") for each in pod(everything, "-router")["containers"][0]["env"]}
    assert (own["WARMROUTE_MAX_QUEUE_LENGTH"], own["WARMROUTE_ALIAS"]) == ("1000000", '["$$(A)"]')
    assert "@code-warmroute-database/" in own["WARMROUTE_DATABASE"] and ("Service", "-database") in everything


def test_monitoring_and_scaling_point_at_the_release(everything):
    alerts = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())
    assert everything["PrometheusRule", ""]["spec"] == alerts
    dashboards = everything["ConfigMap", "-dashboards"]["data"].values()
    assert [json.loads(text)["uid"] for text in dashboards] == ["warmroute-cache", "warmroute-fleet"]
    selected = everything["ServiceMonitor", ""]["spec"]["selector"]["matchLabels"]
    assert selected == everything["Service", ""]["metadata"]["labels"]
    workers = everything["Deployment", "-worker"]
    assert (
        everything["ScaledObject", "-worker"]["spec"]["scaleTargetRef"]["name"] == workers["metadata"]["name"]
    )
    assert "replicas" not in workers["spec"]  # or each upgrade would undo the scaler's work


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_every_pod_fits_a_cluster_with_its_own_ids_mirror_and_runtime(everything):
    extras = {
        "podAnnotations": {"prometheus.io/scrape": "false"},
        "volumes": [{"name": "ca", "configMap": {"name": "ca"}}],
        "volumeMounts": [{"name": "ca", "mountPath": "/ca"}],
    }
    objects = render(
        {
            "arbitraryUserIds": True,
            "imagePullSecrets": [{"name": "mirror"}],
            "router": extras | {"serviceAnnotations": {"internal": "true"}},
            "workers": extras | {"runtimeClassName": "nvidia"},
            "database": {"enabled": True},
        }
    )
    for each in objects.values():
        kubernetes_validate.validate(each, "1.33", strict=True)
    for name in ("-router", "-worker", "-redis", "-database"):
        assert pod(objects, name)["imagePullSecrets"] == [{"name": "mirror"}]
        assert pod(objects, name)["securityContext"].keys() == {"runAsNonRoot", "seccompProfile"}
        assert pod(everything, name)["securityContext"].keys() & {"runAsUser", "fsGroup"}
        assert pod(objects, name).get("runtimeClassName") == ("nvidia" if name == "-worker" else None)
    for name in ("-router", "-worker"):
        annotations = objects["Deployment", name]["spec"]["template"]["metadata"]["annotations"]
        assert extras["podAnnotations"].items() < annotations.items()
        assert pod(objects, name)["volumes"][-1:] == extras["volumes"]
        assert pod(objects, name)["containers"][0]["volumeMounts"][-1:] == extras["volumeMounts"]
    assert objects["Service", ""]["metadata"]["annotations"] == {"internal": "true"}


@pytest.mark.parametrize(
    "workers", [{"gpuResource": "amd.com/gpu"}, {"resources": {"limits": {"amd.com/gpu": 2}}}]
)
def test_another_makers_gpus_take_the_place_of_nvidias(workers):
    [container] = pod(render({"workers": workers | {"gpus": 2}}), "-worker")["containers"]
    assert container["resources"]["limits"] == {"amd.com/gpu": 2}


@pytest.mark.parametrize(
    "values",
    [{"redis": {"url": "rediss://:word@cache"}}, {"redis": {"external": True}, "existingSecret": "mine"}],
)
def test_an_outside_redis_takes_the_place_of_the_charts(values):
    objects = render(values)
    assert not [name for _, name in objects if name == "-redis"]
    variables = {each["name"]: each for each in pod(objects, "-router")["containers"][0]["env"]}
    assert variables["WARMROUTE_REDIS"]["valueFrom"]["secretKeyRef"]["key"] == "redis-url"
    assert "REDISCLI_AUTH" not in variables
    assert "existingSecret" in values or objects["Secret", ""]["data"]["redis-url"]


def test_routers_may_patch_pods_with_autoscaling_and_workers_are_never_open(everything):
    assert "patch" in everything["Role", "-router"]["rules"][1]["verbs"]
    unguarded = render({"networkPolicy": False})
    assert "--allow-unauthenticated" not in pod(unguarded, "-worker")["containers"][0]["args"]
    assert unguarded["Secret", ""]["data"]["worker-api-key"]


def test_existing_workers_replace_the_charts_and_bring_a_role_only_where_one_is_needed():
    objects = render({"existingWorkers": ["k8s+http://vllm.gpu:8000"]})
    assert ("Deployment", "-worker") not in objects
    [role] = [each for (kind, _), each in objects.items() if kind == "Role"]
    assert role["metadata"]["namespace"] == "gpu"
    assert [(rule.get("resourceNames"), rule["verbs"]) for rule in role["rules"]] == [
        (["vllm"], ["get"]),
        (None, ["list", "watch"]),
    ]
    objects = render({"existingWorkers": ["http://gpu-1:8000"]})
    assert pod(objects, "-router")["automountServiceAccountToken"] is False
    assert not [kind for kind, _ in objects if kind.startswith("Role")]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"model": ""}, "model"),
        ({"workers": {"replica": 2}}, "replica"),
        ({"settings": {"api_key": "k"}}, "api_key"),
        ({"existingWorkers": ["k8s+http://vllm:8000"]}, "existingWorkers"),
        ({"existingWorkers": ["http://a:1"], "autoscaling": {"enabled": True}}, "existingWorkers"),
        ({"existingSecret": "mine", "hfToken": "t"}, "hf-token"),
        ({"existingSecret": "mine", "redis": {"url": "redis://a"}}, "redis-url"),
        ({"redis": {"external": True}}, "redis.external needs existingSecret"),
    ],
)
def test_wrong_values_are_refused_by_name(values, cause):
    done = template({"model": "m"} | values)
    assert done.returncode != 0 and cause in done.stderr


def test_the_plain_manifests_are_what_the_chart_writes(tmp_path):
    require("helm")
    subprocess.run([DEPLOY / "helm/write-manifests.sh", tmp_path], env={"PATH": PATH}, check=True)
    written, kept = (
        {path.name: list(yaml.safe_load_all(path.read_text())) for path in folder.iterdir()}
        for folder in (tmp_path, DEPLOY / "kubernetes")
    )
    assert written == kept, "run deploy/helm/write-manifests.sh"


def test_the_chart_has_the_version_of_the_package():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert (chart["version"], chart["appVersion"]) == (VERSION, VERSION)
