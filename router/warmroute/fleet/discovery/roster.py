"""Which workers belong in a fleet: those configured, those added through /admin, and those of a name.

A name is a dns+ or k8s+ URL, which stands for every address that it resolves to.
"""

import asyncio
import importlib
import logging
import re
import socket
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from warmroute.errors import SetupError
from warmroute.fleet.client.address import Address, EventSource, parse_address, parse_event_source
from warmroute.fleet.discovery.pods import Place
from warmroute.settings import ModelSettings

if TYPE_CHECKING:
    from warmroute.fleet.discovery.kubernetes import PodWatch

_log = logging.getLogger(__name__)

_LOOK_UP_TIMEOUT_S = 10.0
_FIRST_PODS_TIMEOUT_S = 5.0
_SERVICE_NAME = re.compile(r"[a-z0-9-]+\.[a-z0-9-]+(\.svc(\..*)?)?")


class Entry(msgspec.Struct, frozen=True):
    address: Address
    events: EventSource | None = None
    prefill_only: bool = False
    leaving: str | None = None  # why it must get no new requests


def check_workers(settings: ModelSettings) -> dict[str, Entry]:
    """The configured workers by base URL. Raises SetupError for one that cannot be used."""
    key = settings.worker_api_key or ""
    if not (key.isascii() and key.isprintable()):
        raise SetupError("worker_api_key: it holds a character that an HTTP header cannot carry")
    entries: dict[str, Entry] = {}
    for urls, prefill_only in ((settings.worker, False), (settings.prefill_worker, True)):
        for address in map(parse_worker_address, urls):
            first = entries.setdefault(address.base_url, Entry(address, prefill_only=prefill_only))
            if first.prefill_only != prefill_only:
                raise SetupError(f"prefill_worker: {address.url} is also given as a worker")
    for given in settings.kv_events:
        url, separator, endpoints = given.rpartition("=")
        if not separator:
            raise SetupError("kv_events: each value must be WORKER_URL=ENDPOINT[,REPLAY_ENDPOINT]")
        address = parse_address(url)
        if (entry := entries.get(address.base_url)) is None:
            raise SetupError(f"kv_events: {address.url} is not one of the workers")
        entries[address.base_url] = replace(entry, events=parse_event_source(endpoints))
    return entries


