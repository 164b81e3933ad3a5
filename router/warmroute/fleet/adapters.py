"""LoRA adapters that an operator has registered for a model, and the workers that hold them.

A worker keys cached KV by the adapter's name, and keeps it when the adapter is unloaded. So each
registration is loaded under a name of its own, and new weights never meet the KV of old ones.
"""

import asyncio
import logging
import re
import time
from collections.abc import Awaitable, Collection, Mapping

import msgspec

from warmroute.errors import Fault, RequestError
from warmroute.fleet.client.probe import ProbeError
from warmroute.fleet.worker import Worker, WorkerState
from warmroute.request import JsonObject

_log = logging.getLogger(__name__)

_LOADED_NAME = re.compile(r"(?P<name>.+)@wr(?P<version>[0-9a-f]{1,15})")
_SPREAD_MARGIN = 2  # another worker loads an adapter when all its holders have this many more requests
_RETRY_S = 30.0
_MAX_DELETIONS_KEPT = 1024


class Adapter(msgspec.Struct, frozen=True):
    name: str
    path: str | None  # None: it has been deleted
    version: int  # when it was registered or deleted, in microseconds. The later one wins.

    @property
    def loaded_name(self) -> str:
        return f"{self.name}@wr{self.version:x}"

    def is_later_than(self, other: "Adapter | None") -> bool:
        return other is None or (self.version, self.path or "") > (other.version, other.path or "")


def public_name(loaded_name: str) -> str:
    """What clients call an adapter that workers know by this name."""
    found = _LOADED_NAME.fullmatch(loaded_name)
    return found["name"] if found else loaded_name


