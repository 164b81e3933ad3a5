"""How the processes behind one port ask each other for what only one of them knows."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path

import msgspec

from warmroute.settings import Settings

STARTED = "started"
_ANSWER_TIMEOUT_S = 2.0

Answerer = Callable[[str], bytes]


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
        self._paths = [folder / f"{sibling}.sock" for sibling in range(count)] if folder else []
        self._supervisor = supervisor
        self._answerers: Mapping[str, Answerer] = {}
        self._server: asyncio.Server | None = None

    async def start(self, answerers: Mapping[str, Answerer]) -> None:
        """Call it once SIGHUP is handled: from now on, the supervisor passes that signal on."""
        self._answerers = answerers
        if self._paths:
            self._paths[self.number].unlink(missing_ok=True)  # of the process that we replace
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

    async def metrics(self) -> bytes:
        pages = await self.ask("metrics")
        return _merge_metric_pages(pages) if self.count > 1 else pages[self.number]

    def _tell_supervisor(self, news: object) -> None:
        if self._supervisor:
            with contextlib.suppress(OSError):  # it has died, and we are about to drain
                self._supervisor.send(news)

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


def _merge_metric_pages(pages: Mapping[int, bytes]) -> bytes:
    """Labels each sample with its process. A sum would seem to reset whenever one process is replaced."""
    comments: dict[bytes, dict[bytes, None]] = {}
    samples: dict[bytes, list[bytes]] = {}
    for number, page in pages.items():
        label = b'process="%d"' % number
        family = b""
        for line in filter(None, page.split(b"\n")):
            if line.startswith(b"#"):
                family = line.split(b" ", 3)[2]
                comments.setdefault(family, {})[line] = None
            else:
                samples.setdefault(family, []).append(_with_label(line, label))
    lines = [line for family in comments for line in (*comments[family], *samples.get(family, ()))]
    return b"\n".join(lines) + b"\n"


def _with_label(sample: bytes, label: bytes) -> bytes:
    name, brace, rest = sample.partition(b"{")
    if brace:
        return b"%b{%b,%b" % (name, label, rest)
    name, _, value = sample.partition(b" ")
    return b"%b{%b} %b" % (name, label, value)
