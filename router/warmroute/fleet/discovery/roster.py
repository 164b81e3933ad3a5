"""Which workers belong in a fleet: those configured, those added through /admin, and what DNS says."""

import asyncio
import logging
import socket
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from warmroute.errors import SetupError
from warmroute.fleet.client.address import Address, EventSource, parse_address, parse_event_source
from warmroute.settings import ModelSettings

_log = logging.getLogger(__name__)

_LOOK_UP_TIMEOUT_S = 10.0


class Entry(msgspec.Struct, frozen=True):
    address: Address
    events: EventSource | None = None
    prefill_only: bool = False


def check_workers(settings: ModelSettings) -> dict[str, Entry]:
    """The configured workers by base URL. Raises SetupError for one that cannot be used."""
    key = settings.worker_api_key or ""
    if not (key.isascii() and key.isprintable()):
        raise SetupError("worker_api_key: it holds a character that an HTTP header cannot carry")
    entries: dict[str, Entry] = {}
    for urls, prefill_only in ((settings.worker, False), (settings.prefill_worker, True)):
        for address in map(parse_address, urls):
            entry = entries.setdefault(address.base_url, Entry(address, prefill_only=prefill_only))
            if entry.prefill_only != prefill_only:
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
    def __init__(self, settings: ModelSettings) -> None:
        self._configured = check_workers(settings)
        self._added: dict[str, Entry] = {}
        self._removed: set[str] = set()
        self._answers: dict[str, list[str]] = {}
        self._failing: set[str] = set()

    def reconfigure(self, settings: ModelSettings) -> None:
        """Workers that were added stay. Removed ones come back if the settings still name them."""
        self._configured = check_workers(settings)
        self._removed.clear()

    def add(self, entry: Entry) -> None:
        key = entry.address.base_url
        self._removed.discard(key)
        known = self._configured.get(key) or self._added.get(key)
        if known and entry.events and not entry.address.basic_authorization:
            entry = Entry(known.address, entry.events)  # /admin shows URLs without their credentials
        if known:
            entry = replace(entry, prefill_only=known.prefill_only)
        if known is None or entry.events or entry.address.basic_authorization:
            self._added[key] = entry

    def remove(self, base_url: str) -> None:
        self._added.pop(base_url, None)
        self._removed.add(base_url)
        self._forget_unlisted()

    def members(self) -> dict[str, Entry]:
        return {key: entry for key, entry in self._listed() if key not in self._removed}

    def members_of(self, address: Address) -> list[str] | None:
        """The base URLs that a worker's URL or a dns+ name stands for. None if it is not in the roster."""
        key = address.base_url
        if not address.by_dns:
            return [key] if key in self.members() else None
        if key not in self._entries():
            return None
        return [address.at(ip).base_url for ip in self._answers.get(key, [])]

    def unresolved_names(self) -> list[str]:
        return [name.url for name in self._names() if name.base_url not in self._answers]

    async def resolve(self) -> None:
        await asyncio.gather(*map(self._resolve, self._names()))
        self._forget_unlisted()

    async def _resolve(self, name: Address) -> None:
        key = name.base_url
        try:
            async with asyncio.timeout(_LOOK_UP_TIMEOUT_S):
                self._answers[key] = await _look_up(name.host)
            self._failing.discard(key)
        except OSError as error:
            if key not in self._failing:
                _log.warning("cannot look up %s, so its workers stay as they are: %r", name.host, error)
            self._failing.add(key)

    def _entries(self) -> dict[str, Entry]:
        entries = self._configured | self._added
        return {key: entry for key, entry in entries.items() if key not in self._removed}

    def _names(self) -> list[Address]:
        return [entry.address for entry in self._entries().values() if entry.address.by_dns]

    def _listed(self) -> Iterator[tuple[str, Entry]]:
        entries = self._entries()
        for key, entry in entries.items():
            if not entry.address.by_dns:
                yield key, entry
            for address in map(entry.address.at, self._answers.get(key, [])):
                if address.base_url not in entries:
                    yield address.base_url, replace(entry, address=address)

    def _forget_unlisted(self) -> None:
        # An address that has left DNS may come back as another machine.
        names = {name.base_url for name in self._names()}
        self._answers = {key: ips for key, ips in self._answers.items() if key in names}
        self._failing &= names
        self._removed &= {*self._configured, *(key for key, _ in self._listed())}


async def _look_up(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    # A machine with an address of each family is one worker, not two.
    wanted = [entry for entry in found if entry[0] == socket.AF_INET] or found
    return sorted({str(entry[4][0]) for entry in wanted})
