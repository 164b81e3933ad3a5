"""How the processes behind one port ask each other for what only one of them knows."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path

import msgspec
from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from warmroute.settings import Settings

STARTED = "started"
_ANSWER_TIMEOUT_S = 2.0

Answerer = Callable[[str], bytes]  # answers the questions on one topic


class ProcessGroup:
    """One process's view of the others, through sockets in a private `folder`. By default it is alone."""

    def __init__(
        self,
        folder: Path | None = None,
        number: int = 0,
        count: int = 1,
        supervisor: Connection | None = None,
    ) -> None:
        self.number = number
        self.count = count
        self.router_id = folder.name if folder else ""  # random, and the same in every process
        self._paths = [folder / f"{each}.sock" for each in range(count)] if folder else []
        self._supervisor = supervisor
        self._answerers: Mapping[str, Answerer] = {}
        self._server: asyncio.Server | None = None
        self._next_pages: dict[bool, asyncio.Task[bytes]] = {}

    async def start(self, answerers: Mapping[str, Answerer]) -> None:
        """Call it once SIGHUP is handled: from now on, the supervisor passes that signal on."""
        self._answerers = answerers
        if self._paths:
            self._paths[self.number].unlink(missing_ok=True)  # left by the process that we replace
            self._server = await asyncio.start_unix_server(self._answer, str(self._paths[self.number]))
        self._tell_supervisor(STARTED)

    def note_settings(self, settings: Settings) -> None:
        """Call it after a reload, so that the replacement of a dead process starts with these."""
        self._tell_supervisor(settings)

    async def close(self) -> None:
        if self._server:
            self._server.close()

    async def ask(self, topic: str, argument: str = "") -> dict[int, bytes]:
        """The answers by process, ours included. One that is empty or does not come is left out."""
        answers = await asyncio.gather(*(self._ask(number, topic, argument) for number in range(self.count)))
        return {number: answer for number, answer in enumerate(answers) if answer}

    async def metrics(self, *, names_tenants: bool = False) -> bytes:
        """Callers of /metrics at the same time share one page, since it is slow and needs no key."""
        page = self._next_pages.get(names_tenants)
        if page is None or page.done():
            page = self._next_pages[names_tenants] = asyncio.create_task(self._write_page(names_tenants))
        return await asyncio.shield(page)

    async def _write_page(self, names_tenants: bool) -> bytes:
        pages = await self.ask("metrics", "tenants" if names_tenants else "")
        if self.count == 1:
            return pages[self.number]
        return await asyncio.to_thread(generate_latest, _MergedPages(pages))

    def _tell_supervisor(self, message: object) -> None:
        if self._supervisor:
            with contextlib.suppress(OSError):  # the supervisor has died, and we are about to drain
                self._supervisor.send(message)

    async def _ask(self, number: int, topic: str, argument: str) -> bytes:
        if number == self.number:
            return self._answerers[topic](argument)
        try:
            async with asyncio.timeout(_ANSWER_TIMEOUT_S):
                reader, writer = await asyncio.open_unix_connection(str(self._paths[number]))
                with contextlib.closing(writer):
                    writer.write(msgspec.msgpack.encode((topic, argument.encode(errors="replace"))))
                    writer.write_eof()
                    return msgspec.msgpack.decode(await reader.read(), type=bytes)
        except (OSError, msgspec.DecodeError):  # starting, frozen, or killed in mid-answer
            return b""

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, msgspec.DecodeError):
            topic, argument = msgspec.msgpack.decode(await reader.read(), type=tuple[str, bytes])
            writer.write(msgspec.msgpack.encode(self._answerers[topic](argument.decode())))
            await writer.drain()


class _MergedPages(Collector):
    """Labels each sample with its process. A sum would seem to reset whenever one process is replaced."""

    def __init__(self, pages: Mapping[int, bytes]) -> None:
        self._pages = pages

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for number, page in self._pages.items():
            for family in text_string_to_metric_families(page.decode()):
                samples, family.samples = family.samples, []
                merged.setdefault(family.name, family).samples += [
                    sample._replace(labels=sample.labels | {"process": str(number)}) for sample in samples
                ]
        return merged.values()
