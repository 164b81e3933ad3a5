"""The manifests against Kubernetes' own schemas, and their commands run as local processes."""

import re

import kubernetes_validate
import pytest
import yaml

from tests.deploy.containers import DEPLOY, Container, container_engine, image_defaults, require
from tests.support.cluster import Server, wait_until
from tests.support.models import tiny_model

OBJECTS = [
    each for path in sorted(DEPLOY.glob("kubernetes/*")) for each in yaml.safe_load_all(path.read_text())
]
SECRET = {"api-key": "client", "admin-key": "the-first-admin-key", "redis-password": "ab/c+d=@ %41#?"}


def of_kind(kind):
    return {each["metadata"]["name"]: each for each in OBJECTS if each["kind"] == kind}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_every_object_fits_the_schema():
    for each in OBJECTS:
        kubernetes_validate.validate(each, "1.33", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(of_kind("Service")["warmroute"] | {"spek": {}}, "1.33", strict=True)


def test_workers_are_found_by_dns_and_nothing_is_published():
    services = of_kind("Service")
    assert services["warmroute-worker"]["spec"]["clusterIP"] == "None"
    assert not any("type" in service["spec"] for service in services.values()) and not of_kind("Secret")
    for deployment in of_kind("Deployment").values():
        assert deployment["spec"]["template"]["spec"]["enableServiceLinks"] is False


def expanded(text, environment):
    return re.sub(r"\$\((\w+)\)", lambda match: environment[match[1]], text)


def environment_of(spec, address):
    environment = {}
    for source in spec.get("envFrom", []):
        environment |= of_kind("ConfigMap")[source["configMapRef"]["name"]]["data"]
    for variable in spec["env"]:
        if "value" in variable:
            environment[variable["name"]] = expanded(variable["value"], environment)
        elif "fieldRef" in variable["valueFrom"]:
            environment[variable["name"]] = address
        elif not (reference := variable["valueFrom"]["secretKeyRef"]).get("optional"):
            environment[variable["name"]] = SECRET[reference["key"]]
    return environment


def start_behind(engine, service_name, folder, changes):
    """One pod of the Deployment that the Service selects, under the Service's name."""
    selector = of_kind("Service")[service_name]["spec"]["selector"]
    pods = [deployment["spec"]["template"] for deployment in of_kind("Deployment").values()]
    [[spec]] = [
        pod["spec"]["containers"] for pod in pods if selector.items() <= pod["metadata"]["labels"].items()
    ]
    dockerfile = DEPLOY / f"{spec['name']}.Dockerfile"
    entrypoint, environment = image_defaults(dockerfile) if dockerfile.exists() else ([], {})
    environment |= environment_of(spec, engine.next_address("pods")) | changes
    command = [*entrypoint, *(expanded(argument, environment) for argument in spec["args"])]
    return spec, engine.run(Container(service_name, command, environment, ["pods"], {"/models": folder}))


def passes(probe, spec, container):
    if "exec" in probe:
        return container.succeeds(probe["exec"]["command"])
    [port] = [each["containerPort"] for each in spec["ports"] if each["name"] == probe["httpGet"]["port"]]
    return Server(f"http://{container.address}:{port}").get(probe["httpGet"]["path"]).status == 200


def test_the_pods_run_together(tmp_path):
    require("redis-server", "wget")
    changes = {"WARMROUTE_MODEL": str(tiny_model(tmp_path / "tiny")), "WARMROUTE_ENGINE": "sim"}
    with container_engine(tmp_path) as engine:
        pods = [start_behind(engine, name, tmp_path, changes) for name in of_kind("Service")]
        for spec, container in pods:
            for probe in [value for name, value in spec.items() if name.endswith("Probe")]:
                wait_until(lambda check=(probe, spec, container): passes(*check))
        router = Server(f"http://{engine.named('warmroute')[0].address}:8000", {"x-api-key": "client"})
        body = {"messages": [{"role": "user", "content": "Hello."}], "max_tokens": 2}
        assert router.post("/v1/chat/completions", body).status == 200
        assert engine.named("warmroute")[0].succeeds(["wget", "-qO-", "http://[::1]:8000/ready"])
        wait_until(lambda: router.metric("warmroute_redis_up") == 1)
        wait_until(lambda: router.metric("warmroute_worker_events_connected") == 1)