class Roster:
    """A dns+ name is looked up by `resolve`. A k8s+ name is watched from then on, until `close`."""

    def __init__(
        self,
        settings: ModelSettings,
        on_change: Callable[[], None] = lambda: None,
        loss_s: Callable[[str], float] = lambda url: 0.0,
    ) -> None:
        self._on_change = on_change
        self._loss_s = loss_s  # what losing the cache of the worker at a URL would cost
        self._watches: dict[str, PodWatch] = {}
        self._configured = check_workers(settings)
        self._added: dict[str, Entry] = {}
        self._removed: set[str] = set()
        self._resolved: dict[str, list[Place]] = {}  # what each name last resolved to
        self._failing: set[str] = set()  # names whose failure has been logged

    def reconfigure(self, settings: ModelSettings) -> None:
        """Workers that were added stay. Removed ones come back if the settings still name them."""
        self._configured = check_workers(settings)
        self._removed.clear()

    def take_over(self, old: "Roster") -> None:
        self._added, self._removed = dict(old._added), set(old._removed)

    def add(self, entry: Entry) -> None:
        key = entry.address.base_url
        self._removed.discard(key)
        known = self._configured.get(key) or self._added.get(key)
        if known is None:
            self._added[key] = entry
        elif entry.address.basic_authorization:
            self._added[key] = replace(entry, prefill_only=known.prefill_only)
        elif entry.events:  # keep the credentials, since /admin shows URLs without them
            self._added[key] = replace(known, events=entry.events)

    def remove(self, base_url: str) -> None:
        self._added.pop(base_url, None)
        self._removed.add(base_url)
        self._forget_unlisted()

    def members(self) -> dict[str, Entry]:
        return {key: entry for key, entry in self._listed() if key not in self._removed}

    def members_of(self, address: Address) -> list[str] | None:
        """The base URLs that a worker's URL or a name stands for. None if it is not in the roster."""
        key = address.base_url
        if not _is_name(address):
            return [key] if key in self.members() else None
        if key not in self._entries():
            return None
        return [_at(address, place).base_url for place in self._resolved.get(key, [])]

    def unresolved_names(self) -> list[str]:
        return [name.url for name in self._names() if name.base_url not in self._resolved]

    def names_without_address(self) -> list[str]:
        """The unresolved names, and Services of which no pod is ready."""
        return [name.url for name in self._names() if not self._resolved.get(name.base_url)]

    @property
    def awaits_first_answer(self) -> bool:
        return any(name.base_url not in (*self._resolved, *self._failing) for name in self._names())

    async def resolve(self) -> None:
        for name in self._names():
            if name.by_kubernetes and name.base_url not in self._watches:
                self._watches[name.base_url] = self._watch(name)
        await asyncio.gather(*(self._resolve(name) for name in self._names() if name.by_dns))
        self._forget_unlisted()

    async def resolve_once(self) -> None:
        """For a caller that wants the workers of this moment, and does not follow them."""
        deadline_s = time.monotonic() + _FIRST_PODS_TIMEOUT_S
        await self.resolve()
        while self.awaits_first_answer and time.monotonic() < deadline_s:
            await asyncio.sleep(0.02)
        await self.close()

    async def close(self) -> None:
        tasks = [watch.task for watch in self._watches.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _watch(self, name: Address) -> "PodWatch":
        from warmroute.fleet.discovery.kubernetes import PodWatch

        return PodWatch(
            name, partial(self._note_pods, name), lambda place: self._loss_s(_at(name, place).url)
        )

    def _note_pods(self, name: Address, places: list[Place]) -> None:
        if places != self._resolved.get(name.base_url):
            self._resolved[name.base_url] = places
            self._forget_unlisted()
            self._on_change()

    async def _resolve(self, name: Address) -> None:
        key = name.base_url
        try:
            async with asyncio.timeout(_LOOK_UP_TIMEOUT_S):
                self._resolved[key] = [Place(ip, name.port) for ip in await _look_up(name.host)]
            self._failing.discard(key)
        except OSError as error:
            if key not in self._failing:
                _log.warning("cannot look up %s, so its workers stay as they are: %r", name.host, error)
            self._failing.add(key)

    def _entries(self) -> dict[str, Entry]:
        entries = self._configured | self._added
        return {key: entry for key, entry in entries.items() if key not in self._removed}

    def _names(self) -> list[Address]:
        return [entry.address for entry in self._entries().values() if _is_name(entry.address)]

    def _listed(self) -> Iterator[tuple[str, Entry]]:
        entries = self._entries()
        for key, entry in entries.items():
            if not _is_name(entry.address):
                yield key, entry
            for place in self._resolved.get(key, []):
                address = _at(entry.address, place)
                if address.base_url not in entries:
                    yield address.base_url, replace(entry, address=address, leaving=place.leaving)

    def _forget_unlisted(self) -> None:
        names = {name.base_url for name in self._names()}
        self._resolved = {key: places for key, places in self._resolved.items() if key in names}
        self._failing &= names
        for key in self._watches.keys() - names:
            self._watches.pop(key).task.cancel()
        # An address that has left DNS may come back as another machine, which nobody has removed.
        self._removed &= {*self._configured, *(key for key, _ in self._listed())}


def _is_name(address: Address) -> bool:
    return address.by_dns or address.by_kubernetes


def _at(name: Address, place: Place) -> Address:
    return replace(name, port=place.port).at(place.ip)


def parse_worker_address(url: str) -> Address:
    address = parse_address(url)
    if address.by_kubernetes:
        if not _SERVICE_NAME.fullmatch(address.host):
            raise SetupError(f"worker: {address.url!r} is not a URL like k8s+http://SERVICE.NAMESPACE:PORT")
        importlib.import_module("warmroute.fleet.discovery.kubernetes")  # refuses if the extra is missing
    return address


async def _look_up(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    # A machine with an address of each family is one worker, not two.
    wanted = [entry for entry in found if entry[0] == socket.AF_INET] or found
    return sorted({str(entry[4][0]) for entry in wanted})
