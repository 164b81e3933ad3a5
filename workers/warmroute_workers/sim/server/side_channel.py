"""The socket on which simulated workers ask each other for KV: one line of JSON each way."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence

import msgspec
from msgspec import Struct

from warmroute.errors import SetupError

_LONGEST_LINE_BYTES = 16 << 20
_BIND_ATTEMPTS = 20


class Question(Struct, kw_only=True):
    """A pull names hashes. A hand-over names a request, and holds its blocks until the socket closes."""

    kv_format: str
    hashes: list[int] = []  # of the whole prompt
    prompt_tokens: int = 0
    held_tokens: int = 0  # what the asker has already
    engine_id: str | None = None
    request_id: str | None = None


class Answer(Struct, kw_only=True):
    refused: bool = False
    reach_tokens: int = 0  # how far the pull takes the asker
    wrong_from: int | None = None  # the index of the first pulled hash whose block holds wrong KV
    contents: str | None = None  # a digest of the prompt that a hand-over's blocks were computed from
    clock_s: float = 0.0  # the answerer's own time, if it no longer holds the hand-over


Responder = Callable[[Question], contextlib.AbstractAsyncContextManager[Answer]]


async def listen(stack: contextlib.AsyncExitStack, host: str, responders: Sequence[Responder]) -> int:
    """Serves each rank's responder on consecutive ports, and returns the first port."""
    for _ in range(_BIND_ATTEMPTS):
        async with contextlib.AsyncExitStack() as attempt:
            with contextlib.suppress(OSError, OverflowError):
                first = await _serve(attempt, responders[0], host, 0)
                for rank, responder in enumerate(responders[1:], 1):
                    await _serve(attempt, responder, host, first + rank)
                stack.push_async_exit(attempt.pop_all())
                return first
    raise SetupError(f"cannot find {len(responders)} consecutive ports on {host} to serve KV on")


@contextlib.asynccontextmanager
async def ask(host: str, port: int, question: Question, timeout_s: float) -> AsyncIterator[Answer]:
    """Raises TimeoutError if the peer is frozen, and another OSError if it is gone."""
    async with contextlib.AsyncExitStack() as stack:
        async with asyncio.timeout(timeout_s):
            try:
                reader, writer = await asyncio.open_connection(host, port)
                stack.callback(writer.close)
                writer.write(msgspec.json.encode(question) + b"\n")
                answer = msgspec.json.decode(await reader.readline(), type=Answer)
            except (ValueError, OverflowError) as error:
                raise ConnectionError(f"no simulated worker answers there: {error}") from None
        yield answer


async def _serve(stack: contextlib.AsyncExitStack, respond: Responder, host: str, port: int) -> int:
    tasks: set[asyncio.Task[None]] = set()

    async def answer_question(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
            async with respond(msgspec.json.decode(await reader.readline(), type=Question)) as answer:
                writer.write(msgspec.json.encode(answer) + b"\n")
                await reader.read(1)

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        tasks.add(task := asyncio.create_task(answer_question(reader, writer)))
        task.add_done_callback(tasks.discard)

    server = await asyncio.start_server(accept, host, port, limit=_LONGEST_LINE_BYTES)
    stack.callback(lambda: [task.cancel() for task in tasks])
    stack.callback(server.close)
    return int(server.sockets[0].getsockname()[1])
