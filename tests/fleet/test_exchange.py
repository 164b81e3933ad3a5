"""The worker client against a socket that says exactly what each test wants."""

import asyncio
import contextlib
import gc
import itertools
import json
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmroute.errors import ContextOverflowError, RequestError
from warmroute.fleet.client.address import parse_address
from warmroute.fleet.client.connection import ConnectionPool
from warmroute.fleet.client.failures import FailureKind, WorkerError
from warmroute.fleet.engines.detect import usual_engine
from warmroute.fleet.exchange import Exchange
from warmroute.fleet.worker import Worker
from warmroute.reply import WorkerUsage


def event(value):
    return b"data: %b\n\n" % json.dumps(value, ensure_ascii=False).encode()


def text(content, finish=None, index=0):
    return event({"choices": [{"index": index, "delta": {"content": content}, "finish_reason": finish}]})


USAGE = event({"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 2}})
DONE = b"data: [DONE]\n\n"
GOOD = text("값\u2028") + b": keep-alive\n\n" + text("🧪", "stop") + USAGE + DONE


def http(body, status=200):
    return b"HTTP/1.1 %d X\r\ntransfer-encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (
        status,
        len(body),
        body,
    )


class Socket:
    """Answers each request with the next of `replies`. None closes the connection instead."""

    def __init__(self, *replies):
        self.replies = list(replies)
        self.connection_count = 0
        self.closed = asyncio.Event()
        self.texts = []

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        address = parse_address(f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}")
        self.worker, self._pool = Worker(address, "m", lambda: None), ConnectionPool(address)
        return self

    async def __aexit__(self, *exception):
        self._pool.close()
        self.stop_listening()

    def idle_connection(self):
        return self._pool.take_idle()

    def stop_listening(self):
        self._server.close()

    async def ask(self, timeout_s=60):
        def on_events(events):
            self.texts += [chunk.choices[0].delta.content for _, chunk in events]

        return await Exchange(self.worker, self._pool, 1, on_events, timeout_s).run("/", {}, [b"{}"])

    async def _serve(self, reader, writer):
        self.connection_count += 1
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while await reader.readuntil(b"{}") and (reply := self.replies.pop(0)) is not None:
                writer.write(reply)
        self.closed.set()


async def test_one_connection_carries_one_reply_after_another():
    async with Socket(http(GOOD), http(GOOD)) as socket:
        assert [await socket.ask(), await socket.ask()] == [WorkerUsage(5, 2)] * 2
        assert (socket.connection_count, socket.texts) == (1, ["값\u2028", "🧪"] * 2)
        assert not socket.worker.exchanges


async def test_a_stale_connection_costs_nothing():
    async with Socket(http(GOOD), None, http(GOOD)) as socket:
        await socket.ask()
        assert await socket.ask() == WorkerUsage(5, 2)
        assert socket.connection_count == 2


@pytest.mark.parametrize(
    ("reply", "kind", "reason"),
    [
        (None, FailureKind.BROKEN, "closed without a reply"),
        (b"SSH-2.0\r\n", FailureKind.BROKEN, "closed without a reply"),
        (http(DONE), FailureKind.BROKEN, "before the reply was finished"),
        (http(text("a") + USAGE + DONE), FailureKind.BROKEN, "before the reply was finished"),
        (http(text("a", "stop") + DONE), FailureKind.BROKEN, "without usage"),
        (http(text("a", "abort") + USAGE + DONE), FailureKind.BROKEN, "gave up"),
        (http(text("a", "stop", index=1)), FailureKind.BROKEN, "not asked for"),
        (http(b"data: {\n\n"), FailureKind.BROKEN, "not a chunk"),
        (
            http(event({"error": {"message": "my secret prompt", "code": 500}})),
            FailureKind.BROKEN,
            "status 500$",
        ),
        (http(b"{}", 409), FailureKind.OTHER_VERSION, "render_version"),
        (http(b"{}", 503), FailureKind.BUSY, "full"),
        (http(b"no", 401), FailureKind.UNREACHABLE, "status 401"),
    ],
)
async def test_less_than_a_whole_reply_is_the_workers_failure(reply, kind, reason):
    async with Socket(reply) as socket:
        with pytest.raises(WorkerError, match=reason) as raised:
            await socket.ask()
    assert raised.value.kind is kind


@pytest.mark.parametrize("status", [200, 400])
async def test_a_refusal_is_the_clients_failure_also_inside_a_stream(status):
    error = {"error": {"message": "Grammar error", "param": "response_format", "code": 400}}
    async with Socket(http(event(error) if status == 200 else json.dumps(error).encode(), status)) as socket:
        with pytest.raises(RequestError, match="Grammar error") as raised:
            await socket.ask()
    assert raised.value.param == "response_format"


@pytest.mark.parametrize(
    "message",
    [
        "This model's maximum context length is 4096 tokens. However, your prompt contains 4100 input tokens",
        "Input length (4100) exceeds model's maximum context length (4096).",
        "The decoder prompt (length 4100) is longer than the maximum model length of 4096.",
    ],
)
def test_each_of_vllms_words_for_overflow_is_recognised(message):
    error = usual_engine().classify_error(400, {"message": message})
    assert isinstance(error, ContextOverflowError)
    assert (error.prompt_tokens, error.context_tokens) == (4100, 4096)


async def test_a_closed_port_is_unreachable():
    async with Socket() as socket:
        socket.stop_listening()
        with pytest.raises(WorkerError) as raised:
            await socket.ask()
    assert raised.value.kind is FailureKind.UNREACHABLE


async def test_a_silent_reply_is_given_up_and_its_connection_closed():
    async with Socket(http(text("a"))[:-5]) as socket:
        with pytest.raises(WorkerError, match="sent nothing"):
            await socket.ask(timeout_s=0.05)
        await socket.closed.wait()


async def read_pieces(pieces):
    texts = []
    worker = Worker(parse_address("http://127.0.0.1:1"), "m", lambda: None)

    class Replay:
        is_reused = False

        def head(self, *_):
            return b""

        def take_idle(self):
            return self

        def send(self, head, body, receiver):
            for piece in pieces:
                receiver.on_body(200, piece)
            receiver.on_end(200)

        def leave(self, receiver, linger):
            pass

    exchange = Exchange(
        worker, Replay(), 1, lambda events: texts.extend(payload for payload, _ in events), 60
    )
    return await exchange.run("/", {}, []), texts


@given(st.sets(st.integers(0, len(GOOD))), st.booleans())
def test_any_chunking_gives_the_same_events(cuts, crlf):
    body = GOOD.replace(b"\n", b"\r\n") if crlf else GOOD
    edges = [0, *sorted(cuts), len(body)]
    pieces = [body[start:end] for start, end in itertools.pairwise(edges)]
    assert asyncio.run(read_pieces(pieces)) == asyncio.run(read_pieces([GOOD]))


_json = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["choices", "usage", "error", "code", "index", "delta", "message"]), inner
        )
    ),
)


