"""A worker's HTTP reply and event stream, from the socket's bytes on, in pieces of several sizes."""

import asyncio
import json

from tests.support.engines import engines
from warmroute.errors import RequestError
from warmroute.fleet.client.address import parse_address
from warmroute.fleet.client.connection import Connection, ConnectionPool
from warmroute.fleet.client.failures import WorkerError
from warmroute.fleet.exchange import Exchange
from warmroute.fleet.worker import Worker

WORDS = [
    *(
        b"data: ",
        b"[DONE]",
        b"\n\n",
        b"HTTP/1.1 100 Continue\r\n\r\n",
        b"HTTP/1.1 101 X\r\n",
        b"upgrade: x\r\n",
    ),
    *(
        b"connection: upgrade\r\n",
        b'"error":',
        b'"usage":',
        b'"abort"',
    ),
]
_ADDRESS = parse_address("http://127.0.0.1:1")
_LOOP = asyncio.new_event_loop()


class _Wire(ConnectionPool):
    """A pool whose one connection has no socket behind it."""

    def __init__(self, pieces):
        super().__init__(_ADDRESS)
        self._pieces, self._is_closed = pieces, False
        self._connection = Connection({})
        self._connection.connection_made(self)

    def take_idle(self):
        return self._connection

    def writelines(self, _):
        for piece in self._pieces:
            if not self._is_closed:
                self._connection.data_received(piece)
        self._connection.connection_lost(None)

    def is_closing(self):
        return self._is_closed

    def abort(self):
        self._is_closed = True


def seeds():
    usage = {"prompt_tokens": 5, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 0}}
    call = {"index": 0, "id": "c", "function": {"name": "f", "arguments": "{}"}}
    chunks = [
        {"choices": [{"index": 0, "delta": {"role": "assistant", "reasoning": "a", "content": "값"}}]},
        {
            "choices": [
                {"index": 0, "delta": {"tool_calls": [call]}, "finish_reason": "stop", "stop_reason": 2}
            ]
        },
        {"choices": [], "usage": usage},
    ]
    stream = b"".join(b"data: %b\n\n" % json.dumps(chunk).encode() for chunk in chunks) + b"data: [DONE]\n\n"
    refusals = [
        "This model's maximum context length is 4096 tokens. However, you have 5000 input tokens.",
        "The input (400 tokens) is longer than the model's context length (320 tokens).",
    ]
    errors = [
        json.dumps({"error": {"message": text, "code": 400, "param": "p"}}).encode() for text in refusals
    ]
    chunked = b"transfer-encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(stream), stream)
    return [
        b"HTTP/1.1 200 OK\r\n" + chunked,
        b"HTTP/1.1 200 OK\r\n\r\n" + stream,
        b"HTTP/1.1 200 OK\r\n\r\n" + json.dumps({"choices": [], "usage": usage}).encode(),
        b"HTTP/1.1 429 X\r\nretry-after: 3\r\ncontent-length: 2\r\n\r\n{}",
        *(b"HTTP/1.1 400 X\r\n\r\n" + error for error in errors),
        *(b"HTTP/1.1 200 OK\r\n\r\ndata: %b\n\n" % error for error in errors),
    ]


def check(data):
    _LOOP.run_until_complete(_check(data))


async def _check(data):
    for engine in engines():
        for size, on_events in ((len(data) or 1, None), (len(data) or 1, list), (len(data) // 7 + 1, list)):
            worker = Worker(_ADDRESS, "m", lambda: None)
            worker.engine = engine
            wire = _Wire([data[start : start + size] for start in range(0, len(data), size)])
            try:
                usage = await Exchange(worker, wire, 1, on_events, 1).run("/", {}, [])
            except (WorkerError, RequestError):
                continue
            counts = (usage.prompt_tokens, usage.completion_tokens or 0, usage.cached_tokens or 0)
            assert all(0 <= count < 2**40 for count in counts)  # they are billed
