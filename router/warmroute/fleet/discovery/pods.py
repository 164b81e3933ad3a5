"""What the router reads of Kubernetes' objects, and which pods it takes for workers."""

from typing import NamedTuple

from msgspec import Struct, field

DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"


class _Metadata(Struct, rename="camel"):
    name: str = ""
    uid: str = ""
    resource_version: str = ""
    deletion_timestamp: str | None = None
    annotations: dict[str, str] = {}


class _ContainerPort(Struct, rename="camel"):
    container_port: int
    name: str = ""


class _Container(Struct, rename="camel"):
    ports: list[_ContainerPort] = []
    restart_policy: str | None = None


class _PodSpec(Struct, rename="camel"):
    containers: list[_Container] = []
    init_containers: list[_Container] = []


class _Condition(Struct):
    type: str
    status: str


class _PodStatus(Struct):
    phase: str = ""
    ip: str = field(default="", name="podIP")
    conditions: list[_Condition] = []


class Pod(Struct):
    metadata: _Metadata
    spec: _PodSpec = field(default_factory=_PodSpec)
    status: _PodStatus = field(default_factory=_PodStatus)

    @property
    def is_ready(self) -> bool:
        return _Condition("Ready", "True") in self.status.conditions

    @property
    def deletion_cost(self) -> int:
        return int(self.metadata.annotations.get(DELETION_COST, 0))  # the API server admits only integers


class PodList(Struct):
    metadata: _Metadata
    items: list[Pod]


class _ServicePort(Struct, rename="camel"):
    port: int
    target_port: int | str


class _ServiceSpec(Struct):
    selector: dict[str, str] = {}
    ports: list[_ServicePort] = []


class Service(Struct):
    spec: _ServiceSpec

    def pod_port(self, port: int, pod: Pod) -> int | None:
        """Where the Service would send `port`. One that it does not list is the pods' own.

        None if the pod lacks the named port, and so gets none of the Service's traffic.
        """
        target = next((each.target_port for each in self.spec.ports if each.port == port), port)
        if isinstance(target, int):
            return target
        sidecars = [each for each in pod.spec.init_containers if each.restart_policy == "Always"]
        ports = (each for container in (*pod.spec.containers, *sidecars) for each in container.ports)
        return next((each.container_port for each in ports if each.name == target), None)


class Place(NamedTuple):
    """One of the addresses that a dns+ or k8s+ name stands for."""

    ip: str
    port: int
    leaving: str | None = None  # why it must get no new requests


class PodTable:
    """A pod is a worker from when it is first ready until it ends, so it keeps its index if it lapses."""

    def __init__(self, port: int) -> None:
        self.pods: dict[str, Pod] = {}  # by uid
        self._port = port
        self._service = Service(_ServiceSpec())

    def replace(self, service: Service, pods: list[Pod]) -> None:
        self._service = service
        self.pods = {pod.metadata.uid: pod for pod in pods if self._counts(pod)}

    def update(self, pod: Pod, *, is_deleted: bool) -> None:
        if self._counts(pod) and not is_deleted:
            self.pods[pod.metadata.uid] = pod
        else:
            self.pods.pop(pod.metadata.uid, None)

    def places(self) -> list[Place]:
        """Where a pod has taken over the address of one that is leaving, the new one counts."""
        places = sorted(map(self.place_of, self.pods.values()), key=lambda place: place.leaving is None)
        return sorted({(place.ip, place.port): place for place in places}.values())

    def place_of(self, pod: Pod) -> Place:
        leaving = None
        if pod.metadata.deletion_timestamp:
            leaving = f"its pod {pod.metadata.name} is terminating"
        elif not pod.is_ready:
            leaving = f"its pod {pod.metadata.name} is not ready"
        port = self._service.pod_port(self._port, pod)
        assert port is not None  # the table holds no other pods
        return Place(pod.status.ip, port, leaving)

    def _counts(self, pod: Pod) -> bool:
        is_alive = bool(pod.status.ip) and pod.status.phase not in ("Succeeded", "Failed")
        has_port = self._service.pod_port(self._port, pod) is not None
        return is_alive and has_port and (pod.is_ready or pod.metadata.uid in self.pods)