@given(
    st.lists(_json.map(event) | st.binary(max_size=20).map(b"data: %b\n".__mod__) | st.just(DONE), max_size=4)
)
def test_nonsense_ends_in_a_known_error(pieces):
    with pytest.raises((WorkerError, RequestError)):
        asyncio.run(read_pieces(pieces))


async def test_a_worker_that_dies_of_a_request_on_a_kept_connection_counts_as_broken():
    async with Socket(http(GOOD), None) as socket:
        await socket.ask()
        socket.stop_listening()
        with pytest.raises(WorkerError) as raised:
            await socket.ask()
    assert raised.value.kind is FailureKind.BROKEN


async def test_a_closed_connection_is_freed_without_the_collector():
    gc.disable()
    try:
        async with Socket(http(GOOD)) as socket:
            await socket.ask()
            connection = weakref.ref(socket.idle_connection())
            connection().close()
            await socket.closed.wait()
        assert connection() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "usage",
    [
        {"prompt_tokens": -1},
        {"prompt_tokens": 5, "completion_tokens": 10**20},
        {"prompt_tokens": 5, "prompt_tokens_details": {"cached_tokens": -16}},
    ],
)
async def test_an_impossible_count_is_never_billed(usage):
    with pytest.raises(WorkerError, match="impossible"):
        await read_pieces([text("a", "stop"), event({"choices": [], "usage": usage}), DONE])
