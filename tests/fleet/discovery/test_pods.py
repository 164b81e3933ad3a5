import msgspec
import pytest

from warmroute.errors import SetupError
from warmroute.fleet.discovery.deletion_costs import DeletionCosts
from warmroute.fleet.discovery.pods import DELETION_COST, Place, Pod, PodTable, Service
from warmroute.fleet.discovery.roster import check_workers
from warmroute.settings import ModelSettings


def pod(name, ip="127.0.0.2", *, ready=True, phase="Running", cost=0, **metadata):
    metadata |= {"name": name, "uid": name, "annotations": {DELETION_COST: str(cost)}}
    status = {"phase": phase, "podIP": ip, "conditions": [{"type": "Ready", "status": str(ready)}]}
    spec = {"containers": [{"ports": [{"name": "http", "containerPort": 9000}]}]}
    return msgspec.convert({"metadata": metadata, "spec": spec, "status": status}, Pod)


def test_a_pod_counts_from_its_first_readiness_to_its_end():
    table, seen = PodTable(8000), []
    for change in ({"ready": False}, {}, {"ready": False}, {"deletionTimestamp": "now"}, {"phase": "Failed"}):
        table.update(pod("a", **change), is_deleted=False)
        seen.append([place.leaving for place in table.places()])
    assert seen == [[], [None], ["its pod a is not ready"], ["its pod a is terminating"], []]


@pytest.mark.parametrize("step", [1, -1])
def test_a_new_pod_at_the_address_of_one_that_leaves_takes_traffic(step):
    table = PodTable(8000)
    for each in [pod("old", deletionTimestamp="now"), pod("new")][::step]:
        table.update(each, is_deleted=False)
    assert table.places() == [Place("127.0.0.2", 8000)]


def test_a_port_is_the_services_or_else_the_pods():
    ports = [{"port": 80, "targetPort": "http"}, {"port": 81, "targetPort": 8001}]
    service = msgspec.convert({"spec": {"ports": ports}}, Service)
    assert [service.pod_port(port, pod("a")) for port in (80, 81, 7000)] == [9000, 8001, 7000]


@pytest.mark.parametrize(("policy", "places"), [("Always", [Place("127.0.0.2", 9001)]), (None, [])])
def test_a_named_port_may_be_a_sidecars_and_a_pod_without_it_is_skipped(policy, places):
    service = msgspec.convert({"spec": {"ports": [{"port": 80, "targetPort": "proxy"}]}}, Service)
    container = {"restartPolicy": policy, "ports": [{"name": "proxy", "containerPort": 9001}]}
    fields = msgspec.to_builtins(pod("a")) | {"spec": {"initContainers": [container]}}
    table = PodTable(80)
    table.replace(service, [msgspec.convert(fields, Pod)])
    assert table.places() == places


def test_a_name_needs_its_namespace():
    with pytest.raises(SetupError, match=r"SERVICE\.NAMESPACE"):
        check_workers(ModelSettings(model="m", worker=["k8s+http://vllm:8000"]))


def test_costs_that_never_rest_are_written_seldom():
    costs, written, writes = DeletionCosts(0), 0, []
    for now_s in range(0, 600, 2):
        loss_s = (10 if now_s < 300 else 100) * (1 + now_s % 7 / 100)
        for _, written in costs.due([(pod("a", cost=written), loss_s)], now_s):  # noqa: B020
            writes.append((now_s, written))
    assert writes == [(0, 10_000), (300, 106_000)]


def test_a_new_router_lowers_no_cost_and_a_changed_one_rests():
    costs = DeletionCosts(0)
    assert not costs.due([(pod("a", cost=5000), 0)], 10)
    assert not costs.due([(pod("a", cost=9000), 0)], 200)  # another replica has just written
    assert [cost for _, cost in costs.due([(pod("a", cost=9000), 0)], 220)] == [0]
    assert [cost for _, cost in costs.due([(pod("b"), float("inf"))], 230)] == [2**31 - 1]
