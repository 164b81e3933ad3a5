import asyncio
import contextlib

import pytest

from warmroute.fleet.client import probe
from warmroute.fleet.client.address import parse_address
from warmroute.fleet.client.probe import ProbeError, Prober

OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n{}"


@contextlib.asynccontextmanager
async def answering(*connections):
    """Each connection gives its replies in turn and then closes, on None only after the next request."""
    remaining, heads = list(connections), []

    async def serve(reader, writer):
        with contextlib.closing(writer):
            for reply in remaining.pop(0):
                heads.append(await reader.readuntil(b"\r\n\r\n"))
                writer.write(reply or b"")

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        prober = Prober(
            parse_address(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/a/v1"), "Bearer k"
        )
        with contextlib.closing(prober):
            yield prober, heads


@pytest.mark.parametrize(
    "reply",
    [
        b"HTTP/1.1 200 OK\r\ncontent-length: 1000\r\n\r\nseven b",
        b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n3\r\nabc\r\n",
        b"SSH-2.0-OpenSSH\r\n\r\n",
    ],
)
async def test_a_cut_or_foreign_reply_is_no_answer(reply):
    async with answering([reply]) as (prober, _):
        with pytest.raises(ProbeError, match="broke off"):
            await prober.ask("/metrics")


async def test_an_endless_reply_is_dropped(monkeypatch):
    monkeypatch.setattr(probe, "_MAX_REPLY_BYTES", 10)
    async with answering([b"HTTP/1.1 200 OK\r\n\r\n" + b"x" * 11]) as (prober, _):
        with pytest.raises(ProbeError, match="no end"):
            await prober.ask("/metrics")


async def test_a_redirect_is_not_followed():
    moved = b"HTTP/1.1 307 X\r\nlocation: /elsewhere\r\ncontent-length: 0\r\n\r\n"
    async with answering([moved]) as (prober, heads):
        assert (await prober.ask("/metrics")).status == 307
    assert len(heads) == 1 and heads[0].startswith(b"GET /a/metrics ") and b"Bearer k" in heads[0]


@pytest.mark.parametrize("body", [None, {}])
async def test_a_kept_connection_that_is_lost_is_counted_and_replaced(body):
    async with answering([OK, None], [OK]) as (prober, _):
        assert [(await prober.ask("/health", body)).status for _ in range(2)] == [200, 200]
        assert prober.lost_connections == 1
