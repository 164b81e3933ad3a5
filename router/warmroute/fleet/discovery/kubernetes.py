"""Following a Service's pods on the API server, and telling it what each would cost to lose."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from typing import Any

import aiohttp
import msgspec

from warmroute.errors import SetupError
from warmroute.fleet.client.address import Address
from warmroute.fleet.discovery.deletion_costs import DeletionCosts
from warmroute.fleet.discovery.pods import DELETION_COST, Place, Pod, PodList, PodTable, Service

try:
    from kubernetes_asyncio import client, config
except ImportError:
    raise SetupError("a k8s+ worker needs the kubernetes extra: pip install '.[kubernetes]'") from None

_log = logging.getLogger(__name__)

_CALL_TIMEOUT_S = 10
_WATCH_S = 60  # then all is read afresh, which also shows a changed selector or a dead connection
_LONGEST_RETRY_S = 8.0
_COST_INTERVAL_S = 2.0
_AFTER_REFUSAL_S = 300.0


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _Status(msgspec.Struct):
    code: int = 0
    message: str = ""


class _Refusal(Exception):
    def __init__(self, status: _Status) -> None:
        super().__init__(f"{status.code} {status.message}")
        self.code = status.code


class PodWatch:
    """Watches one Service. While the API server cannot be reached, the last list of pods stands."""

    def __init__(
        self, name: Address, on_answer: Callable[[list[Place]], None], loss_s: Callable[[Place], float]
    ) -> None:
        self._name = name
        self._service, self._namespace = name.host.split(".")[:2]
        self._on_answer = on_answer
        self._loss_s = loss_s
        self._table = PodTable(name.port)
        self._costs = DeletionCosts(time.monotonic())
        self._failure_count = 0
        self._has_warned_of_costs = False
        self.task = asyncio.create_task(self._keep_watching())

    async def _keep_watching(self) -> None:
        while True:
            try:
                async with await _connect() as connection:
                    await self._watch_and_write_costs(client.CoreV1Api(connection))
            except Exception as error:  # the library lets through errors of YAML, TLS, HTTP and login helpers
                if not self._failure_count:
                    cause = str(error) or type(error).__name__
                    _log.warning(
                        "cannot watch %s, so its workers stay as they are: %s", self._name.url, cause
                    )
                self._failure_count += 1
            await asyncio.sleep(min(self._failure_count / 2, _LONGEST_RETRY_S))

    async def _watch_and_write_costs(self, api: Any) -> None:
        writing_costs = asyncio.create_task(self._keep_costs_current(api))
        try:
            while True:
                await self._watch(api)
                await asyncio.sleep(0.5)  # a proxy may end every watch at once
        finally:
            writing_costs.cancel()

    async def _watch(self, api: Any) -> None:
        found = await _call(api.read_namespaced_service, self._service, self._namespace)
        service = msgspec.json.decode(await found.read(), type=Service)
        if not service.spec.selector:
            raise _Refusal(_Status(422, "the Service has no selector"))
        selector = ",".join(f"{label}={value}" for label, value in service.spec.selector.items())
        found = await _call(api.list_namespaced_pod, self._namespace, label_selector=selector)
        listed = msgspec.json.decode(await found.read(), type=PodList)
        self._table.replace(service, listed.items)
        self._on_answer(self._table.places())
        events = await _call(
            api.list_namespaced_pod,
            self._namespace,
            label_selector=selector,
            resource_version=listed.metadata.resource_version,
            watch=True,
            timeout_seconds=_WATCH_S,
        )
        async with events:
            if self._failure_count:
                _log.info("watching %s again", self._name.url)
                self._failure_count = 0
            async for line in events.content:
                event = msgspec.json.decode(line, type=_Event)
                if event.type == "ERROR":  # as when our resource version is too old; a new list mends it
                    return
                self._table.update(
                    msgspec.json.decode(event.object, type=Pod), is_deleted=event.type == "DELETED"
                )
                self._on_answer(self._table.places())

    async def _keep_costs_current(self, api: Any) -> None:
        table = self._table
        while True:
            await asyncio.sleep(_COST_INTERVAL_S)
            staying = [pod for pod in table.pods.values() if not pod.metadata.deletion_timestamp]
            losses_s = [(pod, self._loss_s(table.place_of(pod))) for pod in staying]
            for pod, cost in self._costs.due(losses_s, time.monotonic()):
                try:
                    await self._write_cost(api, pod, cost)
                except (aiohttp.ClientError, OSError):
                    break  # the watch logs that the server is gone
                except _Refusal as refusal:
                    if refusal.code in (400, 403, 422):  # RBAC, or an admission policy
                        await self._note_refused_cost(refusal)
                        break

    async def _write_cost(self, api: Any, pod: Pod, cost: int) -> None:
        change = {"metadata": {"annotations": {DELETION_COST: str(cost)}}}
        kind = "application/merge-patch+json"
        reply = await _call(
            api.patch_namespaced_pod, pod.metadata.name, self._namespace, change, _content_type=kind
        )
        await reply.read()

    async def _note_refused_cost(self, refusal: _Refusal) -> None:
        if not self._has_warned_of_costs:
            self._has_warned_of_costs = True
            _log.warning(
                "cannot set pods' deletion costs, so scaling down will ignore their caches: %s", refusal
            )
        await asyncio.sleep(_AFTER_REFUSAL_S)


async def _connect() -> client.ApiClient:
    """KUBECONFIG comes first, then the pod's own account, then kubectl's usual file."""
    path = os.environ.get("KUBECONFIG")
    if path or "KUBERNETES_SERVICE_HOST" not in os.environ:
        return await config.new_client_from_config(path or None, persist_config=False)
    configuration = client.Configuration()
    config.load_incluster_config(configuration)
    return client.ApiClient(configuration)


async def _call(method: Any, *arguments: object, **options: Any) -> aiohttp.ClientResponse:
    """Returns the raw reply, since the library would take milliseconds to build each pod's object."""
    timeout_s = _CALL_TIMEOUT_S + options.get("timeout_seconds", 0)
    response: aiohttp.ClientResponse = await method(
        *arguments, **options, _preload_content=False, _request_timeout=timeout_s
    )
    if not response.ok:
        body = await response.read()
        is_status = response.content_type == "application/json"
        raise _Refusal(msgspec.json.decode(body, type=_Status) if is_status else _Status(response.status))
    return response