class Adapters:
    def __init__(self, workers: Mapping[str, Worker], longest_wait_s: float) -> None:
        # These two are replaced whole, never changed, since threads read them.
        self.entries: dict[str, Adapter] = {}
        self.names: dict[str, frozenset[str]] = {}  # each name that clients can use, and its workers' URLs
        self.known_names: set[str] = set()  # also of those that are deleted, or whose workers have gone
        self.longest_wait_s = longest_wait_s  # how long a queued request may still need replaced weights
        self._workers = workers
        self._is_closed = False
        self._holders: dict[str, frozenset[str]] = {}  # by loaded name
        self._homes: dict[str, set[str]] = {}  # by name: the workers that get it again after a restart
        self._tasks: dict[tuple[str, str], asyncio.Task[str | None]] = {}  # by URL and loaded name
        self._failures: dict[tuple[str, str], tuple[float, object]] = {}  # likewise: when, and in which boot

    def loaded_name(self, name: str) -> str:
        entry = self.entries.get(name)
        return entry.loaded_name if entry and entry.path else name

    def holders(self, loaded_name: str) -> frozenset[str]:
        return self._holders.get(loaded_name, frozenset())

    def describe(self) -> list[JsonObject]:
        return [
            {"name": each.name, "path": each.path, "workers": sorted(self.holders(each.loaded_name))}
            for each in self._registered()
        ]

    async def register(self, name: str, path: str) -> None:
        """Nothing changes unless a worker can load it."""
        adapter = self._new_version(name, path)
        homes = self._homes.get(name, set())
        candidates = sorted(self._candidates(adapter, ()), key=lambda worker: worker.url not in homes)
        if not candidates:
            raise RequestError("No worker can take traffic, so none can load it.", Fault.UNAVAILABLE)
        if problem := await self._load_on_first(adapter, candidates):
            raise RequestError(f"No worker can load it. {problem}", param="path")
        self.merge(adapter)

    async def delete(self, name: str) -> None:
        if self.loaded_name(name) == name:
            raise RequestError(f"No adapter is registered as {name!r}.", Fault.NOT_FOUND, param="name")
        self.merge(self._new_version(name, None))
        if unloads := [task for (_, loaded), task in self._tasks.items() if public_name(loaded) == name]:
            await asyncio.wait(unloads)

    def merge(self, adapter: Adapter) -> None:
        """Takes in a change made here or on another replica, unless a later one is known."""
        if self._keep_if_later(adapter):
            self.review()

    async def place(self, loaded_name: str, excluded: Collection[str]) -> None:
        """Loads the adapter on one more worker if its holders are busy. Waits only if no worker has it."""
        adapter = self.entries.get(public_name(loaded_name))
        if adapter is None or adapter.path is None or adapter.loaded_name != loaded_name:
            return
        holders, others = self._serving_holders(adapter, excluded), self._candidates(adapter, excluded)
        if not holders:
            await self._load_on_first(adapter, others)
        elif (
            others and min(map(_requests_per_rank, holders)) >= _requests_per_rank(others[0]) + _SPREAD_MARGIN
        ):
            self._start_loading(others[0], adapter)

    def review(self) -> None:
        """Brings what workers hold into line with what is registered. Call it when either has changed."""
        self._read_workers()
        preloaded = {name: urls for name, urls in self._holders.items() if not _LOADED_NAME.fullmatch(name)}
        self.names = preloaded | {each.name: self.holders(each.loaded_name) for each in self._registered()}
        self.known_names.update(self.names, self.entries)
        if not self._is_closed:
            self._restore()
            self._unload_obsolete()

    def _restore(self) -> None:
        """Loads each adapter on the workers that have lost it, or on one worker if none has it."""
        for adapter in self._registered():
            homes = self._homes.setdefault(adapter.name, set())
            homes |= self.holders(adapter.loaded_name)
            homes &= self._workers.keys()
            candidates = self._candidates(adapter, ())
            wanted = [worker for worker in candidates if worker.url in homes]
            for worker in wanted or ([] if self._serving_holders(adapter, ()) else candidates[:1]):
                self._start_loading(worker, adapter)

    def _unload_obsolete(self) -> None:
        for loaded_name, urls in self._holders.items():
            if self._is_obsolete(loaded_name):
                for worker in (self._workers[url] for url in urls):
                    if worker.is_sound and not self._has_failed(worker, loaded_name):
                        self._start(worker, loaded_name, None)

    async def close(self) -> None:
        self._is_closed = True
        tasks = list(self._tasks.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _registered(self) -> list[Adapter]:
        return [each for each in self.entries.values() if each.path]

    def _new_version(self, name: str, path: str | None) -> Adapter:
        last = self.entries.get(name)
        return Adapter(name, path, max(time.time_ns() // 1000, last.version + 1 if last else 0))

    def _keep_if_later(self, adapter: Adapter) -> bool:
        if not adapter.is_later_than(self.entries.get(adapter.name)):
            return False
        entries = self.entries | {adapter.name: adapter}
        deletions = sorted(
            (each for each in entries.values() if not each.path), key=lambda each: each.version
        )
        for forgotten in deletions[:-_MAX_DELETIONS_KEPT]:
            del entries[forgotten.name]
        self.entries = entries
        if adapter.path is None:
            self._homes.pop(adapter.name, None)
        return True

    def _read_workers(self) -> None:
        holders: dict[str, frozenset[str]] = {}
        for worker in self._workers.values():
            if worker.info is None or worker.state is WorkerState.MISMATCH:
                continue
            for name, path in worker.info.model.adapters.items():
                holders[name] = holders.get(name, frozenset()) | {worker.url}
                # A router that has restarted without Redis finds its registrations here.
                if path and (found := _LOADED_NAME.fullmatch(name)):
                    self._keep_if_later(Adapter(found["name"], path, int(found["version"], 16)))
        self._holders = holders
        now = time.monotonic()
        self._failures = {key: each for key, each in self._failures.items() if now - each[0] < _RETRY_S}

    def _is_obsolete(self, loaded_name: str) -> bool:
        found = _LOADED_NAME.fullmatch(loaded_name)
        entry = self.entries.get(found["name"]) if found else None
        if found is None or entry is None or int(found["version"], 16) >= entry.version:
            return False
        return entry.path is None or time.time() - entry.version / 1e6 > self.longest_wait_s

    def _serving(self, excluded: Collection[str]) -> list[Worker]:
        return [
            worker
            for worker in self._workers.values()
            if worker.takes_traffic and worker.serves_replies and worker.url not in excluded
        ]

    def _serving_holders(self, adapter: Adapter, excluded: Collection[str]) -> list[Worker]:
        return [
            worker for worker in self._serving(excluded) if worker.url in self.holders(adapter.loaded_name)
        ]

    def _candidates(self, adapter: Adapter, excluded: Collection[str]) -> list[Worker]:
        """The workers that could load it: one that is doing so first, then the idlest."""
        name = adapter.loaded_name
        lacking = [
            worker
            for worker in self._serving(excluded)
            if worker.url not in self.holders(name) and not self._has_failed(worker, name)
        ]
        return sorted(
            lacking,
            key=lambda each: (
                (each.url, name) not in self._tasks,
                _requests_per_rank(each),
                _adapter_count(each),
            ),
        )

    def _has_failed(self, worker: Worker, loaded_name: str) -> bool:
        failure = self._failures.get((worker.url, loaded_name))
        return failure is not None and failure[1] == (worker.info and worker.info.boot)

    async def _load_on_first(self, adapter: Adapter, workers: list[Worker]) -> str | None:
        """Tries the workers in turn until one loads it. If none does, returns the first one's reason."""
        first_problem = None
        for worker in workers:
            # Others may be waiting for the same load, so a client that leaves does not end it.
            problem = await asyncio.shield(self._start_loading(worker, adapter))
            if problem is None:
                return None
            first_problem = first_problem or f"{worker.url}: {problem}"
        return first_problem

    def _start_loading(self, worker: Worker, adapter: Adapter) -> Awaitable[str | None]:
        return self._start(worker, adapter.loaded_name, adapter.path)

    def _start(self, worker: Worker, loaded_name: str, path: str | None) -> Awaitable[str | None]:
        key = (worker.url, loaded_name)
        if key not in self._tasks:
            self._tasks[key] = task = asyncio.create_task(self._change(worker, loaded_name, path))
            task.add_done_callback(lambda _: self._tasks.pop(key))
        return self._tasks[key]

    async def _change(self, worker: Worker, loaded_name: str, path: str | None) -> str | None:
        """Loads the adapter, or without a path unloads it. Returns what went wrong."""
        boot = worker.info and worker.info.boot
        try:
            await worker.set_adapter(loaded_name, path)
        except ProbeError as error:
            self._failures[worker.url, loaded_name] = (time.monotonic(), boot)
            action = "load" if path else "unload"
            _log.warning("worker %s cannot %s adapter %s: %s", worker.url, action, loaded_name, error)
            return str(error)
        _log.info("worker %s has %s adapter %s", worker.url, "loaded" if path else "unloaded", loaded_name)
        return None


def _requests_per_rank(worker: Worker) -> float:
    requests = sum(target.inflight + target.peer_inflight for target in worker.targets)
    return requests / max(len(worker.ranks), 1)


def _adapter_count(worker: Worker) -> int:
    return len(worker.info.model.adapters) if worker.info else 0
